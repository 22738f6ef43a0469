"""Defines the plugin's Prometheus metrics, and works out the live acceptance from vLLM's own counters."""

import time
from collections import Counter as Tally
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

from draftline.serving.plugin.protocol import Point

ENOUGH_ROUNDS = 2000  # With fewer, chance moves the acceptance length by several percent.
_LIVE_SECONDS = 300
_POINT_SECONDS = 60
_POINTS = 1440


def _gauge(name: str, meaning: str) -> Gauge:
    gauge = Gauge(f"draftline:{name}", meaning, multiprocess_mode="mostrecent")
    gauge.set(float("nan"))  # A zero would set off an alert before the first request.
    return gauge


REQUESTS = Counter("draftline:requests", "Responses that were recorded, or left out, by outcome.", ["outcome"])
ACCEPTANCE = _gauge("acceptance_length", "Tokens for each round of verification, in the most recent traffic.")
PROMOTED = _gauge("promoted_acceptance_length", "The acceptance length with which the drafter was promoted.")
LAST_SWAP = _gauge("last_swap_timestamp_seconds", "When the drafter was swapped in.")


class Reading(NamedTuple):
    """vLLM's counters at one moment."""

    time: float
    rounds: int = 0
    accepted_tokens: int = 0

    def since(self, earlier: "Reading") -> "Reading":
        return Reading(self.time, self.rounds - earlier.rounds, self.accepted_tokens - earlier.accepted_tokens)

    @property
    def acceptance_length(self) -> float | None:
        return 1 + self.accepted_tokens / self.rounds if self.rounds else None


def read_counters(registry: CollectorRegistry) -> tuple[Reading, dict[str, int]]:
    """Returns vLLM's counters, and the recorder's outcomes. Both are summed over all the server's processes."""
    totals, outcomes = Tally[str](), Tally[str]()
    for sample in (sample for family in registry.collect() if family.type == "counter" for sample in family.samples):
        totals[sample.name] += int(sample.value)
        if sample.name == "draftline:requests_total":
            outcomes[sample.labels["outcome"]] += int(sample.value)
    rounds, accepted = (totals[f"vllm:spec_decode_num_{name}_total"] for name in ("drafts", "accepted_tokens"))
    return Reading(time.time(), rounds, accepted), dict(outcomes)


class History:
    """Keeps a reading for each minute that had traffic."""

    def __init__(self, start: Reading) -> None:
        self._readings = deque([start], maxlen=_POINTS + 1)

    def add(self, now: Reading) -> None:
        last = self._readings[-1]
        if now.rounds > last.rounds and now.time - last.time >= _POINT_SECONDS:
            self._readings.append(now)

    def mark(self, swap: Reading) -> None:
        """Ends a point at a swap, so that no point mixes two drafters."""
        if swap.rounds > self._readings[-1].rounds:
            self._readings.append(swap)

    def live(self, now: Reading, swap: Reading) -> float | None:
        """Returns the acceptance length of the last minutes, or of longer if those have too few rounds."""
        starts = (
            reading
            for reading in reversed(self._readings)
            if reading.time <= now.time - _LIVE_SECONDS and swap.rounds <= reading.rounds <= now.rounds - ENOUGH_ROUNDS
        )
        return now.since(next(starts, swap)).acceptance_length

    def points(self, now: Reading) -> list[Point]:
        steps = (later.since(earlier) for earlier, later in pairwise([*self._readings, now]))
        return [Point(**step._asdict()) for step in steps if step.rounds > 0]
