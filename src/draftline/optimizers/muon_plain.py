"""The three operations of Muon, in plain torch. On a GPU, `muon_kernels` takes their place.

Each works on a batch of matrices: [parts, rows, columns].
"""

import torch
from torch import Tensor


def symmetric_product(left: Tensor, right: Tensor, a: float = 0, b: float = 0, c: float = 1) -> Tensor:
    """Returns `a I + b left + c left right^T`, which must be symmetric."""
    result = torch.baddbmm(left, left, right.mT, beta=b, alpha=c) if b else c * (left @ right.mT)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result


def look_ahead(gradient: Tensor, momentum: Tensor, beta: float, factor: Tensor) -> Tensor:
    """Updates the momentum, and makes the gradient Nesterov's look-ahead. Returns its rows' sums of squares.

    The gradient is first multiplied by the factor. If that is 0, the momentum stays, and the look-ahead is 0.
    """
    if not factor:
        return gradient.zero_().sum(2)
    momentum.lerp_(gradient.mul_(factor), 1 - beta)
    return gradient.lerp_(momentum, beta).square().sum(2)


def blend(out: Tensor, kept: Tensor, source: Tensor, factors: Tensor) -> None:
    """Sets `out` to `kept out + factors source`, with a factor for each part. If none is kept, `out` is not read."""
    (out.mul_(kept) if kept else out.zero_()).addcmul_(source, factors[:, None, None])
