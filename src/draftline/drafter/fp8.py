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
        scale = _scale(tensor, dtype)
        return cls(_cast(tensor, scale, dtype), scale)

    @classmethod
    def both_ways(cls, matrix: Tensor, dtype: torch.dtype) -> tuple[Self, Self]:
        """The matrix and its transpose. Each operand of a layer's product is needed in both layouts."""
        scale = _scale(matrix, dtype)
        by_rows, by_columns = _cast_both_ways(matrix, scale, dtype)
        return cls(by_rows, scale), cls(by_columns, scale)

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
        (x, x_t), (w, w_t) = Scaled.both_ways(inputs, VALUES), Scaled.both_ways(weight, VALUES)
        ctx.save_for_backward(*x_t, *w_t)
        return x.dot(w, inputs.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        saved = ctx.saved_tensors
        x_t, w_t = Scaled(*saved[:2]), Scaled(*saved[2:])
        g, g_t = Scaled.both_ways(gradient.contiguous(), GRADIENTS)
        return g.dot(w_t, gradient.dtype), g_t.dot(x_t, gradient.dtype)


class Head:
    """The frozen head, quantised once, in the layout of each direction."""

    def __init__(self, weight: Tensor) -> None:
        self._dtype = weight.dtype
        self._rows, self._columns = Scaled.both_ways(weight, VALUES)
        self._unit = torch.tensor(1 / _TOP_GRADIENT, device=weight.device)

    def logits(self, hidden: Tensor) -> Tensor:
        return Scaled.of(hidden, VALUES).dot(self._rows, self._dtype, fast=True)

    def pull_back(self, gradient: Tensor) -> Tensor:
        """From the logits to the head's input, for a gradient that went through `narrow`."""
        return Scaled(gradient, self._unit).dot(self._columns, self._dtype)


def quantize(gradient: Tensor) -> Tensor:
    """A difference of probabilities is at most 1, so its scale is known without a pass over it."""
    return (gradient.float() * _TOP_GRADIENT).to(GRADIENTS)


def _scale(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Row by row first, which the compiler fuses into the kernel that makes the matrix."""
    return matrix.abs().amax(-1).float().amax().clamp(min=1e-20) / torch.finfo(dtype).max


def _cast(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    top = torch.finfo(dtype).max
    return (matrix.float() * scale.reciprocal()).clamp(-top, top).to(dtype)


@torch.library.custom_op("draftline::cast_both_ways", mutates_args=())
def _cast_both_ways(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if matrix.is_cuda:
        from draftline.drafter.fp8_kernel import cast_both_ways

        return cast_both_ways(matrix, scale, dtype)
    data = _cast(matrix, scale, dtype).contiguous()
    return data, data.T.clone(memory_format=torch.contiguous_format)


@_cast_both_ways.register_fake
def _(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return matrix.new_empty(matrix.shape, dtype=dtype), matrix.new_empty(matrix.shape[::-1], dtype=dtype)
