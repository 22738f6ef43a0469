"""Concatenates documents and their blocks into a pack, which is the input of one forward pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftline.drafter.anchors import label_mask
from draftline.drafter.attention import TILE, AttentionMask, plan_mask
from draftline.drafter.excerpt import Origin
from draftline.drafter.spec import DrafterSpec

_ROW_BUCKETS, _ANCHOR_BUCKETS = 8, 32  # Anchors cost far more than rows, so they are padded less.


@dataclass(frozen=True)
class Example:
    """Holds a document, its hidden states, and the anchors to draft from."""

    input_ids: np.ndarray  # [tokens]
    loss_mask: np.ndarray  # [tokens], bool
    states: Tensor  # [tokens, served layers, hidden_size]
    anchors: np.ndarray  # positions, ascending
    labels: np.ndarray | None = None  # [tokens], from `Step.labels`; if None, the step computes them
    is_sampled: bool = False  # whether drafts are held to the text itself, and not to the target's largest logit
    group: int = 0  # the hash of its conversation
    thresholds: np.ndarray | None = None  # [tokens], from `rejection.thresholds`, if the drafts are sampled too
    origin: Origin | None = None  # set if these tokens are an excerpt of a longer document

    @property
    def whole(self) -> Origin:
        return self.origin or Origin(self.input_ids, np.arange(len(self.input_ids)))

    def from_token(self, start: int) -> "Example":
        """Leaves out the tokens before this one, which no anchor may attend to."""
        by_token = {name: getattr(self, name) for name in ("input_ids", "loss_mask", "states", "labels", "thresholds")}
        rest = {name: values[start:] for name, values in by_token.items() if values is not None}
        origin = self.whole._replace(positions=self.whole.positions[start:])
        return replace(self, anchors=self.anchors - start, origin=origin, **rest)


class Pack(NamedTuple):
    states: Tensor  # [rows, served layers, hidden_size]: the taps first, the target's last layer last
    positions: Tensor  # [rows + slots], each within its own document
    tokens: Tensor  # [slots]: for each anchor, its token and then mask tokens
    masks: tuple[AttentionMask, ...]  # one for each layer
    labelled: Tensor  # [anchors, speculative tokens], bool
    teacher_rows: Tensor  # the rows whose last layer gives a label, each once
    teacher_of: Tensor  # [anchors * speculative tokens], indices into teacher_rows
    labels: Tensor | None  # shaped like teacher_of; set if every example has labels
    sampled: Tensor | None  # shaped like teacher_of: the text's own tokens, if the target sampled them
    previous: Tensor  # shaped like teacher_of: the text's token just before each drafted one
    thresholds: Tensor | None = None  # shaped like teacher_of: those of the tokens in `sampled`

    def to(self, device: torch.device) -> "Pack":
        return self if self.tokens.device == device else self.map(lambda t: t.to(device, non_blocking=True))

    def tensors(self) -> list[Tensor]:
        """Returns each tensor once, in a fixed order. Layers of the same kind share their mask."""
        found: list[Tensor] = []
        self.map(found.append)
        return found

    def map(self, function: Callable[[Tensor], Any]) -> "Pack":
        """Applies a function once to each tensor."""
        masks = {id(mask): mask for mask in self.masks}
        masks = {key: AttentionMask(*(tuple(map(function, part)) for part in mask)) for key, mask in masks.items()}
        fields: dict[str, Any] = {name: function(t) for name, t in self._asdict().items() if isinstance(t, Tensor)}
        return self._replace(masks=tuple(masks[id(mask)] for mask in self.masks), **fields)


@dataclass(frozen=True)
class Packer:
    """Builds packs. The limits of a pack bound the memory of a step, because more anchors only make more packs."""

    spec: DrafterSpec
    max_tokens: int
    max_anchors: int
    sparse: bool = False  # whether to pad to whole tiles and plan block-sparse attention
    pinned: bool = False
    bucketed: bool = False  # whether to pad further, to one of a few shapes, so that CUDA graphs can be replayed

    def packs(self, examples: Iterable[Example]) -> Iterator[Pack]:
        """Yields packs that keep the order of the anchors. A document is split only if one pack can't hold it."""
        group: list[Example] = []
        tokens = anchors = 0
        for part in chain.from_iterable(map(self._parts, examples)):
            if group and (
                tokens + self._rows(part) > self.max_tokens or anchors + len(part.anchors) > self.max_anchors
            ):
                yield self.pack(group)
                group, tokens, anchors = [], 0, 0
            group.append(part)
            tokens, anchors = tokens + self._rows(part), anchors + len(part.anchors)
        if group:
            yield self.pack(group)

    def _parts(self, example: Example) -> Iterator[Example]:
        """Divides the anchors. If the document is too long for a pack, each part begins a window before its first."""
        length, anchors = len(example.input_ids), example.anchors
        most_rows = max(self.max_tokens, self.spec.longest_part(length))
        while len(anchors):
            part = replace(example, anchors=anchors[: self.max_anchors])
            if self.spec.window and length > most_rows:
                part = part.from_token(max(0, int(anchors[0]) - self.spec.window))
                part = replace(part, anchors=part.anchors[part.anchors + self.spec.speculative_tokens < most_rows])
            yield part
            anchors = anchors[len(part.anchors) :]

    def pack(self, examples: Sequence[Example]) -> Pack:
        block, drafted = self.spec.block_size, self.spec.speculative_tokens
        lengths = [self._rows(example) for example in examples]
        offsets = np.cumsum([0, *lengths])
        rows = self._padded(int(offsets[-1]), unit=1, bucket=self.max_tokens // _ROW_BUCKETS)
        count = sum(len(e.anchors) for e in examples)
        padding_anchors = self._padded(count, unit=block, bucket=self.max_anchors // _ANCHOR_BUCKETS) - count

        def by_anchor(parts: list[np.ndarray]) -> np.ndarray:
            """Concatenates the parts and pads them with zeros. A padding anchor has no context and no labels."""
            return np.concatenate([*parts, np.zeros((padding_anchors, *parts[0].shape[1:]), parts[0].dtype)])

        anchors_in_document = by_anchor([e.anchors for e in examples])
        starts = by_anchor([np.full_like(e.anchors, offset) for e, offset in zip(examples, offsets, strict=False)])
        anchors = starts + anchors_in_document
        labelled = by_anchor([label_mask(e.loss_mask, e.anchors, drafted) for e in examples])
        tokens = np.full((len(anchors), block), self.spec.mask_token_id)
        tokens[:, 0] = by_anchor([e.input_ids[e.anchors] for e in examples])
        positions = [*map(np.arange, lengths), np.zeros(rows - offsets[-1], int)]
        positions.append((anchors_in_document[:, None] + np.arange(block)).ravel())
        # Slot k's label is what the target predicts one token earlier. Blocks that overlap share labels.
        predicting = anchors[:, None] + np.arange(drafted) * labelled
        teacher_rows, teacher_of = np.unique(predicting.ravel(), return_inverse=True)
        if self.bucketed:
            teacher_rows = np.resize(teacher_rows, min(rows, predicting.size))
        masks = {kind: plan_mask(starts, anchors, rows, block, kind, self.sparse) for kind in set(self.spec.layers)}

        def by_slot(parts: list[np.ndarray | None], ahead: int = 0) -> Tensor | None:
            """Takes one value for each token. Returns the value at the token before each slot's, or `ahead` of it."""
            known = [part[:length] for part, length in zip(parts, lengths, strict=True) if part is not None]
            is_whole = len(known) == len(parts)
            return torch.from_numpy(np.concatenate(known)[predicting.ravel() + ahead]) if is_whole else None

        labels = by_slot([e.labels for e in examples])
        text = np.concatenate([e.input_ids[:length] for e, length in zip(examples, lengths, strict=True)])
        pack = Pack(
            states=self._joined([e.states[:length] for e, length in zip(examples, lengths, strict=True)], rows),
            positions=torch.from_numpy(np.concatenate(positions)),
            tokens=torch.from_numpy(tokens.ravel()),
            masks=tuple(masks[layer] for layer in self.spec.layers),
            labelled=torch.from_numpy(labelled),
            teacher_rows=torch.from_numpy(teacher_rows),
            teacher_of=torch.from_numpy(teacher_of),
            labels=None if labels is None else labels.long(),
            sampled=by_slot([e.input_ids if e.is_sampled else None for e in examples], ahead=1),
            previous=torch.from_numpy(text[predicting.ravel()]),
            thresholds=by_slot([e.thresholds for e in examples], ahead=1),
        )
        return pack.map(lambda tensor: tensor if tensor.is_cuda else tensor.pin_memory()) if self.pinned else pack

    def _joined(self, parts: list[Tensor], rows: int) -> Tensor:
        """Concatenates the documents' states on their own device, and pads them with zeros."""
        first, used = parts[0], sum(map(len, parts))
        pinned = self.pinned and first.is_cpu
        states = torch.empty(rows, *first.shape[1:], dtype=first.dtype, device=first.device, pin_memory=pinned)
        torch._foreach_copy_(states[:used].split(list(map(len, parts))), parts)
        states[used:] = 0
        return states

    def blank(self, dtype: torch.dtype, tokens: int = 2, anchors: int = 1) -> Pack:
        """Returns a pack with no labels. Its loss is zero, but every weight still gets a gradient."""
        states = torch.zeros(tokens, len(self.spec.taps), self.spec.hidden_size, dtype=dtype)
        spread = np.linspace(tokens - 1, 0, anchors, dtype=int)[::-1].copy()
        return self.pack([Example(np.zeros(tokens, int), np.zeros(tokens, bool), states, spread)])

    def _rows(self, example: Example) -> int:
        """Returns how many of the document's rows the pack needs. The rows after the last block are never read."""
        return min(len(example.input_ids), int(example.anchors[-1]) + 1 + self.spec.speculative_tokens)

    def _padded(self, count: int, unit: int, bucket: int) -> int:
        """Rounds up a count of items, each of `unit` rows, so that they fill whole tiles, and whole buckets if asked.

        They fill at least two tiles, because the compiler would specialize on a size of one.
        """
        if not self.sparse:
            return count
        step = TILE // math.gcd(TILE, unit)
        step *= max(1, bucket // step) if self.bucketed else 1
        return step * math.ceil(max(count, 2 * TILE / unit) / step)
