"""This Triton kernel reads a matrix once, and writes it in FP8 both by rows and by columns.

Without it, the compiler fuses the transposed write into the norm or activation that produced the matrix, and those
kernels then reach only a fraction of the memory bandwidth. The kernel uses no feature that is specific to one GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128


@triton.jit(do_not_specialize_on_alignment=["scale"])
def cast_tile(  # type: ignore[no-untyped-def]
    matrix, scale, by_rows, by_columns, rows, columns, TOP: tl.constexpr, TILE: tl.constexpr
):
    row = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(matrix + row * columns + column, inside).to(tl.float32) * (1 / tl.load(scale))
    tile = tl.clamp(tile, -TOP, TOP, propagate_nan=tl.PropagateNan.ALL).to(by_rows.dtype.element_ty)
    tl.store(by_rows + row * columns + column, tile, inside)
    tl.store(by_columns + column * rows + row, tile, inside)


def cast_both_ways(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = matrix.shape
    by_rows, by_columns = matrix.new_empty(rows, columns, dtype=dtype), matrix.new_empty(columns, rows, dtype=dtype)
    grid = (triton.cdiv(columns, TILE), triton.cdiv(rows, TILE))
    top = torch.finfo(dtype).max
    cast_tile[grid](matrix.contiguous(), scale, by_rows, by_columns, rows, columns, top, TILE, num_warps=8)
    return by_rows, by_columns
