"""Real trainers under DeepSpeed, fed by one real server."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from commands import (
    draftline,
    read_metrics,
    read_status,
    started,
    wait_until,
    write_config,
)
from draftline.config import load_config
from draftline.data.prepare import prepare_corpus
from draftline.drafter.model import Drafter
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.evaluation.verdict import Verdict
from draftline.hidden_states.client import Client
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.runs.checkpoints import best_of
from draftline.runs.folder import RunFolder
from draftline.system.machine import free_port
from draftline.target.model import TargetModel
from draftline.target.shared import load_shared
from draftline.train.loop import learning_rate
from draftline.train.plan import DataPlan

pytestmark = pytest.mark.slow

# Steps hold one document or two, a document's anchors fill several packs, and the quota holds half the data.
SETTINGS = {
    "drafter": {"windows": [16, None]},
    "handoff": {"quota": "3MiB"},
    "train": {"batch_tokens": 330, "window_tokens": 300, "pack_anchors": 8, "clip_norm": 0.5, "validate_every": 8},
}


@pytest.fixture(scope="module")
def config(tmp_path_factory, dense):
    folder, port = tmp_path_factory.mktemp("training"), free_port()
    config = write_config(folder, dense, server={"port": port}, **SETTINGS)
    with started("serve", config, log=folder / "server.log") as server:
        wait_until(Client(f"http://127.0.0.1:{port}", 5).is_ready, server, folder / "server.log")
        yield config


@pytest.fixture(scope="module")
def job(config):
    return resolve(load_config(config), Placement((), ()))


@pytest.fixture(scope="module")
def plan(job):
    return DataPlan(job, prepare_corpus(job, None, lambda _: None)[0])


@pytest.fixture(scope="module")
def one_worker(config, job):
    draftline("train", config, "train.checkpoint_every=5", "train.keep_checkpoints=99")
    return job.folder.path


def weights(run):
    return load_file(run / "drafter" / "model.safetensors")


def assert_same_run(run, losses, norms, final_weights):
    lines = read_metrics(run)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
    # AdamW hides a gradient that is wrong by a factor. Its norm does not.
    assert [line["gradient_norm"] for line in lines] == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(weights(run), final_weights, rtol=0, atol=1e-4)


def assert_like(run, other):
    lines = read_metrics(other)
    assert_same_run(run, [line["loss"] for line in lines], [line["gradient_norm"] for line in lines], weights(other))


def test_a_run_equals_a_plain_torch_loop(job, plan, one_worker):
    cpu, train, spec = torch.device("cpu"), job.train, job.spec
    model = TargetModel(job.target, cpu, torch.float32)
    torch.manual_seed(0)
    step = Step(Drafter(spec), load_shared(job.target, cpu, torch.float32), Objective())
    adamw = torch.optim.AdamW(step.parameters(), betas=(0.9, 0.95), weight_decay=train.weight_decay)
    losses, norms = [], []
    for number in range(1, plan.steps + 1):
        examples = []
        for task in plan.training_tasks(number):
            ids, mask = task.document.input_ids, task.document.loss_mask
            examples.append(Example(ids, mask, model.states([ids.tolist()], job.served_layers)[0], task.anchors))
        pack = Packer(spec, 10**6, 10**6).pack(examples)
        loss = step(pack).loss / pack.labelled.sum()
        adamw.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(step.parameters(), train.clip_norm).item())
        adamw.param_groups[0]["lr"] = learning_rate(train, number, plan.steps)
        adamw.step()
    assert max(norms) > train.clip_norm
    assert_same_run(one_worker, losses, norms, step.drafter.state_dict())


def test_the_folder_tells_the_story(job, plan, one_worker):
    status, lines = read_status(one_worker), read_metrics(one_worker)
    assert (status["state"], status["step"], status["error"]) == ("DONE", plan.steps, None)
    assert [line["step"] for line in lines] == list(range(1, plan.steps + 1))
    assert lines[-1]["target_tokens"] == plan.corpus.lengths[plan.split.training].sum()
    assert sum(line["tokens"] for line in lines) == 2 * lines[-1]["target_tokens"]
    validations = read_metrics(one_worker, "acceptance_length")
    assert [line["step"] for line in validations] == [*range(0, plan.steps, 8), plan.steps]
    assert not any("loss" in line for line in validations)
    verdict = Verdict.read(one_worker / "verdict.json")
    assert (verdict.is_paired, verdict.by_context) == (False, {512: verdict.held_out})
    assert plan.corpus.lengths.sum() * job.bytes_per_token > job.handoff.quota
    assert not list(job.handoff.dir.iterdir())
    assert len({path.stat().st_mode for path in (one_worker / "drafter").iterdir()}) == 1


def test_two_workers_equal_one_also_when_one_gets_no_document(tmp_path, config, plan, one_worker):
    assert {1, 2} <= {len(plan.training_tasks(step)) for step in range(1, plan.steps + 1)}
    draftline("train", config, f"run.dir={tmp_path}", "train.workers=2", "train.checkpoint_every=5")
    assert_like(tmp_path, one_worker)
    ours, theirs = (read_metrics(run, "validation_loss")[-1] for run in (tmp_path, one_worker))
    assert ours == {key: None if value is None else pytest.approx(value, rel=1e-3) for key, value in theirs.items()}
    scores = {line["step"]: line["acceptance_length"] for line in read_metrics(tmp_path, "acceptance_length")[1:]}
    *best, _, _ = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("checkpoints/*/manifest.json")))
    assert len(best) <= 1
    assert best_of(RunFolder(tmp_path).checkpoints()).acceptance_length == max(scores.values())


def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, config, plan, one_worker):
    run, log = tmp_path / "run", tmp_path / "log"
    with started("train", config, f"run.dir={run}", log=log) as trainer:
        wait_until(lambda: read_status(run).get("step"), trainer, log)
        trainer.send_signal(signal.SIGTERM)
        assert trainer.wait(60) == 75
    status = read_status(run)
    assert status["state"] == "STOPPED"
    assert 0 < status["step"] < plan.steps
    assert f"Resuming after step {status['step']}" in draftline("train", config, f"run.dir={run}").stdout
    torch.testing.assert_close(weights(run), weights(one_worker), rtol=0, atol=0)


def test_a_damaged_checkpoint_falls_back_and_one_worker_s_resumes_on_two(tmp_path, config, one_worker):
    run = shutil.copytree(one_worker, tmp_path / "run")
    _, second, *later = sorted((run / "checkpoints").iterdir())
    for folder in (*later, run / "drafter"):
        shutil.rmtree(folder)
    with (second / "part-0.safetensors").open("r+b") as part:
        part.seek(100_000)
        part.write(b"rot")
    said = draftline("train", config, f"run.dir={run}", "train.workers=2").stdout
    assert all(words in said for words in (f"WARNING: {second} is damaged", "Resuming after step 5"))
    assert_like(run, one_worker)


def test_other_settings_or_data_are_refused_and_the_results_stay(tmp_path, config, one_worker):
    run = shutil.copytree(one_worker, tmp_path / "run")
    assert (
        "train.lr was 0.001 and is 0.5" in draftline("train", config, f"run.dir={run}", "train.lr=0.5", status=2).stderr
    )
    refused = draftline(
        "train", config, f"run.dir={run}", "data.files=[sample:instructions]", "handoff.quota=1GiB", status=2
    )
    assert "data is not the same" in refused.stderr
    assert_like(run, one_worker)


def test_a_diverging_run_fails_and_saves_nothing(tmp_path, config):
    failed = draftline("train", config, f"run.dir={tmp_path}", "train.lr=1e30", "train.checkpoint_every=1", status=1)
    assert "is not finite at step" in failed.stderr
    assert read_status(tmp_path)["state"] == "FAILED"
    assert not (tmp_path / "drafter").exists()
    assert not RunFolder(tmp_path).checkpoints()
