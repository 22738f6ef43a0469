"""How the workers agree with each other, and how they report to the run's folder."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from draftline.errors import RunFailed
from draftline.runs.folder import RunFolder
from draftline.runs.status import Phase

Value = TypeVar("Value")
_NEVER = timedelta(days=1)  # the watchdog ends a hang, and saves the stacks first


class SharedFailure(RunFailed):
    """Raised on every worker at the same point, between two updates. So they can still save a checkpoint."""


class ControlGroup:
    """Every worker must make the same calls, in the same order."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.is_rank_zero = self.rank == 0
        self._group = distributed.new_group(backend="gloo", timeout=_NEVER)

    def any_worker(self, *flags: bool) -> list[bool]:
        """For each flag, whether any worker has raised it."""
        counts = torch.tensor(flags, dtype=torch.int32)
        distributed.all_reduce(counts, group=self._group)
        return counts.bool().tolist()

    def collect(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self._group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails for one worker, it fails for all. It must hold no collective of its own."""
        failure: RunFailed | None = None
        try:
            yield
        except RunFailed as error:
            failure = error
        if self.any_worker(failure is not None)[0]:
            first = next(filter(None, self.collect(failure)))
            raise SharedFailure(str(first)) from first


@dataclass(frozen=True)
class RankZeroLogger:
    folder: RunFolder
    is_rank_zero: bool

    def status(self, **changes: Any) -> None:
        if self.is_rank_zero:
            self.folder.status.update(**_for_json(changes))

    def advance(self, phase: Phase, activity: str, **changes: Any) -> None:
        if self.is_rank_zero:
            self.folder.status.advance(phase, activity, **_for_json(changes))

    def metrics(self, **values: Any) -> None:
        if self.is_rank_zero:
            self.folder.metrics.append(**_for_json(values))

    def fault(self, text: str) -> None:
        if self.is_rank_zero:
            self.folder.report_fault(text)


def _for_json(values: dict[str, Any]) -> dict[str, Any]:
    """Which has no NaN."""
    return {name: None if isinstance(its, float) and not math.isfinite(its) else its for name, its in values.items()}
