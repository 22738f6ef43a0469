"""A regenerated row keeps the very tokens that the target wrote, because rendering its text again may give others.

The row's text is for people and for other tools. Its tokens are in the object under `RECORD`.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic_core import to_json

from draftline.data.conversation import BadRow, Conversation, Document

RECORD = "draftline"
_EDITED = "were edited after they were regenerated, so their text is used in place of the target's own tokens"
_DAMAGED = "have stored tokens that do not match their checksum, so their text is used in place of those"


def record_tokens(row: Mapping[str, Any], documents: Sequence[Document], renderer: str | None) -> dict[str, Any]:
    stored = [{"input_ids": doc.input_ids.tolist(), "responses": response_spans(doc)} for doc in documents]
    return {"documents": stored, "checksum": _checksum(stored), "renderer": renderer, "text": _text_digest(row)}


def signed(row: Mapping[str, Any], writer: str, max_new_tokens: int) -> dict[str, Any]:
    """Returns the row with a record of who wrote it, so that it is recognised wherever its file is moved."""
    signature = {"text": _text_digest(row), "writer": writer, "max_new_tokens": max_new_tokens}
    return {**row, RECORD: row.get(RECORD, {}) | signature}


def has_damaged_tokens(record: Mapping[str, Any]) -> bool:
    return "documents" in record and record.get("checksum") != _checksum(record["documents"])


def _checksum(documents: Any) -> int:
    return zlib.crc32(to_json(documents))


def as_regenerated(conversation: Conversation, row: Mapping[str, Any]) -> Conversation:
    """Adds what a regenerated row says about itself."""
    conversation, record = replace(conversation, is_cut_off=row["regenerated"].get("cut_off") is True), row.get(RECORD)
    record = record if isinstance(record, dict) else {}
    if record.keys() & {"text", "documents"} and record.get("text") != _text_digest(row):
        return replace(conversation, notes=conversation.notes + (_EDITED,) * ("documents" in record))
    if has_damaged_tokens(record):
        return replace(conversation, notes=(*conversation.notes, _DAMAGED))
    return replace(conversation, record=record)


def recorded_documents(record: Mapping[str, Any], origin: str) -> list[Document]:
    documents = []
    try:
        for stored in record.get("documents", ()):
            mask = np.zeros(len(stored["input_ids"]), bool)
            for start, end in stored["responses"]:
                mask[start:end] = True
            documents.append(Document(np.array(stored["input_ids"], np.int32), mask))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise BadRow(f"the tokens in its `{RECORD}` are damaged", f": {error!r}.", origin) from None
    return documents


def count_generated(record: Mapping[str, Any]) -> int:
    return sum(end - start for stored in record.get("documents", ()) for start, end in stored["responses"])


def response_spans(document: Document) -> list[list[int]]:
    """Returns the start and the end of each run of supervised tokens."""
    return np.flatnonzero(np.diff(document.loss_mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _text_digest(row: Mapping[str, Any]) -> str:
    """If somebody edits a row's text, this changes, and the row's tokens are no longer used."""
    text = json.dumps([row.get("messages"), row.get("tools")], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
