"""Stores the prepared documents in one Arrow file, which all workers map into memory and share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from draftline.data.conversation import Document
from draftline.jobs.job import PROBE_TOKENS

FORMAT = 1
MAIN, REPLAY = "held out", "replayed data"  # These name parts of a corpus, beside the validation files' names.
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.bool_()), "seq_len": pa.int32(), "group": pa.uint64()},
    metadata={"draftline_format": str(FORMAT)},
)


def write_corpus(path: Path, batches: Iterable[list[tuple[Document, int]]]) -> None:
    """Writes documents, each with its group. All documents of a group are on the same side of the validation split."""
    with pa.ipc.new_file(str(path), _SCHEMA) as writer:
        for batch in filter(None, batches):
            rows = [
                (document.input_ids, document.loss_mask, len(document.input_ids), group) for document, group in batch
            ]
            writer.write_batch(pa.record_batch([list(column) for column in zip(*rows, strict=True)], schema=_SCHEMA))


@dataclass(frozen=True)
class Split:
    training: np.ndarray  # indices of documents
    validation: np.ndarray
    other_validation: dict[str, np.ndarray] = field(default_factory=dict)  # sets that are scored separately, by name
    comparison: dict[str, np.ndarray] = field(default_factory=dict)  # the verdict's sets; MAIN is the run's own data


class Corpus:
    """Holds the documents of a run's data, followed by those of any other parts that were prepared separately."""

    def __init__(self, folder: Path, more: Mapping[str, Path] | None = None) -> None:
        self.folder, self.more = folder, dict(more or {})
        paths = {name: path / "documents.arrow" for name, path in ({MAIN: folder} | self.more).items()}
        tables = [pa.ipc.open_file(pa.memory_map(str(path))).read_all() for path in paths.values()]
        self.table = pa.concat_tables(tables)
        self.lengths: np.ndarray = self.table["seq_len"].to_numpy().astype(np.int64)
        self.groups: np.ndarray = self.table["group"].to_numpy()  # a hash of each document's conversation
        ends = np.cumsum([len(table) for table in tables])
        self.parts = dict(zip(paths, np.split(np.arange(len(self.lengths)), ends[:-1]), strict=True))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Document:
        ids, mask = (self.table[name][int(index)].values for name in ("input_ids", "loss_mask"))
        return Document(ids.to_numpy().astype(np.int64), mask.to_numpy(zero_copy_only=False))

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
