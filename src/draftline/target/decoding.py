"""Decodes a batch of prompts with a transformers model.

transformers' `generate` is not used. On every step it copies the whole KV cache twice, once to grow it and once to
repeat it for grouped heads, and it computes padding and finished rows. On a CPU, that costs more than the model itself.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import causal_mask_function, sdpa_mask

from draftline.target.chunk_attention import attend_after_cache
from draftline.target.meta import decoder_of
from draftline.target.sampler import choose, penalized
from draftline.target.serving import Sampling

ATTENTION = "draftline_sdpa"
_PREFILL_CHUNKS = 8

# For each new token, it gets the index of the prompt. With a response's last token, it also gets that response.
OnToken = Callable[[int, list[int] | None], None]


@torch.inference_mode()
def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    stop_tokens: Collection[int],
    sampling: Sampling,
    on_token: OnToken,
) -> list[list[int]]:
    batch = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))  # the index of the prompt in each row
    rows = [torch.tensor(prompts[i], device=model.device) for i in batch]
    tokens = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    history, prompt_width = tokens.where(mask.bool(), tokens[:, -1:]), tokens.shape[1]
    cache = DynamicCache(config=model.config)
    size = len(rows), tokens.shape[1] + max(limits)
    cache.layers = [_PreallocatedLayer(*size) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    if all(isinstance(layer, _PreallocatedLayer) for layer in cache.layers):  # Other layers need every row at once.
        _prefill(model, cache, tokens[:, :-1], mask, positions)
        tokens, positions = tokens[:, -1:], positions[:, -1:]

    outputs: list[list[int]] = [[] for _ in prompts]
    unfinished = set(batch)
    while unfinished:
        if len(unfinished) <= 0.8 * len(batch):  # Dropping rows copies the cache, so several are dropped together.
            keep = torch.tensor([row for row, i in enumerate(batch) if i in unfinished], device=model.device)
            cache.reorder_cache(keep)
            tokens, mask, positions, history = tokens[keep], mask[keep], positions[keep], history[keep]
            batch = [i for i in batch if i in unfinished]
        logits = model(
            tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
        ).logits[:, 0]
        if sampling.has_penalties:
            is_output = torch.arange(history.shape[1], device=model.device) >= prompt_width
            logits = penalized(logits, history, is_output.expand_as(history), sampling)
        tokens = choose(logits, sampling)
        history = torch.cat([history, tokens], 1)
        mask, positions = F.pad(mask, (0, 1), value=1), positions[:, -1:] + 1
        for i, token in zip(batch, tokens[:, 0].tolist(), strict=True):
            if i in unfinished:
                outputs[i].append(token)
                if token in stop_tokens or len(outputs[i]) == limits[i]:
                    unfinished.remove(i)
                on_token(i, None if i in unfinished else outputs[i])
    return outputs


def _prefill(model: Any, cache: DynamicCache, tokens: Tensor, mask: Tensor, positions: Tensor) -> None:
    """Fills the cache in chunks of columns, each without the rows that are still padding. The longest row is first."""
    width = tokens.shape[1]
    for start, end in pairwise(sorted({width * n // _PREFILL_CHUNKS for n in range(_PREFILL_CHUNKS + 1)})):
        rows = int(mask[:, end - 1].sum())
        decoder_of(model)(
            input_ids=tokens[:rows, start:end],
            attention_mask=mask[:rows, :end],
            position_ids=positions[:rows, start:end],
            past_key_values=cache,
        )


class _PreallocatedLayer(DynamicLayer):
    """One layer's cache, allocated once and filled in place. An update may leave out the last rows."""

    def __init__(self, rows: int, capacity: int) -> None:
        super().__init__()
        self.rows, self.capacity = rows, capacity

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.stores = [x.new_zeros(self.rows, x.shape[1], self.capacity, x.shape[3]) for x in (keys, values)]
        start = self.get_seq_length()
        end = start + keys.shape[2]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[: len(new), :, start:end] = new
        self.keys, self.values = (store[: len(keys), :, :end] for store in self.stores)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        self.stores = [store[rows] for store in self.stores]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Computes standard SDPA. For a single token, the grouped heads are treated as several queries of one KV head."""
    batch, heads, length, head_dim = query.shape
    if attention_mask is None and 1 < length < key.shape[2]:
        return attend_after_cache(query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None
    if length > 1:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, head_dim)
    output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(batch, 1, heads, -1), None


def _mask(**options: Any) -> Tensor | None:
    """A chunk that follows a cache needs no mask unless it is padded. FlashAttention can then compute it."""
    is_plain = options.get("mask_function") is causal_mask_function and options.get("attention_mask") is None
    is_last = options.get("q_offset", 0) + options["q_length"] == options["kv_length"]
    return None if is_plain and is_last and options.get("allow_is_causal_skip") else sdpa_mask(**options)


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
