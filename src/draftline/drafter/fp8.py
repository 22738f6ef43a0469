"""Computes matrix products in FP8, with one scale for each tensor. Weights, sums and results keep their own dtypes.

Values use e4m3, which is more precise, and gradients use e5m2, which has a wider range. `torch._scaled_mm` runs on Ada
and later GPUs. It needs both operands to be contiguous along the dimension that is summed over.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_MAX_GRADIENT = torch.finfo(GRADIENTS).max
GRADIENT_SCALE = 1 / _MAX_GRADIENT  # of the gradient that `quantize` returns


class Scaled(NamedTuple):
    """An FP8 tensor with its scale. It represents `data * scale`."""

    data: Tensor
    scale: Tensor

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype) -> Self:
        scale = _scale(tensor, dtype)
        return cls(_cast(tensor, scale, dtype), scale)

    @classmethod
    def both_ways(cls, matrix: Tensor, dtype: torch.dtype) -> tuple[Self, Self]:
        """Quantizes the matrix and its transpose. A layer needs each operand of its product in both layouts."""
        scale = _scale(matrix, dtype)
        by_rows, by_columns = _cast_both_ways(matrix, scale, dtype)
        return cls(by_rows, scale), cls(by_columns, scale)

    def dot(self, other: "Scaled", dtype: torch.dtype, fast: bool = False) -> Tensor:
        """Returns `self @ other.T`.

        With `fast`, the sum keeps fewer bits, which are too few for the long sums of a backward pass.
        """
        return torch._scaled_mm(self.data, other.data.T, self.scale, other.scale, out_dtype=dtype, use_fast_accum=fast)


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Returns `inputs @ weight.T`. All three dimensions must be multiples of 16. It is fast only when compiled."""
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
    """Holds the frozen head, quantized once, in the layouts that the forward and backward passes need."""

    def __init__(self, weight: Tensor) -> None:
        self._dtype = weight.dtype
        self._rows, self._columns = Scaled.both_ways(weight, VALUES)
        self._gradient_scale = torch.tensor(GRADIENT_SCALE, device=weight.device)

    def logits(self, hidden: Tensor) -> Tensor:
        return Scaled.of(hidden, VALUES).dot(self._rows, self._dtype, fast=True)

    def pull_back(self, gradient: Tensor) -> Tensor:
        """Returns the gradient of the head's input, given the gradient of the logits from `quantize`."""
        return Scaled(gradient, self._gradient_scale).dot(self._columns, self._dtype)


def quantize(gradient: Tensor) -> Tensor:
    """Casts the gradient of the logits to FP8.

    It is a difference of probabilities, which is at most 1, so its scale is known without reading it.
    """
    return (gradient.float() * _MAX_GRADIENT).to(GRADIENTS)


def _scale(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the scale that maps the largest magnitude to the largest value of `dtype`.

    It reduces each row first, because the compiler fuses that into the kernel that produces the matrix.
    """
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
