"""Lets the workers make decisions together, and report to the run's folder."""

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
_LONG_TIMEOUT = timedelta(days=1)  # The watchdog ends a hang sooner, and saves the stack traces first.


class SharedFailure(RunFailed):
    """Every worker raises this at the same point between two updates, so they can still save a checkpoint."""

    def __init__(self, first: RunFailed) -> None:
        super().__init__(first.cause, first.remedy, first.details)
        self.first = first  # the error of the lowest rank that failed


class ControlGroup:
    """Exchanges flags and small objects between the workers. All must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.is_rank_zero = self.rank == 0
        self._group = distributed.new_group(backend="gloo", timeout=_LONG_TIMEOUT)

    def any_worker(self, *flags: bool) -> list[bool]:
        """Returns, for each flag, whether it is true on any worker."""
        if self.size == 1:  # The loop calls this three times a step, and gloo takes long even for one worker.
            return list(map(bool, flags))
        counts = torch.tensor(flags, dtype=torch.int32)
        distributed.all_reduce(counts, group=self._group)
        return counts.bool().tolist()

    def collect(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self._group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes the block fail on every worker if it fails on one.

        The block must not contain a collective operation.
        """
        failure: RunFailed | None = None
        try:
            yield
        except RunFailed as error:
            failure = error
        if self.any_worker(failure is not None)[0]:
            raise SharedFailure(next(filter(None, self.collect(failure))))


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
    """Replaces NaN and infinity with None, because JSON can't represent them."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in values.items()
    }
