"""These Triton kernels do what the functions of the same names in `muon_plain` do, and are tested against those.

They use no feature that is specific to one GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SIZES = {"TILE": 128, "STEP": 64}
OPTIONS = {"num_warps": 4, "num_stages": 3}
RUN = 1024  # the elements of a row that are read at once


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
    """Computes only the tiles on and below the diagonal, and mirrors them. The operands are dense, and alike."""
    count, size, depth = left.shape
    out, tiles = torch.empty(count, size, size, dtype=left.dtype, device=left.device), triton.cdiv(size, SIZES["TILE"])
    factors = float(a), float(b), float(c)
    product_tile[tiles, tiles, count](left, right, out, size, depth, *left.stride()[1:], *factors, **SIZES, **OPTIONS)
    return out


@triton.jit
def look_ahead_row(  # type: ignore[no-untyped-def]
    gradient, momentum, squares, beta, factor, columns, part_stride, row_stride, RUN: tl.constexpr
):
    row, part = tl.program_id(0), tl.program_id(1)
    total, scale = tl.zeros((RUN,), tl.float32), tl.load(factor)
    for start in range(0, columns, RUN):
        column = start + tl.arange(0, RUN)
        place, inside = part * part_stride + row * row_stride + column, column < columns
        counts = column < tl.where(scale != 0, columns, 0)
        new = (1 - beta) * scale * tl.load(gradient + place, counts, 0)
        average = new + beta * tl.load(momentum + place, counts, 0)
        ahead = new + beta * average
        tl.store(momentum + place, average, counts)
        tl.store(gradient + place, ahead, inside)
        total += ahead * ahead
    tl.store(squares + part * tl.num_programs(0) + row, tl.sum(total))


def look_ahead(gradient: Tensor, momentum: Tensor, beta: float, factor: Tensor) -> Tensor:
    parts, rows, columns = gradient.shape
    squares = gradient.new_empty(parts, rows)
    look_ahead_row[rows, parts](gradient, momentum, squares, float(beta), factor, columns, *gradient.stride()[:2], RUN)
    return squares


@triton.jit
def blend_row(  # type: ignore[no-untyped-def]
    out, source, factors, kept, columns, out_part, out_row, source_part, source_row, RUN: tl.constexpr
):
    row, part = tl.program_id(0), tl.program_id(1)
    out, source = out + part * out_part + row * out_row, source + part * source_part + row * source_row
    factor, share = tl.load(factors + part), tl.load(kept)
    for start in range(0, columns, RUN):
        column = start + tl.arange(0, RUN)
        total = factor * tl.load(source + column, column < columns).to(tl.float32)
        if share != 0:
            total += share * tl.load(out + column, column < columns).to(tl.float32)
        tl.store(out + column, total.to(out.dtype.element_ty), column < columns)


def blend(out: Tensor, kept: Tensor, source: Tensor, factors: Tensor) -> None:
    parts, rows, columns = out.shape
    blend_row[rows, parts](out, source, factors, kept, columns, *out.stride()[:2], *source.stride()[:2], RUN)
