"""Names the part of a long document whose hidden states a drafter needs.

A drafter with a window in every layer reads only the states just before each anchor, and its positions are relative. So
the tokens near the responses, laid end to end, give the same loss as the whole document. The target still reads it all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Excerpt:
    spans: tuple[tuple[int, int], ...]  # the start and the end of each run of wanted tokens, in ascending order
    branches: tuple[int, ...] = ()  # the lengths of the prefixes at which other documents part from this one

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(start, end) for start, end in self.spans])

    @property
    def tokens(self) -> int:
        return sum(end - start for start, end in self.spans)


class Origin(NamedTuple):
    """Says where an excerpt's tokens are from."""

    input_ids: np.ndarray  # of the whole document
    positions: np.ndarray  # of the excerpt's tokens in it
