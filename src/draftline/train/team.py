"""How the workers agree: on the CPU, so that one that waits for another leaves its GPU free."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from draftline.errors import RunFailed

Value = TypeVar("Value")
_NEVER = timedelta(days=1)  # the watchdog ends a hang, and saves the stacks first


class SharedFailure(RunFailed):
    """Raised on every worker at the same point, between two updates. So they can still save a checkpoint."""


class Team:
    """Every worker must make the same calls, in the same order."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.leads = self.rank == 0
        self._group = distributed.new_group(backend="gloo", timeout=_NEVER)

    def anyone(self, *flags: bool) -> list[bool]:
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
        if self.anyone(failure is not None)[0]:
            first = next(filter(None, self.collect(failure)))
            raise SharedFailure(str(first)) from first
