"""Muon, by Keller Jordan and others, replaces a matrix's momentum with the nearest orthogonal matrix.

As in Moonshot's version, the update is scaled to the size of AdamW's, so that one learning rate serves both.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from draftline.drafter.graphs import GraphedFunction

_MOMENTUM, _ADAMW_UPDATE_RMS = 0.95, 0.2
_NEWTON_SCHULZ_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_BATCH_SIZE = 2**25  # elements. Small matrices of one shape are orthogonalized together, to launch fewer kernels.


class Muon(torch.optim.AdamW):
    """Updates the groups that are marked `is_matrix` with Muon, and the others with AdamW.

    In a group that is also marked `reads_taps`, it evens out the input channels with `column_scales`.
    """

    def __init__(self, groups: list[dict[str, Any]], cuda_graphs: bool = False, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._orthogonalize = GraphedFunction(orthogonalize) if cuda_graphs else orthogonalize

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
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)  # This is Nesterov's look-ahead.
        directions = torch.stack(gradients)
        if group.get("reads_taps"):
            scales = column_scales(directions)
            updates = self._orthogonalize(directions * scales) * scales
        else:
            updates = self._orthogonalize(directions)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr * _ADAMW_UPDATE_RMS * max(weights[0].shape) ** 0.5)


def column_scales(gradients: Tensor) -> Tensor:
    """Returns the factor that evens out each input channel of a batch of matrices. Their root mean square is 1.

    The channels of a target's hidden states differ in size by hundreds of times, so the largest would dominate what
    a plain update does. A column's gradient grows with its channel. Scaling both the gradient and the update by these
    factors therefore learns as if the channels were equally large, and needs no change to the model.
    """
    norms = gradients.norm(dim=1, keepdim=True)
    scales = torch.where(norms > 0, norms.amax(2, keepdim=True) / norms, 0)
    return scales / scales.square().mean(2, keepdim=True).sqrt().clamp(min=1e-12)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Moves the singular values of each matrix in a batch close to 1, by Newton-Schulz iteration."""
    a, b, c = _COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x, is_tall = x.bfloat16() if x.is_cuda else x, x.shape[1] > x.shape[2]
    x = x.mT if is_tall else x
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype, memory_format=torch.contiguous_format, copy=True)
