"""Reads and writes status.json, which describes the current state of a run."""

import errno
import fcntl
import json
import os
import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, field_validator

from draftline import migrations
from draftline.errors import BadInput, DraftlineError, RunFailed
from draftline.system.private import make_private
from draftline.system.storage import DISK_FULL, flush, write_atomically

STOP_GRACE_SECONDS = 600  # A run that is asked to stop has this long to save its checkpoint.
_SPARE_BYTES = 2**15
_CAUSE_IS_PRIVATE = "The run has failed. Only its owner can read the cause, which may quote the data."


class State(StrEnum):
    LOADING = "LOADING"
    REGENERATING = "REGENERATING"
    SERVER_READY = "SERVER_READY"
    TRAINING = "TRAINING"
    DONE = "DONE"
    FAILED = "FAILED"
    STOPPED = "STOPPED"
    STALLED = "STALLED"  # This is never stored. Readers report it for a live run whose heartbeat has stopped.

    @property
    def is_final(self) -> bool:
        return self in (State.DONE, State.FAILED, State.STOPPED)


class Stage(StrEnum):
    REGENERATE = "regenerate"
    TRAIN = "train"
    COMPARE = "compare"
    EXPORT = "export"


class StageProgress(BaseModel, frozen=True):
    """The progress of a stage other than training. Training reports its progress in `step` and `steps`."""

    done: int
    total: int
    unit: str
    seconds_left: float | None = None
    in_flight: float = 0  # the estimated work that has gone into unfinished units, in units
    tokens: int | None = None  # those that the target has generated since this start

    def __str__(self) -> str:
        return f"{self.done:,} of {self.total:,} {self.unit}" + (f", {self.tokens:,} tokens" if self.tokens else "")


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
    stages: tuple[Stage, ...] = ()  # the stages that this run goes through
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
    acceptance_interval: tuple[float, float] | None = None  # the 95% confidence interval
    other_acceptance: dict[str, float] = {}  # on each of data.validation_files, and on the replayed data
    validated_step: int | None = None
    verdict: str | None = None  # "better", "mixed", "worse" or "can't tell", compared with the starting drafter
    verdict_text: str | None = None
    other_verdicts: dict[str, str] = {}  # on each of data.validation_files, and on the replayed data
    is_own_text: bool | None = None  # whether the target itself wrote the text that the verdict is on
    generation_rate: float | None = None  # regenerated tokens per second, summed over all GPUs
    agreement: float | None = None  # the share of held-out response tokens that the target would itself choose
    resumed_after: int = 0  # the step of the checkpoint that this start began with
    launch_mode: str = "own"  # "own" for `run`, "paired" in the stack, and "foreign" for `train`
    shared_device: bool = False  # whether the server and the trainer share a CPU, or one GPU
    takes_turns: bool = False  # whether only one of them runs at a time, so that the steps' times omit the server's
    startup_seconds: float | None = None  # the time from this start to its first step
    validation_rate: float | None = None  # anchors per second in the last validation
    checkpoint_seconds: float | None = None  # how long the last checkpoint took to save
    precision: str | None = None  # the precision of the matrix products, and why, if it is not the requested one
    proof: str | None = None  # the result of the parity check of the hidden states at the start
    step_seconds: float | None = None  # how long the last step took after its states had arrived
    checkpoint_step: int | None = None  # the step of the last checkpoint that this start has saved
    fetched_documents: int = 0  # counted since this start, including the skipped ones
    skipped_documents: int = 0
    skipped_steps: int = 0
    error: str | None = None  # the whole message
    failure: dict[str, Any] | None = None  # the same error as data: its class and its parts
    error_is_logged: bool = False  # whether the run's log ends with it
    exit_status: int | None = None  # set only if the run has failed or was stopped
    pid: int | None = None  # the launcher's process id inside its own container
    started: float = 0  # seconds since 1970
    updated: float = 0

    @field_validator("failure")
    @classmethod
    def _is_an_error(cls, failure: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            return failure and DraftlineError.from_json(failure).as_json()
        except (KeyError, TypeError, StopIteration):
            raise ValueError("These are not the parts of an error.") from None

    @property
    def exception(self) -> DraftlineError | None:
        return DraftlineError.from_json(self.failure) if self.failure else None

    @property
    def is_overdue(self) -> bool:
        """Whether the workers should have updated the status again by now."""
        if self.phase == Phase.SAVING or self.stage in (Stage.COMPARE, Stage.EXPORT):  # These load or save weights.
            timeout: float = STOP_GRACE_SECONDS
        elif self.step_seconds and self.phase in (Phase.STEPPING, Phase.WAITING):
            timeout = max(20, 5 * self.step_seconds)
        else:
            timeout = 120  # The first step and the first validation include compilation.
        return self.state == State.TRAINING and time.time() - self.updated > timeout


def failed(error: DraftlineError) -> dict[str, Any]:
    """Returns the values that the status of a run has after this error."""
    return {"state": State.FAILED, "error": str(error), "failure": error.as_json(), "exit_status": error.exit_status}


class ProgressMeter:
    """Estimates the remaining time from the rate of progress since the meter was created."""

    def __init__(self, done: int, total: int, unit: str) -> None:
        self.done, self._total, self._unit = done, total, unit
        self._done_before, self._began = done, time.monotonic()

    def read(self, least_share: float = 0, tokens: int | None = None) -> StageProgress:
        """`least_share` of the meter's work is known to be done, even if that has finished no unit yet."""
        work, finished = self._total - self._done_before, self.done - self._done_before
        new, seconds = max(finished, least_share * work), time.monotonic() - self._began
        left = seconds * (work - new) / new if 0 < new < work else None
        return StageProgress(
            done=self.done,
            total=self._total,
            unit=self._unit,
            seconds_left=left,
            in_flight=new - finished,
            tokens=tokens,
        )


class StatusFile:
    """Gives access to status.json, which both the launcher and the workers write.

    An error may quote a row or a log. So the status of a failed run is private, and other users read a copy without it.
    """

    # If the file is damaged while the run is live, its next writer goes on from what that process wrote last.
    _last_written: ClassVar[dict[Path, Status]] = {}

    def __init__(self, path: Path) -> None:
        self.path, self._public_copy = path, path.with_name(".status.public.json")

    def read(self) -> Status:
        """Returns a blank status if the file is missing or damaged, because training can go on without it."""
        try:
            return self.read_strictly()
        except (BadInput, FileNotFoundError):
            return Status()

    def read_strictly(self) -> Status:
        while True:
            try:
                return Status.model_validate(migrations.status(json.loads(self.path.read_bytes())))
            except ValueError as error:
                raise BadInput(
                    f"{self.path} is damaged, or is not draftline's. The checkpoints do not depend on it, and "
                    "starting the run again writes a new one."
                ) from error
            except PermissionError:
                if not self._public_copy.exists():
                    raise
                return Status.model_validate_json(self._public_copy.read_bytes())
            except OSError as error:
                if error.errno != errno.ESTALE or not self.path.parent.exists():
                    raise
                time.sleep(0.05)  # On NFS, this means that another host has just replaced the file.

    def reset(self, **progress: Any) -> None:
        self._write(Status(pid=os.getpid(), started=(now := time.time()), stage_started=now, **progress))
        self._public_copy.unlink(missing_ok=True)

    def reserve_space(self) -> None:
        """Makes two spare files, so that a worker and then the launcher can record a failure even on a full disk."""
        for number in range(2):
            write_atomically(self.path.with_name(f".status.spare-{number}"), " " * _SPARE_BYTES, sync=False)

    def release_space(self) -> None:
        for spare in self._spares():
            spare.unlink()

    def _spares(self) -> list[Path]:
        return list(self.path.parent.glob(".status.spare-*"))

    def update(self, **changes: Any) -> None:
        """Updates the status, unless the run has failed. The first failure is kept, because it causes the others."""
        self._change(changes)

    def advance(self, phase: Phase, activity: str, **changes: Any) -> None:
        """Updates the status, and counts that as progress."""
        self._change(changes | {"phase": phase, "activity": activity}, progress=1)

    def fail(self, error: DraftlineError, overrule: bool = False, **changes: Any) -> None:
        """Marks the run as failed.

        With `overrule`, the launcher replaces the error of a worker, which can't see that the server or another worker
        died first.
        """
        self._change(failed(error) | {"activity": "failed"} | changes, overrule=overrule)

    def _change(self, changes: dict[str, Any], overrule: bool = False, progress: int = 0) -> None:
        # Every step comes here. filelock would add 0.4 ms to each, and would poll where the kernel can wait.
        with self.path.with_name(".status.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                status = self.read_strictly()
            except (BadInput, FileNotFoundError):
                status = self._last_written.get(self.path, Status())
            if overrule or status.state != State.FAILED:
                self._write(status.model_copy(update={"progress": status.progress + progress} | changes))

    def _write(self, status: Status) -> None:
        self._last_written[self.path] = status
        status = status.model_copy(update={"updated": time.time()})
        text, private = status.model_dump_json(indent=2) + "\n", bool(status.error)
        if private:
            without_cause = failed(RunFailed(_CAUSE_IS_PRIVATE)) | {"exit_status": status.exit_status}
            with suppress(OSError):  # On a full disk, only the owner learns of the failure.
                write_atomically(self._public_copy, status.model_copy(update=without_cause).model_dump_json())
        try:
            write_atomically(self.path, text, status.state.is_final, private)  # A step must not wait for the disk.
        except OSError as error:
            if not (error.errno in DISK_FULL and status.state.is_final and (spares := self._spares())):
                raise
            if private:
                make_private(spares[0])
            with spares[0].open("r+", encoding="utf-8") as file:  # Writing over a file takes no new space.
                file.write(text)
                file.truncate()
            flush(spares[0])
            spares[0].replace(self.path)
            flush(self.path.parent)
