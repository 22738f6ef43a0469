"""Tests the Makefile's container targets, on the CPU variant of the stack, with a real Docker engine."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from commands import read_metrics, read_status, wait_until, write_rows
from draftline.runs.folder import RunFolder
from draftline.system.machine import free_port
from engine import copy_project, docker_engine, must

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PROJECT = "draftline-test"
SECRET = "hf_" + "hush" * 8
FOR_EVER = "SET=train.epochs=5000 run.skip_checks=states"  # The test run checks the states, which takes seconds.
MAKE_AT_A_TERMINAL = ["env", "--default-signal=HUP", "make"]  # Under nohup, it would inherit an ignored SIGHUP.


@dataclass
class Stack:
    folder: Path
    env: dict

    def make(self, *arguments, fails=False):
        done = subprocess.run(["make", *arguments], cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done

    def start(self, log, *arguments):
        """Starts `make` in a session of its own, as under a terminal."""
        with log.open("w") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            return subprocess.Popen([*MAKE_AT_A_TERMINAL, *arguments], cwd=self.folder, env=self.env, **options)

    def docker(self, *arguments):
        return must("docker", *arguments, env=self.env, cwd=self.folder)

    def running(self):
        return self.docker("ps", "--quiet", f"--filter=label=com.docker.compose.project={PROJECT}").split()

    def leftovers(self):
        ours = ("--quiet", f"--filter=label=com.docker.compose.project={PROJECT}")
        return "".join(self.docker(*kind, *ours) for kind in (("ps", "--all"), ("volume", "ls"), ("network", "ls")))


def wait_while(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, dense):
    """The model and the data lie outside the project, behind links and awkward names."""
    root = tmp_path_factory.mktemp("stack")
    project = copy_project(root / "my project")
    snapshot = root / "it's a $model"
    snapshot.mkdir()
    for file in dense.iterdir():
        (snapshot / file.name).symlink_to(file)
    rows = [{"prompt": f"Count to {n}.", "response": " ".join(map(str, range(n)))} for n in range(4, 16)]
    (root / "corpus").mkdir()
    write_rows(root / "corpus/a.jsonl", rows[:6])
    files = ["data/a.jsonl", str(write_rows(root / "b.jsonl", rows[6:]))]
    config = {
        "run": {"dir": "runs/real", "device": "cpu"},
        "target": {"model": str(snapshot)},
        "drafter": {"layers": 1, "block_size": 4},
        "data": {"files": files, "max_tokens": 256, "regenerate": False},
        "handoff": {"quota": "64MiB"},
        "train": {"passes": 2, "batch_tokens": 300},
    }
    (project / "job.yaml").write_text(yaml.safe_dump(config))
    (project / ".env").write_text(
        f"COMPOSE_PROJECT_NAME={PROJECT}\nCONFIG=job.yaml\nHF_TOKEN={SECRET}\nDATA_DIR={root}/corpus\n"
        f"MODEL_CACHE={root}/models\nWORK_CACHE={root}/work\n"
    )
    # The services share their bytecode in WORK_CACHE, as the private engine's image has none.
    service = {"environment": {"PYTHONPYCACHEPREFIX": "/cache/home/bytecode"}}
    override = {"services": {"server": service, "trainer": service}}
    (project / "docker-compose.override.yml").write_text(yaml.safe_dump(override))
    with docker_engine(root, lambda env: Stack(project, env).make("build")) as env:
        yield Stack(project, {name: value for name, value in env.items() if not name.startswith("MAKE")})
    shutil.rmtree(root / "root", ignore_errors=True)


@pytest.fixture(autouse=True)
def _taken_down(stack):
    yield
    stack.make("down")
    shutil.rmtree(stack.folder / "runs", ignore_errors=True)


def test_a_test_run_leaves_only_its_results_whether_it_ends_or_its_terminal_closes(stack):
    stack.docker("volume", "create", "someone-elses")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen(
        [*MAKE_AT_A_TERMINAL, "test-run", FOR_EVER], cwd=stack.folder, env=stack.env, **pipes
    ) as make:
        assert any(b"a drafter of" in line for line in make.stdout)
        make.stdout.close()
        os.killpg(make.pid, signal.SIGHUP)
    wait_while(stack.leftovers)
    must("flock", stack.folder / ".draftline/lock", "true")  # The script outlives make until it has cleaned up.

    output = stack.make("test-run", "SET=data.regenerate=true data.max_new_tokens=16")
    assert stack.docker("volume", "rm", "someone-elses")
    assert not stack.leftovers()
    interrupted, run = sorted((stack.folder / "runs/test").iterdir())
    assert not (stack.folder / "runs/real").exists()
    assert (read_status(interrupted)["state"], read_status(run)["state"]) == ("STOPPED", "DONE")
    assert read_metrics(run)[0]["step"] == 1
    assert read_status(run)["stages"] == ["regenerate", "train", "export"]
    assert (run / "drafter/model.safetensors").stat().st_uid == os.getuid()
    assert f"{run}/drafter" in output.stdout
    assert json.loads((run / "serving.json").read_text())["choice"]["drafter"]["arm"]["drafter"] == f"{run}/drafter"
    assert "12 conversations" in output.stdout
    assert "as configured" in output.stdout.partition("These speeds are")[2], output.stderr
    assert not any(noise in output.stdout for noise in ("POST /v1", "\r", "\x1b", SECRET))
    # The drafter names its target by the host's path.
    target = json.loads((run / "drafter/config.json").read_text())["speculators_config"]["verifier"]["name_or_path"]
    assert Path(target, "config.json").is_file()
    written = [path for folder in (run, stack.folder / ".draftline") for path in folder.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in written)
    assert f"{run}: DONE" in stack.make("status").stdout
    assert "These speeds are" in stack.make("logs").stdout
    assert "would be lost" in stack.make("export", f"ARGS='{run}' /tmp/out", fails=True).stderr
    stack.make("export", f"ARGS='{run}' runs/out --format z-lab")
    assert (stack.folder / "runs/out/README.md").exists()
    assert "This needs vllm" in stack.make("serve", fails=True).stderr  # The CPU variant has no vLLM.
    assert not stack.leftovers()

    make = stack.start(log := run / "monitor.log", "monitor", f"MONITOR_PORT={free_port()}")
    try:
        wait_until(lambda: "Showing" in log.read_text(), make, log)
        (container,) = stack.docker("ps", "--quiet", f"--filter=ancestor={PROJECT}:cpu").split()
        url = re.search(r"http://127.0.0.1:\d+", log.read_text())[0]
        ask = f"import urllib.request as web; print(web.urlopen('{url}/metrics').read())"
        assert 'state="DONE"} 1' in stack.docker(
            "run", "--rm", "--network=host", "--entrypoint=python3", f"{PROJECT}:cpu", "-c", ask
        )
    finally:
        os.killpg(make.pid, signal.SIGHUP)  # as a terminal that closes
        make.wait(20)
    wait_while(lambda: container in stack.docker("ps", "--quiet"), seconds=20)


def test_regenerated_data_is_extracted_and_trained_on_with_no_server(stack, tmp_path):
    run = stack.folder / "runs/real"
    assert "12 rows are in" in stack.make("regenerate", "SET=data.max_new_tokens=8").stdout
    settings = f"SET=data.files=[runs/real/*.jsonl] handoff.offline={tmp_path}/states run.dir=runs/offline"
    stack.make("extract", settings)
    assert len(list((tmp_path / "states/hidden_states").iterdir())) == 12
    stack.make("train", settings)
    assert read_status(run.with_name("offline"))["state"] == "DONE"
    assert not (run.with_name("offline") / "logs/server.log").exists()
    assert not stack.leftovers()


def test_make_tune_reaches_the_traffic_and_a_server_on_the_host_s_loopback(stack, tmp_path):
    """The CPU image has no vLLM, so a plain HTTP server stands in for one that lacks the plugin."""
    port, image = free_port(), f"{PROJECT}:cpu"
    serve = ["--entrypoint=python3", image, "-u", "-m", "http.server", "--bind=127.0.0.1", str(port)]
    server = stack.docker("run", "--detach", "--rm", "--network=host", *serve).strip()
    try:
        wait_while(lambda: "Serving" not in stack.docker("logs", server))
        refused = stack.make("tune", f"SET=server.port={port}", f"ARGS=--traffic {tmp_path}", fails=True)
    finally:
        stack.docker("kill", server)
    assert f"The server at http://127.0.0.1:{port} does not have draftline's plugin" in refused.stderr
    assert not stack.leftovers()


def test_a_refused_start_says_why_and_shows_no_older_run(stack):
    older = RunFolder(stack.folder / "runs/real")
    older.path.mkdir(parents=True)
    older.start()
    assert "Did you mean train.epochs?" in stack.make("test-run", "SET=train.epoch=1", fails=True).stderr
    refused = stack.make("train", "SET=data.files=[data/absent.jsonl]", fails=True)
    assert "absent.jsonl: No such file" in refused.stderr
    assert "Error 2" in refused.stderr
    assert "the last start was refused" in stack.make("logs", fails=True).stderr
    assert not stack.leftovers()


def test_training_outlives_its_terminal_resumes_when_forced_and_reports_a_killed_server(stack, tmp_path):
    run, log = stack.folder / "runs/real", tmp_path / "log"
    make = stack.start(log, "train", FOR_EVER)
    wait_until(lambda: read_status(run).get("step"), make, log)
    os.killpg(make.pid, signal.SIGHUP)
    make.wait(10)
    assert "A run is live" in stack.make("test-run", fails=True).stderr
    assert "TRAINING" in stack.make("status").stdout
    other = Stack(copy_project(tmp_path / "other"), stack.env | {"COMPOSE_PROJECT_NAME": PROJECT})
    assert f"was started from {stack.folder}" in other.make("down", fails=True).stderr
    unreachable = Stack(stack.folder, stack.env | {"DOCKER_HOST": f"unix://{tmp_path}/none"})
    assert "engine is not running" in unreachable.make("down", fails=True).stderr
    live = stack.running()
    assert "Did you mean" in stack.make("train", "SET=train.epoch=1", "FORCE=1", fails=True).stderr
    assert stack.running() == live

    make = stack.start(log, "train", f"CONFIG={run}/config.yaml", "FORCE=1")  # A refusal to resume advises this.
    wait_until(lambda: "Resuming after step" in log.read_text() and read_status(run)["loss"], make, log)
    assert "STOPPED, stage 1 of 2 (train), step" in log.read_text()
    (checkpoint,) = (run / "checkpoints").glob(
        f"step-*{log.read_text().split('after step ')[1].split('.')[0].replace(',', '')}"
    )
    stack.docker("kill", f"{PROJECT}-server-1")
    assert make.wait(60)
    assert "The server's container was killed" in log.read_text().partition("Its cause:")[2]
    assert "The server's container was killed" in read_status(run)["error"]
    assert not stack.leftovers()
    assert (checkpoint / "manifest.json").exists()


def test_a_killed_trainer_ends_the_server_and_frees_the_volume_with_nobody_attached(stack, tmp_path):
    run, log = stack.folder / "runs/real", tmp_path / "log"
    make = stack.start(log, "train", FOR_EVER)
    wait_until((run / "logs/server.log").exists, make, log)
    os.killpg(make.pid, signal.SIGKILL)
    make.wait(10)
    (volume,) = json.loads(stack.docker("volume", "inspect", f"{PROJECT}_states"))
    assert volume["Options"]["o"].startswith(f"size={66 * 2**20},")
    assert not stack.docker("port", f"{PROJECT}-server-1")

    stack.docker("kill", f"{PROJECT}-trainer-1")
    wait_while(stack.running)
    assert "The trainer was killed" in read_status(run)["error"]
    assert volume["Mountpoint"] not in Path("/proc/mounts").read_text()  # So its memory is free.
    stack.make("down")
    assert not stack.leftovers()


def test_plain_compose_runs_as_the_config_s_owner_and_the_server_s_cause_reaches_the_trainer(stack):
    broken = shutil.copytree(
        yaml.safe_load((stack.folder / "job.yaml").read_text())["target"]["model"], stack.folder / "runs/m"
    )
    # The workers start beside the server, so the fault is in a weight that only the server reads.
    weights = {name: weight.clone() for name, weight in load_file(broken / "model.safetensors").items()}
    weights["model.layers.0.mlp.up_proj.weight"] = torch.zeros(1, 1)
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    (broken / "model.safetensors").chmod(0o644)
    owner = 4321 if os.getuid() == 0 else os.getuid()
    for path in (stack.folder / "job.yaml", stack.folder / "runs"):
        os.chown(path, owner, -1)
    settings = {
        "PWD": str(stack.folder),
        "SET": "target.model=runs/m data.files=[sample:code] data.cache_dir=runs/cache run.skip_checks=[states]",
    }
    compose = ["docker", "compose", "--file=docker-compose.yml", "--file=docker/compose.cpu.yml"]
    compose += ["--file=docker-compose.override.yml"]
    must(*compose, "up", "--detach", env=stack.env | settings, cwd=stack.folder)
    assert stack.docker("wait", f"{PROJECT}-trainer-1").strip() == "1"
    wait_while(stack.running)
    status = stack.folder / "runs/real/status.json"
    assert status.stat().st_uid == owner
    assert "The server ended with status" in json.loads(status.read_text())["error"]
    assert "The server ended with status" in stack.make("status").stdout
    assert "mismatch" in json.loads(status.read_text())["error"]
