"""Holds the estimates of both services' memory against this machine's GPUs."""

from collections.abc import Iterator, Sequence
from typing import Any

from draftline.jobs.job import Job
from draftline.jobs.kv_cache import kv_bytes
from draftline.jobs.layout import smallest_server
from draftline.jobs.memory import (
    comparison_bytes,
    server_needs,
    server_share,
    text_sequences,
    trainer_bytes,
    weight_bytes,
)
from draftline.jobs.placement import Placement
from draftline.launch.doctor.finding import Finding, gib, judge
from draftline.launch.doctor.gpus import read_gpu
from draftline.system import machine

_SHORT_TURN_BYTES = 256 * 2**30  # A large target fills this many bytes in minutes, and takes as long to start.


def trainer_fits(job: Job, gpus: Sequence[str]) -> bool:
    return trainer_bytes(job) <= _smallest(gpus)


def server_bytes(job: Job, gpus: Sequence[str]) -> tuple[float, float]:
    """Returns the bytes that the server needs on each of these GPUs, and the bytes that it may use there."""
    return server_needs(job), _smallest(gpus) * server_share(job)


def gpus_per_server(job: Job) -> int:
    """Returns how many of this machine's GPUs one server takes, which is at most `server.tensor_parallel`."""
    size, gpus = job.server.tensor_parallel, machine.visible_gpus()
    return smallest_server(job, _smallest(gpus)) if size > 1 and gpus else size


def text_layout(job: Job) -> dict[str, Any]:
    """Returns the overrides for a server that only generates text: its GPUs, and how many sequences it runs at once."""
    server, size, gpus = job.server, gpus_per_server(job), machine.visible_gpus()
    sequences = server.text_sequences
    if not sequences and job.run.device == "cuda" and server.engine == "vllm" and gpus:
        sequences = text_sequences(job.with_values({"server.tensor_parallel": size}), machine.gpu_memory(gpus) or 0)
    return {"server.text_only": True, "server.tensor_parallel": size, "server.text_sequences": sequences}


def check_gpu_memory(job: Job, placement: Placement) -> Iterator[Finding]:
    if job.run.device == "cuda":
        server = _smallest(placement.server) if placement.server else None
        yield from memory_findings(job, server, _smallest(placement.trainer), placement.shared)


def memory_findings(job: Job, server_gpu: int | None, trainer_gpu: int, shared: bool) -> Iterator[Finding]:
    """Says whether the job fits on GPUs of these sizes. The server has none if it runs elsewhere."""
    server, taken = job.server, 0.0
    if server_gpu:
        needed, room, vllm = server_needs(job), server_gpu * server_share(job), server.engine == "vllm"
        cache = f", {gib(kv_bytes(job))} of KV cache for data.max_tokens" if vllm else ""
        weights = gib(weight_bytes(job))
        yield judge(
            needed <= room,
            f"The server needs about {gib(needed)} of {gib(room)} on each GPU: {weights} of weights{cache}.",
            "Give the server more GPUs, use the target's FP8 checkpoint, or lower data.max_tokens.",
        )
        taken = (room if vllm else needed) if shared else 0
    room = max(0, trainer_gpu - (0 if server.take_turns else taken))
    yield judge(
        trainer_bytes(job) <= room,
        f"The trainer needs about {gib(trainer_bytes(job))} of {gib(room)} on each GPU.",
        "Lower train.pack_anchors, which leaves the update as it is, or give the trainer more GPUs."
        + " Or set server.take_turns=true." * (shared and not server.take_turns),
    )
    if server.take_turns and comparison_bytes(job):
        room = max(0, trainer_gpu - taken)
        yield judge(
            comparison_bytes(job) <= room,
            f"The compare stage needs about {gib(comparison_bytes(job))} of the {gib(room)} that the server leaves.",
            "Lower train.pack_anchors to under 256, lower data.max_tokens, or use the target's FP8 checkpoint.",
        )
    if server.take_turns:
        yield judge(
            job.handoff.quota >= _SHORT_TURN_BYTES,
            f"The services take turns, and both start again after at most {gib(job.handoff.quota)} of states.",
            "For fewer starts, put handoff.dir on a fast disk, and raise handoff.quota to 1TiB or so.",
            fatal=False,
        )


def _smallest(gpus: Sequence[str]) -> int:
    return min(read_gpu(gpu).total for gpu in gpus)
