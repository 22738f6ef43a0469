"""Finds the excerpt of each long document, and the prefixes that the long documents share."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from draftline.data.conversation import Document
from draftline.data.generated import response_spans
from draftline.drafter.excerpt import Excerpt, Origin

_BLOCK = 64  # Prefixes are compared in blocks of this many tokens.


class Excerpts:
    """A short document has no excerpt. It is computed, stored and trained on as a whole."""

    def __init__(
        self,
        read: Callable[[int], Document],
        lengths: np.ndarray,
        window: int | None,  # how far back the drafter attends; None means all the way
        short_tokens: int | None,  # the length of the longest short document; None means that all are short
    ) -> None:
        self._read, self._whole_lengths = read, lengths
        self._long: list[int] = np.flatnonzero(lengths > short_tokens).tolist() if short_tokens else []
        self._spans: dict[int, tuple[tuple[int, int], ...]] = {}
        self.lengths = lengths.copy()  # the tokens whose states are kept
        self._prompt_lengths = np.zeros_like(lengths)
        for index in self._long:
            responses = response_spans(read(index))
            self._spans[index] = _with_context(responses, window or int(lengths[index]))
            self.lengths[index], self._prompt_lengths[index] = Excerpt(self._spans[index]).tokens, responses[0][0]

    def cut(self, index: int, document: Document) -> tuple[Document, Origin | None]:
        """Returns the tokens of a document whose states are kept, and where they are from."""
        if index not in self._spans:
            return document, None
        kept = Excerpt(self._spans[index]).positions
        return Document(document.input_ids[kept], document.loss_mask[kept]), Origin(document.input_ids, kept)

    def to_request(self, index: int) -> Excerpt | None:
        return Excerpt(self._spans[index], self._sharing[0][index]) if index in self._spans else None

    @property
    def new_tokens(self) -> np.ndarray:
        """Each document's part of the distinct tokens. A token counts equally towards all documents that share it."""
        return self._sharing[1]

    def in_order(self, documents: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the documents, and for each a label that the long documents of one conversation have in common.

        Those are sorted by the length of their prompts, so each one extends the history of the one before it.
        """
        documents, labels = documents.copy(), documents.copy()
        is_long = np.isin(documents, self._long)
        long = documents[is_long][np.argsort(self._prompt_lengths[documents[is_long]], kind="stable")]
        _, first, conversation = np.unique(groups[long], return_index=True, return_inverse=True)
        documents[is_long], labels[is_long] = long, long[first][conversation]
        return documents, labels

    @cached_property
    def _sharing(self) -> tuple[dict[int, tuple[int, ...]], np.ndarray]:
        """Hashes every prefix of whole blocks. Other documents part from one where the count of its hashes drops.

        A server compares the tokens themselves, so a collision here costs only time.
        """
        branches, new_tokens = {}, self._whole_lengths.astype(float)
        weights = np.random.default_rng(0).integers(2**64, size=self._whole_lengths.max(), dtype=np.uint64)
        hashes = [_prefix_hashes(self._read(index).input_ids, weights) for index in self._long]
        known, counts = np.unique(np.concatenate([weights[:0], *hashes]), return_counts=True)
        for index, own in zip(self._long, hashes, strict=True):
            sharers = counts[np.searchsorted(known, own)]
            branches[index] = tuple((_BLOCK * (1 + np.flatnonzero(np.diff(sharers, append=1) < 0))).tolist())
            new_tokens[index] -= _BLOCK * (1 - 1 / sharers).sum()
        return branches, new_tokens


def _with_context(responses: list[list[int]], window: int) -> tuple[tuple[int, int], ...]:
    """Extends each response by the window before it, and joins those that then meet."""
    spans: list[tuple[int, int]] = []
    for start, end in responses:
        if spans and start - window <= spans[-1][1]:
            spans[-1] = (spans[-1][0], end)
        else:
            spans.append((max(0, start - window), end))
    return tuple(spans)


def _prefix_hashes(input_ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.cumsum((input_ids.astype(np.uint64) + 1) * weights[: len(input_ids)])[_BLOCK - 1 :: _BLOCK].copy()
