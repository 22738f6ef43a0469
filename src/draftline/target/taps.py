"""Which layers the drafter reads. The only place that knows both ways to number them.

A *tap* i is the output of layer i, counted from 0, as in `target.layers` and z-lab's configs.
vLLM, speculators and transformers count the embedding as state 0, so their *state id* is i + 1.
"""

from collections.abc import Iterable


def default_taps(layers: int, count: int = 5) -> tuple[int, ...]:
    """Evenly spread from the second layer to the third from last, as the DFlash paper does."""
    first, last = (1, layers - 3) if layers >= 5 else (0, layers - 1)
    return tuple(sorted({round(first + i * (last - first) / (count - 1)) for i in range(count)}))


def to_state_ids(taps: Iterable[int]) -> list[int]:
    return [tap + 1 for tap in taps]


def from_state_ids(state_ids: Iterable[int]) -> tuple[int, ...]:
    return tuple(state_id - 1 for state_id in state_ids)


def served_layers(taps: Iterable[int], layers: int) -> tuple[int, ...]:
    """The layers in a state file: the taps, then the last layer, from which the labels come.

    Ascending, because vLLM returns them so, and each only once, because it fails on a repeat.
    """
    return tuple(sorted({*taps, layers - 1}))
