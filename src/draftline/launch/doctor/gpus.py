"""Checks the GPUs and their driver through NVML, which does not create a CUDA context."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

import psutil
import pynvml

from draftline.jobs.finding import Finding, gib, judge
from draftline.jobs.fit import memory_findings
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.system import machine

_FIRST_DRIVER = {12: 525, 13: 580}  # the oldest driver for each major version of CUDA


def check_gpus(job: Job, placement: Placement) -> Iterator[Finding]:
    both = [gpu for gpu in placement.server if gpu in placement.trainer]
    if both and len(machine.visible_gpus()) > 1 and not job.server.take_turns:
        text = f"The server and the trainer both have GPU {','.join(both)}."
        yield Finding(text, "Give each its own: SERVER_GPUS and TRAINER_GPUS in .env. Or set server.take_turns=true.")
    with machine.nvml():
        handles = {gpu: machine.gpu_handle(gpu) for gpu in placement.server + placement.trainer}
        names = " and ".join(dict.fromkeys(map(pynvml.nvmlDeviceGetName, handles.values())))
        busy = [finding for gpu, handle in handles.items() if (finding := _in_use(gpu, handle))]
    server, trainer = ",".join(placement.server) or "none", ",".join(placement.trainer)
    yield from busy or [Finding(f"{names}: {server} for the server and {trainer} for the trainer, all free.")]


def check_memory(job: Job, placement: Placement) -> Iterator[Finding]:
    if trainer_gpu := machine.gpu_memory(placement.trainer):
        yield from memory_findings(job, placement.gpu_bytes, trainer_gpu, placement.shared)
    else:
        yield Finding("Not checked.", "NVML does not give the size of these GPUs.", fatal=False)


def check_driver(_job: Job, _placement: Placement) -> Iterator[Finding]:
    if not (needed := torch_cuda_major()):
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


def _in_use(gpu: str, handle: Any) -> Finding | None:
    used, processes = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).used, []
    with suppress(pynvml.NVMLError):  # Some containers are not allowed to list the processes.
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    if not processes and used <= machine.IDLE_GPU_BYTES:
        return None
    holders = "; ".join(map(_describe, processes)) or "a process that can't be seen from here"
    return Finding(
        f"GPU {gpu} has {gib(used)} in use, by {holders}.",
        "End that process yourself, or choose other GPUs. `make down` stops a run of this project.",
        fatal=used > machine.IDLE_GPU_BYTES,
    )


def _describe(process: Any) -> str:
    """Describes a process by its id and name only, because its command line may hold a secret."""
    with suppress(psutil.Error):
        return f"process {process.pid} ({psutil.Process(process.pid).name()})"
    return f"process {process.pid}"
