"""Describes the ways to serve a target, and holds the one rule that chooses among them."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import BaseModel

from draftline.target.serving import SampleMethod

Schedule = tuple[tuple[int, int, int], ...]  # vLLM's `num_speculative_tokens_per_batch_size`: from, to, tokens

_WORTHWHILE = 1.02  # A smaller gain is within the noise of a benchmark, so the simpler line is kept.
_TOLERATED = 0.97  # Below this share of the fastest other way's speed, a line is clearly slower.
# A model can't show a small loss to the MTP head, whose acceptance it only assumes. So it asks for this share of it.
_MODELLED_MTP_SHARE = 0.92


@dataclass(frozen=True)
class Arm:
    """One way to speculate: not at all, with the target's own MTP head, or with a drafter."""

    method: Literal["none", "mtp", "dflash"]
    tokens: int = 0  # vLLM's num_speculative_tokens
    drafter: str | None = None
    sample_method: SampleMethod = "greedy"
    schedule: Schedule = ()

    def following(self, tokens_by_load: Mapping[int, int]) -> Self:
        """Returns the arm that verifies so many tokens at each number of requests.

        A batch between two loads gets the length of the larger one, because drafting too much costs more than drafting
        too little. vLLM extends the last range to all larger batches.
        """
        schedule: list[tuple[int, int, int]] = []
        for below, load in pairwise([0, *sorted(tokens_by_load)]):
            tokens = tokens_by_load[load]
            first = schedule.pop()[0] if schedule and schedule[-1][2] == tokens else below + 1
            schedule.append((first, load, tokens))
        return replace(self, tokens=max(tokens_by_load.values()), schedule=tuple(schedule) if len(schedule) > 1 else ())

    def tokens_at(self, load: int) -> int:
        return next((tokens for first, _, tokens in reversed(self.schedule) if first <= load), self.tokens)

    @property
    def name(self) -> str:
        if self.schedule:
            return "the serve line"
        name = self.drafter or {"none": "no speculation", "mtp": "the target's MTP head"}[self.method]
        return name + ", sampling its drafts" * (self.sample_method == "probabilistic")

    @property
    def options(self) -> dict[str, Any]:
        """The entries of vLLM's speculative config that differ from its defaults."""
        sampling = {"draft_sample_method": self.sample_method} if self.sample_method != "greedy" else {}
        return sampling | ({"num_speculative_tokens_per_batch_size": self.schedule} if self.schedule else {})


class Option(BaseModel, frozen=True):
    """An arm with its speed, which is either measured or modelled. The keys are numbers of requests at a time."""

    arm: Arm
    tokens_per_second: dict[int, float]
    acceptance_length: dict[int, float | None] = {}
    requests_that_fit: int | None = None  # in the KV cache at once, by the model


class Choice(BaseModel, frozen=True):
    """Holds the best option of each method, and says which of them to serve."""

    none: Option
    mtp: Option | None
    drafter: Option
    baseline: Literal["none", "mtp"]  # the better way to serve without the drafter
    is_faster: bool  # whether the drafter's line beats that
    pays_at: tuple[int, ...]  # the loads at which some line of the drafter is the fastest way to serve
    loses_at: tuple[int, ...]  # the loads at which even its best line is clearly slower than another way

    @classmethod
    def among(cls, options: Sequence[Option], is_measured: bool) -> Self:
        """Takes the line with the best mean speed, among those that are not clearly slower at any load.

        If every line of a method is slower somewhere, the one that loses the least is taken.
        """
        (none,), mtps, drafters = ([one for one in options if one.arm.method == m] for m in ("none", "mtp", "dflash"))

        def ratios(option: Option, mtp_share: float = 1 if is_measured else _MODELLED_MTP_SHARE) -> dict[int, float]:
            """Compares an option with the fastest way to serve each load without the drafter."""
            rivals = [(1, none), *((mtp_share, mtp) for mtp in mtps)]
            return {
                load: rate / max(share * rival.tokens_per_second[load] for share, rival in rivals)
                for load, rate in option.tokens_per_second.items()
            }

        def rank(option: Option, handicap: float = 1) -> tuple[float, float]:
            values = ratios(option).values()
            return min(_TOLERATED, *values), statistics.geometric_mean(values) / handicap

        mtp = max(mtps, key=rank, default=None)
        # A model has no noise, so there a line that follows the load need only gain that much at one load.
        for_a_schedule = _WORTHWHILE ** (1 if is_measured else 1 / len(none.tokens_per_second))
        drafter = max(drafters, key=lambda one: rank(one, for_a_schedule if one.arm.schedule else 1))
        baseline = mtp if mtp and rank(mtp, _WORTHWHILE) > rank(none) else none
        return cls(
            none=none,
            mtp=mtp,
            drafter=drafter,
            baseline="mtp" if baseline is mtp else "none",
            is_faster=rank(drafter, _WORTHWHILE) > rank(baseline),
            pays_at=tuple(sorted({load for one in drafters for load, r in ratios(one, 1).items() if r > _WORTHWHILE})),
            loses_at=tuple(load for load, ratio in ratios(drafter).items() if ratio < _TOLERATED),
        )

    @property
    def loads(self) -> list[int]:
        return [*self.none.tokens_per_second]

    def arm(self, with_drafter: bool) -> Arm:
        without = self.mtp if self.mtp and self.baseline == "mtp" else self.none
        return (self.drafter if with_drafter else without).arm


def follow_the_load(fixed: Sequence[Option], idle: Option | None) -> Arm:
    """Returns the arm that takes, at each load, the length of the fastest of these arms of one drafter.

    `idle` is the speed with no drafts to verify, or None if the line may not stop drafting.
    """

    def best_length(load: int) -> int:
        best = max(fixed, key=lambda option: option.tokens_per_second[load])
        is_futile = idle and best.tokens_per_second[load] < idle.tokens_per_second[load]
        return 0 if is_futile else best.arm.tokens

    return fixed[0].arm.following({load: best_length(load) for load in fixed[0].tokens_per_second})


def in_words(loads: Iterable[int]) -> str:
    """Returns a phrase such as `1, 8 and 32 requests`."""
    *first, last = map(str, loads)
    return f"{', '.join(first)} and {last} requests" if first else f"{last} request{'s' * (last != '1')}"
