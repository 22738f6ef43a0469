"""Watches a server's counters after a swap, and judges the drafter that it now has."""

import math
import time
from typing import NamedTuple

from draftline.runs.tuning import Tally
from draftline.serving.plugin.protocol import ServerStatus
from draftline.serving.swap import server_status

IDLE_SECONDS = 30
_WATCH_SECONDS = 300
_RECENT_SECONDS = 30
_POLL_SECONDS = 1
_FEWEST_ROUNDS, _ENOUGH_ROUNDS = 500, 2000
_TOLERANCE = 0.02
# vLLM counts only sums, so the noise is assumed: a response has 60 rounds, and responses' accepted tokens a round
# differ by 40%. The relative error over n rounds is then this, divided by the root of n.
_NOISE = 0.4 * math.sqrt(60)


class Observation(NamedTuple):
    tally: Tally | None
    is_worse: bool | None  # None if the traffic has not sufficed, or the server has been given another drafter


def recent_tally(status: ServerStatus) -> Tally | None:
    """Returns the served drafter's last minute, or as little more as has enough rounds, because traffic drifts."""
    rounds = accepted = 0
    for point in reversed(status.history):
        is_enough = rounds >= _ENOUGH_ROUNDS and point.time < status.history[-1].time - _RECENT_SECONDS
        if is_enough or rounds >= status.rounds:
            break
        rounds, accepted = rounds + point.rounds, accepted + point.accepted_tokens
    return Tally(acceptance_length=1 + accepted / rounds, rounds=rounds) if rounds else None


def is_worse(live: Tally, reference: Tally, seconds: float) -> bool | None:
    """A difference beyond the noise decides at once. Otherwise the answer is None until the watch has had its time."""
    if live.rounds < _FEWEST_ROUNDS:
        return None
    accepted = (live.acceptance_length + reference.acceptance_length) / 2 - 1
    error = accepted * _NOISE * math.sqrt(1 / live.rounds + 1 / reference.rounds)
    shortfall = (1 - _TOLERANCE) * reference.acceptance_length - live.acceptance_length
    is_over = seconds >= _WATCH_SECONDS and live.rounds >= _ENOUGH_ROUNDS
    return shortfall > 0 if is_over or abs(shortfall) > 3 * error else None


def watch(url: str, path: str, reference: Tally, idle_seconds: float = IDLE_SECONDS) -> Observation:
    """Watches the drafter at `path` until it can be judged, or until the server has been idle for so long."""
    began = last_active = time.monotonic()
    tally = None
    while (status := server_status(url)).drafter and status.drafter.path == path:
        if status.rounds and (not tally or status.rounds != tally.rounds):
            tally = Tally(acceptance_length=1 + status.accepted_tokens / status.rounds, rounds=status.rounds)
            last_active = time.monotonic()
        if tally and (answer := is_worse(tally, reference, time.time() - status.drafter.swapped_at)) is not None:
            return Observation(tally, answer)
        if time.monotonic() > min(last_active + idle_seconds, began + max(idle_seconds, _WATCH_SECONDS)):
            break
        time.sleep(_POLL_SECONDS)
    return Observation(tally, None)
