"""Chooses where blocks start, and says which of their drafted tokens have a label.

An anchor is a token that the target has just produced. Its block holds that token and then mask tokens, and drafts the
tokens that follow the anchor.
"""

import math
from collections.abc import Sequence

import numpy as np


def all_anchors(loss_mask: np.ndarray) -> np.ndarray:
    """Returns the position of every supervised token that is followed by another supervised token."""
    return np.flatnonzero(loss_mask[:-1] & loss_mask[1:])


def sample_anchors(loss_mask: np.ndarray, per_token: float, seed: Sequence[int], pass_index: int) -> np.ndarray:
    """Returns the anchors of one pass, in ascending order.

    All passes over a document take their anchors in turn from the same shuffle, so each pass gets new ones.
    """
    shuffled = np.random.default_rng(seed).permutation(all_anchors(loss_mask))
    count = math.ceil(per_token * len(shuffled))
    return np.sort(shuffled.take(pass_index * count + np.arange(count), mode="wrap"))


def label_mask(loss_mask: np.ndarray, anchors: np.ndarray, speculative_tokens: int) -> np.ndarray:
    """Returns which drafted tokens have a label: [anchors, speculative tokens].

    Labels stop at the end of the turn, so they never go past the end of the document.
    """
    positions = anchors[:, None] + 1 + np.arange(speculative_tokens)
    return np.logical_and.accumulate(np.append(loss_mask, False).take(positions, mode="clip"), axis=1)
