"""Turns rows into tokens, in their order. It uses every core when there is much to do."""

import math
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256

import numpy as np

from draftline.data.conversation import BadRow, Conversation, Document
from draftline.data.forms import read_row
from draftline.data.generated import GeneratedRow, recorded_documents
from draftline.data.render import Answer, Renderer, Turn, is_supervised, join_turns
from draftline.data.repeats import history_keys
from draftline.data.sources import Row
from draftline.system.processes import stop_with_parent
from draftline.target.serving import ServingSettings

_BATCHES_AHEAD = 3
_CONTEXT_ONLY = "have a turn of weight 0, which is context only"
_LATER_PROMPTS = "have later prompts that need the target's own answers first, which regeneration writes"
OTHER_RENDERING = "were regenerated under another tokenizer, template or thinking mode, so their text is rendered again"


@dataclass(frozen=True)
class Settings:
    model: str
    thinking: bool | None
    max_tokens: int
    vocab_size: int
    prompts_only: bool = False  # for showing rows that have no response
    trust_remote_code: bool = False
    split_by_tokens: bool = False  # as the first reader did, which only a run that it began needs
    serving: ServingSettings | None = field(default=None, hash=False)


@dataclass
class Tokens:
    """The tokens of one conversation."""

    origin: str
    group: int  # rows that open alike are one conversation: a repeat, or the same one at another length
    identity: int = 0  # equal for rows that give the same tokens, whatever their forms
    documents: list[Document] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)  # with no responses yet, in place of documents
    answers: list[Answer] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # for each answer, its `history_keys`
    notes: set[str] = field(default_factory=set)  # what the report says about the row
    used_columns: tuple[str, ...] = ()
    unused_columns: tuple[str, ...] = ()


def tokenise(batches: Iterable[list[Row]], settings: Settings, processes: int) -> Iterator[list[Tokens | BadRow]]:
    """Only a few batches are ever in memory."""
    if processes == 1:
        yield from (tokenise_batch(batch, settings) for batch in batches)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_process)
    pending: deque[list[Future[list[Tokens | BadRow]]]] = deque()
    try:
        for batch in batches:
            size = math.ceil(len(batch) / processes)  # even one batch of long rows keeps all processes busy
            parts = (batch[start : start + size] for start in range(0, len(batch), size))
            pending.append([pool.submit(tokenise_batch, part, settings) for part in parts])
            if len(pending) > _BATCHES_AHEAD:
                yield [result for future in pending.popleft() for result in future.result()]
        yield from ([result for future in futures for result in future.result()] for futures in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def tokenise_batch(rows: list[Row], settings: Settings) -> list[Tokens | BadRow]:
    results: list[Tokens | BadRow] = []
    for row in rows:
        try:
            results.append(_tokenise_row(row, settings))
        except BadRow as refusal:
            results.append(refusal.with_traceback(None))
    return results


@cache
def renderer_for(settings: Settings) -> Renderer:
    return Renderer(settings.model, settings.thinking, settings.trust_remote_code, settings.serving)


def _tokenise_row(row: Row, settings: Settings) -> Tokens:
    (origin, fields, columns), renderer = row, renderer_for(settings)
    conversation = read_row(fields.source if isinstance(fields, GeneratedRow) else fields, origin, columns)
    tokens = Tokens(origin, conversation_group(conversation), notes=set(conversation.notes))
    tokens.used_columns, tokens.unused_columns = conversation.used_columns, conversation.unused_columns
    if isinstance(fields, GeneratedRow):
        if fields.record is None:  # It has no document to learn from, and is no duplicate of another such row.
            return replace(
                tokens, identity=_number(origin.encode()), documents=[Document(np.zeros(0, int), np.zeros(0, bool))]
            )
        tokens.documents = recorded_documents(fields.record, origin)
    elif settings.prompts_only:
        tokens.turns = [Turn(prompt, []) for prompt in renderer.prompts(conversation, settings.max_tokens)]
        tokens.notes.update(_LATER_PROMPTS for message in conversation.messages if message.get("unanswered"))
    elif conversation.tokenised:
        tokens.documents = [conversation.tokenised]
    elif recorded := _usable_record(conversation, renderer, tokens.notes):
        tokens.documents = recorded
    else:
        if conversation.is_cut_off and not settings.split_by_tokens:
            *earlier, last = conversation.messages
            conversation = replace(conversation, messages=(*earlier, last | {"cut_off": True}), with_parsed_tags=None)
        rendered = renderer.render(conversation, settings.max_tokens)
        keys = history_keys(rendered.messages, conversation.tools)
        tokens.documents, tokens.answers = rendered.documents, rendered.answers
        if settings.split_by_tokens:
            pairs = zip(
                *(f(conversation, settings.max_tokens) for f in (renderer.prompts, renderer.turns)), strict=False
            )
            tokens.documents = join_turns(Turn(prompt, turn.response) for prompt, turn in pairs)
        tokens.keys = [key for key, m in zip(keys, rendered.messages, strict=True) if is_supervised(m)]
        tokens.notes.update(rendered.notes, (_CONTEXT_ONLY for m in rendered.messages if m.get("weight") == 0))
    arrays = [np.array(turn.prompt, np.int32) for turn in tokens.turns] + [d.input_ids for d in tokens.documents]
    for ids in arrays:
        if len(outside := ids[(ids < 0) | (ids >= settings.vocab_size)]):
            raise BadRow(
                "a token id is outside the target's vocabulary", f": {outside[0]}, of {settings.vocab_size:,}.", origin
            )
    tokens.identity = _number(b"".join(a.tobytes() for a in (*arrays, *(d.loss_mask for d in tokens.documents))))
    return tokens


def conversation_group(conversation: Conversation) -> int:
    """Hashes the first user message, so rows that open alike count as one conversation."""
    if given := conversation.tokenised:
        return _number(given.input_ids[: given.loss_mask.argmax() or None].tobytes())
    return _number(next((m["content"] for m in conversation.messages if m["role"] == "user"), "").encode())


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


def _number(content: bytes) -> int:
    return int.from_bytes(sha256(content).digest()[:8])


def _start_process() -> None:
    stop_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would spend seconds importing it
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # It would then warn that PyTorch is missing.
