"""A log repeats a growing conversation on every line. This supervises each of its answers only once."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from draftline.data.conversation import Document
from draftline.data.signature import drafted_spans
from draftline.data.tokenising import Tokens

REPEATED = "repeat the answers of another row, which are supervised only once"


class Repeats:
    """Two conversations that only open alike are both kept whole. One row must be the start of the other."""

    def __init__(self) -> None:
        self._last: set[int] = set()  # the key of each row's last answer
        self._earlier: set[int] = set()  # the keys of all other answers
        self._numbers = itertools.count()

    def remove_from(self, batch: Iterable[Tokens]) -> None:
        """Where a row goes on from another one of the batch, its document takes the place of that row's last."""
        by_last_answer: dict[int, Tokens] = {}
        for tokens in (rows := list(batch)):
            tokens.signature = tokens.signature._replace(arrivals=[next(self._numbers)])
        # Many logs are exported with the newest row first. Only the row that ends in an answer has its reasoning.
        for tokens in sorted((tokens for tokens in rows if tokens.keys), key=lambda tokens: len(tokens.keys)):
            if count := self._count(tokens.keys):
                tokens.documents = _without_answers(tokens, count)
                tokens.notes.add(REPEATED)
                if earlier := by_last_answer.get(tokens.keys[count - 1]):
                    _absorb(earlier, tokens)
            by_last_answer[tokens.keys[-1]] = tokens

    def _count(self, keys: Sequence[int]) -> int:
        """Returns how many of a row's answers, from its first on, other rows have given. It then records the row."""
        if keys[-1] in self._earlier:
            return len(keys)
        repeated = max((n for n, key in enumerate(keys[:-1], start=1) if key in self._last), default=0)
        self._last.add(keys[-1])
        self._earlier.update(keys[:-1])
        return repeated


def _without_answers(tokens: Tokens, count: int) -> list[Document]:
    """Makes the first answers context only, and leaves out the documents that held no other."""
    if count >= len(tokens.answers):
        return []
    first, *later = tokens.documents[tokens.answers[count].document :]
    mask = first.loss_mask & (np.arange(len(first.loss_mask)) >= tokens.answers[count].start)
    return [Document(first.input_ids, mask), *later]


def _absorb(earlier: Tokens, later: Tokens) -> None:
    """If the later row starts with all of the earlier one's last document, it takes over that document's answers."""
    if not (earlier.documents and later.documents):
        return
    last, first = earlier.documents[-1], later.documents[0]
    if np.array_equal(last.input_ids, first.input_ids[: len(last.input_ids)]):
        mask = np.concatenate([last.loss_mask, first.loss_mask[len(last.input_ids) :]])
        earlier.documents, later.documents[0] = earlier.documents[:-1], Document(first.input_ids, mask)
        known, responses = earlier.signature.arrivals, len(drafted_spans(last))
        arrivals = [*known, *[known[-1]] * responses][:responses]
        later.signature = later.signature._replace(arrivals=[*arrivals, *later.signature.arrivals])
