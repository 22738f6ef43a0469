"""Defines the arguments and the signal that pass between the launcher and its worker processes."""

import signal
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from draftline.hidden_states.pool import Served
from draftline.jobs.job import Job
from draftline.runs.folder import RunFolder
from draftline.system.storage import write_atomically

STACKS_SIGNAL = signal.SIGUSR1  # This signal makes a worker write its stack traces to a log.


class Turn(BaseModel, frozen=True):
    """Describes the workers' turn, under `server.take_turns`."""

    last_step: int  # The volume holds the states for the steps up to this one.
    served: Served  # by the server's turns so far


class ChildArgs(BaseModel, frozen=True):
    """A child that trains or scores gets the path of a file with its arguments, and reads the job from the run."""

    run_dir: Path
    corpus: Path  # the folder of the prepared data
    more_corpora: dict[str, Path]  # the folders of the validation files and the replayed data, by name

    @classmethod
    def read(cls, path: str) -> Self:
        return cls.model_validate_json(Path(path).read_bytes())

    def write(self, file: Path) -> None:
        write_atomically(file, self.model_dump_json(), sync=False)

    @cached_property
    def job(self) -> Job:
        return Job.read(RunFolder(self.run_dir).job)


class WorkerArgs(ChildArgs, frozen=True):
    data_fingerprint: str
    done: int  # the step of the checkpoint to start from, or 0
    turn: Turn | None = None
    rank: int = 0
    rendezvous: str = ""
    server_ready: Path | None = None  # The launcher makes this file once the servers have loaded.
    local_rank: int | None = None  # set only in a run on several nodes

    @property
    def gpu(self) -> int:
        return self.rank if self.local_rank is None else self.local_rank


class ComparisonArgs(ChildArgs, frozen=True):
    """Holds the arguments of the process that compares a checkpoint with the starting drafter."""

    step: int  # the step of the checkpoint
    speculative_tokens: int  # as they will be served
    documents: list[int]  # the documents that are still to be scored
    total: int
