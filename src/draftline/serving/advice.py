"""Derives from a benchmark's rows how a drafter should be served, as the load changes."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from pydantic import BaseModel

from draftline.target.serving import SampleMethod

Schedule = tuple[tuple[int, int, int], ...]  # vLLM's `num_speculative_tokens_per_batch_size`: from, to, tokens
Speedups = dict[tuple[SampleMethod, int, int], float]  # by sample method, speculative tokens and concurrency

_WORTHWHILE = 1.02  # A smaller speed-up is within the noise of a benchmark.


class Advice(BaseModel, frozen=True):
    drafter: str
    sample_method: SampleMethod
    schedule: Schedule
    command: Sequence[str] = ()  # the whole `vllm serve` line
    speed_ups: dict[int, float] = {}  # of that line, by concurrency. It is empty if the line could not be measured.

    @classmethod
    def derive(cls, drafter: str, speed_ups: Speedups) -> Self:
        """Takes the best number of tokens at each measured concurrency, and none where speculation does not pay.

        A batch between two measured sizes gets the setting of the larger one, because drafting too much costs more than
        drafting too little. Batches beyond the largest one are not speculated on.
        """
        best: dict[SampleMethod, dict[int, tuple[float, int]]] = {}
        for (method, tokens, concurrency), speed_up in speed_ups.items():
            so_far = best.setdefault(method, {}).get(concurrency, (_WORTHWHILE, 0))
            best[method][concurrency] = max(so_far, (speed_up, tokens))
        method = max(best, key=lambda name: statistics.geometric_mean(gain for gain, _ in best[name].values()))
        sizes, schedule = sorted(best[method]), list[tuple[int, int, int]]()
        for below, size in pairwise([0, *sizes, sizes[-1] + 1]):
            tokens = best[method].get(size, (1, 0))[1]
            first = schedule.pop()[0] if schedule and schedule[-1][2] == tokens else below + 1
            schedule.append((first, size, tokens))  # vLLM extends the last range to all larger batches.
        return cls(drafter=drafter, sample_method=method, schedule=tuple(schedule))

    @classmethod
    def fixed(cls, drafter: str, speed_ups: Speedups) -> Self | None:
        """Takes the best number of tokens among those that were slower at no concurrency, if there is one."""
        arms: dict[tuple[SampleMethod, int], dict[int, float]] = {}
        for (method, tokens, concurrency), speed_up in speed_ups.items():
            arms.setdefault((method, tokens), {})[concurrency] = speed_up
        if not (steady := [arm for arm, measured in arms.items() if min(measured.values()) >= 1]):
            return None
        method, tokens = max(steady, key=lambda arm: statistics.geometric_mean(arms[arm].values()))
        measured = arms[method, tokens]
        return cls(drafter=drafter, sample_method=method, schedule=((1, max(measured), tokens),), speed_ups=measured)

    @property
    def tokens(self) -> int:
        return max(tokens for *_, tokens in self.schedule)

    def tokens_at(self, concurrency: int) -> int:
        return [tokens for first, _, tokens in self.schedule if first <= concurrency][-1]

    @property
    def pays_up_to(self) -> int:
        """The largest concurrency up to which the line was never slower than no speculation, or 0."""
        limit = 0
        for concurrency, speed_up in sorted(self.speed_ups.items()):
            if speed_up < 1:
                break
            limit = concurrency
        return limit

    def verdict(self) -> str:
        if self.tokens and not self.speed_ups:
            return "The serve line that follows the load could not be measured, so it is not advised."
        if not self.pays_up_to:
            return "This drafter did not make serving faster here. Serve with no speculation."
        load = f"up to {self.pays_up_to} requests" if self.pays_up_to > 1 else "one request"
        if self.pays_up_to < max(self.speed_ups):
            # With 0 tokens nothing is verified, but vLLM still runs the drafter.
            return (
                f"This line is faster for {load} at a time. Under more load it was slower, "
                "so serve such a load with no speculation."
            )
        return f"This line was never slower than no speculation, for {load} at a time."
