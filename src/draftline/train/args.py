"""Defines the arguments, signals and exit statuses that pass between the launcher and its worker processes."""

import signal
from pathlib import Path

from pydantic import BaseModel

from draftline.hidden_states.pool import Served
from draftline.jobs.job import Job

STACKS_SIGNAL = signal.SIGUSR1  # This signal makes a worker write its stack traces to a log.
SERVER_FAULT_STATUS = 3  # This exit status of a worker tells the launcher to look in the server's log.


class Turn(BaseModel, frozen=True):
    """Describes the workers' turn, under `server.take_turns`."""

    last_step: int  # The volume holds the states for the steps up to this one.
    served: Served  # by the server's turns so far


class WorkerArgs(BaseModel, frozen=True):
    """Holds everything that the launcher passes to a worker."""

    job: Job
    corpus: str  # the folder of the prepared data
    data_fingerprint: str
    done: int  # the step of the checkpoint to start from, or 0
    more_corpora: dict[str, Path] = {}  # the folders of the validation files and the replayed data, by name
    turn: Turn | None = None
    rank: int = 0
    rendezvous: str = ""
    local_rank: int | None = None  # set only in a run on several nodes

    @property
    def gpu(self) -> int:
        return self.rank if self.local_rank is None else self.local_rank


class ComparisonArgs(BaseModel, frozen=True):
    """Holds the arguments of the process that compares a checkpoint with the starting drafter."""

    job: Job
    corpus: Path
    more_corpora: dict[str, Path]
    step: int  # the step of the checkpoint
    documents: list[int]  # the documents that are still to be scored
    total: int
