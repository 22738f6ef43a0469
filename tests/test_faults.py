"""Each fault of docs/faults.md, against real trainers and a real server."""

import json
import signal
import time
from itertools import cycle

import pytest

import saboteur
from commands import (
    assert_same_bits,
    child_of,
    draftline,
    read_metrics,
    read_status,
    small_disk,
    small_job,
    started,
    wait_until,
    write_config,
)
from draftline.data.corpus import MAIN
from draftline.data.prepare import prepare_corpus
from draftline.runs.checkpoints import Manifest, damage
from draftline.runs.folder import RunFolder
from draftline.system.machine import free_port
from draftline.train.plan import DataPlan
from saboteur import Saboteur, refuse, serving

pytestmark = pytest.mark.slow

SETTINGS = {
    "data": {"max_samples": 30},
    "handoff": {"quota": "8MiB", "requests": 2, "timeout_seconds": 4},
    "train": {"window_tokens": 300, "workers": 2},
}


class Rig:
    def __init__(self, folder, dense):
        self.port, self.config = free_port(), write_config(folder, dense, **SETTINGS)
        job = small_job(folder, dense, **SETTINGS)
        self.plan, self.volume = DataPlan(job, prepare_corpus(job, None, lambda _: None)[0]), job.handoff.dir
        self.documents = [
            request.input_ids for request in self.plan.state_requests(0) if not request.key.startswith("held")
        ]

    def command(self, run, server, *overrides):
        url = server.url if server else f"http://127.0.0.1:{self.port}"
        return ["train", self.config, f"run.dir={run}", f"server.urls={url}", *overrides]

    def train(self, run, choose, *overrides, status=0):
        with Saboteur(self.port, choose) as server:
            return draftline(*self.command(run, server, *overrides), status=status)


@pytest.fixture(scope="module")
def rig(tmp_path_factory, dense):
    rig = Rig(folder := tmp_path_factory.mktemp("faults"), dense)
    with serving(rig.config, rig.port, folder / "server.log"):
        yield rig


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, rig):
    draftline(*rig.command(run := tmp_path_factory.mktemp("undisturbed"), None))
    return run


def assert_saved_at_its_last_step(run):
    status = read_status(run)
    assert (status["state"], status["step"] > 0) == ("FAILED", True)
    assert damage(RunFolder(run).checkpoint(status["step"])) is None


def fill(folder):
    with pytest.raises(OSError, match="No space"), (folder / "ballast").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(2**16))


def test_faults_that_pass_heal_and_change_no_bit(tmp_path, rig, undisturbed):
    faults = [
        *(refuse(429), refuse(500), saboteur.missing, saboteur.cut_short),
        *(saboteur.nan, saboteur.blank, saboteur.crash, saboteur.stall(4.5)),
    ]
    due = {tuple(ids): fault for ids, fault in zip(rig.documents[1:17:2], faults, strict=True)}
    left_behind = []

    def choose(_, prompt):
        if prompt == rig.documents[-1]:
            left_behind.extend(rig.volume.glob("cmpl-orphan*"))
        if prompt == rig.documents[0]:
            (rig.volume / "cmpl-orphan.safetensors").write_bytes(bytes(1000))
        return due.pop(tuple(prompt), None)

    said = rig.train(tmp_path, choose).stdout
    assert (due, left_behind) == ({}, [])
    for words in ("answered 500", "gave no answer in 4 s", "has passed the probe"):
        assert words in said
    assert_same_bits(tmp_path, undisturbed)
    assert not list(rig.volume.iterdir())


def test_a_bad_document_and_a_bad_step_are_skipped_by_all_and_counted(tmp_path, monkeypatch, rig, undisturbed):
    saboteur.spoil_steps(tmp_path, monkeypatch, rank=1, passes=(8, 11))
    tries = []

    def choose(_, prompt):
        return (tries.append(prompt) or saboteur.nan) if prompt == rig.documents[3] else None

    said = rig.train(tmp_path, choose, "handoff.retries=2").stdout
    lines = read_metrics(tmp_path)
    spoilt = [line["step"] for line in lines if line["loss"] is None]
    assert (len(tries), sum(line["skipped_documents"] for line in lines)) == (3, rig.plan.passes)
    assert len(spoilt) == 2
    assert all(words in said for words in ("1 documents and 2 steps were skipped", f"Skipping step {spoilt[0]}:"))
    assert Manifest.read(RunFolder(tmp_path).checkpoints()[-1]).skipped_steps == len(spoilt)
    ours, theirs = (read_metrics(run, "validation_loss")[-1]["validation_loss"] for run in (tmp_path, undisturbed))
    assert ours == pytest.approx(theirs, rel=0.05)


def test_too_many_skips_end_the_run_with_a_checkpoint(tmp_path, rig):
    faults = cycle([saboteur.missing, refuse(500)])
    choose = lambda _, prompt: next(faults) if prompt in rig.documents[10:] else None  # noqa: E731
    failed = rig.train(tmp_path, choose, "handoff.max_skipped=1", "handoff.retries=1", "train.workers=1", status=1)
    assert "More than handoff.max_skipped (1) documents failed" in failed.stderr
    assert_saved_at_its_last_step(tmp_path)


def test_a_server_that_stays_away_ends_the_run_with_a_checkpoint_that_resumes_exactly(tmp_path, rig, undisturbed):
    def choose(_, prompt):
        server.healthy = server.healthy and prompt != rig.documents[15]
        return None if server.healthy else saboteur.crash

    with Saboteur(rig.port, choose) as server:
        failed = draftline(*rig.command(tmp_path, server, "handoff.recovery_seconds=2"), status=1)
    assert "has not recovered in" in failed.stderr
    assert_saved_at_its_last_step(tmp_path)
    assert read_status(tmp_path)["skipped_documents"] == 0
    with Saboteur(rig.port) as absent:  # and a start goes on without one of its servers
        absent.healthy = False
        urls = f"server.urls=[{absent.url},http://127.0.0.1:{rig.port}]"
        assert "starts without it" in draftline(*rig.command(tmp_path, None, urls, "handoff.recovery_seconds=1")).stdout
    assert_same_bits(tmp_path, undisturbed)


def test_a_server_that_comes_back_with_wrong_states_is_not_trained_on(tmp_path, rig):
    restarted = []

    def choose(_, prompt):
        if restarted:
            return saboteur.spoil_states(lambda states: states.flip(1))
        return (restarted.append(True) or saboteur.crash) if prompt == rig.documents[15] else None

    failed = rig.train(tmp_path, choose, "handoff.requests=1", "train.workers=1", status=1)
    assert "the layers are reordered" in failed.stderr
    assert_saved_at_its_last_step(tmp_path)
    assert read_status(tmp_path)["step"] < rig.plan.schedule.first_step[15]


def test_a_worker_that_hangs_is_ended_by_the_watchdog_with_the_stacks(tmp_path, rig):
    run, log = tmp_path / "run", tmp_path / "log"
    overrides = ("train.epochs=500", "train.stall_seconds=4", "train.checkpoint_minutes=0.005")
    with started(*rig.command(run, None, *overrides), log=log) as trainer:
        wait_until(
            lambda: read_status(run).get("checkpoint_step") and read_status(run)["activity"] == "training", trainer, log
        )
        victim = child_of(trainer, "worker-1")
        while victim.send_signal(signal.SIGSTOP) or time.sleep(0.5) or "saving" in read_status(run)["activity"]:
            victim.send_signal(signal.SIGCONT)  # a checkpoint is given far longer
            time.sleep(0.03)
        assert trainer.wait(60) == 1
    assert not victim.is_running()
    assert all(words in read_status(run)["error"] for words in ("made no progress", "Worker 1 does not even answer"))
    assert "train/loop.py" in (run / "logs/stacks-0.log").read_text()
    assert damage(RunFolder(run).checkpoints()[-1]) is None


def test_a_full_checkpoint_disk_ends_the_run_and_the_earlier_checkpoints_stay(tmp_path, rig):
    with small_disk(tmp_path / "run", "9m") as run:  # for two checkpoints, and not three
        failed = draftline(*rig.command(run, None, "train.checkpoint_every=3"), status=1)
        assert "A disk or the shared volume is full" in failed.stderr
        assert "Can't write a checkpoint" in read_status(run)["error"]
        kept = sorted((run / "checkpoints").iterdir())
        assert kept == RunFolder(run).checkpoints() != []
        assert not any(map(damage, kept))


def test_a_run_s_disk_that_fills_between_checkpoints_is_named_as_the_cause(tmp_path, rig):
    log = tmp_path / "log"
    with (
        small_disk(tmp_path / "run", "9m") as run,
        started(*rig.command(run, None, "train.epochs=500", "train.workers=1"), log=log) as trainer,
    ):
        wait_until(lambda: read_status(run).get("step"), trainer, log)
        wait_until(lambda: fill(run) or trainer.poll() is not None, trainer, log, seconds=60)
        status = RunFolder(run).observe()
    assert (trainer.wait(), status.state, status.step > 0) == (1, "FAILED", True)
    assert status.error.startswith("A disk or the shared volume is full")
    assert "A disk or the shared volume is full" in log.read_text()


def test_a_full_volume_heals_when_it_is_freed_and_else_ends_the_run_with_a_checkpoint(tmp_path, rig):
    log, run = tmp_path / "log", tmp_path / "run"
    overrides = ("train.epochs=500", "train.workers=1", "handoff.recovery_seconds=3", "handoff.retries=99")

    def squeeze_until(condition):
        wait_until(lambda: fill(volume) or condition(), trainer, log, seconds=60)

    with (
        small_disk(rig.volume, "9m") as volume,
        started(*rig.command(run, None, *overrides), log=log) as trainer,
    ):
        wait_until(lambda: read_status(run).get("step"), trainer, log)
        squeeze_until(lambda: "until it passes the probe" in log.read_text())
        (volume / "ballast").unlink()
        reached = read_status(run)["step"]
        wait_until(lambda: read_status(run)["step"] > reached + 30, trainer, log)
        squeeze_until(lambda: trainer.poll() is not None)
        assert [path.name for path in volume.iterdir()] == ["ballast"]
    assert "A disk or the shared volume is full" in read_status(run)["error"]
    assert_saved_at_its_last_step(run)


def test_regenerating_sits_out_failed_requests(rig):
    prompts = []

    def choose(_, prompt):
        if len(prompt) == 1:  # the probe
            return saboteur.stall(0)
        prompts.append(prompt)
        return {2: refuse(500), 3: saboteur.crash}.get(len(prompts), saboteur.stall(0))

    with Saboteur(rig.port, choose) as server:
        overrides = ("data.regenerate=true", "data.max_samples=4", "data.max_new_tokens=5", f"server.urls={server.url}")
        said = draftline("prepare", rig.config, *overrides).stdout
    assert "20 of them supervised" in said
    assert server.count > len(prompts) == 6


def test_an_aborted_response_is_asked_for_again_and_is_never_stored(tmp_path, rig):
    prompts = []

    def abort(request):
        request.answer(200, {"choices": [{"finish_reason": "abort", "token_ids": [7]}]})

    def choose(_, prompt):
        """The first prompt is always aborted, and the second only once."""
        prompts.extend([prompt] * (is_new := len(prompt) > 1 and prompt not in prompts))
        return abort if prompt in prompts[: 1 + is_new] else saboteur.stall(0)

    with Saboteur(rig.port, choose) as server:
        overrides = ("data.max_samples=4", "data.max_new_tokens=5", "data.max_bad_share=0.3", f"--out={tmp_path}/out")
        draftline("regenerate", rig.config, *overrides, f"server.urls={server.url}")
    rows = [json.loads(line)["draftline"]["documents"][0] for line in (tmp_path / "out").open()]
    assert [end - start for row in rows for start, end in row["responses"]] == [5, 5, 5]
    assert (tmp_path / ".out.rejects").read_text().count("did not finish its response") == 1


def test_the_comparison_sits_out_a_bad_file_and_counts_a_bad_document(tmp_path, rig, undisturbed):
    asked = []

    def choose(_, prompt):
        """The first document fails in every try, and the second only in its first."""
        if prompt == rig.plan.probe or read_status(tmp_path)["stage"] != "compare":
            return None
        is_new = prompt not in asked
        asked.extend([prompt] * is_new)
        return saboteur.nan if prompt == asked[0] or (is_new and len(asked) == 2) else None

    overrides = (f"drafter.init={undisturbed}", "data.replay_share=0", "train.max_steps=2", "train.workers=1")
    said, run = rig.train(tmp_path, choose, *overrides).stdout, RunFolder(tmp_path)
    assert all(words in said for words in ("NaN or infinite", "has passed the probe", "Score: ", "were skipped: 1."))
    assert json.loads(run.verdict.read_text())["skipped"] == 1
    held_out = [json.loads(line)["input_ids"] for line in run.held_out.open()]
    assert held_out == [rig.plan.corpus[index].input_ids.tolist() for index in rig.plan.split.comparison[MAIN]]
    assert len(run.comparison.read()) == len(held_out) - 1
