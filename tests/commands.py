"""Runs the real command line, in real processes."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from draftline.config import parse_config
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve

DRAFTLINE = [sys.executable, "-m", "draftline"]


def small_config(folder, model, **sections):
    """A job that takes seconds, and keeps all its files in one folder."""
    values = {
        "run": {"dir": str(folder / "run"), "device": "cpu"},
        "target": {"model": str(model)},
        "drafter": {"layers": 2, "block_size": 4},
        "data": {"files": ["sample:code"], "max_samples": 12, "max_tokens": 256, "cache_dir": str(folder / "cache")},
        "server": {"engine": "transformers"},
        "handoff": {"dir": str(folder / "states"), "quota": "64MiB"},
        "train": {"passes": 2, "batch_tokens": 600, "lr": 1e-3},
    }
    return {name: keys | sections.get(name, {}) for name, keys in ({name: {} for name in sections} | values).items()}


def small_job(folder, model, **sections):
    return resolve(parse_config(small_config(folder, model, **sections)), Placement((), ()))


def write_config(folder, model, **sections):
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump(small_config(folder, model, **sections)))
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def draftline(*arguments, status=0):
    done = subprocess.run([*DRAFTLINE, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextmanager
def background(command, log, env=None):
    """A process that is gone afterwards, with all that it started."""
    with log.open("w") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
    try:
        yield process
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=30)[1]:
                survivor.kill()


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
    """And each step once."""
    ours, theirs = (load_file(folder / "drafter/model.safetensors") for folder in (run, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for key in ("loss", "acceptance_length"):
        ours, theirs = ([(line["step"], line[key]) for line in read_metrics(its, key)] for its in (run, other))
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
