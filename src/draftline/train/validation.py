"""Scores on the held-out documents, which the workers share out."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from draftline.drafter.acceptance import AcceptanceStats, agreement, measure
from draftline.drafter.pack import Example
from draftline.errors import RunFailed
from draftline.runs.metrics import position_keys
from draftline.runs.status import Phase
from draftline.train.distributed import RankZeroLogger
from draftline.train.loader import BatchLoader
from draftline.train.zero import ZeroEngine


@dataclass(frozen=True)
class Validation:
    loader: BatchLoader
    engine: ZeroEngine
    logger: RankZeroLogger

    def score_the_data(self) -> None:
        with self.engine.group.together():
            mine = agreement(self.engine.step.shared, self._documents())
        agreeing, tokens = self.engine.total(*mine)
        self.logger.status(agreement=agreeing / tokens)

    def score_the_drafter(self, step: int, record: bool = True) -> float:
        began, group = time.monotonic(), self.engine.group
        with group.together():
            mine = measure(self.engine.step, self.loader.packer, self._documents())
        tally = sum(group.collect(mine), AcceptanceStats())
        if not math.isfinite(loss := tally.loss / tally.slots):
            raise RunFailed(f"The held-out loss is not finite at step {step}. Try a lower train.lr.")
        length, rate = tally.acceptance_length, tally.tokens / (time.monotonic() - began)
        if record:
            self.logger.metrics(
                step=step, acceptance_length=length, validation_loss=loss, **position_keys(tally.by_position)
            )
        self.logger.status(acceptance_length=length, validated_step=step, validation_rate=rate)
        return length

    def _documents(self) -> Iterator[Example]:
        for count, example in enumerate(self.loader.validation(), 1):
            self.logger.advance(Phase.VALIDATING, f"validating: document {count}")
            yield example
