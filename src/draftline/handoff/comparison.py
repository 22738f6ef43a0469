"""Holds a server's states against every state of the reference, to say not only that they are wrong, but how."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_SHARE = 0.95  # of the tokens must be within the limit. Rounding sends a few far off.


class Comparison:
    def __init__(
        self,
        states: Tensor,  # [tokens, served layers, width]
        reference: Tensor,  # [tokens, the target's layers + 2, width], from `every_state`
        layers: Sequence[int],
    ) -> None:
        self._states, self._reference, self._layers = states.float(), reference, tuple(layers)
        distances = torch.cdist(self._states, reference, compute_mode="donot_use_mm_for_euclid_dist")
        self._errors = distances / _length(reference)[:, None]  # [tokens, served layers, reference's states]

    @property
    def error(self) -> float:
        return max(float(self._errors[:, i, layer + 1].quantile(_SHARE)) for i, layer in enumerate(self._layers))

    def diagnosis(self, limit: float) -> str | None:
        """None if every layer is right."""
        return next(filter(None, (self._diagnose(i, layer, limit) for i, layer in enumerate(self._layers))), None)

    def _diagnose(self, column: int, layer: int, limit: float) -> str | None:
        errors, typical = self._errors[:, column, layer + 1], self._errors[:, column].median(0).values
        # Deep layers differ from their neighbours by less than any limit that passes bf16. But noise can't make a
        # neighbour the nearer one.
        nearest = int(typical.argmin()) - 1
        if typical.min() < min(limit, 0.95 * float(typical[layer + 1])):
            return f"In place of layer {layer}'s output it has {self._name(nearest)}."
        if errors.quantile(_SHARE) <= limit:
            return None
        given, expected = self._states[:, column], self._reference[:, layer + 1]
        if typical[layer + 1] <= limit:
            wrong = (errors > limit).nonzero()[:, 0]
            return f"Layer {layer} is wrong for {len(wrong)} of {len(errors)} tokens, the first being token {wrong[0]}."
        for shift, side in ((1, "after"), (-1, "before")):
            if _typical_error(given.roll(shift, 0), expected) <= limit:
                return f"Layer {layer} is shifted: each token has the state of the one {side} it."
        if _typical_error(F.normalize(given, dim=-1), F.normalize(expected, dim=-1)) <= limit:
            scale = (_length(given) / _length(expected)).median()
            return f"Layer {layer} has been normalised or scaled: its states are {scale:.3g} times their size."
        return (
            f"Layer {layer} is off by {typical[layer + 1]:.2f}, where the limit is {limit}, and is like no layer of "
            "the target. The server has other weights, or computes them wrongly."
        )

    def _name(self, layer: int) -> str:
        if layer == self._reference.shape[1] - 2:
            return "the last layer's after the final norm, and so is wrongly normalised"
        if layer in self._layers:
            return f"layer {layer}'s: the layers are reordered"
        return f"{f'the output of layer {layer}' if layer >= 0 else 'the embedding'}: the taps are shifted"


def _length(states: Tensor) -> Tensor:
    return states.norm(dim=-1).clamp(min=1e-20)


def _typical_error(given: Tensor, expected: Tensor) -> float:
    return float((_length(given - expected) / _length(expected)).median())
