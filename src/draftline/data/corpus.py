"""Stores the prepared documents in one Arrow file, which all workers map into memory and share."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from draftline.data.conversation import Document
from draftline.data.excerpts import Excerpts
from draftline.data.grouping import Grouping
from draftline.data.signature import Signature, drafted_spans, response_hashes
from draftline.jobs.job import PROBE_TOKENS

FORMAT = 1
MAIN, REPLAY = "held out", "replayed data"  # These name parts of a corpus, beside the validation files' names.
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_()), "seq_len": pa.int32(), "group": pa.uint64()},
    metadata={"draftline_format": str(FORMAT)},
)
_ONE, _LIST = pa.uint64(), pa.list_(pa.uint64())
_SIGNATURE = pa.schema(
    {"path": _LIST, "wording": _ONE, "history": _ONE, "endings": _LIST, "arrivals": _LIST, "responses": _LIST}
)
_SIGNED = pa.unify_schemas([_SCHEMA, _SIGNATURE])


def write_corpus(path: Path, batches: Iterable[list[tuple[Document, Signature]]], is_signed: bool = False) -> None:
    """Writes documents, each with its row's signature. Unless `is_signed`, only the first message's hash is kept."""
    schema = _SIGNED if is_signed else _SCHEMA
    with pa.ipc.new_file(str(path), schema) as writer:
        for batch in filter(None, batches):
            rows = [(d.input_ids, d.loss_mask, len(d.input_ids), *row, response_hashes(d)) for d, row in batch]
            columns = [list(column) for column in zip(*rows, strict=True)]
            writer.write_batch(pa.record_batch(columns[: len(schema)], schema=schema))


def _read(path: Path) -> pa.Table:
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    if "path" in table.column_names:
        return table
    paths = pa.ListArray.from_arrays(np.arange(len(table) + 1, dtype=np.int32), table["group"].combine_chunks())
    return pa.concat_tables([_SIGNED.empty_table(), table.append_column("path", paths)], promote_options="default")


@dataclass(frozen=True)
class Split:
    training: np.ndarray  # indices of documents
    held_out: np.ndarray  # The sets below are taken from these.
    validation: np.ndarray
    other_validation: dict[str, np.ndarray]  # sets that are scored separately, by name
    comparison: dict[str, np.ndarray]  # the verdict's sets; MAIN is the run's own data
    left_out: np.ndarray  # for each response, whether it is only context, because the other side has it too
    repeated: tuple[str, ...]  # the sets in which every response is also trained on


class Corpus:
    """Holds the documents of a run's data, followed by those of any other parts that were prepared separately."""

    def __init__(self, folder: Path, more: Mapping[str, Path] | None = None) -> None:
        self.folder, self.more = folder, dict(more or {})
        paths = {name: path / "documents.arrow" for name, path in ({MAIN: folder} | self.more).items()}
        tables = [_read(path) for path in paths.values()]
        self.table = pa.concat_tables(tables)
        self.lengths: np.ndarray = self.table["seq_len"].to_numpy().astype(np.int64)
        self._left_out: np.ndarray | None = None
        self._excerpts: dict[tuple[int | None, int | None], Excerpts] = {}
        ends = np.cumsum([len(table) for table in tables])
        self.parts = dict(zip(paths, np.split(np.arange(len(self.lengths)), ends[:-1]), strict=True))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Document:
        document = self._stored(index)
        if self._left_out is not None:
            left_out = self._left_out[self.grouping.responses.starts[index] :][: self.grouping.responses.lengths[index]]
            for (start, end), is_left_out in zip(drafted_spans(document), left_out, strict=False):
                document.loss_mask[start:end] = not is_left_out
        return document

    def _stored(self, index: int) -> Document:
        ids, mask = (self.table[name][int(index)].values for name in ("input_ids", "loss_mask"))
        return Document(ids.to_numpy().astype(np.int64), mask.to_numpy(zero_copy_only=False))

    def excerpts(self, window: int | None, short_tokens: int | None) -> Excerpts:
        if (window, short_tokens) not in self._excerpts:
            self._excerpts[window, short_tokens] = Excerpts(self._stored, self.lengths, window, short_tokens)
        return self._excerpts[window, short_tokens]

    @cached_property
    def grouping(self) -> Grouping:
        return Grouping(self.table)

    @property
    def groups(self) -> np.ndarray:
        """The hash of each document's conversation."""
        return self.grouping.groups

    def conversations(self, indices: np.ndarray) -> int:
        return len(np.unique(self.groups[indices]))

    def for_split(self, split: Split) -> Self:
        """Returns a corpus in which the responses that the split leaves out are not supervised."""
        corpus = copy.copy(self)
        corpus._left_out = split.left_out
        return corpus

    def most_common_tokens(self, indices: np.ndarray, count: int, vocab_size: int) -> np.ndarray:
        """Returns the ids that are most often supervised in these documents, in ascending order. Lower ids win ties."""
        return np.sort(np.argsort(-self.supervised_counts(indices, vocab_size), kind="stable")[:count])

    def supervised_counts(self, indices: np.ndarray, vocab_size: int) -> np.ndarray:
        counts = np.zeros(vocab_size, np.int64)
        for index in indices:
            document = self[index]
            np.add.at(counts, document.input_ids[document.loss_mask], 1)
        return counts


class Documents(Sequence[Document]):
    """Some of a corpus's documents. Each is read from the file when it is asked for."""

    def __init__(self, corpus: Corpus, indices: np.ndarray) -> None:
        self._corpus, self._indices = corpus, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, at: Any) -> Any:
        return Documents(self._corpus, self._indices[at]) if isinstance(at, slice) else self._corpus[self._indices[at]]


@dataclass(frozen=True)
class PreparedDocuments:
    train: Sequence[Document]
    validation: Sequence[Document]
    other_validation: Mapping[str, Sequence[Document]]  # data.validation_files and the replayed data, by name


def choose_probe(corpus: Corpus, among: np.ndarray) -> list[int]:
    """Returns the token ids for the parity check, from the document whose length is nearest to PROBE_TOKENS."""
    return corpus[among[np.abs(corpus.lengths[among] - PROBE_TOKENS).argmin()]].input_ids.tolist()
