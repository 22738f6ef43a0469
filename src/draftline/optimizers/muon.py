"""Muon, by Keller Jordan and others, replaces a matrix's momentum with the nearest orthogonal matrix.

As in Moonshot's version, the update is scaled to the size of AdamW's, so that one learning rate serves both.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from draftline.optimizers import muon_plain
from draftline.optimizers.muon_settings import MuonSettings, Steps

_ADAMW_UPDATE_RMS = 0.2
_BATCH_SIZE = 2**27  # elements. Matrices of one shape are orthogonalized together, to fill the GPU.


class Muon(torch.optim.AdamW):
    """Updates the groups that are marked `is_matrix` with Muon, and the others with AdamW.

    In a group that is also marked `reads_taps`, it evens out the input channels with `column_scales`.
    """

    # As in a fused AdamW, a step divides the gradient by `grad_scale`, and changes nothing if `found_inf` is 1.
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], settings: MuonSettings, **for_adamw: Any) -> None:
        super().__init__(groups, **for_adamw)
        self._settings = settings

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"] if group["is_matrix"] else ():
                by_shape[weight.shape].append(weight)
            # The host launches the small matrices' kernels while the GPU is busy with the large ones.
            for shape, weights in sorted(by_shape.items(), key=lambda item: -item[0].numel()):
                count = max(1, _BATCH_SIZE // shape.numel())
                for first in range(0, len(weights), count):
                    self._update(weights[first : first + count], group)
        super().step()

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        like, kernels, lr = weights[0], _kernels(weights[0]), group["lr"]
        gradients: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            weight.grad = None  # AdamW leaves out a weight that has no gradient.
        directions = [self._parts(gradient) for gradient in gradients]
        momenta = [self._parts(self.state[weight]["momentum"]) for weight in weights]
        beta, factor = self._settings.momentum, self._gradient_factor(like)
        squares = [kernels.look_ahead(*pair, beta, factor) for pair in zip(directions, momenta, strict=True)]
        if group.get("reads_taps"):
            scales = torch.stack([self._parts(column_scales(gradient).expand_as(like)) for gradient in gradients])
            evened = torch.stack(directions) * scales
            updates = self._orthogonalize(evened.unbind(), evened.norm(dim=3).square()) * scales
        else:
            updates = self._orthogonalize(directions, torch.stack(squares))
        rates = like.new_full(updates.shape[1:2], -lr * _ADAMW_UPDATE_RMS * max(like.shape) ** 0.5)
        kept = 1 - lr * group["weight_decay"] * factor.sign()
        for weight, update in zip(weights, updates, strict=True):
            kernels.blend(self._parts(weight), kept, update, rates)

    def _gradient_factor(self, like: Tensor) -> Tensor:
        """It is 0 if the step is to be skipped."""
        if self.grad_scale is None or self.found_inf is None:
            return like.new_ones(())
        return torch.where(self.found_inf == 0, 1 / self.grad_scale, 0)

    def _orthogonalize(self, directions: Sequence[Tensor], squares: Tensor) -> Tensor:
        """Returns [matrices, parts, rows, columns], in fp16 on a GPU. `squares` has each row's sum of squares."""
        like, inverse_norms = directions[0], squares.sum(2).clamp(min=1e-24).rsqrt()
        stacked = like.new_empty(len(directions), *like.shape, dtype=torch.float16 if like.is_cuda else None)
        nothing = like.new_zeros(())
        for out, direction, factors in zip(stacked, directions, inverse_norms, strict=True):
            _kernels(like).blend(out, nothing, direction, factors)
        return newton_schulz(stacked.flatten(0, 1), self._settings.steps).view_as(stacked)

    def _parts(self, matrix: Tensor) -> Tensor:
        """The work grows with the square of the shorter side, so the two halves of a large matrix take half as much."""
        (rows, columns), halved_side = matrix.shape, self._settings.halved_side
        if not halved_side or (side := min(rows, columns)) < halved_side or side % 2:
            return matrix[None]
        dim = int(rows > columns)
        return matrix.unflatten(dim, (2, -1)).movedim(dim, 0)


def column_scales(gradient: Tensor) -> Tensor:
    """Returns the factor that evens out each input channel of a matrix. Their root mean square is 1.

    The channels of a target's hidden states differ in size by hundreds of times, so the largest would dominate what
    a plain update does. A column's gradient grows with its channel. Scaling both the gradient and the update by these
    factors therefore learns as if the channels were equally large, and needs no change to the model.
    """
    norms = gradient.norm(dim=0)
    scales = torch.where(norms > 0, norms.max() / norms, 0)
    return scales / scales.square().mean().sqrt().clamp(min=1e-12)


def newton_schulz(x: Tensor, steps: Steps) -> Tensor:
    """Moves the singular values of each matrix of a batch close to 1. They must be at most 1 to begin with.

    It takes each pair of steps on the small Gram matrix, and only then multiplies the large one. Rounding errors would
    grow too large over more than two steps, or in bf16.
    """
    product, is_tall = _kernels(x).symmetric_product, x.shape[1] > x.shape[2]
    for first, second in zip_longest(steps[::2], steps[1::2]):
        gram = product(x.mT, x.mT) if is_tall else product(x, x)
        factor = product(gram, gram, *first)
        if second:
            gram = product(product(factor, gram), factor)
            factor = product(product(gram, gram, *second), factor)
        x = x @ factor if is_tall else factor @ x
    return x


def _kernels(like: Tensor) -> Any:
    if not like.is_cuda:
        return muon_plain
    from draftline.optimizers import muon_kernels  # Only a GPU's torch brings Triton.

    return muon_kernels
