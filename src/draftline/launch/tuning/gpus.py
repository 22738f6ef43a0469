"""Finds a round's GPUs among those that the config gives, without taking any memory that is in use."""

import math
from typing import Any, NamedTuple

from draftline.config import Config
from draftline.data.inputs import Reader
from draftline.data.length import with_length
from draftline.errors import BadInput
from draftline.jobs.finding import gib
from draftline.jobs.fit import memory_findings
from draftline.jobs.placement import Placement, environment, usable_gpus
from draftline.jobs.resolve import resolve
from draftline.system import machine

_HEADROOM_BYTES = 4 * 2**30  # vLLM reserves its cache at the start, but its activations may still grow.
_UNPLACED = dict.fromkeys(("server.gpus", "server.replicas", "train.gpus", "train.workers"))


class Placed(NamedTuple):
    config: Config
    environment: dict[str, str]
    notice: str | None = None


def on_free_gpus(config: Config) -> Placed:
    """The same config often serves too, so the GPUs that it lists for the server may be the served model's."""
    visible = usable_gpus(config)
    listed = {*map(str, (*config.train.gpus, *(config.server.gpus or ())))} if config.train.gpus else {*visible}
    readings = machine.memory_readings(gpu for gpu in visible if gpu in listed)
    idle = tuple(gpu for gpu, reading in readings.items() if reading.used <= machine.IDLE_GPU_BYTES)
    if len(idle) == len(readings):
        return Placed(config, {})
    if idle:
        notice = f"The round runs on GPU {','.join(idle)}, because the others are in use."
        return Placed(config.with_values(_UNPLACED), environment(idle), notice)
    gpu, reading = max(readings.items(), key=lambda item: item[1].free)
    values = _within(config, gpu, reading.free - _HEADROOM_BYTES, reading.used + reading.free)
    notice = f"No GPU is free, so the round runs in the memory that is left on GPU {gpu}. Requests may be slower."
    return Placed(config.with_values(values), environment((gpu,)), notice)


def _within(config: Config, gpu: str, room: int, total: int) -> dict[str, Any]:
    """Fits the job to a GPU that has only `room` bytes. Returns the values that keep it so on the real one."""
    alone = _UNPLACED | {"server.tensor_parallel": None, "server.gpu_memory_utilization": None}
    sized, placement = config.with_values(alone), Placement((gpu,), (gpu,), shared=True, gpu_bytes=max(room, 1))
    job = resolve(with_length(sized, Reader(sized), placement), placement)
    if unfit := [finding.text for finding in memory_findings(job, max(room, 1), room, True) if finding.is_failure]:
        raise BadInput(
            f"Every GPU that this config gives is in use, and GPU {gpu} can spare only {gib(max(room, 0))}. {unfit[0]}",
            "List a free GPU in train.gpus or TRAINER_GPUS, or give vLLM a lower --gpu-memory-utilization.",
        )
    values = alone | {
        "run.skip_checks": (*job.run.skip_checks, "gpus"),
        "data.max_tokens": job.data.max_tokens,
        "server.take_turns": job.server.take_turns,
        "handoff.gpu_cache": False,  # It would take whatever is free.
    }
    if share := job.server.gpu_memory_utilization:  # As a flag, it holds for the servers that only write text too.
        flag = f"--gpu-memory-utilization={math.floor(1000 * share * room / total) / 1000}"
        values["server.extra_args"] = (*job.server.extra_args, flag)
    return values
