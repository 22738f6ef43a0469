"""Computes a long document's hidden states chunk by chunk, and goes on from the prefixes that it has kept.

A recurrent layer can't be wound back. So a request names its `branches`, the points at which other documents part from
it, and the cache is copied there. Copies share the keys and values, which stay on the device, and the hidden states,
which stay in RAM.
"""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from draftline.drafter.excerpt import Excerpt
from draftline.jobs.job import Job
from draftline.jobs.prefix_cache import KEPT_PREFIXES, cached_tokens
from draftline.target.model import TargetModel


@dataclass(eq=False)
class _Prefix:
    input_ids: np.ndarray
    cache: DynamicCache
    states: list[Future[Tensor]]  # of each chunk: [tokens, served layers, hidden_size]
    saved_tokens: int  # how much longer it is than the prefix before it
    last_use: int  # the number of the last request that began with it


class ChunkedTarget:
    """It is not safe to share between threads."""

    def __init__(self, job: Job, model: TargetModel) -> None:
        self._model, self._layers = model, job.served_layers
        self._chunk_tokens, self._capacity = job.server.batch_tokens, cached_tokens(job)
        self._prefixes: list[_Prefix] = []  # the oldest first
        self._requests = self.computed_tokens = 0
        self._copier = ThreadPoolExecutor(1, "copier")

    @torch.inference_mode()
    def states(self, input_ids: np.ndarray, excerpt: Excerpt) -> tuple[Tensor, Tensor]:
        """Returns the excerpt's states, and the last layer's output for the document's last token. Both are in RAM."""
        self._requests += 1
        # A prefix is kept before its states have reached RAM, and that copy may have failed.
        self._prefixes = [p for p in self._prefixes if not any(chunk.exception() for chunk in p.states)]
        known = [p for p in self._prefixes if np.array_equal(p.input_ids, input_ids[: len(p.input_ids)])]
        for prefix in known:
            prefix.last_use = self._requests
        longest = max(known, key=lambda prefix: len(prefix.input_ids), default=None) or self._empty_prefix()
        self._make_room(len(input_ids) - len(longest.input_ids))
        cache, chunks, done = deepcopy(longest.cache), list(longest.states), len(longest.input_ids)
        for end in sorted(end for end in {*excerpt.branches, len(input_ids)} if end > done):
            for start in range(done, end, self._chunk_tokens):
                computed = self._compute(input_ids[start : min(end, start + self._chunk_tokens)], cache)
                wait(chunks[-1:])  # So the states of two chunks at most are pinned.
                chunks.append(self._to_ram(computed))
            if end in excerpt.branches:
                self._keep(_Prefix(input_ids[:end], deepcopy(cache), list(chunks), end - done, self._requests))
            done = end
        return _rows([chunk.result() for chunk in chunks], excerpt), chunks[-1].result()[-1, -1]

    def _empty_prefix(self) -> _Prefix:
        cache, attention = DynamicCache(config=self._model.model.config), (DynamicLayer, DynamicSlidingWindowLayer)
        cache.layers = [_SharedLayer() if type(layer) in attention else layer for layer in cache.layers]
        return _Prefix(np.zeros(0, int), cache, [], 0, self._requests)

    def _compute(self, input_ids: np.ndarray, cache: DynamicCache) -> Tensor:
        batch = torch.tensor(input_ids, device=self._model.device)[None]
        with self._model.tapping(batch, self._layers) as states:
            self._model.decoder(input_ids=batch, past_key_values=cache, use_cache=True)
        self.computed_tokens += len(input_ids)
        return states[0]

    def _to_ram(self, states: Tensor) -> Future[Tensor]:
        """The GPU writes to pinned memory, which is reused. The slow copy to fresh RAM runs beside the next chunk."""
        pinned = states.to("cpu", non_blocking=True)
        arrival = torch.cuda.Event(blocking=True) if states.is_cuda else None
        if arrival:
            arrival.record()

        def copy() -> Tensor:
            if arrival:
                arrival.synchronize()
            return pinned.clone()

        return self._copier.submit(copy)

    def _keep(self, prefix: _Prefix) -> None:
        """The next turn needs one of the newest prefixes. Of the others, those that save the most tokens are kept."""
        self._prefixes.append(prefix)
        if len(self._prefixes) > KEPT_PREFIXES:
            self._prefixes.remove(min(self._prefixes[: KEPT_PREFIXES // 2], key=lambda prefix: prefix.saved_tokens))

    def _make_room(self, tokens: int) -> None:
        """Drops the prefixes that were used longest ago. This request's own always fit, with the rest of it."""
        while self._prefixes and self.held_tokens + tokens > self._capacity:
            self._prefixes.remove(min(self._prefixes, key=lambda prefix: (prefix.last_use, -len(prefix.input_ids))))

    @property
    def held_tokens(self) -> int:
        return sum(len(chunk.result()) for chunk in {chunk for prefix in self._prefixes for chunk in prefix.states})


class _SharedLayer(DynamicLayer):
    """One attention layer's cache, in pieces that never change. A copy shares them, and so takes no memory."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: tuple[tuple[Tensor, Tensor], ...] = ()

    def __deepcopy__(self, _memo: Any) -> Self:
        twin = type(self)()
        twin.pieces = self.pieces
        return twin

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        self.pieces += ((keys.clone(), values.clone()),)  # They may be views of a larger projection.
        all_keys, all_values = zip(*self.pieces, strict=True)
        return torch.cat(all_keys, dim=2), torch.cat(all_values, dim=2)

    def get_seq_length(self) -> int:
        return sum(keys.shape[2] for keys, _ in self.pieces)


def _rows(chunks: list[Tensor], excerpt: Excerpt) -> Tensor:
    """Takes the excerpt's rows without joining the whole document's."""
    placed = list(zip(accumulate(map(len, chunks), initial=0), chunks, strict=False))
    parts = [chunk[max(0, start - at) : end - at] for start, end in excerpt.spans for at, chunk in placed if at < end]
    return torch.cat(parts)
