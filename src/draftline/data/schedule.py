"""Which documents each step trains on: a pure function of their lengths and a few settings.

Documents *arrive* from the target in a shuffled stream, once an epoch, and time is counted in tokens
arrived. An arrival is visited `passes` times: at once, and then at random times spread over the next
`window_tokens`. The visits, in order of time, are cut into steps of `batch_tokens`.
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
    ) -> None:
        rng = np.random.default_rng(seed)
        self.document = np.concatenate([rng.permutation(documents) for _ in range(epochs)])
        self.tokens = lengths[self.document]
        self._arrived = np.cumsum([0, *self.tokens])
        total = self._arrived[-1]

        # When the whole stream fits in the window nothing need leave, and passes are as far apart as epochs.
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
        self.last_step = np.where(step_of <= self.steps, step_of, 0).max(axis=1)  # 0 if the run ends before

    def visits(self, step: int) -> list[Visit]:
        span = slice(self._edges[step - 1], self._edges[step])
        pairs = zip(self._arrival[span].tolist(), self._pass[span].tolist(), strict=True)
        return [Visit(arrival, int(self.document[arrival]), pass_index) for arrival, pass_index in pairs]

    def arrivals_after(self, step: int) -> np.ndarray:
        """What the later steps use, in the order of arrival: first what is in the window, then the rest."""
        return np.flatnonzero(self.last_step > step)

    def target_tokens(self, step: int) -> int:
        """The tokens that have gone through the target for the steps up to this one."""
        return int(self._arrived[np.searchsorted(self.first_step, step, side="right")])

    def peak(self, sizes: np.ndarray) -> int:
        """The most that is ever held at once, given each arrival's size, with no asking ahead."""
        used = self.last_step > 0
        come = np.bincount(self.first_step[used], sizes[used], self.steps + 2)
        gone = np.bincount(self.last_step[used] + 1, sizes[used], self.steps + 2)
        return int((come - gone).cumsum().max())


def _cut(tokens: np.ndarray, batch_tokens: int) -> list[int]:
    """Edges of consecutive batches. Each has as many visits as fit, and at least one."""
    before = np.concatenate([[0], np.cumsum(tokens)])
    edges = [0]
    while (start := edges[-1]) < len(tokens):
        edges.append(max(start + 1, int(np.searchsorted(before, before[start] + batch_tokens, side="right")) - 1))
    return edges
