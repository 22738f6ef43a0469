"""Where blocks start, and which of their slots have a label.

An anchor is a token that the target has just produced. Its block holds that token and
`block_size - 1` mask tokens, and slot k of the block predicts the token k places after the anchor.
"""

import math
from collections.abc import Sequence

import numpy as np


def all_anchors(loss_mask: np.ndarray) -> np.ndarray:
    """Every supervised token that has another after it."""
    return np.flatnonzero(loss_mask[:-1] & loss_mask[1:])


def sample_anchors(loss_mask: np.ndarray, per_token: float, seed: Sequence[int], pass_index: int) -> np.ndarray:
    """One pass's anchors, ascending. A document's passes deal from one shuffle, so each gets fresh ones."""
    deck = np.random.default_rng(seed).permutation(all_anchors(loss_mask))
    count = math.ceil(per_token * len(deck))
    return np.sort(deck.take(pass_index * count + np.arange(count), mode="wrap"))


def labelled_slots(loss_mask: np.ndarray, anchors: np.ndarray, block_size: int) -> np.ndarray:
    """[anchors, block_size - 1]. Labels stop where the turn does, and so never leave the document."""
    positions = anchors[:, None] + np.arange(1, block_size)
    return np.logical_and.accumulate(np.pad(loss_mask, (0, block_size))[positions], axis=1)
