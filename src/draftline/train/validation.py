"""Scores on the held-out documents, which the workers share out."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from draftline.drafter.acceptance import Tally, agreement, measure
from draftline.drafter.pack import Example
from draftline.errors import RunFailed
from draftline.run.metrics import position_keys
from draftline.train.feed import Feed
from draftline.train.voice import Voice
from draftline.train.zero import Learner


@dataclass(frozen=True)
class Validation:
    feed: Feed
    learner: Learner
    voice: Voice

    def score_the_data(self) -> None:
        with self.learner.team.together():
            mine = agreement(self.learner.step.shared, self._documents())
        agreeing, tokens = self.learner.total(*mine)
        self.voice.status(agreement=agreeing / tokens)

    def score_the_drafter(self, step: int, record: bool = True) -> float:
        began, team = time.monotonic(), self.learner.team
        with team.together():
            mine = measure(self.learner.step, self.feed.packer, self._documents())
        tally = sum(team.collect(mine), Tally())
        if not math.isfinite(loss := tally.loss / tally.slots):
            raise RunFailed(f"The held-out loss is not finite at step {step}. Try a lower train.lr.")
        length, rate = tally.acceptance_length, tally.tokens / (time.monotonic() - began)
        if record:
            self.voice.metrics(
                step=step, acceptance_length=length, validation_loss=loss, **position_keys(tally.by_position)
            )
        self.voice.status(acceptance_length=length, validated_step=step, validation_rate=rate)
        return length

    def _documents(self) -> Iterator[Example]:
        for count, example in enumerate(self.feed.validation(), 1):
            self.voice.status(activity=f"validating: document {count}")
            yield example
