"""Times `draftline prepare` beside speculators' preparation, on the same rows and cores. It needs no GPU.

    python benchmarks/prepare.py [--rows 100000 1000000] [--peer-rows 10000]

The rows are the shipped instructions and code, each made unique by a number. speculators renders through a vLLM
server, whose start is not counted. Memory is the peak of the proportional set sizes of all of a command's processes.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

from draftline.data.forms import read_row
from draftline.hidden_states.client import Client
from draftline.system import machine
from draftline.system.node import data_path
from draftline.system.processes import Child

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = Path(__file__).parents[1] / "configs/smollm2-cpu.yaml"


def write_rows(path: Path, count: int) -> Path:
    samples = [
        read_row(line, name) for name in ("sample:instructions", "sample:code") for line in data_path(name).open()
    ]
    with path.open("w") as file:
        for number, sample in enumerate(islice(cycle(samples), count)):
            first, *rest = sample.messages
            numbered = first | {"content": f"{number}. {first['content']}"}
            print(json.dumps({"conversations": [numbered, *rest]}), file=file)
    return path


def timed(*command: object) -> tuple[float, float]:
    """Runs a command, and returns its time in seconds and its peak memory in GB."""
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))))
            time.sleep(0.25)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode()[-3000:])
    return time.monotonic() - began, peak / 1e9


def draftline(rows: Path) -> tuple[float, float]:
    settings = [f"data.files=[{rows}]", f"data.cache_dir={rows.parent}/cache", "data.regenerate=false"]
    return timed(sys.executable, "-m", "draftline", "prepare", CONFIG, *settings)


def speculators(rows: Path) -> tuple[float, float]:
    url, log = f"http://127.0.0.1:{(port := machine.free_port())}", rows.with_name("render.log")
    command = ["vllm.entrypoints.cli.main", "launch", "render", MODEL, "--host=127.0.0.1", f"--port={port}"]
    server = Child("vLLM", [*command, "--disable-uvicorn-access-log"], psutil.Process().environ(), log)
    try:
        while not Client(url, 5).is_ready():
            if server.exit_status is not None:
                raise server.failure()
            time.sleep(0.5)
        options = ["--model", MODEL, "--data", rows, "--output", rows.with_suffix(""), "--seq-length", 512]
        options += ["--render-endpoint", url, "--num-preprocessing-workers", machine.cores()]
        return timed(Path(sys.executable).with_name("speculators"), "prepare-data", *options)
    finally:
        server.stop(grace_seconds=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--peer-rows", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if count := arguments.peer_rows:
            rows = write_rows(Path(folder, "peer.jsonl"), count)
            (theirs, _), (ours, _) = speculators(rows), draftline(rows)
            print(
                f"{count:9,} rows: speculators {theirs:.1f} s, draftline {ours:.1f} s: {theirs / ours:.1f}x", flush=True
            )
        for count in arguments.rows:
            rows = write_rows(Path(folder, f"{count}.jsonl"), count)
            (seconds, memory), (again, _) = draftline(rows), draftline(rows)
            print(
                f"{count:9,} rows: {seconds:.0f} s, {count / seconds:,.0f} a second, {memory:.2f} GB; "
                f"a second start takes {again:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
