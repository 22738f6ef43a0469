"""status.json: where a run stands, as data."""

import errno
import fcntl
import os
import time
from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from draftline.system.storage import write_atomically

STOP_GRACE_SECONDS = 600  # A run that is asked to stop has this long to save its checkpoint.


class State(StrEnum):
    LOADING = "LOADING"
    SERVER_READY = "SERVER_READY"
    TRAINING = "TRAINING"
    DONE = "DONE"
    FAILED = "FAILED"
    STOPPED = "STOPPED"
    STALLED = "STALLED"  # never written: it is how a reader sees a live run whose heartbeat has stopped

    @property
    def is_final(self) -> bool:
        return self in (State.DONE, State.FAILED, State.STOPPED)


class Stage(StrEnum):
    REGENERATE = "regenerate"
    TRAIN = "train"
    COMPARE = "compare"
    EXPORT = "export"


class StageProgress(BaseModel, frozen=True):
    """How far a stage other than training has come. Training has `step` and `steps`."""

    done: int
    total: int
    unit: str
    seconds_left: float | None = None


class Phase(StrEnum):
    """What the workers are doing. Code reads this, and never `Status.activity`, which is text for people."""

    STARTING = "starting"
    WAITING = "waiting"  # for hidden states
    STEPPING = "stepping"
    VALIDATING = "validating"
    SAVING = "saving"
    FINISHED = "finished"


class Status(BaseModel, frozen=True, defer_build=True):
    format: int = 1
    state: State = State.LOADING
    stages: tuple[Stage, ...] = ()  # those that this run has
    stage: Stage | None = None
    stage_started: float = 0  # seconds since 1970
    stage_progress: StageProgress | None = None
    phase: Phase = Phase.STARTING
    activity: str = "starting"
    progress: int = 0  # This rises whenever the workers get something done, which is what the watchdog looks for.
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    acceptance_length: float | None = None  # on the held-out documents, as of validated_step
    acceptance_interval: tuple[float, float] | None = None  # of 95%
    other_acceptance: dict[str, float] = {}  # on each of data.validation_files, and on the replayed data
    validated_step: int | None = None
    verdict: str | None = None  # "better", "worse" or "can't tell", against the run's start
    verdict_text: str | None = None
    generation_rate: float | None = None  # the tokens a second that all GPUs together regenerated
    agreement: float | None = None  # the share of held-out response tokens that the target would itself choose
    resumed_after: int = 0  # the step of the checkpoint that this start began with
    shared_device: bool = False  # the server and the trainer take turns on a CPU, or on one GPU
    startup_seconds: float | None = None  # from this start to its first step
    validation_rate: float | None = None  # anchors a second, in the last one
    checkpoint_seconds: float | None = None  # how long the last one took to save
    precision: str | None = None  # of the training step's products, and the reason if it is not what was asked for
    proof: str | None = None  # what the start's check of the states showed
    step_seconds: float | None = None  # how long the last one took, once its states had come
    checkpoint_step: int | None = None  # the last that this start has saved
    fetched_documents: int = 0  # by this start, the skipped ones included
    skipped_documents: int = 0
    skipped_steps: int = 0
    error: str | None = None
    exit_status: int | None = None  # of a run that failed
    pid: int | None = None  # the launcher's, as its own container numbers them
    started: float = 0  # seconds since 1970
    updated: float = 0

    @property
    def is_overdue(self) -> bool:
        """Whether the workers should have spoken again by now."""
        if self.phase == Phase.SAVING:
            patience: float = STOP_GRACE_SECONDS
        elif self.step_seconds and self.phase in (Phase.STEPPING, Phase.WAITING):
            patience = max(20, 5 * self.step_seconds)
        else:
            patience = 120  # the first step and the first validation compile
        return self.state == State.TRAINING and time.time() - self.updated > patience


class ProgressMeter:
    """Estimates the time that is left from the pace since it was made."""

    def __init__(self, done: int, total: int, unit: str) -> None:
        self.done, self._total, self._unit = done, total, unit
        self._done_before, self._began = done, time.monotonic()

    def read(self) -> StageProgress:
        new, seconds = self.done - self._done_before, time.monotonic() - self._began
        left = seconds * (self._total - self.done) / new if new else None
        return StageProgress(done=self.done, total=self._total, unit=self._unit, seconds_left=left)


class StatusFile:
    """Written by the launcher and by the workers."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Status:
        while True:
            try:
                return Status.model_validate_json(self.path.read_bytes())
            except OSError as error:
                if error.errno != errno.ESTALE or not self.path.parent.exists():
                    raise
                time.sleep(0.05)  # on NFS, another host has just replaced it

    def reset(self) -> None:
        self._write(Status(pid=os.getpid(), started=(now := time.time()), stage_started=now))

    def update(self, **changes: Any) -> None:
        """Does nothing once the run has failed: the first failure is the cause, and the rest follow from it."""
        self._change(changes, unless={State.FAILED})

    def advance(self, phase: Phase, activity: str, **changes: Any) -> None:
        """Updates the status, and counts that as progress."""
        self._change(changes | {"phase": phase, "activity": activity}, unless={State.FAILED}, progress=1)

    def fail(self, error: str, exit_status: int = 1, overrule: bool = False) -> None:
        """The launcher may overrule a worker, which can't see that the server or a peer died first."""
        changes = {"state": State.FAILED, "activity": "failed", "error": error, "exit_status": exit_status}
        self._change(changes, unless=set() if overrule else {State.FAILED})

    def _change(self, changes: dict[str, Any], unless: set[State], progress: int = 0) -> None:
        with self.path.with_name(".status.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            status = self.read()
            if status.state not in unless:
                self._write(status.model_copy(update={"progress": status.progress + progress} | changes))

    def _write(self, status: Status) -> None:
        write_atomically(self.path, status.model_copy(update={"updated": time.time()}).model_dump_json(indent=2) + "\n")
