"""Chooses the rows to take from each source. It needs only their numbers, so no other row is ever tokenised."""

from collections.abc import Sequence

import numpy as np

from draftline.config.schema import Source
from draftline.errors import BadInput


def choose_rows(sources: Sequence[Source], rows: Sequence[int], limit: int | None, seed: int) -> list[np.ndarray]:
    """Returns one flag for each row of each source. No row is taken twice, because passes already repeat rows."""
    rng = np.random.default_rng(seed)
    if not any(source.count or source.weight for source in sources):
        chosen = np.zeros(sum(rows), bool)
        chosen[rng.permutation(sum(rows))[:limit]] = True
        return np.split(chosen, np.cumsum(rows)[:-1])
    return [rng.permutation(has) < takes for has, takes in zip(rows, shares(sources, rows, limit), strict=True)]


def shares(sources: Sequence[Source], rows: Sequence[int], limit: int | None) -> list[int]:
    for source, has in zip(sources, rows, strict=True):
        if (source.count or 0) > has:
            raise BadInput(f"{source.name} has {has:,} rows, and its count is {source.count:,}. Lower that.")
    # The weighted sources keep their proportions, so the one that runs out first sets the size of all.
    unit = min((has / s.weight for s, has in zip(sources, rows, strict=True) if s.weight), default=0)
    wanted = np.array([unit * s.weight if s.weight else s.count or has for s, has in zip(sources, rows, strict=True)])
    edges = np.cumsum([0, *wanted]) * min(1, (limit or np.inf) / wanted.sum())
    return np.minimum(np.diff(edges.round()), rows).astype(int).tolist()
