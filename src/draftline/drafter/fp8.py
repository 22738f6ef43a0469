"""Matrix products in FP8, with one scale a tensor. Weights, sums and results keep their own dtypes.

Values are e4m3, for precision, and gradients e5m2, for range. `torch._scaled_mm` needs no more than Ada's
instructions, and wants both operands laid out along the dimension that is summed over.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_TOP_GRADIENT = torch.finfo(GRADIENTS).max


class Scaled(NamedTuple):
    """Stands for `data * scale`."""

    data: Tensor
    scale: Tensor

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype) -> Self:
        top = torch.finfo(dtype).max
        scale = tensor.abs().amax().float().clamp(min=1e-20) / top
        return cls((tensor.float() * scale.reciprocal()).clamp(-top, top).to(dtype), scale)

    def transposed(self) -> "Scaled":
        return Scaled(self.data.T.contiguous(), self.scale)

    def dot(self, other: "Scaled", dtype: torch.dtype, fast: bool = False) -> Tensor:
        """`self @ other.T`. A `fast` sum keeps fewer bits, which the long sums of a backward pass can't spare."""
        return torch._scaled_mm(self.data, other.data.T, self.scale, other.scale, out_dtype=dtype, use_fast_accum=fast)


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`. All three dimensions must be multiples of 16. It is quick only when compiled."""
    return _Linear.apply(inputs, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        x, w = Scaled.of(inputs, VALUES), Scaled.of(weight, VALUES)
        ctx.save_for_backward(*x, *w)
        return x.dot(w, inputs.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        saved = ctx.saved_tensors
        x, w, g = Scaled(*saved[:2]), Scaled(*saved[2:]), Scaled.of(gradient.contiguous(), GRADIENTS)
        return g.dot(w.transposed(), gradient.dtype), g.transposed().dot(x.transposed(), gradient.dtype)


class Head:
    """The frozen head, quantised once, in the layout of each direction."""

    def __init__(self, weight: Tensor) -> None:
        self._dtype, self._rows = weight.dtype, Scaled.of(weight, VALUES)
        self._columns = self._rows.transposed()
        self._unit = torch.tensor(1 / _TOP_GRADIENT, device=weight.device)

    def logits(self, hidden: Tensor) -> Tensor:
        return Scaled.of(hidden, VALUES).dot(self._rows, self._dtype, fast=True)

    def pull_back(self, gradient: Tensor) -> Tensor:
        """From the logits to the head's input, for a gradient that went through `narrow`."""
        return Scaled(gradient, self._unit).dot(self._columns, self._dtype)


def narrow(gradient: Tensor) -> Tensor:
    """A difference of probabilities is at most 1, so its scale is known without a pass over it."""
    return (gradient.float() * _TOP_GRADIENT).to(GRADIENTS)
