"""Checks the RAM, the shared memory and the disks."""

from collections.abc import Iterator
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from draftline.hidden_states.sources import choose_source
from draftline.jobs import prefix_cache
from draftline.jobs.finding import Finding, gib, judge
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.system import machine
from draftline.target.files import read_weights


def check_ram(job: Job, _placement: Placement) -> Iterator[Finding]:
    cpu = job.run.device == "cpu"
    states = job.handoff.quota if _in_memory(job.handoff.dir) else 0
    servers = job.server.replicas if choose_source(job).is_local else 0
    processes = (job.train.workers + servers * job.server.tensor_parallel) * (2**29 if cpu else 4 * 2**30)
    target = 2 * servers * read_weights(job.target.locator).size if cpu else 0
    states += servers * prefix_cache.ram_bytes(job)
    needed = states + processes + target + _checkpoint_bytes(job)  # A checkpoint passes through RAM.
    total, free = machine.ram(), min(machine.ram(), psutil.virtual_memory().available)
    yield judge(
        needed <= free,
        f"The run needs up to {gib(needed)}, {gib(states)} of it for states; {gib(free)} of {gib(total)} is free.",
        "Lower handoff.quota, or put handoff.dir on a fast disk.",
        fatal=needed > total,
    )


def check_shared_memory(job: Job, placement: Placement) -> Iterator[Finding]:
    handoff, shm = job.handoff, Path("/dev/shm")
    if _in_memory(handoff.dir):
        free = _free(handoff.dir) + _size(handoff.dir, "*.safetensors")  # A run deletes these files when it starts.
        yield judge(
            handoff.quota <= free,
            f"{handoff.dir} has {gib(free)} free, for a quota of {gib(handoff.quota)}.",
            "Lower handoff.quota, or put handoff.dir on a fast disk.",
        )
    if max(len(placement.server), len(placement.trainer)) > 1:
        yield judge(
            _free(shm) >= 2**30,
            f"{shm} has {gib(_free(shm))} free, and NCCL needs about 1 GiB.",
            "Start this container with a larger --shm-size.",
        )


def check_disk(job: Job, _placement: Placement) -> Iterator[Finding]:
    # The best checkpoint is kept too, and a new one is written before the oldest is deleted. A run that is known to be
    # short writes fewer.
    at_once = job.train.keep_checkpoints + 2
    if job.train.max_steps:
        every = min(job.train.checkpoint_every, job.train.validate_every)
        at_once = min(at_once, job.train.max_steps // every + 2)
    results = at_once * _checkpoint_bytes(job) + 2 * job.spec.parameters - _size(job.folder.path, "checkpoints/*/*")
    uses = [
        ("checkpoints", job.folder.path, max(0, results), "RUNS_DIR"),
        ("the target", Path(HF_HUB_CACHE), read_weights(job.target.locator).to_download, "MODEL_CACHE"),
        ("states", job.handoff.dir, 0 if _in_memory(job.handoff.dir) else job.handoff.quota, "handoff.dir"),
    ]
    disks: dict[int, list[tuple[str, Path, int, str]]] = {}
    for name, folder, size, setting in uses:
        if size:
            disks.setdefault(machine.nearest_existing(folder).stat().st_dev, []).append((name, folder, size, setting))
    for shared in disks.values():
        names, folders, sizes, settings = zip(*shared, strict=True)
        yield judge(
            sum(sizes) <= (free := _free(folders[0])),
            f"The disk of {folders[0]} has {gib(free)} free; {gib(sum(sizes))} is needed for {' and '.join(names)}.",
            f"Free some space, move {' or '.join(settings)}, or lower train.keep_checkpoints.",
        )


def _checkpoint_bytes(job: Job) -> int:
    return int(job.train.optimizer_spec.checkpoint_bytes * job.spec.parameters)


def _free(folder: Path) -> int:
    return psutil.disk_usage(str(machine.nearest_existing(folder))).free


def _size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def _in_memory(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs"
