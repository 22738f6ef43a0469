"""Stores regenerated rows in a JSON Lines file. A row's key depends only on what the target was asked.

Rows are appended as they are finished. So a stop loses only the rows in flight, and when data is added, only the new
rows are regenerated.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from draftline import migrations
from draftline.data.conversation import BadRow, Conversation
from draftline.data.generated import RECORD, has_damaged_tokens
from draftline.jobs.writer import writer_of
from draftline.system.private import open_private
from draftline.system.storage import writing_to


class RowStore:
    def __init__(self, file: IO[bytes], settings: dict[str, Any], needs_tokens: bool = False) -> None:
        """A row of another writer counts as missing. With `needs_tokens`, so does a row that holds only text."""
        self.path, self._file, self._needs_tokens = Path(file.name), file, needs_tokens
        self.writer, self.max_new_tokens = writer_of(settings), settings["data.max_new_tokens"]
        self.offsets: dict[str, int] = {}  # the offset of each row's line, by the row's key
        self.lines: list[int] = []  # the offset of every line that is not blank, whether or not it holds a row
        self._without_key = migrations.RowsWithoutKeys()
        self.refused: dict[str, str] = {}  # why a row will be refused again, by its key
        self.on_refusal: Callable[[str, BadRow], None] = lambda key, refusal: None
        self._index()

    @classmethod
    @contextmanager
    def open(cls, path: Path, settings: dict[str, Any], needs_tokens: bool = False) -> Iterator["RowStore"]:
        with writing_to(path), open_private(path, "a+b") as file:
            yield cls(file, settings, needs_tokens)

    def find(self, key: str, conversation: Conversation) -> bool:
        """Returns whether the row is here."""
        if key not in self.offsets and (offset := self._without_key.take(conversation.messages)) is not None:
            self.offsets[key] = offset
        return key in self.offsets

    def line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline().removeprefix(b"\xef\xbb\xbf")

    def read(self, key: str) -> dict[str, Any]:
        return from_json(self.line_at(self.offsets[key]))

    def add(self, key: str, row: dict[str, Any]) -> None:
        row = row | {RECORD: {**row.get(RECORD, {}), "key": key}}
        self.offsets[key] = self._file.seek(0, 2)
        self.lines.append(self.offsets[key])
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()

    def _index(self) -> None:
        offset = self._file.seek(0)
        for line in self._file:
            is_a_row = self._index_line(line.removeprefix(b"\xef\xbb\xbf"), offset)
            if not line.endswith(b"\n") and not is_a_row:  # A process was killed while it wrote this line.
                self._file.truncate(offset)
                return
            if line.strip():
                self.lines.append(offset)
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
                return
            offset += len(line)

    def _index_line(self, line: bytes, offset: int) -> bool:
        try:
            row = from_json(line)
            record = row.get(RECORD, {})
            is_foreign = record.get("writer", self.writer) != self.writer
            if is_foreign or has_damaged_tokens(record) or (self._needs_tokens and "documents" not in record):
                return True  # The row counts as missing, and so is regenerated.
            if key := record.get("key"):
                self.offsets.setdefault(key, offset)
            else:
                self._without_key.add(row, offset)
        except (ValueError, AttributeError, KeyError, TypeError):
            return False
        return True


def turn_keys(conversation: Conversation) -> list[str]:
    """Returns a hash of the context of each response. The answers that regeneration replaces are left out."""
    if tokenised := conversation.tokenised:
        return [_hash([tokenised.input_ids.tolist(), tokenised.loss_mask.tolist()])]
    last_response = [] if conversation.messages[-1]["role"] == "assistant" else [{"role": "assistant"}]
    keys, so_far, request = [], _hash(conversation.tools), conversation.request
    if request and (request.template_kwargs or request.is_completion):
        so_far = _hash([so_far, request.template_kwargs, request.is_completion])
    for message, following in pairwise([*conversation.messages, *last_response, {"role": None}]):
        if message["role"] == "assistant":
            keys.append(so_far)
        is_replaced = message["role"] == "assistant" and following["role"] != "tool" and message.get("weight") != 0
        so_far = _hash([so_far, None if is_replaced else message])
    return keys


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
