"""Detects a run that makes no progress. It runs in the launcher, because a worker that hangs may not notice."""

import time
from collections.abc import Mapping
from pathlib import Path

from draftline.jobs.job import Job
from draftline.runs.status import STOP_GRACE_SECONDS, Phase, State, Status
from draftline.system.processes import Child
from draftline.train.args import STACKS_SIGNAL


class Watchdog:
    """The workers take each step together, so it is enough to watch the progress that worker 0 reports."""

    def __init__(self, job: Job) -> None:
        self._job, self._last_status, self._last_progress = job, Status(progress=-1), time.monotonic()

    def is_stalled(self, status: Status) -> bool:
        last, self._last_status = self._last_status, status
        if (status.progress, status.fetched_documents) != (last.progress, last.fetched_documents):
            self._last_progress = time.monotonic()
        limit = self._job.train.stall_seconds
        if status.state != State.TRAINING or status.phase == Phase.SAVING:
            limit += STOP_GRACE_SECONDS  # The workers may be compiling, or reading or writing 20 GB.
        elif status.phase == Phase.WAITING and time.time() - status.updated < limit:
            limit += self._job.handoff.timeout_seconds  # The workers are alive, and a request may take that long.
        return time.monotonic() - self._last_progress > limit

    def save_stacks(self, workers: Mapping[int, Child]) -> str:
        """Asks each worker to write its stack traces to a log, and returns the error message for the stall."""
        logs = {rank: self._job.folder.log(f"stacks-{rank}") for rank in workers}
        # The signal would kill a worker that has not opened this log yet.
        listening = [rank for rank in workers if logs[rank].exists()]
        for rank in listening:
            workers[rank].process.send_signal(STACKS_SIGNAL)
        time.sleep(1)
        silent = [str(rank) for rank in workers if not _has_text(logs[rank])]
        step, activity = self._last_status.step, self._last_status.activity
        seconds = time.monotonic() - self._last_progress
        return (
            f"The run made no progress for {seconds:.0f} s after step {step:,} ({activity}). "
            + (f"Worker {', '.join(silent)} does not even answer a signal. " if silent else "")
            + f"The workers' stacks are in {self._job.folder.log('stacks-*')}. "
            "If it was only slow, raise train.stall_seconds."
        )


def _has_text(log: Path) -> bool:
    return log.exists() and log.stat().st_size > 0
