"""This Triton kernel multiplies matrices whose product is symmetric, in half the operations of a plain product.

It computes the tiles on and below the diagonal, and mirrors them. It uses no feature that is specific to one GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SIZES = {"TILE": 128, "STEP": 64}
OPTIONS = {"num_warps": 4, "num_stages": 3}


@triton.jit
def product_tile(  # type: ignore[no-untyped-def]
    left, right, out, size, depth, row_stride, depth_stride, a, b, c, TILE: tl.constexpr, STEP: tl.constexpr
):
    if tl.program_id(0) > tl.program_id(1):
        return
    matrix = tl.program_id(2).to(tl.int64)
    left, right, out = left + matrix * size * depth, right + matrix * size * depth, out + matrix * size * size
    row = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    column = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, STEP):
        k = start + tl.arange(0, STEP)
        rows = tl.load(left + row * row_stride + k[None, :] * depth_stride, (row < size) & (k[None, :] < depth), 0)
        columns = tl.load(
            right + column * row_stride + k[:, None] * depth_stride, (column < size) & (k[:, None] < depth), 0
        )
        total = tl.dot(rows, columns, total)
    inside = (row < size) & (column < size)
    total = c * total + tl.where(row == column, a, 0)
    if b != 0:
        total += b * tl.load(left + row * size + column, inside).to(tl.float32)
    tile = total.to(out.dtype.element_ty)
    tl.store(out + row * size + column, tile, inside)
    if tl.program_id(0) < tl.program_id(1):
        tl.store(out + column * size + row, tile, inside)


def symmetric_product(left: Tensor, right: Tensor, a: float = 0, b: float = 0, c: float = 1) -> Tensor:
    """Does what `muon.plain_product` does. The operands are dense, and have the same shape and strides."""
    count, size, depth = left.shape
    out, tiles = torch.empty(count, size, size, dtype=left.dtype, device=left.device), triton.cdiv(size, SIZES["TILE"])
    factors = float(a), float(b), float(c)
    product_tile[tiles, tiles, count](left, right, out, size, depth, *left.stride()[1:], *factors, **SIZES, **OPTIONS)
    return out
