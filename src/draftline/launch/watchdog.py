"""Notices a run that makes no progress. It is in the launcher, as a worker may hang too deep to notice."""

import time
from collections.abc import Mapping
from pathlib import Path

from draftline.jobs.job import Job
from draftline.runs.status import STOP_GRACE_SECONDS, Phase, State, Status
from draftline.system.processes import Child
from draftline.train.args import STACKS_SIGNAL


class Watchdog:
    """The workers move together, so it is enough to watch the progress that worker 0 reports."""

    def __init__(self, job: Job) -> None:
        self._job, self._seen, self._since = job, Status(progress=-1), time.monotonic()

    def is_stalled(self, status: Status) -> bool:
        if (status.progress, status.fetched_documents) != (self._seen.progress, self._seen.fetched_documents):
            self._since = time.monotonic()
        self._seen = status
        config = self._job.config
        limit = config.train.stall_seconds
        if status.state != State.TRAINING or status.phase == Phase.SAVING:
            limit += STOP_GRACE_SECONDS  # compiling, or moving 20 GB
        elif status.phase == Phase.WAITING and time.time() - status.updated < limit:
            limit += config.handoff.timeout_seconds  # the workers are alive, and a request may take that long
        return time.monotonic() - self._since > limit

    def save_stacks(self, workers: Mapping[int, Child]) -> str:
        """Returns the cause to report."""
        logs = {rank: self._job.folder.log(f"stacks-{rank}") for rank in workers}
        listening = [rank for rank in workers if logs[rank].exists()]  # before that, the signal would end it
        for rank in listening:
            workers[rank].process.send_signal(STACKS_SIGNAL)
        time.sleep(1)
        silent = [str(rank) for rank in workers if not _has_text(logs[rank])]
        step, activity = self._seen.step, self._seen.activity
        return (
            f"The run made no progress for {time.monotonic() - self._since:.0f} s after step {step:,} ({activity}). "
            + (f"Worker {', '.join(silent)} does not even answer a signal. " if silent else "")
            + f"The workers' stacks are in {self._job.folder.log('stacks-*')}. "
            "If it was only slow, raise train.stall_seconds."
        )


def _has_text(log: Path) -> bool:
    return log.exists() and log.stat().st_size > 0
