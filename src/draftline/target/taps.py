"""Chooses the layers that the drafter reads. Only this module knows both ways to number them.

A *tap* i is the output of layer i, counted from 0, as in `target.layers` and z-lab's configs.
vLLM, speculators and transformers count the embedding as state 0, so their *state id* is i + 1.
"""

from collections.abc import Iterable

_TAPS = 5


def default_taps(layers: int) -> tuple[int, ...]:
    """Returns taps that are evenly spread from the second layer to the third from last, as in the DFlash paper."""
    first, last = (1, layers - 3) if layers >= 5 else (0, layers - 1)
    return tuple(sorted({round(first + i * (last - first) / (_TAPS - 1)) for i in range(_TAPS)}))


def to_state_ids(taps: Iterable[int]) -> list[int]:
    return [tap + 1 for tap in taps]


def from_state_ids(state_ids: Iterable[int]) -> tuple[int, ...]:
    return tuple(state_id - 1 for state_id in state_ids)


def served_layers(taps: Iterable[int], layers: int) -> tuple[int, ...]:
    """Returns the layers in a state file: the taps, and then the last layer, from which the labels are computed.

    They are in ascending order, because vLLM returns them in that order. Each appears once, because vLLM fails on a
    repeated layer.
    """
    return tuple(sorted({*taps, layers - 1}))
