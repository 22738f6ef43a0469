"""A config is what was asked for, and a job what was decided. A run keeps the one apart from the other."""

import json
import shlex

import numpy as np
import pytest
import yaml

import targets
from commands import draftline, read_status, save_manifest, small_config, small_job, write_config, write_rows
from drafters import save_random_drafter
from draftline import api
from draftline.config.load import load_for_node
from draftline.config.schema import FIXED_DEFAULTS
from draftline.data.conversation import Document
from draftline.data.corpus import Corpus, write_corpus
from draftline.data.signature import Signature
from draftline.drafter.architectures import ARCHITECTURES
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.jobs.resume import check_settings
from draftline.launch.admission import admit
from draftline.launch.continuation import continued_config
from draftline.launch.fitting import fit_to_data
from draftline.runs.folder import RunFolder
from draftline.serving.advice import Advice
from draftline.system import machine
from draftline.train.plan import DataPlan

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
NO_GPUS = Placement((), ())


def differences(job, other):
    ours, theirs = job.settings.flat(), other.settings.flat()
    return {key: theirs[key] for key in ours if ours[key] != theirs[key]}


def store(job):
    """Makes the folder of a run that has finished with this job."""
    job.folder.path.mkdir(parents=True, exist_ok=True)
    job.folder.write_config(job.settings, job.chosen)
    if not job.folder.drafter.exists():
        save_random_drafter(job.folder.drafter, job.target)
    return job.folder


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_learning_rate_changes_only_the_rate(tmp_path, dense, is_warm):
    drafter = {"init": str(store(small_job(tmp_path / "earlier", dense)).drafter)} if is_warm else {}
    default, given = (
        small_job(tmp_path, dense, drafter=drafter, train={"optimizer": None, "lr": lr}) for lr in (None, 7e-4)
    )
    assert default.train.optimizer == "muon"
    assert differences(default, given) == {"train.lr": 7e-4}


def test_a_job_is_frozen_and_a_related_one_is_checked(tmp_path, dense):
    job = small_job(tmp_path, dense)
    job.write(tmp_path / "job.json")
    assert Job.read(tmp_path / "job.json") == job
    with pytest.raises(ValueError, match="frozen"):
        job.train.lr = 1
    for wrong in ({"train.rl": 1}, {"train.lr": None}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            job.with_values(wrong)


def test_a_run_resumes_with_the_defaults_that_it_began_with(tmp_path, dense, monkeypatch):
    began = small_job(tmp_path, dense)
    checkpoint = save_manifest(began)
    new_defaults = {"data.max_new_tokens": 9, "data.validation_share": 0.3, "train.validate_every": 7}
    for key, value in new_defaults.items():
        monkeypatch.setitem(FIXED_DEFAULTS, key, value)
    assert differences(began, small_job(tmp_path / "new", dense)).items() >= new_defaults.items()
    check_settings(resumed := small_job(tmp_path, dense), checkpoint)
    assert differences(began, resumed) == {}


def test_a_value_that_is_no_longer_asked_for_is_a_change_and_is_refused(tmp_path, dense):
    checkpoint = save_manifest(small_job(tmp_path, dense))
    for sections, change in (
        ({"data": {"max_samples": None}}, "data.max_samples was 12 and is None"),
        ({"drafter": {"layers": 3}}, "drafter.layers was 2 and is 3"),
        ({"drafter": {"architecture": "dspark"}}, "drafter.architecture was dflash and is dspark"),
    ):
        with pytest.raises(BadInput, match=change):
            check_settings(small_job(tmp_path, dense, **sections), checkpoint)


def test_stored_settings_open_after_a_key_has_left_the_schema(tmp_path, dense):
    folder = store(job := small_job(tmp_path, dense))
    stored = yaml.safe_load(folder.config.read_text())
    stored["train"]["a_former_key"] = 3
    folder.config.write_text(yaml.safe_dump(stored))
    assert folder.read_settings() == job.settings


@pytest.mark.parametrize("started_again", [False, True])
def test_continue_inherits_what_was_asked_for_and_nothing_that_was_chosen_for_a_machine(
    tmp_path, dense, monkeypatch, started_again
):
    sections = {"run": {"device": None}, "server": {"engine": None}, "handoff": {"dir": None, "quota": None}}
    config = write_config(tmp_path, dense, **sections, train={"passes": 3}, data={"temperature": 0.7})
    with monkeypatch.context() as on_a_node:
        on_a_node.setattr(machine, "visible_gpus", lambda: tuple("0123"))
        on_a_node.setattr(machine, "installed", lambda _: "1.0")
        on_a_node.setenv("DRAFTLINE_TRAINER_GPUS", "1,2,3")
        earlier, _ = admit(load_for_node(config, []), "own")
        if started_again:
            earlier, _ = admit(load_for_node(store(earlier).config, []), "own")
    assert (earlier.train.workers, earlier.server.engine, earlier.bench.temperature) == (3, "vllm", 0.7)

    more = continued_config(store(earlier).path, tmp_path / "more", None, ["data.temperature=0.2"])
    job = resolve(more, NO_GPUS)
    assert (job.run.device, job.train.workers, job.train.gpus, job.train.step) == ("cpu", 1, None, "plain")
    assert (job.server.engine, job.server.dtype, more.server.port) == ("transformers", "float32", None)
    assert job.handoff.dir != earlier.handoff.dir
    assert (job.data.temperature, job.train.passes, job.data.files) == (0.2, 3, earlier.data.files)
    assert job.bench.temperature == 0  # vLLM's CPU build only speculates greedily.


def test_continue_inherits_a_machine_s_value_that_was_asked_for_at_any_start(tmp_path, dense):
    folder = store(small_job(tmp_path, dense, train={"workers": 2}))
    store(resolve(load_for_node(folder.config, ["server.dtype=bfloat16"]), NO_GPUS))
    more = continued_config(folder.path, tmp_path / "more", None, [])
    assert (more.train.workers, more.server.dtype) == (2, "bfloat16")


def test_the_api_takes_a_config_as_a_dict(tmp_path, dense):
    values = small_config(tmp_path, dense)
    assert api.load_config(values, {"train.passes": 5}).given() == api.parse_config(values).given() | {
        "train.passes": 5
    }
    assert values == small_config(tmp_path, dense)
    for wrong, message in (({"target": {"modle": "m"}}, "Did you mean target.model"), (7, "A config should be")):
        with pytest.raises(api.BadInput, match=message):
            api.run(wrong)


@pytest.mark.slow
def test_a_job_of_thousands_of_files_runs_from_a_dict(tmp_path, dense):
    (folder := tmp_path / ("a-long-name-" * 8)).mkdir()
    files = [
        str(write_rows(folder / f"{n}.jsonl", [{"prompt": f"Spell {n}.", "response": "No."}])) for n in range(2500)
    ]
    assert len(json.dumps(files)) > 2**17  # Linux allows this many bytes in one argument.
    done = api.run(small_config(tmp_path, dense, data={"files": files, "max_samples": None}, train={"max_steps": 2}))
    assert (done.state, done.step) == ("DONE", 2)
    assert len(Job.read(tmp_path / "run/job.json").data.files) == 2500


@pytest.mark.slow
def test_a_run_keeps_its_chat_template_when_the_file_is_edited_or_gone(tmp_path, dense):
    (file := tmp_path / "chat.jinja").write_text(TEMPLATE)
    config, run = write_config(tmp_path, dense, target={"chat_template": str(file)}), RunFolder(tmp_path / "run")
    draftline("run", config, "train.max_steps=2")
    assert f"--chat-template {file}" in str(Advice.read(run).line)
    file.write_text("Edited. " + TEMPLATE)
    said = draftline("run", config, "train.max_steps=4").stdout
    assert f"{file} has changed, and the run keeps the template" in said
    assert f"--chat-template {shlex.quote(TEMPLATE)}" in str(Advice.read(run).line)
    assert read_status(run.path)["step"] == 4
    api.export(run.path, edited := tmp_path / "edited")
    file.unlink()
    api.export(run.path, gone := tmp_path / "gone")
    assert [(out / "chat_template.jinja").read_text() for out in (edited, gone)] == [TEMPLATE] * 2
    for drafter in (run.drafter, edited, gone):
        assert json.loads((drafter / "config.json").read_text())["draftline_serving"]["chat_template"] == TEMPLATE


@pytest.mark.parametrize(
    ("device", "drafter", "start", "architecture"),
    [
        ("cpu", {}, None, "dflash"),
        ("cuda", {}, None, "dflash2"),
        ("cuda", {"vocab_size": 256}, None, "dspark"),
        ("cpu", {}, "dflash", "dflash"),
        ("cuda", {}, "dflash", "dflash2"),
        ("cuda", {}, "dspark", "dspark"),
        ("cuda", {"architecture": "dflash"}, "dflash", "dflash"),
    ],
)
def test_the_default_architecture_is_the_best_that_the_device_serves(
    tmp_path, dense, device, drafter, start, architecture
):
    if start:
        target = small_job(tmp_path, dense).target
        drafter = drafter | {
            "init": save_random_drafter(tmp_path / "init", target, architecture=ARCHITECTURES[start]())
        }
    job = small_job(tmp_path, dense, run={"device": device}, drafter=drafter)
    assert job.drafter.architecture == architecture
    assert (job.train.upgrade_lr is not None) == (start not in (None, architecture))


def test_continue_upgrades_a_dflash_drafter_unless_that_architecture_was_asked_for(tmp_path, dense):
    for asked, architecture in ((None, "dflash2"), ("dflash", "dflash")):
        earlier = store(small_job(tmp_path / architecture, dense, drafter={"architecture": asked}))
        more = continued_config(earlier.path, tmp_path / "more", None, ["run.device=cuda"])
        assert resolve(more, NO_GPUS).drafter.architecture == architecture


def corpus_of(folder, documents, length):
    rng = np.random.default_rng(0)
    document, groups = (
        Document(np.full(length, 5), np.arange(length) > 0),
        rng.integers(2**64, size=documents, dtype="u8"),
    )
    write_corpus(folder / "documents.arrow", [[(document, Signature(int(group))) for group in groups]])
    return Corpus(folder)


@pytest.mark.parametrize(("quota", "length"), [("2MiB", 12), ("8MiB", 12), ("8MiB", 250), ("64MiB", 250)])
def test_the_default_window_and_validation_fit_a_small_quota_together(tmp_path, dense, quota, length):
    job, corpus = small_job(tmp_path, dense, handoff={"quota": quota}), corpus_of(tmp_path, 6000, length)
    with pytest.raises(BadInput, match="this run must hold"):
        DataPlan(job, corpus).check_quota()
    (plan := fit_to_data(job, corpus)).check_quota()
    assert sum(plan.bytes_needed()) > 0.8 * job.handoff.quota
    save_manifest(plan.job)
    resumed = fit_to_data(small_job(tmp_path, dense, handoff={"quota": "1GiB"}), corpus).job
    assert differences(plan.job, resumed) == {"handoff.quota": 2**30}


@pytest.mark.parametrize(
    ("train", "documents", "tokens"),
    [
        ({}, 100, 8192),
        ({}, 12_000, 12_000),
        ({"passes": 60}, 12_000, 32_768),
        ({"workers": 2}, 100, 16_384),
        ({"batch_tokens": 30_000}, 100, 30_000),
    ],
)
def test_small_data_gets_small_steps_on_a_gpu(tmp_path, dense, train, documents, tokens):
    train = {"batch_tokens": None, "passes": 6} | train
    job = small_job(tmp_path, dense, run={"device": "cuda"}, handoff={"quota": "1GiB"}, train=train)
    assert fit_to_data(job, corpus_of(tmp_path, documents, 250)).job.train.batch_tokens == tokens


def test_only_a_small_drafter_gets_large_packs(tmp_path, dense):
    reference = targets.save_reference_config(tmp_path / "reference")
    for model, pack in ((dense, (12_288, 1024, True)), (reference, (8192, 512, False))):
        train = small_job(tmp_path, model, run={"device": "cuda"}, drafter={"layers": 5, "block_size": 16}).train
        assert (train.pack_tokens, train.pack_anchors, train.cuda_graphs) == pack


def test_what_the_user_asked_for_is_not_made_smaller_to_fit(tmp_path, dense):
    sections = {"handoff": {"quota": "8MiB"}, "train": {"window_tokens": 4000}, "data": {"validation_tokens": 60000}}
    plan = fit_to_data(job := small_job(tmp_path, dense, **sections), corpus_of(tmp_path, 6000, 250))
    assert plan.job == job
    with pytest.raises(BadInput, match="Raise the quota"):
        plan.check_quota()
