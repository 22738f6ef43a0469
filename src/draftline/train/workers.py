"""Starts the worker processes and sees them to their end.

They are our own children, since DeepSpeed's launcher and torchrun kill theirs 30 s after asking them to stop, and a
full-size checkpoint takes longer.
"""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Collection

from pydantic import BaseModel

from draftline.errors import BadInput, RunFailed, ServerFault
from draftline.run import machine, placement
from draftline.run.children import Child
from draftline.run.job import Job
from draftline.run.status import SAVING, STOP_GRACE_SECONDS
from draftline.train.watchdog import Watchdog

SERVER_S_FAULT = 3  # a worker's exit status, by which the launcher knows to look in the server's log
_FAILURES = {BadInput.exit_status: BadInput, SERVER_S_FAULT: ServerFault}


class Brief(BaseModel, frozen=True):
    """All that a worker is told."""

    job: Job
    corpus: str  # its folder
    data_fingerprint: str
    done: int  # the step of the checkpoint to start from, or 0
    rank: int = 0
    rendezvous: str = ""
    local_rank: int | None = None  # on several nodes

    @property
    def gpu(self) -> int:
        return self.rank if self.local_rank is None else self.local_rank


class PeerFailed(RunFailed):
    """On another node. The workers here can no longer save a checkpoint."""


def run_workers(brief: Brief, gpus: tuple[str, ...], tick: Callable[[], None], say: Callable[[str], None]) -> None:
    """All of them, or on several nodes only the brief's own. Calls `tick` a few times a second.

    If that fails, or on an interrupt, the workers save a checkpoint first.
    """
    job, watchdog = brief.job, Watchdog(brief.job)
    workers: dict[int, Child] = {}
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        try:
            for rank in range(job.config.train.workers) if brief.local_rank is None else [brief.rank]:
                rendezvous = brief.rendezvous or f"file://{scratch}/rendezvous"
                workers[rank] = _start(brief.model_copy(update={"rank": rank, "rendezvous": rendezvous}), gpus)
            while _running(workers.values(), job):
                if watchdog.is_stalled(job.folder.status.read()):
                    cause = watchdog.save_stacks(workers)
                    _wind_down(workers.values(), job, seconds=3)  # those that only wait for states can still save
                    raise RunFailed(cause)
                try:
                    tick()
                except RunFailed as error:
                    can_save = not isinstance(error, PeerFailed)
                    _wind_down(workers.values(), job, job.config.train.stall_seconds if can_save else 1)
                    raise
                time.sleep(0.2)
        except KeyboardInterrupt:
            say("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
            _wind_down(workers.values(), job, job.config.train.stall_seconds)
            # A worker that SIGTERM itself has ended was not yet training, and so there was nothing to save.
            if all(w.exit_status != -signal.SIGTERM for w in workers.values()) and _running(workers.values(), job):
                raise RunFailed("The workers saved no checkpoint in time, and were killed.") from None
            raise
        finally:
            for worker in workers.values():
                worker.stop(grace_seconds=0)


def _start(brief: Brief, gpus: tuple[str, ...]) -> Child:
    environment = worker_environment(brief.job, brief.rank, gpus) | {"LOCAL_RANK": str(brief.gpu)}
    log = brief.job.folder.log(f"worker-{brief.rank}")
    return Child(f"Worker {brief.rank}", ["draftline.train.worker", brief.model_dump_json()], environment, log)


def _wind_down(workers: Collection[Child], job: Job, seconds: float) -> None:
    """Asks them to stop, and waits so long for them to begin a checkpoint, and longer for its end."""
    for worker in workers:
        worker.ask_to_stop()
    began = time.monotonic()
    while {worker.exit_status for worker in workers} in ({None}, {None, 0}):
        if time.monotonic() - began > seconds + STOP_GRACE_SECONDS * (job.folder.status.read().activity == SAVING):
            return
        time.sleep(0.1)


def _running(workers: Collection[Child], job: Job) -> bool:
    statuses = [worker.exit_status for worker in workers]
    for worker, status in zip(workers, statuses, strict=True):
        if status and status < 0:  # it had no chance to say why, and its peers only see a broken connection
            raise RunFailed(worker.obituary())
    for worker, status in zip(workers, statuses, strict=True):
        if status:
            cause = job.folder.status.read().error
            raise _FAILURES.get(status, RunFailed)(cause) if cause else RunFailed(worker.obituary())
    return None in statuses


def worker_environment(job: Job, rank: int, gpus: tuple[str, ...]) -> dict[str, str]:
    config = job.config
    defaults = {"OMP_NUM_THREADS": str(max(1, machine.cores() // config.train.workers))}
    if config.run.device == "cuda":
        defaults |= {"OMP_NUM_THREADS": "4", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    fixed = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(config.train.workers),
        "DS_ACCELERATOR": config.run.device,
    }
    return defaults | dict(os.environ) | fixed | placement.environment(gpus)
