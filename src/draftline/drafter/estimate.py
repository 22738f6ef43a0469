"""Estimates an acceptance length, or a ratio of two, with its confidence interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

FEWEST_CONVERSATIONS = 10  # With fewer, resampling gives intervals that are far too narrow.
_RESAMPLES = 2000
_SHORTEST_BAND = 512  # Contexts are grouped below this many tokens, and then by powers of two.


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None  # the 95% confidence interval, or None if there is only one sample

    @classmethod
    def ratio(cls, above: Sequence[int], below: Sequence[int]) -> Self:
        """Estimates the ratio of two sums over conversations.

        Whole conversations are resampled, because the rounds within one are far from independent.
        """
        import numpy as np  # `draftline status` only shows estimates, and must start quickly.

        pairs = np.array([pair for pair in zip(above, below, strict=True) if pair[1]])
        rng = np.random.default_rng(0)
        sums = np.array([pairs[rng.integers(len(pairs), size=len(pairs))].sum(0) for _ in range(_RESAMPLES)])
        low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975]).tolist()
        return cls(sum(above) / sum(below), (low, high) if len(pairs) > 1 else None)

    def __str__(self) -> str:
        return f"{self.value:.3f}" + (" ({:.3f} to {:.3f})".format(*self.interval) if self.interval else "")


def sum_by_conversation(groups: Sequence[int], *counts: Sequence[int]) -> list[list[int]]:
    """Adds up each list of the documents' counts over the documents of one conversation."""
    import numpy as np

    _, conversation = np.unique(np.array(groups, np.uint64), return_inverse=True)
    return [np.bincount(conversation, values).astype(int).tolist() for values in counts]


def context_band(tokens: int) -> int:
    """Returns the band in which a context of so many tokens is scored. A band is named by its upper end."""
    return max(_SHORTEST_BAND, 1 << tokens.bit_length())


def band_label(band: int) -> str:
    return f"under {band:,}" if band == _SHORTEST_BAND else f"{band // 2:,} to {band:,}"
