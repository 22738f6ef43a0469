"""What the launcher and a worker process tell each other."""

import signal
from pathlib import Path

from pydantic import BaseModel

from draftline.jobs.job import Job

STACKS_SIGNAL = signal.SIGUSR1


SERVER_FAULT_STATUS = 3  # a worker's exit status, by which the launcher knows to look in the server's log


class WorkerArgs(BaseModel, frozen=True):
    """All that a worker is told."""

    job: Job
    corpus: str  # its folder
    data_fingerprint: str
    done: int  # the step of the checkpoint to start from, or 0
    more_corpora: dict[str, Path] = {}  # the folders of the validation files and the replayed data, by name
    rank: int = 0
    rendezvous: str = ""
    local_rank: int | None = None  # on several nodes

    @property
    def gpu(self) -> int:
        return self.rank if self.local_rank is None else self.local_rank


class ComparisonArgs(BaseModel, frozen=True):
    """What the process that compares a checkpoint with the starting drafter is told."""

    job: Job
    corpus: Path
    more_corpora: dict[str, Path]
    step: int  # of the checkpoint
    documents: list[int]  # those that are still to be scored
    total: int
