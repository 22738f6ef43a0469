"""Computes the attention of a chunk that follows a cache.

Far into a document, this takes as long as the rest of the model. cuDNN's kernel is twice as fast as torch's
FlashAttention on Hopper, but torch can't give it this causal mask. So it gets the far keys, which need no mask.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right

# cuDNN takes 0.1 s to plan each shape, and keeps the plan. So it gets only multiples of these numbers.
_QUERIES, _KEYS = 1024, 8192


def attend_after_cache(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """All are [batch, heads, tokens, head_dim]. The queries belong to the last of the keys."""
    (_, heads, length, head_dim), kv_heads = query.shape, key.shape[1]
    far = (key.shape[2] - length) // _KEYS * _KEYS
    if far and length >= _QUERIES and query.is_cuda and _splits_rightly(heads, kv_heads, head_dim, query.dtype):
        return split_attention(query, key, value, scale, far)
    return plain_attention(query, key, value, scale)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    causal = causal_lower_right(query.shape[2], key.shape[2])
    return F.scaled_dot_product_attention(query, key, value, causal, scale=scale, enable_gqa=True)


def split_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, far: int) -> Tensor:
    """Attends to the first `far` keys and to the others apart, and weighs the results by their softmax's sums."""
    length, aten = query.shape[2], torch.ops.aten
    near, near_log_sum, *_ = aten._scaled_dot_product_flash_attention(
        query, key[:, :, far:], value[:, :, far:], is_causal=True, scale=scale
    )
    inputs = F.pad(query, (0, 0, 0, -length % _QUERIES)), key[:, :, :far], value[:, :, :far]
    output, log_sum, *_ = aten._scaled_dot_product_cudnn_attention(
        *(tensor.contiguous() for tensor in inputs), None, compute_log_sumexp=True, scale=scale
    )
    share = (log_sum.flatten(2)[:, :, :length] - near_log_sum).sigmoid()[..., None]
    return near.lerp_(output[:, :, :length], share.to(near.dtype))


@cache
def _splits_rightly(heads: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> bool:
    """Which sizes cuDNN takes depends on its version and on the GPU, so each kind is tried against the plain way."""
    shapes = (heads, _QUERIES), (kv_heads, 3 * _QUERIES), (kv_heads, 3 * _QUERIES)
    query, key, value = (torch.randn(1, *shape, head_dim, dtype=dtype, device="cuda") for shape in shapes)
    try:
        split = split_attention(query, key, value, None, _QUERIES)
    except RuntimeError:
        return False
    plain = plain_attention(query, key, value, None).float()
    return bool((split - plain).norm() < 0.02 * plain.norm())
