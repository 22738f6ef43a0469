"""Counts the bytes that the workers send to each other."""

from draftline.drafter.spec import DrafterSpec

_BF16_BYTES = 2


def step_bytes(spec: DrafterSpec, workers: int) -> float:
    """Returns what each worker sends in a step of ZeRO-2, which reduces the gradients and then gathers the weights."""
    return 2 * _BF16_BYTES * spec.parameters * (workers - 1) / workers
