"""Plans the attention mask, and computes attention under it, either dense or block-sparse.

The keys are a pack's context rows, followed by its slots. A slot attends to two runs of consecutive keys. One is its
own document before its anchor, and the other is its own block.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from draftline.drafter.shape import LayerAttention

TILE = 128  # FlexAttention skips or computes a square of this many slots and keys at a time.
_KERNEL_OPTIONS: Any = {
    "IS_DIVISIBLE": True,  # Packs are padded to whole tiles, but the compiler can't infer that from symbolic sizes.
    # With heads of 64, the default forward kernel takes four times as long as this one.
    "fwd_BLOCK_M": 64,
    "fwd_BLOCK_N": 64,
    "fwd_num_warps": 4,
    "fwd_num_stages": 2,
}


class AttentionMask(NamedTuple):
    runs: tuple[Tensor, ...]  # four of [slots]: the start and end of the context run, then of the block run
    tiles: tuple[Tensor, ...]  # the index tensors of a BlockMask, in its order; empty for dense attention


def plan_mask(
    starts: np.ndarray,  # [anchors], the row at which each anchor's document starts
    anchors: np.ndarray,  # [anchors], rows
    context_rows: int,
    block_size: int,
    layer: LayerAttention,
    sparse: bool,
) -> AttentionMask:
    slots = np.arange(len(anchors) * block_size)
    slot_in_block, own_row = slots % block_size, context_rows + slots
    context_start, context_end = starts.repeat(block_size), anchors.repeat(block_size)
    block_start = own_row - slot_in_block
    block_end = own_row + 1 if layer.causal else block_start + block_size
    if layer.window is not None:  # Each slot has its own window, as in vLLM.
        reach = layer.window - 1
        context_start = np.clip(context_end + slot_in_block - reach, context_start, context_end)
        block_start, block_end = np.maximum(block_start, own_row - reach), np.minimum(block_end, own_row + reach + 1)
    runs = np.stack([context_start, context_end, block_start, block_end])
    tiles = _plan_tiles(runs.T, context_rows + len(slots)) if sparse else ()
    return AttentionMask(tuple(torch.tensor(bounds, dtype=torch.int32) for bounds in runs), tiles)


def _plan_tiles(runs: np.ndarray, keys: int) -> tuple[Tensor, ...]:
    """Sorts the tiles into fully masked, partly masked and unmasked ones, without building the mask itself."""
    start, end = runs[:, 0::2], runs[:, 1::2]  # [slots, 2 runs]
    slot_tiles, key_tiles = len(runs) // TILE, -(-keys // TILE)
    row = (np.arange(len(runs)) // TILE * (key_tiles + 1))[:, None]

    def count(first: np.ndarray, past: np.ndarray) -> np.ndarray:
        """Returns how many runs include each tile: [slot tiles, key tiles]. A run has the tiles in [first, past)."""
        is_run = (start < end) & (first < past)
        opened, closed = (np.bincount((row + e)[is_run], minlength=slot_tiles * (key_tiles + 1)) for e in (first, past))
        return (opened - closed).reshape(slot_tiles, -1).cumsum(1)[:, :-1]

    touched, whole = count(start // TILE, -(-end // TILE)) > 0, count(-(-start // TILE), end // TILE) == TILE
    partial = touched & ~whole
    lists = []
    for grid in (partial, whole, partial.T, whole.T):  # by slot for the forward pass, by key for the backward
        lists += [grid.sum(1), np.argsort(~grid, axis=1, kind="stable")]
    return tuple(torch.from_numpy(np.ascontiguousarray(array, dtype=np.int32))[None, None] for array in lists)


def attend(
    query: Tensor,  # [slots, heads, head_dim]
    key: Tensor,  # [context rows + slots, kv_heads, head_dim]
    value: Tensor,  # like key
    mask: AttentionMask,
) -> Tensor:  # like query
    context_start, context_end, block_start, block_end = mask.runs
    slots, keys = query.shape[0], key.shape[0]

    def mask_mod(_batch: Tensor | None, _head: Tensor | None, slot: Tensor, row: Tensor) -> Tensor:
        in_context = (context_start[slot] <= row) & (row < context_end[slot])
        return in_context | ((block_start[slot] <= row) & (row < block_end[slot]))

    q, k, v = (x.transpose(0, 1)[None].contiguous() for x in (query, key, value))
    if mask.tiles:
        tiles = BlockMask((slots, keys), *mask.tiles, BLOCK_SIZE=(TILE, TILE), mask_mod=mask_mod)  # type: ignore[misc, arg-type]
        output = flex_attention(q, k, v, block_mask=tiles, enable_gqa=True, kernel_options=_KERNEL_OPTIONS)
    else:
        dense = mask_mod(None, None, torch.arange(slots, device=q.device)[:, None], torch.arange(keys, device=q.device))
        output = F.scaled_dot_product_attention(q, k, v, dense, enable_gqa=True)
    return output[0].transpose(0, 1)
