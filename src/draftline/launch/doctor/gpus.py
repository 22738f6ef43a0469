"""Checks the GPUs and their driver through NVML, which does not create a CUDA context."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import psutil
import pynvml

from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.launch.doctor.finding import Finding, gib, judge
from draftline.system import machine

_IDLE_BYTES = 2**30  # the memory that a display or a monitoring tool may use
_FIRST_DRIVER = {12: 525, 13: 580}  # the oldest driver for each major version of CUDA


@dataclass(frozen=True)
class Gpu:
    name: str
    total: int  # bytes, less what the driver reserves
    used: int
    holders: tuple[str, ...]


def read_gpu(gpu: str) -> Gpu:
    with machine.nvml():
        handle = machine.gpu_handle(gpu)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        processes = []
        with suppress(pynvml.NVMLError):  # Some containers are not allowed to list the processes.
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        name = pynvml.nvmlDeviceGetName(handle)
    return Gpu(name, memory.used + memory.free, memory.used, tuple(map(_describe, processes)))


def check_gpus(job: Job, placement: Placement) -> Iterator[Finding]:
    if job.run.device == "cpu":
        return
    both = [gpu for gpu in placement.server if gpu in placement.trainer]
    if both and len(machine.visible_gpus()) > 1 and not job.server.take_turns:
        text = f"The server and the trainer both have GPU {','.join(both)}."
        yield Finding(text, "Give each its own: SERVER_GPUS and TRAINER_GPUS in .env. Or set server.take_turns=true.")
    gpus = {number: read_gpu(number) for number in dict.fromkeys(placement.server + placement.trainer)}
    busy = {number: gpu for number, gpu in gpus.items() if gpu.holders or gpu.used > _IDLE_BYTES}
    for number, gpu in busy.items():
        holders = "; ".join(gpu.holders) or "a process that can't be seen from here"
        yield Finding(
            f"GPU {number} has {gib(gpu.used)} in use, by {holders}.",
            "End that process yourself, or choose other GPUs. `make down` stops a run of this project.",
            fatal=gpu.used > _IDLE_BYTES,
        )
    if not busy:
        names = " and ".join(dict.fromkeys(gpu.name for gpu in gpus.values()))
        server, trainer = ",".join(placement.server) or "none", ",".join(placement.trainer)
        yield Finding(f"{names}: {server} for the server and {trainer} for the trainer, all free.")


def check_driver(job: Job, _placement: Placement) -> Iterator[Finding]:
    if job.run.device == "cpu" or not (needed := torch_cuda_major()):
        return
    with machine.nvml():
        driver, offered = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    yield judge(
        offered >= needed,
        f"Driver {driver} runs CUDA {offered}, and torch is built for CUDA {needed}.",
        f"Install driver {_FIRST_DRIVER.get(needed, f'for CUDA {needed}')} or later, or rent a node that has it.",
    )


def torch_cuda_major() -> int | None:
    """Returns the major CUDA version of torch. It is read from torch's source, because the import takes seconds."""
    source = metadata.distribution("torch").locate_file("torch/version.py").read_text()
    return int(found[1]) if (found := re.search(r"^cuda\b.*?['\"](\d+)\.", source, re.MULTILINE)) else None


def _describe(process: Any) -> str:
    """Describes a process by its id and name only, because its command line may hold a secret."""
    with suppress(psutil.Error):
        return f"process {process.pid} ({psutil.Process(process.pid).name()})"
    return f"process {process.pid}"
