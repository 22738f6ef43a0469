"""Muon, by Keller Jordan and others, replaces a matrix's momentum with the nearest orthogonal matrix.

As in Moonshot's version, the update is scaled to the size of AdamW's, so that one learning rate serves both.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from draftline.optimizers.muon_settings import MuonSettings, Steps

_ADAMW_UPDATE_RMS = 0.2
_BATCH_SIZE = 2**27  # elements. Matrices of one shape are orthogonalized together, to fill the GPU.


class Muon(torch.optim.AdamW):
    """Updates the groups that are marked `is_matrix` with Muon, and the others with AdamW.

    In a group that is also marked `reads_taps`, it evens out the input channels with `column_scales`.
    """

    def __init__(self, groups: list[dict[str, Any]], settings: MuonSettings, **for_adamw: Any) -> None:
        super().__init__(groups, **for_adamw)
        self._settings = settings

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"] if group["is_matrix"] else ():
                by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                count = max(1, _BATCH_SIZE // shape.numel())
                for first in range(0, len(weights), count):
                    self._update(weights[first : first + count], group)
        super().step()

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        lr, weight_decay = group["lr"], group["weight_decay"]
        gradients: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            weight.grad = None  # AdamW leaves out a weight that has no gradient.
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - self._settings.momentum)
        torch._foreach_lerp_(gradients, momenta, self._settings.momentum)  # This is Nesterov's look-ahead.
        if group.get("reads_taps"):
            scales = column_scales(directions := torch.stack(gradients))
            updates = self._orthogonalize((directions * scales).unbind()) * scales
        else:
            updates = self._orthogonalize(gradients)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr * _ADAMW_UPDATE_RMS * max(weights[0].shape) ** 0.5)

    def _orthogonalize(self, matrices: Sequence[Tensor]) -> Tensor:
        """The work grows with the square of the shorter side, so the two halves of a large matrix take half as much."""
        (rows, columns), steps, halved_side = matrices[0].shape, self._settings.steps, self._settings.halved_side
        if not halved_side or (side := min(rows, columns)) < halved_side or side % 2:
            return orthogonalize(matrices, steps)
        dim = int(rows > columns)
        halves = orthogonalize([half for matrix in matrices for half in matrix.chunk(2, dim)], steps)
        return halves.unflatten(0, (-1, 2)).movedim(1, 1 + dim).flatten(1 + dim, 2 + dim)


def column_scales(gradients: Tensor) -> Tensor:
    """Returns the factor that evens out each input channel of a batch of matrices. Their root mean square is 1.

    The channels of a target's hidden states differ in size by hundreds of times, so the largest would dominate what
    a plain update does. A column's gradient grows with its channel. Scaling both the gradient and the update by these
    factors therefore learns as if the channels were equally large, and needs no change to the model.
    """
    norms = gradients.norm(dim=1, keepdim=True)
    scales = torch.where(norms > 0, norms.amax(2, keepdim=True) / norms, 0)
    return scales / scales.square().mean(2, keepdim=True).sqrt().clamp(min=1e-12)


def orthogonalize(matrices: Sequence[Tensor], steps: Steps) -> Tensor:
    """Moves the singular values of each matrix close to 1, and stacks the results. On a GPU they are in fp16."""
    like = matrices[0]
    stacked = like.new_empty(len(matrices), *like.shape, dtype=torch.float16 if like.is_cuda else None)
    for matrix, out in zip(matrices, stacked, strict=True):
        torch.div(matrix, matrix.norm().clamp(min=1e-12), out=out)
    if not like.is_cuda:
        return newton_schulz(stacked, steps, plain_product)
    from draftline.optimizers.symmetric_kernel import symmetric_product  # Only a GPU's torch brings Triton.

    return newton_schulz(stacked, steps, symmetric_product)


def newton_schulz(x: Tensor, steps: Steps, product: Callable[..., Tensor]) -> Tensor:
    """Takes each pair of steps on the small Gram matrix, and only then multiplies the large one.

    Rounding errors would grow too large over more than two steps, or in bf16.
    """
    is_tall = x.shape[1] > x.shape[2]
    for first, second in zip_longest(steps[::2], steps[1::2]):
        gram = product(x.mT, x.mT) if is_tall else product(x, x)
        factor = product(gram, gram, *first)
        if second:
            gram = product(product(factor, gram), factor)
            factor = product(product(gram, gram, *second), factor)
        x = x @ factor if is_tall else factor @ x
    return x


def plain_product(left: Tensor, right: Tensor, a: float = 0, b: float = 0, c: float = 1) -> Tensor:
    """Returns `a I + b left + c left right^T` for each matrix of a batch."""
    result = torch.baddbmm(left, left, right.mT, beta=b, alpha=c) if b else c * (left @ right.mT)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result
