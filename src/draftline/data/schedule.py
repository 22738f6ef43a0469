"""Decides which documents each step trains on, as a pure function of their lengths and a few settings.

Documents *arrive* from the target in a shuffled stream, once in each epoch. Time is counted in the tokens that have
arrived. Each arrival is *visited* `passes` times: first when it arrives, and then at random times within the next
`window_tokens`. The visits are sorted by time and cut into steps of `batch_tokens`.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Visit:
    arrival: int
    document: int
    pass_index: int


class Schedule:
    """Steps count from 1. `document`, `first_step` and `last_step` are indexed by arrival."""

    def __init__(
        self,
        documents: np.ndarray,  # indices into lengths
        lengths: np.ndarray,
        *,
        seed: int,
        epochs: int,
        passes: int,
        batch_tokens: int,
        window_tokens: int,
        max_steps: int | None = None,
        together: np.ndarray | None = None,  # Documents with equal labels here arrive in a row, in their order.
    ) -> None:
        rng = np.random.default_rng(seed)
        labels = np.arange(len(documents)) if together is None else together
        self.document = np.concatenate([documents[_shuffled(labels, rng)] for _ in range(epochs)])
        self.tokens = lengths[self.document]
        self._arrived = np.cumsum([0, *self.tokens])
        total = self._arrived[-1]

        # If the whole stream fits in the window, nothing has to be evicted, and passes are as far apart as epochs.
        gap = total if total <= window_tokens else window_tokens / max(1, passes - 1)
        delay = gap * (np.arange(passes) - rng.random((len(self.tokens), passes)))
        delay[:, 0] = 0
        order = np.argsort((self._arrived[:-1, None] + delay).ravel(), kind="stable")
        self._arrival, self._pass = np.divmod(order, passes)

        self._edges = _cut(self.tokens[self._arrival], batch_tokens)
        step_of = np.empty_like(order)
        step_of[order] = np.repeat(np.arange(1, len(self._edges)), np.diff(self._edges))
        step_of = step_of.reshape(-1, passes)
        self.steps = min(len(self._edges) - 1, max_steps or len(self._edges))
        self.first_step = step_of[:, 0]
        self.last_step = np.where(step_of <= self.steps, step_of, 0).max(axis=1)  # 0 if it is never visited

    def visits(self, step: int) -> list[Visit]:
        span = slice(self._edges[step - 1], self._edges[step])
        pairs = zip(self._arrival[span].tolist(), self._pass[span].tolist(), strict=True)
        return [Visit(arrival, int(self.document[arrival]), pass_index) for arrival, pass_index in pairs]

    def arrivals_after(self, step: int) -> np.ndarray:
        """Returns the arrivals that later steps use, in order. Those that are already in the window come first."""
        return np.flatnonzero(self.last_step > step)

    def target_tokens(self, step: int) -> int:
        """Returns how many tokens the target has processed for the steps up to and including this one."""
        return int(self._arrived[np.searchsorted(self.first_step, step, side="right")])

    def peak(self, sizes: np.ndarray) -> int:
        """Returns the largest total size that is held at once, given each arrival's size, if nothing is prefetched."""
        used = self.last_step > 0
        added = np.bincount(self.first_step[used], sizes[used], self.steps + 2)
        freed = np.bincount(self.last_step[used] + 1, sizes[used], self.steps + 2)
        return int((added - freed).cumsum().max())


def _shuffled(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns a random order, in which all entries with one label follow the first of them."""
    _, first, label = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(rng.permutation(len(labels)))[first][label], kind="stable")


def _cut(tokens: np.ndarray, batch_tokens: int) -> list[int]:
    """Returns the boundaries of consecutive batches. Each batch has as many visits as fit, and at least one."""
    before = np.concatenate([[0], np.cumsum(tokens)])
    edges = [0]
    while (start := edges[-1]) < len(tokens):
        edges.append(max(start + 1, int(np.searchsorted(before, before[start] + batch_tokens, side="right")) - 1))
    return edges
