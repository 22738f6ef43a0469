"""Models the traffic between the workers in a step of ZeRO-2. benchmarks/traffic.py holds it to real updates."""

from draftline.drafter.spec import DrafterSpec

_BF16_BYTES = 2


def crossing_seconds(spec: DrafterSpec, bandwidth: float) -> float:
    """Returns the time that all the weights take to cross one link. The bandwidth is in bytes a second."""
    return _BF16_BYTES * spec.parameters / bandwidth


def crossings(workers: int) -> float:
    """Returns the duration of a step's traffic, as a multiple of `crossing_seconds`.

    DeepSpeed reduces the gradients to one owner after another, so that takes a whole crossing. Then all the workers
    gather the weights at once, and each receives only those that it does not own.
    """
    return 1 + (workers - 1) / workers if workers > 1 else 0
