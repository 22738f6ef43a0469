"""Turns rows into tokens, in their order. It uses every core when there is much to do."""

import json
import math
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256

import numpy as np

from draftline.data.conversation import BadRow, Conversation, Document, Message, Row
from draftline.data.generated import recorded_documents
from draftline.data.recorded_turns import with_turns
from draftline.data.render import Answer, Renderer, Turn, is_supervised, join_turns
from draftline.data.signature import Signature, hash_of, signature
from draftline.data.sources import Record
from draftline.data.template import Tools
from draftline.system.processes import stop_with_parent
from draftline.target.serving import ServingSettings

_BATCHES_AHEAD = 3
_CONTEXT_ONLY = "have a turn of weight 0, which is context only"
OTHER_RENDERING = "were regenerated under another tokenizer, template or thinking mode, so their text is rendered again"

Turns = Callable[[Renderer, Conversation, int], Iterable[Turn]]  # It gives the turns that start within so many tokens.


@dataclass(frozen=True)
class Settings:
    model: str
    thinking: bool | None
    max_tokens: int
    vocab_size: int
    trust_remote_code: bool = False
    serving: ServingSettings | None = field(default=None, hash=False)
    turns: Turns | None = None  # If this is given, the documents are joined from its turns.


@dataclass
class Tokens:
    """The tokens of one conversation."""

    origin: str
    signature: Signature
    notes: set[str]  # what the report says about the row
    used_columns: tuple[str, ...]
    unused_columns: tuple[str, ...]
    writer: str = ""  # the weights and settings that wrote its responses, if the row says so
    identity: int = 0  # equal for rows that give the same tokens, whatever their forms
    documents: list[Document] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # for each answer, its `_history_keys`


def tokenise_records(
    batches: Iterable[list[Record]], settings: Settings, processes: int
) -> Iterator[list[Tokens | BadRow]]:
    """Each process parses its own records. Only a few batches are ever in memory."""
    if processes == 1:
        yield from (_tokenise_batch(batch, settings) for batch in batches)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_process)
    pending: deque[list[Future[list[Tokens | BadRow]]]] = deque()
    try:
        for batch in batches:
            size = math.ceil(len(batch) / processes)  # even one batch of long rows keeps all processes busy
            parts = (batch[start : start + size] for start in range(0, len(batch), size))
            pending.append([pool.submit(_tokenise_batch, part, settings) for part in parts])
            if len(pending) > _BATCHES_AHEAD:
                yield [result for future in pending.popleft() for result in future.result()]
        yield from ([result for future in futures for result in future.result()] for futures in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def tokenise(row: Row, settings: Settings) -> Tokens | BadRow:
    try:
        return row if isinstance(row, BadRow) else _tokens(row, settings)
    except BadRow as refusal:
        return refusal.with_traceback(None)


def check_vocabulary(ids: np.ndarray, vocab_size: int, origin: str) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise BadRow("a token id is outside the target's vocabulary", f": {outside[0]}, of {vocab_size:,}.", origin)


@cache
def renderer_for(settings: Settings) -> Renderer:
    return Renderer(settings.model, settings.thinking, settings.trust_remote_code, settings.serving)


def _tokenise_batch(records: list[Record], settings: Settings) -> list[Tokens | BadRow]:
    return [tokenise(record.parse(), settings) for record in records]


def _tokens(row: Conversation, settings: Settings) -> Tokens:
    renderer = renderer_for(settings)
    signed = signature(with_turns(row, renderer), renderer.tokenizer.decode)
    tokens = Tokens(row.origin, signed, set(row.notes), row.used_columns, row.unused_columns)
    tokens.writer = str((row.record or {}).get("writer", ""))
    if row.documents:
        tokens.documents = row.documents
    elif row.tokenised:
        tokens.documents = [row.tokenised]
    elif recorded := _usable_record(row, renderer, tokens.notes):
        tokens.documents = recorded
    elif settings.turns:
        tokens.documents = join_turns(settings.turns(renderer, row, settings.max_tokens))
    else:
        if row.is_cut_off:
            *earlier, last = row.messages
            row = replace(row, messages=(*earlier, last | {"cut_off": True}), with_parsed_tags=None)
        rendered = renderer.render(row, settings.max_tokens)
        keys = _history_keys(rendered.messages, row.tools)
        tokens.documents, tokens.answers = rendered.documents, rendered.answers
        tokens.keys = [key for key, m in zip(keys, rendered.messages, strict=True) if is_supervised(m)]
        tokens.notes.update(rendered.notes, (_CONTEXT_ONLY for m in rendered.messages if m.get("weight") == 0))
    arrays = [document.input_ids for document in tokens.documents]
    for ids in arrays:
        check_vocabulary(ids, settings.vocab_size, row.origin)
    content = b"".join(a.tobytes() for a in (*arrays, *(d.loss_mask for d in tokens.documents)))
    tokens.identity = hash_of(content or row.origin.encode())  # A row with no tokens is no duplicate of another one.
    return tokens


def _usable_record(conversation: Conversation, renderer: Renderer, notes: set[str]) -> list[Document] | None:
    """Returns a regenerated row's own tokens, if they were written for this tokenizer, template and thinking mode."""
    if not conversation.record or not (documents := recorded_documents(conversation.record, conversation.origin)):
        return None
    if conversation.record.get("renderer") != renderer.digest:
        prompt = documents[0].input_ids[: documents[0].loss_mask.argmax()].tolist()
        if prompt not in renderer.prompts(conversation, len(prompt)):
            notes.add(OTHER_RENDERING)
            return None
    return documents


def _history_keys(messages: Sequence[Message], tools: Tools) -> list[int]:
    """Returns a number for each message, which is equal wherever the conversation up to it is.

    Clients send an answer back without its reasoning, and often with other ids or white space, so those don't count.
    """
    running, keys = sha256(json.dumps(tools).encode()), []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        running.update(json.dumps([message["role"], message["content"].strip(), calls]).encode())
        keys.append(int.from_bytes(running.digest()[:8]))
    return keys


def _start_process() -> None:
    stop_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would spend seconds importing it
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # It would then warn that PyTorch is missing.
