"""However a run is ended, its processes end too, its states go, and nothing else is touched."""

import json
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from commands import (
    DRAFTLINE,
    background,
    child_of,
    draftline,
    read_status,
    small_job,
    started,
    wait_until,
    write_config,
)
from draftline.errors import BadInput, RunFailed
from draftline.extraction.paired import serve_paired
from draftline.hidden_states.sources import PairedServer
from draftline.launch import watchdog
from draftline.runs.folder import RunFolder
from draftline.runs.status import Status
from draftline.system import liveness
from draftline.system.liveness import LivenessLock
from draftline.system.machine import free_port
from draftline.target.serving import Sampling


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "state", "cause"),
    [
        ("run", signal.SIGINT, "STOPPED", "Stopped before the end"),
        ("everyone", signal.SIGTERM, "STOPPED", "Stopped before the end"),  # as Slurm and systemd do
        ("run", signal.SIGKILL, "STOPPED", "Stopped before the end"),
        ("launcher", signal.SIGKILL, "FAILED", "The trainer was killed outright"),
        ("worker-0", signal.SIGKILL, "FAILED", "Worker 0 was killed by SIGKILL"),
    ],
    ids=lambda value: getattr(value, "name", str(value).partition(" ")[0]),
)
def test_after_a_signal_nothing_is_left(tmp_path, dense, victim, number, state, cause):
    config = write_config(tmp_path, dense, train={"epochs": 500})
    run, log = tmp_path / "run", tmp_path / "log"
    with (
        background([sys.executable, "-c", "import time; time.sleep(600)"], tmp_path / "other") as bystander,
        started("run", config, log=log) as command,
    ):
        wait_until(lambda: read_status(run).get("step", 0) > 1, command, log)
        family = command.children(recursive=True)
        by_role = {"run": [command], "launcher": command.children()[:1], "everyone": [*family[::-1], command]}
        for process in by_role.get(victim) or [child_of(command, victim)]:
            process.send_signal(number)
        exit_status = 75 if state == "STOPPED" else 1
        assert command.wait(60) == (-number if (victim, number) == ("run", signal.SIGKILL) else exit_status)
        wait_until(lambda: not alive(family), bystander, log, seconds=30)
        assert bystander.poll() is None
    status = read_status(run)
    assert (status["state"], status["exit_status"]) == (state, exit_status)
    assert cause in log.read_text()
    if state == "STOPPED":
        assert (run / f"checkpoints/step-{status['step']:08d}/manifest.json").exists()
    else:
        assert cause in status["error"]
    assert not list((tmp_path / "states").iterdir())


@pytest.mark.slow
def test_a_run_s_own_server_is_restarted_so_often_and_then_the_run_ends_with_a_checkpoint(tmp_path, dense):
    config = write_config(tmp_path, dense, train={"epochs": 5000}, server={"restarts": 1}, handoff={"quota": "8MiB"})
    run, log = tmp_path / "run", tmp_path / "log"
    with started("run", config, "train.window_tokens=300", log=log) as command:
        for sign_of_life in ("step 0:", "has passed the probe"):
            wait_until(lambda words=sign_of_life: words in log.read_text(), command, log)
            goal = read_status(run)["step"] + 10
            wait_until(lambda goal=goal: read_status(run)["step"] > goal, command, log)
            child_of(command, "server").kill()
        assert command.wait(60) == 1
    status = read_status(run)
    assert "The server was killed by SIGKILL. Starting it again" in log.read_text()
    assert (status["state"], status["checkpoint_step"], status["skipped_documents"]) == ("FAILED", status["step"], 0)
    assert "The server was killed by SIGKILL" in status["error"]
    assert not list((tmp_path / "states").iterdir())


@pytest.mark.slow
def test_a_detached_run_is_refused_in_the_open_and_stops_when_asked(tmp_path, dense):
    config, run = write_config(tmp_path, dense, train={"epochs": 500}), tmp_path / "run"
    (tmp_path / "config.yaml").write_text("mine")
    assert "not a run's folder" in draftline("run", config, f"run.dir={tmp_path}", "--detach", status=2).stderr

    assert "draftline stop" in draftline("run", config, "--detach").stdout
    try:
        assert "Another run is using" in draftline("run", config, "--detach", status=2).stderr
        with background([*DRAFTLINE, "logs", "--follow", run], tmp_path / "log") as follower:
            wait_until(lambda: read_status(run)["step"], follower, tmp_path / "log")
            assert json.loads(draftline("status", run, "--json").stdout)["state"] == "TRAINING"
            assert "STOPPED at step" in draftline("stop", run).stdout
            assert follower.wait(10) == 75
            draftline("status", run, "--wait=DONE", status=75)
    finally:
        assert "No run is live" in draftline("stop", run).stdout
    assert "Stopping after this step" in (tmp_path / "log").read_text()
    assert len(list(run.glob("checkpoints/step-*"))) == 1


@pytest.mark.slow
def test_a_stop_whose_checkpoint_fails_says_so(tmp_path, dense):
    run, log = tmp_path / "run", tmp_path / "log"
    with started("run", write_config(tmp_path, dense, train={"epochs": 500}), log=log) as command:
        wait_until(lambda: read_status(run).get("step"), command, log)
        (run / "checkpoints").write_text("in the way")
        assert "failed as it stopped. Can't write a checkpoint" in draftline("stop", run, status=1).stderr
        assert command.wait(30) == 1
    assert "The same command resumes" not in log.read_text()


def test_a_run_that_died_with_its_supervisor_is_not_shown_as_live_and_stop_frees_its_volume(tmp_path, dense):
    run, states = tmp_path / "run", tmp_path / "states"
    for folder in (run, states):
        folder.mkdir()
    job = small_job(tmp_path, dense)
    job.folder.write_config(job.settings, job.chosen)
    (run / "status.json").write_text('{"state": "TRAINING", "step": 7, "steps": 9}')
    for name in ("doc-3.safetensors", "notes.txt"):
        (states / name).touch()
    assert "FAILED, step 7 of 9\nThe trainer was killed" in draftline("status", run).stdout
    assert "was killed" in draftline("logs", "--follow", run, status=1).stderr
    draftline("stop", run)
    assert read_status(run)["state"] == "FAILED"
    assert [path.name for path in states.iterdir()] == ["notes.txt"]

    (run / "status.json").write_text('{"state": "TRAINING"}')
    (run / "config.yaml").write_text("run: [")
    assert "may still be in handoff.dir" in draftline("stop", run).stderr


def test_a_paired_server_ends_if_its_trainer_never_comes_and_heeds_no_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "PATIENCE_SECONDS", 0.3)
    with LivenessLock(tmp_path, "trainer").held():
        LivenessLock(tmp_path, "trainer").write_message("an earlier run's folder")
    with pytest.raises(RunFailed, match="No trainer was seen"):
        serve_paired(tmp_path)


def test_a_paired_server_loads_nothing_for_a_trainer_that_refuses_its_job(tmp_path):
    results = []
    server = threading.Thread(target=lambda: results.append(serve_paired(tmp_path)))
    with LivenessLock(tmp_path, "trainer").held():
        server.start()
        assert LivenessLock(tmp_path, "server").wait_until_held()
        server.join(1)
        assert server.is_alive()
    server.join(10)
    assert results == [None]


@pytest.mark.slow
def test_a_paired_server_writes_text_first_and_then_serves_states_on_the_same_port(tmp_path, dense):
    job = small_job(tmp_path, dense, server={"port": free_port()})
    volume = job.handoff.dir
    for folder in (volume, job.folder.log("server").parent):
        folder.mkdir(parents=True)
    container = threading.Thread(target=serve_paired, args=[volume])
    with LivenessLock(volume, "trainer").held():
        container.start()
        text, source = PairedServer(job.with_values({"server.text_only": True})), PairedServer(job)
        text.wait_until_ready(lambda: None)
        assert len(text.clients[0].generate([5, 6, 7], 4, Sampling())[0]) == 4
        text.stop()
        assert not text.clients[0].is_ready()
        source.wait_until_ready(lambda: None)
        assert Path(source.clients[0].request_states([5, 6, 7])).parent == volume
    container.join(60)
    assert not container.is_alive()
    assert not source.clients[0].is_ready()


@pytest.mark.slow
def test_a_paired_server_s_error_reaches_the_trainer_with_its_parts(tmp_path, dense):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = small_job(tmp_path, dense, server={"port": taken.getsockname()[1]})
        job.folder.log("server").parent.mkdir(parents=True)
        with ThreadPoolExecutor() as threads, LivenessLock(job.handoff.dir, "trainer").held():
            container, source = threads.submit(serve_paired, job.handoff.dir), PairedServer(job)
            source.start()
            sent = container.exception(120)
            with pytest.raises(RunFailed, match=r"ended with status 2\. .*server\.port") as received:
                source.check_alive()
    assert received.value.as_json() == sent.as_json()
    assert received.value.details.startswith(f"From {job.folder.log('server')}:")


def test_a_start_keeps_out_of_the_way_of_a_killed_run_s_workers(tmp_path, monkeypatch):
    monkeypatch.setattr("draftline.runs.folder._ORPHAN_SECONDS", 0.2)
    script = "import sys, time, pathlib, draftline.runs.folder as f; "
    script += "f.RunFolder(pathlib.Path(sys.argv[1])).enter_as_worker()"
    with background(
        [sys.executable, "-uc", f"{script}; print('in'); time.sleep(99)", tmp_path], log := tmp_path / "log"
    ) as orphan:
        wait_until(log.read_text, orphan, log)
        with pytest.raises(BadInput, match="are still saving"), RunFolder(tmp_path).owned():
            pass
    with RunFolder(tmp_path).owned():
        assert RunFolder(tmp_path).is_live


def test_the_watchdog_takes_arriving_documents_for_progress_and_waits_longer_for_a_request(
    tmp_path, dense, monkeypatch
):
    now = [0]
    monkeypatch.setattr(watchdog, "time", Mock(monotonic=lambda: now[0], time=lambda: now[0]))
    dog = watchdog.Watchdog(small_job(tmp_path, dense))

    def is_stalled(at, **changes):
        now[0] = at
        return dog.is_stalled(Status(**{"state": "TRAINING", "phase": "waiting", "updated": at} | changes))

    assert not any(is_stalled(800 * n, fetched_documents=n) for n in range(5))
    assert [is_stalled(at, fetched_documents=4) for at in (4000, 4200)] == [False, True]
    assert [is_stalled(at, phase="stepping", progress=1, updated=5000) for at in (5000, 5290)] == [False, False]
    assert is_stalled(5310, phase="stepping", progress=1, activity="saving, by its words alone")


@pytest.mark.slow
def test_a_worker_starts_while_the_data_is_prepared_and_ends_if_that_fails(tmp_path, dense):
    config, log = write_config(tmp_path, dense, data={"max_tokens": 8, "max_bad_share": 0}), tmp_path / "log"
    with started("run", config, log=log) as command:
        workers = []
        wait_until(lambda: workers.append(child_of(command, "worker-0")) or workers[-1], command, log)
        assert command.wait(60) == 2, log.read_text()
    assert "documents to train on" not in log.read_text()
    assert not alive(workers[-1:])
