import re
from pathlib import Path

import pytest
import yaml

import targets
from commands import small_config, small_job
from draftline.config import load_config, parse_config
from draftline.config.load import load_for_node
from draftline.config.schema import FIXED_DEFAULTS
from draftline.errors import BadInput
from draftline.jobs import preflight
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.system import machine

ROOT = Path(__file__).parents[1]
EIGHT_GPUS = tuple("01234567")


def load(tmp_path, text, *overrides):
    (tmp_path / "job.yaml").write_text(text)
    return load_config(tmp_path / "job.yaml", overrides)


def test_overrides_are_yaml_values(tmp_path):
    overrides = ["data.files=[a.jsonl,b.json]", "train.max_steps=null", "handoff.quota=2GiB", "server.env.A=1"]
    config = load(tmp_path, "target: {model: m}\ndata:\ntrain: {lr: 6e-4, max_steps: 3}", *overrides)
    assert config.data.files == ("a.jsonl", "b.json")
    assert (config.train.lr, config.train.max_steps) == (0.0006, None)
    assert (config.handoff.quota, config.server.env) == (2 * 2**30, {"A": "1"})


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("", [], "target.model: required"),
        ("- a", [], "must hold sections"),
        ("target: {model: m", [], "line 1: not valid YAML"),
        ("target: {model: m}\ntrain: {}\ntrain: {}", [], "line 3: not valid YAML: `train` is given twice"),
        ("target: {model: m}", ["train.max_step=3"], "train.max_step: unknown key. Did you mean train.max_steps?"),
        ("target: {model: m}", ["train.max_step=null"], "Did you mean train.max_steps?"),
        ("target: {model: m}", ["trian.lr=1"], "trian: unknown key. Did you mean train?"),
        ("target: {model: m}", ["train.block_size=8"], "Did you mean drafter.block_size?"),
        ("target: {model: m}", ["lr=1"], "Did you mean train.lr?"),
        ("target: {model: m}", ["train.lr"], "Write KEY=VALUE"),
        ("target: {model: m}", ["target.model.name=x"], "`model` is a value"),
        ("target: {model: m}", ["train.lr=-1"], "train.lr: should be greater than 0"),
        ("target: {model: m}", ["train.lr=.inf"], "train.lr: should be a finite number"),
        ("target: {model: m}", ["train.epochs=yes"], "train.epochs: should be a number"),
        ("target: {model: m}", ["target.layers=3"], "target.layers: should be a list"),
        ("target: {model: m}", ["server.engine=sglang"], "'vllm' or 'transformers'"),
        ("target: {model: m}", ["handoff.quota=lots"], "handoff.quota"),
        ("target: {model: m}", ["train.gpus=[1,1]"], "train.gpus: should name some GPUs, each once"),
        ("target: {model: m}", ["bench.extra_args=[--api-key=hush]"], "is a secret"),
    ],
)
def test_a_bad_config_names_its_cause(tmp_path, text, overrides, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load(tmp_path, text, *overrides)


@pytest.mark.parametrize(
    "override",
    ["server.env={HF_TOKEN: hush}", "server.extra_args=[--api-key=hush]", "server.extra_args=[--hf-token, hush]"],
)
def test_secrets_are_refused_and_not_echoed(tmp_path, override):
    with pytest.raises(BadInput, match="is a secret") as caught:
        load(tmp_path, "target: {model: m}", override)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"target": {"layers": [1, 6]}}, "from 0 to 5"),
        ({"target": {"layers": [1, 1]}}, "name each once"),
        ({"drafter": {"windows": [8]}}, "one for each of 2 layers"),
        ({"drafter": {"heads": 3, "kv_heads": 2}}, "must be a multiple"),
        ({"drafter": {"mask_token_id": 512}}, "at most 511"),
        ({"data": {"max_tokens": 2048}}, "context allows at most 2047"),
        ({"handoff": {"quota": "1KiB"}}, "data.max_tokens (256) alone needs"),
        ({"handoff": {"quota": "900PiB"}}, "but the file system of"),
        ({"train": {"step": "tuned"}}, "needs a GPU"),
        ({"train": {"fp8": True}}, "train.fp8 is part of the tuned step"),
        ({"run": {"device": "cuda"}, "train": {"fp8": True}, "drafter": {"vocab_size": 300}}, "vocab_size is 300"),
    ],
)
def test_a_config_that_does_not_suit_the_target_or_machine(tmp_path, dense, sections, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        preflight.check_trainer(small_job(tmp_path, dense, **sections))


def test_a_resolved_config_has_nothing_left_to_choose(tmp_path, dense):
    job = resolve(parse_config({"target": {"model": str(dense)}, "run": {"dir": tmp_path}}), Placement((), ()))
    unset = {key for key, value in job.settings.flat().items() if value is None}
    assert unset == {
        "server.gpu_memory_utilization",
        *(
            "target.chat_template",
            "target.template_text",
            "target.revision",
            "server.text_sequences",
        ),
        *("drafter.init", "data.max_samples", "data.thinking", "server.gpus", "handoff.offline"),
        *("train.gpus", "train.max_steps", "train.upgrade_lr", "monitor.wandb"),
        *("server.tool_call_parser", "server.reasoning_parser"),
    }
    job.folder.write_config(job.settings, job.chosen)
    assert resolve(load_config(job.folder.config), Placement((), ())).settings.flat() == job.settings.flat()


@pytest.mark.parametrize("name", ["qwen3.6-27b", "qwen3.6-27b-test"])
def test_the_reference_configs_describe_the_upgraded_drafter_on_eight_gpus(tmp_path, monkeypatch, name):
    targets.save_reference_config(tmp_path)
    monkeypatch.setattr(machine, "visible_gpus", lambda: EIGHT_GPUS)
    config = load_config(ROOT / "configs" / f"{name}.yaml", [f"target.model={tmp_path}", "drafter.init=null"])
    placement = Placement.of(config, together=True)
    job = resolve(config, placement)
    spec = job.spec
    assert placement == Placement(server=EIGHT_GPUS[:2], trainer=EIGHT_GPUS[2:])
    assert (spec.heads, spec.kv_heads, spec.head_dim, spec.rope_theta) == (32, 8, 128, 1e7)
    assert (spec.architecture.name, round(spec.parameters / 1e9, 2)) == ("dflash2", 1.92)
    assert (job.train.step, job.bytes_per_token) == ("tuned", 61_440 + 8)


def test_vllm_leaves_room_on_a_lone_gpu(tmp_path, monkeypatch, dense):
    monkeypatch.setattr(machine, "visible_gpus", lambda: ("3",))
    config = parse_config(small_config(tmp_path, dense, run={"device": "cuda"}, server={"engine": "vllm"}))
    together, alone = (resolve(config, Placement.of(config, flag)) for flag in (True, False))
    assert (together.server.gpu_memory_utilization, alone.server.gpu_memory_utilization) == (0.4, None)


def test_the_node_s_settings_stand_between_the_config_and_the_command_line(tmp_path, monkeypatch, dense):
    monkeypatch.setattr(machine, "visible_gpus", lambda: EIGHT_GPUS)
    variables = {"SERVER_GPUS": "7", "TRAINER_GPUS": "1, 2,3", "RUNS_DIR": tmp_path / "r", "DATA_DIR": tmp_path / "d"}
    for name, value in variables.items():
        monkeypatch.setenv(f"DRAFTLINE_{name}", str(value))
    small = [f"target.model={dense}", "drafter.mask_token_id=3", "data.max_tokens=64", "target.layers=[1]"]
    small += ["data.files=[data/train.jsonl]", "drafter.init=null"]

    def sizes(*overrides):
        config = load_for_node(ROOT / "configs/qwen3.6-27b.yaml", [*small, *overrides])
        job = resolve(config, placement := Placement.of(config, together=True))
        assert placement == Placement(("7",), ("1", "2", "3"))
        assert (job.run.dir, job.data.files[0].path) == (tmp_path / "r/qwen3.6-27b", f"{tmp_path}/d/train.jsonl")
        return job.server.tensor_parallel, job.train.workers

    assert (sizes(), sizes("train.workers=2")) == ((1, 3), (1, 2))
    monkeypatch.setenv("DRAFTLINE_SERVER_GPUS", "0-1")
    with pytest.raises(BadInput, match="SERVER_GPUS is `0-1`"):
        sizes()


def test_more_workers_than_gpus_are_refused(tmp_path, monkeypatch, dense):
    monkeypatch.setattr(machine, "visible_gpus", lambda: EIGHT_GPUS)
    config = parse_config(small_config(tmp_path, dense, run={"device": "cuda"}, train={"workers": 7}))
    with pytest.raises(BadInput, match="6 GPUs are left"):
        preflight.check_trainer_machine(config, Placement(EIGHT_GPUS[:2], EIGHT_GPUS[2:]))


def test_the_manual_has_every_key_and_the_fixed_defaults():
    rows = dict(re.findall(r"^\| `([a-z]+\.\w+)` \| (.*?) \|", (ROOT / "docs/config.md").read_text(), re.M))
    assert list(rows) == list(FIXED_DEFAULTS)
    config = parse_config({"target": {"model": "m"}})
    for key, text in rows.items():
        section, name = key.split(".")
        default = getattr(getattr(config, section), name)
        if default and key != "target.model":
            assert type(default)(yaml.safe_load(text.strip("`"))) == default, key
