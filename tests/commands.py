"""Runs the real command line, in real processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from draftline.config import parse_config
from draftline.data.inputs import Reader
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch.admission import admit
from draftline.runs.checkpoints import Manifest, checksum
from draftline.runs.folder import RunFolder
from draftline.serving.deployment import Deployment
from draftline.serving.line import as_scored, serve_line
from preloaded import Forked, can_fork
from targets import save_reference_config

DRAFTLINE = [sys.executable, "-m", "draftline"]
_QUICK_COMMANDS = {"stop", "logs", "monitor", "doctor", "configs"}  # They gain little from a fork.


def small_config(folder, model, **sections):
    """A job that takes seconds, and keeps all its files in one folder."""
    values = {
        "run": {"dir": str(folder / "run"), "device": "cpu"},
        "target": {"model": str(model)},
        "drafter": {"layers": 2, "block_size": 4},
        "data": {
            "files": ["sample:code"],
            "max_samples": 12,
            "max_tokens": 256,
            "regenerate": False,
            "cache_dir": str(folder / "cache"),
        },
        "server": {"engine": "transformers"},
        "handoff": {"dir": str(folder / "states"), "quota": "64MiB"},
        "train": {"passes": 2, "batch_tokens": 600, "optimizer": "adamw", "lr": 1e-3},
    }
    return {name: keys | sections.get(name, {}) for name, keys in ({name: {} for name in sections} | values).items()}


def small_request(folder, model, **sections):
    return parse_config(small_config(folder, model, **sections))


def small_job(folder, model, **sections):
    return resolve(small_request(folder, model, **sections), Placement((), ()))


def serve_args(job):
    """Returns the line with which the job's drafter would draft its whole block."""
    arm = as_scored(job, str(job.folder.drafter), job.spec.speculative_tokens)
    return [*serve_line(job, arm, job.spec, Deployment()).arguments]


def admitted(config):
    """Returns the job and its rows, as `draftline run` has them when it starts."""
    reader = Reader(config)
    return reader.read(admit(config, "own", reader)[0])


@cache
def _some_settings():
    with tempfile.TemporaryDirectory() as folder:
        return small_job(Path(folder), save_reference_config(Path(folder))).settings


def some_settings(**sections):
    """Settings for a test that needs no target."""
    return _some_settings().with_values(
        {f"{name}.{key}": v for name, keys in sections.items() for key, v in keys.items()}
    )


def save_manifest(job, step=1, **fields):
    """Gives the job a checkpoint, whose parts are those that its folder has already."""
    (path := job.folder.checkpoint(step)).mkdir(parents=True, exist_ok=True)
    fields = {"data_fingerprint": "", "checksums": {part.name: checksum(part) for part in path.iterdir()}} | fields
    fields.setdefault("target_weights", job.target.weights)
    (manifest := Manifest(step=step, settings=job.settings.flat(), chosen=job.chosen, **fields)).write(path)
    return manifest


def write_config(folder, model, **sections):
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump(small_config(folder, model, **sections)))
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def draftline(*arguments, status=0, fresh=False):
    """Runs a command to its end. With `fresh`, each of its processes is a new interpreter, as it is for a user."""
    words = list(map(str, arguments))
    if fresh or _QUICK_COMMANDS.intersection(words[:1]) or not can_fork(os.environ):
        done = subprocess.run([*DRAFTLINE, *words], capture_output=True, text=True)
    else:
        done = _run_forked(["draftline", *words])
    assert done.returncode == status, done.stdout + done.stderr
    return done


def _run_forked(command):
    """Like `subprocess.run`, it reads until every process has closed the output."""
    (stdout, stdout_end), (stderr, stderr_end) = ([*map(open, os.pipe(), "rw")] for _ in range(2))
    with stdout_end, stderr_end:
        process = Forked(command, os.environ, stdout_end, stderr_end)
    with stdout, stderr, ThreadPoolExecutor(1) as thread, _ended_afterwards(process):
        errors, output = thread.submit(stderr.read), stdout.read()
        return subprocess.CompletedProcess(command, process.wait(), output, errors.result())


def started(*arguments, log, env=None, host=None, module="draftline"):
    """Runs a command in the background, for the length of a `with` block.

    `host` is the id of a process whose network, host name and mounts the command shares.
    """
    command = [module, *map(str, arguments)]
    if not can_fork(env or os.environ):
        return background([*(on_host(host) if host else ()), sys.executable, "-m", *command], log, env)
    with log.open("w") as output:
        return _ended_afterwards(Forked(command, env or os.environ, output, output, host))


def in_each_process(folder, monkeypatch, code):
    """Every Python process that is started from now on runs this code first."""
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def on_host(pid):
    return ["nsenter", "--net", "--uts", "--mount", f"--target={pid}"]


@contextmanager
def background(command, log, env=None):
    """Runs any program in the background, for the length of a `with` block."""
    with log.open("w") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
    with _ended_afterwards(process):
        yield process


@contextmanager
def _ended_afterwards(process):
    """After the block, the process is gone, and so are all that it has started."""
    try:
        yield process
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=30)[1]:
                survivor.kill()


def kill_outright(family, run):
    """Kills a command and its descendants at once, so that none can react, and waits until the run's lock is free."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    family[0].wait()
    while RunFolder(run).is_live:
        time.sleep(0.05)


def child_of(command, name):
    """Finds the process that writes a run's log of this name, such as "worker-0" or "server"."""
    for child in command.children(recursive=True):
        with suppress(OSError):
            if Path(f"/proc/{child.pid}/fd/1").readlink().name == f"{name}.log":
                return child
    return None


def wait_until(condition, process, log, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
        time.sleep(0.05)


def read_status(run):
    path = run / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def read_metrics(run, key="loss"):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def assert_same_bits(run, other):
    """The two runs have the same weights and the same metrics, with each step recorded once."""
    ours, theirs = (load_file(folder / "drafter/model.safetensors") for folder in (run, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for key in ("loss", "acceptance_length"):
        ours, theirs = ([(line["step"], line[key]) for line in read_metrics(one, key)] for one in (run, other))
        assert ours == theirs


@contextmanager
def small_disk(folder, size):
    folder.mkdir(exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
