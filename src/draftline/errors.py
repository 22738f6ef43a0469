"""These failures reach the user as a message, without a traceback. They pass between processes as JSON."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar


@dataclass(eq=False)
class DraftlineError(Exception):
    """The base class. Its message says what is wrong, where, and what to do about it."""

    exit_status: ClassVar[int] = 1

    cause: str
    remedy: str | None = None  # A short remedy is simply the last sentence of the cause.
    details: str = ""  # the evidence, such as the end of a log

    def __post_init__(self) -> None:
        super().__init__(self.cause)  # pickle makes the error again from these arguments.

    def __str__(self) -> str:
        if self.remedy:
            return f"{self.cause}\nWhat to do: {self.remedy}" + (self.details and f"\n\n{self.details}")
        return self.cause + (self.details and f"\n{self.details}")

    def as_json(self) -> dict[str, Any]:
        """Returns the error's fields, and the name of the nearest class that every process knows."""
        return {"kind": next(kind.__name__ for kind in type(self).__mro__ if kind in _SENT_KINDS), **asdict(self)}

    @staticmethod
    def from_json(values: dict[str, Any]) -> "DraftlineError":
        kind = next(kind for kind in _SENT_KINDS if kind.__name__ == values["kind"])
        return kind(**{name: value for name, value in values.items() if name != "kind"})

    def with_parts(self, **parts: str) -> "DraftlineError":
        return self.from_json(self.as_json() | parts)

    def passed_on(self, introduction: str = "") -> "DraftlineError":
        """Returns another process's error as a failure of this one, whose own input was valid."""
        failure = self if isinstance(self, RunFailed) else RunFailed(self.cause, self.remedy, self.details)
        return failure.with_parts(cause=f"{introduction} {self.cause}".lstrip())


class BadInput(DraftlineError):
    """The config, the data, a model or an argument can't be used as given."""

    exit_status = 2


class RunFailed(DraftlineError):
    """The input was valid, but something failed while the job was running."""


@dataclass(eq=False)
class Diverged(RunFailed):
    """Training has made the loss or its gradient infinite or NaN."""

    step: int = 0  # the step at which the run gave up
    lower_lr: float | None = None  # the learning rate with which to resume


class Stopped(RunFailed):
    """The command was asked to stop before its end. The same command goes on from there."""

    exit_status = 75  # This is EX_TEMPFAIL in sysexits.h, which tells a scheduler to try again later.


class Killed(RunFailed):
    """SIGKILL has ended a process, which could therefore not say why."""


class ServerFault(RunFailed):
    """The server, or a file that it wrote, caused the failure, so the server's log may have more details."""


class NotReady(ServerFault):
    """A server did not start in time."""


class RetryableError(ServerFault):
    """A failure that may not happen again, so the request is retried."""


_SENT_KINDS = (DraftlineError, BadInput, RunFailed, Diverged, Stopped, Killed, ServerFault, NotReady)
