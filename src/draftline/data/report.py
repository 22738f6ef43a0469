"""Says what became of each source's rows."""

from collections.abc import Iterable, Sequence

import numpy as np
from pydantic import BaseModel, Field

from draftline.data.conversation import BadRow, Document
from draftline.data.template import EMPTY_THOUGHT, WITHOUT_REASONING
from draftline.data.tokenising import OTHER_RENDERING, Tokens
from draftline.system.printable import printable

_MOST_LISTED = 5
_DISAGREEING, _GRAVE_SHARE = (EMPTY_THOUGHT, WITHOUT_REASONING, OTHER_RENDERING), 0.2
_MOST_COLUMNS = 20
_COSTLY = 2  # the report warns when split conversations take this many times their own tokens


class Dropped(BaseModel):
    rows: int = 0
    first: list[str] = []  # where some of them are


class SourceReport(BaseModel):
    name: str
    encodings: list[str] = []  # those that had to be guessed
    rows: int = 0
    read: int = 0  # of those, as the mix and data.max_samples chose
    kept: int = 0
    truncated: int = 0
    duplicated: int = 0
    bad: int = 0  # of the dropped rows, those that count as bad
    without_reasoning: int = 0  # kept, but the template or data.thinking leaves their reasoning out
    notes: dict[str, int] = {}  # how many rows each one applies to
    used_columns: list[str] = []
    unused_columns: list[str] = []  # only those that hold text
    writers: list[str] = []  # as in `Tokens`
    tokens: int = 0
    history_tokens: int = 0  # of those, the ones that are there only because a conversation is in several documents
    dropped: dict[str, Dropped] = {}  # by reason
    lengths: dict[str, int] = {}  # of its documents, in tokens

    def drop(self, refusal: BadRow) -> None:
        reason = refusal.reason if refusal.reason in self.dropped or len(self.dropped) < 20 else "other reasons"
        dropped = self.dropped.setdefault(reason, Dropped())
        dropped.rows += 1
        dropped.first += [refusal.origin.removeprefix(f"{self.name}, ")][: _MOST_LISTED - len(dropped.first)]

    def note_row(self, tokens: Tokens) -> None:
        self.used_columns = _extended(self.used_columns, tokens.used_columns)
        self.unused_columns = _extended(self.unused_columns, tokens.unused_columns)
        self.writers = _extended(self.writers, (tokens.writer,))
        self.without_reasoning += WITHOUT_REASONING in tokens.notes
        for note in sorted(tokens.notes - {WITHOUT_REASONING}):
            self.notes[note] = self.notes.get(note, 0) + 1

    def note_documents(self, documents: list[Document]) -> None:
        """Counts the tokens of one conversation."""
        total, longest = sum(len(d.input_ids) for d in documents), max(documents, key=lambda d: len(d.input_ids))
        once = len(longest.input_ids) + sum(int(d.loss_mask.sum()) for d in documents if d is not longest)
        self.tokens += total
        self.history_tokens += total - once

    def note_lengths(self, lengths: Sequence[int]) -> None:
        if lengths:
            shares = {"shortest": 0, "median": 0.5, "95%": 0.95, "longest": 1}
            self.lengths = {name: int(np.quantile(lengths, share)) for name, share in shares.items()}

    def remarks(self) -> list[str]:
        """Returns the lines that `inspect` shows too."""
        lines = [f"columns used: {', '.join(self.used_columns)}"] * bool(self.used_columns)
        if self.unused_columns:
            lines.append(f"columns with text that is not used: {', '.join(self.unused_columns)}")
        notes = {WITHOUT_REASONING: self.without_reasoning} | self.notes
        for note, rows in notes.items():
            # If much of the data disagrees with the thinking mode, the drafter learns text that will never be served.
            is_grave = note in _DISAGREEING and rows >= _GRAVE_SHARE * self.kept
            lines += [f"{'WARNING: ' * is_grave}{rows:,} {note}"] * bool(rows)
        if self.tokens and (cost := self.tokens / (self.tokens - self.history_tokens)) >= _COSTLY:
            lines.append(
                f"WARNING: the template rewrites earlier turns, so conversations are split into documents that repeat "
                f"their history. They take {cost:.1f} times the tokens. A lower data.max_tokens limits that."
            )
        lines += [f"not UTF-8, so read as {name}; check the text with `draftline inspect`" for name in self.encodings]
        return list(map(printable, lines))

    def __str__(self) -> str:
        count = sum(dropped.rows for dropped in self.dropped.values())
        lines = [
            f"{self.name}: {self.read:,} of {self.rows:,} rows read, {self.kept:,} kept "
            f"({self.truncated:,} truncated), {self.duplicated:,} duplicated, {count:,} dropped"
        ]
        if self.lengths:
            lines.append("tokens a document: " + ", ".join(f"{name} {n:,}" for name, n in self.lengths.items()))
        for reason, dropped in self.dropped.items():
            places = "; ".join(dropped.first) + "; ..." * (dropped.rows > _MOST_LISTED)
            lines.append(f"{dropped.rows:,} dropped, as {reason}: {places}")
        return printable("\n    ".join(lines + self.remarks()))


class Report(BaseModel):
    fingerprint: str = ""  # of the documents themselves
    conversations: int = 0
    documents: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    truncated: int = 0
    left_out: list[str] = []  # the origin of each document that a kept row has lost, with nothing to learn from
    sources: list[SourceReport] = []
    rejects: str | None = None  # the file that lists every dropped row
    replaced: str | None = Field(default=None, exclude=True)  # the damaged folder that was just prepared again

    def note_document(self, document: Document) -> None:
        self.documents += 1
        self.tokens += len(document.input_ids)
        self.supervised_tokens += int(document.loss_mask.sum())

    def __str__(self) -> str:
        text = (
            f"{self.conversations:,} conversations gave {self.documents:,} documents: {self.tokens:,} tokens, "
            f"{self.supervised_tokens:,} of them supervised."
        )
        if self.truncated:
            text += f" {self.truncated:,} were cut at data.max_tokens."
        if self.left_out:
            text += (
                f" The rows that were kept had {len(self.left_out):,} more documents, with under two tokens of "
                f"response within data.max_tokens; the first is in {self.left_out[0]}."
            )
        rejects = [f"Every dropped row is listed in {self.rejects}"] if self.rejects else []
        replaced = [f"WARNING: {self.replaced} was damaged, so the data was prepared again."] if self.replaced else []
        return printable("\n  ".join([text, *map(str, self.sources), *rejects, *replaced]))


def _extended(names: list[str], more: Iterable[str]) -> list[str]:
    new = [name for name in more if name not in names]
    return list(dict.fromkeys([*names, *map(printable, new)]))[:_MOST_COLUMNS] if new else names
