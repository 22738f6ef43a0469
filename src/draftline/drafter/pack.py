"""Lays documents end to end, with their blocks, as the input of one forward pass."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from draftline.drafter.anchors import label_mask
from draftline.drafter.attention import TILE, AttentionMask, plan_mask
from draftline.drafter.spec import DrafterSpec


@dataclass(frozen=True)
class Example:
    """A document, its states, and the anchors to draft from."""

    input_ids: np.ndarray  # [tokens]
    loss_mask: np.ndarray  # [tokens], bool
    states: Tensor  # [tokens, served layers, hidden_size]
    anchors: np.ndarray  # positions, ascending
    labels: np.ndarray | None = None  # [tokens], from `Step.labels`; the step works them out if there are none
    is_sampled: bool = False  # If the target sampled this text, a drafted token is accepted when it equals the text.
    group: int = 0  # its conversation


class Pack(NamedTuple):
    states: Tensor  # [rows, served layers, hidden_size]: the taps first, the target's last layer last
    positions: Tensor  # [rows + slots], each within its own document
    tokens: Tensor  # [slots]: for each anchor, its token and then mask tokens
    masks: tuple[AttentionMask, ...]  # one a layer
    labelled: Tensor  # [anchors, speculative tokens], bool
    teacher_rows: Tensor  # the rows whose last layer gives a label, each once
    teacher_of: Tensor  # [anchors * speculative tokens], indices into teacher_rows
    labels: Tensor | None = None  # like teacher_of, if every example brought its own
    sampled: Tensor | None = None  # like teacher_of: the text's own tokens, if the target sampled them

    def to(self, device: torch.device) -> "Pack":
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), self)


@dataclass(frozen=True)
class Packer:
    """A pack's limits bound the memory of a step: more anchors only make more packs."""

    spec: DrafterSpec
    max_tokens: int
    max_anchors: int
    sparse: bool = False  # pad to whole tiles, and plan block-sparse attention
    pinned: bool = False

    def packs(self, examples: Iterable[Example]) -> Iterator[Pack]:
        """The anchors keep their order. Only a document with too many for one pack is in several."""
        group: list[Example] = []
        for example in examples:
            for first in range(0, len(example.anchors), self.max_anchors):
                part = replace(example, anchors=example.anchors[first : first + self.max_anchors])
                if group and not self._fits([*group, part]):
                    yield self.pack(group)
                    group = []
                group.append(part)
        if group:
            yield self.pack(group)

    def pack(self, examples: Sequence[Example]) -> Pack:
        block, drafted = self.spec.block_size, self.spec.speculative_tokens
        lengths = [self._rows(example) for example in examples]
        offsets = np.cumsum([0, *lengths])
        rows = self._padded(int(offsets[-1]), unit=1)
        spare = self._padded(count := sum(len(e.anchors) for e in examples), unit=block) - count

        def by_anchor(parts: list[np.ndarray]) -> np.ndarray:
            """A padding anchor is all zeros: it sees no context and has no labels."""
            return np.concatenate([*parts, np.zeros((spare, *parts[0].shape[1:]), parts[0].dtype)])

        within = by_anchor([e.anchors for e in examples])
        starts = by_anchor([np.full_like(e.anchors, at) for e, at in zip(examples, offsets, strict=False)])
        anchors = starts + within
        labelled = by_anchor([label_mask(e.loss_mask, e.anchors, drafted) for e in examples])
        tokens = np.full((len(anchors), block), self.spec.mask_token_id)
        tokens[:, 0] = by_anchor([e.input_ids[e.anchors] for e in examples])
        positions = [*map(np.arange, lengths), np.zeros(rows - offsets[-1], int)]
        positions.append((within[:, None] + np.arange(block)).ravel())
        # Slot k's label is what the target predicts one token earlier. Blocks that overlap share labels.
        predicting = anchors[:, None] + np.arange(drafted) * labelled
        teacher_rows, teacher_of = np.unique(predicting.ravel(), return_inverse=True)
        masks = {k: plan_mask(starts, anchors, rows, block, k, self.sparse) for k in set(self.spec.layers)}
        known = [e.labels[:length] for e, length in zip(examples, lengths, strict=True) if e.labels is not None]
        labels = np.concatenate(known)[predicting.ravel()] if len(known) == len(examples) else None

        text = np.concatenate([e.input_ids[:length] for e, length in zip(examples, lengths, strict=True)])
        like = examples[0].states
        states = torch.empty(rows, *like.shape[1:], dtype=like.dtype, device=like.device, pin_memory=self.pinned)
        for example, start, length in zip(examples, offsets, lengths, strict=False):
            states[start : start + length] = example.states[:length]
        states[offsets[-1] :] = 0
        pack = Pack(
            states=states,
            positions=torch.from_numpy(np.concatenate(positions)),
            tokens=torch.from_numpy(tokens.ravel()),
            masks=tuple(masks[layer] for layer in self.spec.layers),
            labelled=torch.from_numpy(labelled),
            teacher_rows=torch.from_numpy(teacher_rows),
            teacher_of=torch.from_numpy(teacher_of),
            labels=None if labels is None else torch.from_numpy(labels).long(),
            sampled=torch.from_numpy(text[predicting.ravel() + 1]) if examples[0].is_sampled else None,
        )
        return tree_map_only(Tensor, Tensor.pin_memory, pack) if self.pinned else pack

    def blank(self, dtype: torch.dtype, tokens: int = 2, anchors: int = 1) -> Pack:
        """A pack with no labels. Its loss is zero, yet every weight gets a gradient."""
        states = torch.zeros(tokens, len(self.spec.taps), self.spec.hidden_size, dtype=dtype)
        spread = np.linspace(tokens - 1, 0, anchors, dtype=int)[::-1].copy()
        return self.pack([Example(np.zeros(tokens, int), np.zeros(tokens, bool), states, spread)])

    def _fits(self, examples: Sequence[Example]) -> bool:
        tokens, anchors = sum(map(self._rows, examples)), sum(len(e.anchors) for e in examples)
        return tokens <= self.max_tokens and anchors <= self.max_anchors

    def _rows(self, example: Example) -> int:
        """Nothing after the last block is looked at."""
        return min(len(example.input_ids), int(example.anchors[-1]) + 1 + self.spec.speculative_tokens)

    def _padded(self, count: int, unit: int) -> int:
        """Enough items of `unit` rows to fill whole tiles: two at least, as compilers specialise on one."""
        if not self.sparse:
            return count
        step = TILE // math.gcd(TILE, unit)
        return step * math.ceil(max(count, 2 * TILE / unit) / step)
