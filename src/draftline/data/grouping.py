"""Finds which documents are one conversation, and names each conversation by a hash of how it opens.

No rule merges two conversations because a third row has something of both, so added rows leave the old names alone.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from draftline.data.signature import Signature

COMMON = 5  # What more conversations than this have is common, and says nothing about any of them.
_MUCH_OF_THE_DATA = 0.25
_MANY = 30
_DOUBLINGS = 20  # enough to follow a chain of a million links


class Ragged:
    """Holds a list of numbers for each document, in one array."""

    def __init__(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self.values, self.lengths, self.starts = values, lengths, np.cumsum(lengths) - lengths
        self.document = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)  # for each value

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> Self:
        lists = column.combine_chunks()
        return cls(lists.flatten().to_numpy(), lists.value_lengths().fill_null(0).to_numpy())

    @property
    def position(self) -> np.ndarray:
        """The place of each value in its document's list."""
        return np.arange(len(self.values)) - self.starts[self.document]


class Grouping:
    def __init__(self, table: pa.Table) -> None:
        """The table has the columns of a `Signature`. A document without one is named by its first message."""
        self.responses = responses = Ragged.of(table["responses"])
        self._first_message = table["group"].to_numpy()
        self._arrivals = table["arrivals"]
        self._path = path = Ragged.of(table["path"])
        first_response = np.zeros(len(table), np.uint64)
        documents, first = np.unique(responses.document[responses.values > 0], return_index=True)
        first_response[documents] = responses.values[responses.values > 0][first]

        openings, self._is_distinct = _openings(path)
        is_exact = _needs_its_stamps(openings, self._first_message, first_response)
        self._openings = np.where(is_exact, self._first_message, openings)
        self._is_distinct |= is_exact
        earlier = _continued_rows(table["history"].fill_null(0).to_numpy(), Ragged.of(table["endings"]), openings)
        wording = table["wording"].fill_null(0).to_numpy()
        self.groups = _with_echoes(self._openings[_roots(earlier)], wording, first_response)
        # For each response, this says how many conversations have it. A stock reply counts in none.
        self.sharing = _distinct(responses.values, self.groups[responses.document]) * (responses.values > 0)

    def arrivals(self) -> np.ndarray:
        """Returns for each response the number of the row that first gave it, or 0 if the rows were not numbered."""
        numbers, documents = Ragged.of(self._arrivals), self.responses.document
        at = numbers.starts[documents] + np.minimum(self.responses.position, numbers.lengths[documents] - 1)
        return np.append(numbers.values, np.uint64(0))[np.where(numbers.lengths[documents], at, -1)]

    def record(self, documents: np.ndarray) -> np.ndarray:
        """Returns the hashes by which `known` and `is_known` recognise these documents later."""
        # A row that ends within a common opening is recorded inverted, so that it stands for no longer row.
        openings = np.where(self._is_distinct, self._openings, ~self._openings)[documents]
        is_own = np.isin(self.responses.document, documents) & (self.sharing == 1)
        return np.union1d(openings, self.responses.values[is_own])

    def known(self, record: ArrayLike) -> np.ndarray:
        """Returns the conversations that have a prompt or a response in a record."""
        record, responses = np.asarray(record, np.uint64), self.responses
        documents = np.isin(self._first_message, record) | _in_record(self._path, record)
        documents[responses.document[np.isin(responses.values, record) & (self.sharing == 1)]] = True
        return np.unique(self.groups[documents])


def is_known(signatures: Sequence[Signature], record: np.ndarray) -> np.ndarray:
    """Returns for each row whether it belongs to a conversation in a `Grouping.record`."""
    nodes = np.array([node for row in signatures for node in row.path], np.uint64)
    path = Ragged(nodes, np.array([len(row.path) for row in signatures], int))
    return np.isin(np.array([row.first_message for row in signatures], np.uint64), record) | _in_record(path, record)


def _in_record(path: Ragged, record: np.ndarray) -> np.ndarray:
    found = np.isin(~path.values[path.starts + path.lengths - 1], record)
    found[path.document[np.isin(path.values, record)]] = True
    return found


def _openings(path: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first step of each path that is not common, and whether there is one. If not, it gives the last.

    So a conversation is named by its first prompt, unless that is "Hi", or the task is in the system prompt.
    """
    last = path.starts + path.lengths - 1
    ends, documents = np.unique(path.values[last], return_index=True)
    is_leaf = np.zeros(len(last), bool)  # A log that grows has many rows, and only one leaf.
    is_leaf[documents[~np.isin(ends, np.delete(path.values, last))]] = True
    _, nodes = np.unique(path.values, return_inverse=True)
    is_common = np.bincount(nodes, is_leaf[path.document])[nodes] > COMMON
    depth = np.bincount(path.document, is_common, len(last)).astype(int)
    return path.values[np.minimum(path.starts + depth, last)], depth < path.lengths


def _needs_its_stamps(openings: np.ndarray, first_message: np.ndarray, first_response: np.ndarray) -> np.ndarray:
    """If much of the data differs only in a date or an id, and is answered in many ways, then that is the task."""
    share = _counts(openings) / len(openings)
    has_many_answers = (_distinct(openings, first_response) >= _MANY) | (first_response == 0)
    is_varied = has_many_answers & (_distinct(openings, first_message) >= _MANY)
    return (share == 1) | ((share > _MUCH_OF_THE_DATA) & is_varied)


def _continued_rows(history: np.ndarray, endings: Ragged, openings: np.ndarray) -> np.ndarray:
    """Returns the document that each one continues, if its client resends only the last exchanges, or else itself."""
    own = np.arange(len(history))
    is_telling = np.isin(endings.values, history) & (_distinct(endings.values, openings[endings.document]) <= COMMON)
    keys, first = np.unique(endings.values[is_telling], return_index=True)
    if not len(keys):
        return own
    at = np.searchsorted(keys, history).clip(max=len(keys) - 1)
    earlier, is_one_prompt = (values[is_telling][first][at] for values in (endings.document, endings.position == 0))
    # One prompt is weak evidence, so it must not let a row that was appended rename an old one.
    is_weak = is_one_prompt & ((earlier > own) | (_counts(history) > COMMON))
    return np.where((keys[at] == history) & ~is_weak, earlier, own)


def _with_echoes(groups: np.ndarray, wording: np.ndarray, first_response: np.ndarray) -> np.ndarray:
    """A conversation joins the first one that differs from it only in numbers and has the same response."""
    has_echo = (first_response > 0) & (_counts(wording) <= _MUCH_OF_THE_DATA * len(groups))
    _, first, echo = np.unique(wording ^ first_response, return_index=True, return_inverse=True)
    names, oldest, group = np.unique(groups, return_index=True, return_inverse=True)
    return names[_roots(group[np.where(has_echo[oldest], first[echo[oldest]], oldest)])][group]


def _roots(parents: np.ndarray) -> np.ndarray:
    for _ in range(_DOUBLINGS):
        parents = parents[parents]
    return parents


def _counts(keys: np.ndarray) -> np.ndarray:
    """Returns for each entry how many entries have its key."""
    _, key, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[key]


def _distinct(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns for each entry how many different values its key has."""
    names, key = np.unique(keys, return_inverse=True)
    _, pairs = np.unique(keys * np.uint64(3) + values, return_index=True)  # Both are hashes, so no two sums are equal.
    return np.bincount(key[pairs], minlength=len(names))[key]
