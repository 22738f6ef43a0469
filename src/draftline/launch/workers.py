"""Starts the worker processes, and supervises them until they end.

They are the launcher's own children. DeepSpeed's launcher and torchrun kill their children 30 s after they ask them to
stop, and a full-size checkpoint takes longer than that.
"""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from draftline.errors import DraftlineError, RunFailed
from draftline.jobs import placement
from draftline.jobs.job import Job
from draftline.launch.watchdog import Watchdog
from draftline.runs.status import STOP_GRACE_SECONDS, Phase
from draftline.system import machine
from draftline.system.processes import Child
from draftline.train.args import WorkerArgs


class Standby(NamedTuple):
    """Workers that are importing their libraries, which takes many seconds, or waiting for their arguments."""

    workers: dict[int, Child]  # by rank
    scratch: Path

    def args_file(self, rank: int) -> Path:
        return self.scratch / f"worker-{rank}.json"

    def stop(self) -> None:
        while self.workers:
            self.workers.popitem()[1].stop(grace_seconds=0)


@contextmanager
def on_standby(job: Job, gpus: tuple[str, ...], only: WorkerArgs | None = None) -> Iterator[Standby]:
    """Starts all the workers. In a run on several nodes, each launcher starts `only` its own."""
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        standby = Standby({}, Path(scratch))
        try:
            for rank in [only.rank] if only else range(job.train.workers):
                local_rank = {"LOCAL_RANK": str(only.local_rank)} if only else {}
                environment, log = worker_environment(job, rank, gpus) | local_rank, job.folder.log(f"worker-{rank}")
                command = ["draftline.train.worker", str(standby.args_file(rank))]
                standby.workers[rank] = Child(f"Worker {rank}", command, environment, log)
            yield standby
        finally:
            standby.stop()


def run_workers(
    args: WorkerArgs,
    gpus: tuple[str, ...],
    tick: Callable[[], None],
    say: Callable[[str], None],
    peer_failure: Callable[[], DraftlineError | None] = lambda: None,
    await_server: Callable[[Callable[[], None]], None] = lambda _: None,
    standby: Standby | None = None,
) -> None:
    """Runs all the workers, or only the worker of `args.rank` when there are several nodes.

    It calls `tick` a few times a second. If `tick` fails, or on an interrupt, the workers save a checkpoint before they
    stop. They can't do that once a rank on another node has failed, which `peer_failure` tells. The workers load and
    compile during `await_server`, which must call the function that it is given as often.
    """
    job, only = args.job, None if args.local_rank is None else args

    def check_start() -> None:
        _running(workers.values(), job)
        tick()

    with nullcontext(standby) if standby else on_standby(job, gpus, only) as started:
        workers, ready = started.workers, started.scratch / "server-ready"
        shared = {"rendezvous": args.rendezvous or f"file://{started.scratch}/rendezvous", "server_ready": ready}
        try:
            for rank in workers:
                args.model_copy(update=shared | {"rank": rank}).write(started.args_file(rank))
            await_server(check_start)
            ready.touch()
            watchdog = Watchdog(job)
            while _running(workers.values(), job):
                if watchdog.is_stalled(job.folder.status.read()):
                    cause = watchdog.save_stacks(workers)
                    # Workers that are only waiting for states can still save a checkpoint.
                    _stop_gracefully(workers.values(), job, seconds=3)
                    raise RunFailed(cause)
                if error := peer_failure():
                    _stop_gracefully(workers.values(), job, seconds=1)
                    raise error
                try:
                    tick()
                except RunFailed:
                    _stop_gracefully(workers.values(), job, job.train.stall_seconds)
                    raise
                time.sleep(0.2)
        except KeyboardInterrupt:
            if ready.exists():
                say("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
            _stop_gracefully(workers.values(), job, job.train.stall_seconds)
            # A worker that SIGTERM itself has ended was not yet training, and so there was nothing to save.
            if all(w.exit_status != -signal.SIGTERM for w in workers.values()) and _running(workers.values(), job):
                raise RunFailed("The workers saved no checkpoint in time, and were killed.") from None
            raise
        finally:
            started.stop()


def _stop_gracefully(workers: Collection[Child], job: Job, seconds: float) -> None:
    """Asks the workers to stop. It waits `seconds` for them to begin a checkpoint, and longer for them to finish it."""
    for worker in workers:
        worker.ask_to_stop()
    began = time.monotonic()
    while {worker.exit_status for worker in workers} in ({None}, {None, 0}):
        is_saving = job.folder.status.read().phase == Phase.SAVING
        if time.monotonic() - began > seconds + (STOP_GRACE_SECONDS if is_saving else 0):
            return
        time.sleep(0.1)


def _running(workers: Collection[Child], job: Job) -> bool:
    statuses = [worker.exit_status for worker in workers]
    for worker, status in zip(workers, statuses, strict=True):
        if status and status < 0:  # A killed worker could not report why, and its peers see only a broken connection.
            raise worker.failure()
    for worker, status in zip(workers, statuses, strict=True):
        if status:  # The status keeps the first error of all the workers, which has caused the others.
            raise job.folder.status.read().exception or worker.failure()
    return None in statuses


def worker_environment(job: Job, rank: int, gpus: tuple[str, ...]) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, machine.cores() // job.train.workers))}
    if job.run.device == "cuda":
        defaults |= {"OMP_NUM_THREADS": "4", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    fixed = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(job.train.workers),
        "DS_ACCELERATOR": job.run.device,
    }
    return defaults | dict(os.environ) | fixed | placement.environment(gpus)
