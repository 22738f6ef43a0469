"""With no sampling in the config, every stage uses what vLLM will use for a plain request."""

import json
import shutil

import pytest
import torch
from fastapi.testclient import TestClient

import targets
from commands import save_manifest, serve_args, small_job, write_rows
from drafters import FULL, save_random_drafter
from draftline import api
from draftline.config import load_config
from draftline.errors import BadInput
from draftline.extraction.app import create_app
from draftline.extraction.transformers_engine import Engine
from draftline.jobs.writer import generation_settings
from draftline.regeneration.output import Output
from draftline.serving.serve_drafter import plan_serving
from draftline.system import machine
from draftline.target.config import read_target
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling, model_sampling

QWEN = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.3}
GREEDY = {"temperature": 0, "top_p": 1, "top_k": 0}
CUDA = {"device": "cuda"}


def with_generation_config(model, folder, values):
    copy = shutil.copytree(model, folder)
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | values))
    return copy


@pytest.fixture
def qwen(tmp_path, dense):
    return with_generation_config(dense, tmp_path / "qwen", QWEN)


def stated(line):
    """The sampling and the draft method of a serve line."""
    keys = ("--override-generation-config", "--speculative-config")
    sampling, speculation = (json.loads(line[line.index(key) + 1]) for key in keys)
    return sampling, speculation.get("draft_sample_method")


@pytest.mark.vllm
@pytest.mark.parametrize(
    "values",
    [
        QWEN,
        {},
        {"do_sample": False, "temperature": 0.6, "top_k": 50, "min_p": 0.1},
        {"temperature": 0, "top_p": None},
        None,
    ],
)
def test_the_model_s_sampling_is_read_as_vllm_reads_it(tmp_path, dense, values):
    from vllm.config import ModelConfig

    model = with_generation_config(dense, tmp_path / "model", values or {})
    if values is None:
        (model / "generation_config.json").unlink()
        targets.edit_config(model, temperature=0.5, top_k=50)
    expected = {"temperature": 1} | ModelConfig(str(model)).get_diff_sampling_param()
    assert model_sampling(str(model)) == Sampling(**expected)


@pytest.mark.parametrize("values", [{"temperature": "warm"}, {"top_p": 0}])
def test_a_generation_config_that_vllm_cannot_use_is_named(tmp_path, dense, values):
    with pytest.raises(BadInput, match=r"The generation_config\.json of"):
        small_job(tmp_path, with_generation_config(dense, tmp_path / "model", values))


@pytest.mark.parametrize(
    ("device", "data", "sampling", "loss", "method"),
    [
        ("cuda", {}, {"temperature": 0.7, "top_p": 0.8, "top_k": 20}, "kl", "probabilistic"),
        ("cuda", {"temperature": 1, "top_k": 0}, {"temperature": 1, "top_p": 0.8, "top_k": 0}, "kl", "probabilistic"),
        ("cuda", {"temperature": 0}, GREEDY, "kl", None),
        ("cpu", {}, GREEDY, "ce", None),
        ("cpu", {"temperature": 1}, {"temperature": 1, "top_p": 0.8, "top_k": 20}, "kl", None),
    ],
)
def test_the_line_states_what_is_trained_and_scored(tmp_path, qwen, device, data, sampling, loss, method):
    job, sampling = small_job(tmp_path, qwen, run={"device": device}, data=data), sampling | {"repetition_penalty": 1.3}
    assert stated(serve_args(job)) == (sampling, method)
    assert (job.serving.sampling, job.train.loss) == (Sampling(**sampling), loss)
    assert job.serving.draft_temperature == (sampling["temperature"] if method else 0)
    assert job.bench.temperature == (sampling["temperature"] if device == "cuda" else 0)


def test_a_model_that_states_no_temperature_is_sampled_at_1(tmp_path, dense):
    assert small_job(tmp_path, dense, run=CUDA).serving.sampling == Sampling(1)


def test_a_run_keeps_its_sampling_when_the_model_s_file_changes(tmp_path, qwen):
    save_manifest(began := small_job(tmp_path, qwen, run=CUDA))
    (qwen / "generation_config.json").write_text('{"temperature": 0}')
    resumed = small_job(tmp_path, qwen, run=CUDA)
    assert (resumed.serving, resumed.train.loss) == (began.serving, "kl")


@pytest.mark.vllm
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_server_on_a_cpu_is_greedy_whatever_the_run_was_trained_for(tmp_path, hybrid, device):
    job = small_job(tmp_path, hybrid, run={"device": device}, data={"temperature": 0.7})
    drafter = save_random_drafter(job.folder.drafter, job.target, layers=(FULL, FULL))
    job.folder.write_config(job.settings, job.chosen)
    on_cpu = ["run.device=cpu", "train.step=plain", "train.cuda_graphs=false", f"bench.drafters={drafter}"]
    setup, advice = plan_serving(load_config(job.folder.config, on_cpu))
    line = setup.arguments(advice.arm)
    assert stated(line) == (GREEDY, None)
    assert "--dtype=bfloat16" in line
    assert setup.job.bench.temperature == 0


def test_evaluate_follows_the_target_if_the_drafter_records_nothing(tmp_path, qwen, monkeypatch):
    drafter = save_random_drafter(tmp_path / "drafter", read_target(str(qwen)))

    def sampling(**options):
        (result,) = api.evaluate(drafter, qwen, "sample:code", api.Options(4, 1, **options))
        return result.temperature, result.top_p, result.top_k, result.extra_sampling

    monkeypatch.setattr(machine, "visible_gpus", lambda: ("0",))
    assert sampling() == (0.7, 0.8, 20, {"repetition_penalty": 1.3})
    assert sampling(tree_nodes=2, decode=True)[0] == 0
    assert sampling(top_k=5)[:3] == (0.7, 0.8, 5)
    monkeypatch.setattr(machine, "visible_gpus", tuple)
    assert sampling() == (0, 1, 0, {"repetition_penalty": 1.3})


def test_a_penalty_is_applied_in_decoding_in_trees_and_by_the_server(tmp_path, qwen):
    job, prompts = small_job(tmp_path, qwen), [[5, 6, 7, 8, 9, 10], [11, 12]]
    model = TargetModel(job.target, torch.device("cpu"), torch.float32)
    expected = [
        model.model.generate(torch.tensor([p]), max_new_tokens=30, do_sample=False)[0, len(p) :] for p in prompts
    ]
    texts = model.generate(prompts, [30, 30], job.serving.sampling)
    assert [tokens.tolist() for tokens in expected] == texts != model.generate(prompts, [30, 30], Sampling())

    drafter = save_random_drafter(tmp_path / "drafter", job.target)
    (result,) = api.evaluate(drafter, qwen, "sample:code", api.Options(16, 2, 0, tree_nodes=4, decode=True))
    assert result.tree.exact_responses == 2

    body = {"prompt": prompts[0], "max_tokens": 30} | job.serving.sampling._asdict()
    reply = TestClient(create_app(Engine(job))).post("/v1/completions", json=body)
    assert reply.json()["choices"][0]["token_ids"] == texts[0]


def test_rows_of_another_sampling_are_not_reused(tmp_path, qwen):
    penalized = generation_settings(small_job(tmp_path, qwen))
    sampled = generation_settings(small_job(tmp_path, qwen, run=CUDA))
    (qwen / "generation_config.json").write_text('{"eos_token_id": 2}')
    plain = generation_settings(small_job(tmp_path, qwen))
    for number, (began, now) in enumerate([(penalized, plain), (plain, penalized), (penalized, sampled)]):
        with Output.open(out := tmp_path / f"{number}.jsonl", began, str(qwen)):
            write_rows(out, [{"prompt": "a"}])
        with pytest.raises(BadInput, match="was begun with another value"), Output.open(out, now, str(qwen)):
            pass
