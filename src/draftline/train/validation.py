"""Scores the drafter on the held-out documents, which are divided among the workers."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from draftline.data.corpus import MAIN
from draftline.drafter.acceptance import AcceptanceStats, agreement, measure
from draftline.drafter.pack import Example
from draftline.errors import Diverged
from draftline.runs.metrics import OTHER_SET_PREFIX, context_keys, length_keys, position_keys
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
            local_counts = agreement(self.engine.step.shared, self._documents())
        agreeing, tokens = self.engine.total(*local_counts)
        self.logger.status(agreement=agreeing / tokens)

    def score_the_drafter(self, step: int, record: bool = True) -> float:
        """Returns the acceptance length on the run's own held-out documents. The other sets are only reported."""
        began = time.monotonic()
        stats = self._measure(MAIN)
        if not math.isfinite(loss := stats.loss / stats.slots):
            raise Diverged(f"The held-out loss is not finite at step {step}.", "Try a lower train.lr.", step=step)
        rate, estimate = stats.tokens / (time.monotonic() - began), stats.estimate
        others = {name: self._measure(name) for name in self.loader.plan.split.other_validation}
        lengths = {name: other.acceptance_length for name, other in others.items() if other.rounds}
        if record:
            self.logger.metrics(
                step=step,
                **_acceptance_keys(stats),
                validation_loss=loss,
                **position_keys(stats.by_position),
                **context_keys({band: _acceptance_keys(part) for band, part in stats.by_context.items()}),
                **{OTHER_SET_PREFIX + name: length for name, length in lengths.items()},
            )
        self.logger.status(
            acceptance_length=estimate.value,
            acceptance_interval=estimate.interval,
            other_acceptance=lengths,
            validated_step=step,
            validation_rate=rate,
        )
        return estimate.value

    def _measure(self, name: str) -> AcceptanceStats:
        with self.engine.group.together():
            serving = self.loader.plan.job.serving
            local_stats = measure(self.engine.step, self.loader.packer, self._documents(name), serving)
        return sum(self.engine.group.collect(local_stats), AcceptanceStats())

    def _documents(self, name: str = MAIN) -> Iterator[Example]:
        for count, example in enumerate(self.loader.validation(name), 1):
            self.logger.advance(Phase.VALIDATING, f"validating: document {count}")
            yield example


def _acceptance_keys(stats: AcceptanceStats) -> dict[str, float | None]:
    low, high = stats.estimate.interval or (None, None)
    return {
        "acceptance_length": stats.acceptance_length,
        "acceptance_low": low,
        "acceptance_high": high,
        "validated_conversations": stats.conversations,
        **length_keys(stats.by_length),
    }
