"""From rows to tokens, in order: here, or on every core when there are many."""

import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256

import numpy as np

from draftline.data.conversation import BadRow, Document
from draftline.data.forms import read_row
from draftline.data.render import Renderer, Turn, join_turns
from draftline.data.sources import Row
from draftline.system.processes import stop_with_parent


@dataclass(frozen=True)
class Settings:
    model: str
    thinking: bool | None
    max_tokens: int
    vocab_size: int
    prompts_only: bool = False  # as the target will write the responses
    trust_remote_code: bool = False


@dataclass
class Tokens:
    """Of one conversation."""

    origin: str
    group: int  # rows that open alike are one conversation: a repeat, or the same one at another length
    identity: int = 0  # equal for rows that give the same tokens, whatever their forms
    documents: list[Document] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)  # with no responses yet, in place of documents
    lost_reasoning: bool = False


def tokenise(batches: Iterable[list[Row]], settings: Settings, processes: int) -> Iterator[list[Tokens | BadRow]]:
    """Only a few batches are ever in memory."""
    if processes == 1:
        yield from (tokenise_batch(batch, settings) for batch in batches)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_helper)
    pending: deque[Future[list[Tokens | BadRow]]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(tokenise_batch, batch, settings))
            if len(pending) > processes + 1:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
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
    return Renderer(settings.model, settings.thinking, settings.trust_remote_code)


def _tokenise_row(row: Row, settings: Settings) -> Tokens:
    (origin, fields, columns), renderer = row, renderer_for(settings)
    conversation = read_row(fields, origin, columns)
    if given := conversation.tokenised:
        opening = given.input_ids[: given.loss_mask.argmax() or None].tobytes()
    else:
        opening = next((m["content"] for m in conversation.messages if m["role"] == "user"), "").encode()
    tokens = Tokens(origin, _number(opening))
    if settings.prompts_only:
        tokens.turns = [Turn(prompt, []) for prompt in renderer.prompts(conversation, settings.max_tokens)]
        arrays = [np.array(turn.prompt, np.int32) for turn in tokens.turns]
    else:
        tokens.documents = [given] if given else join_turns(renderer.turns(conversation, settings.max_tokens))
        tokens.lost_reasoning = renderer.loses_reasoning(conversation)
        arrays = [document.input_ids for document in tokens.documents]
    for ids in arrays:
        if len(outside := ids[(ids < 0) | (ids >= settings.vocab_size)]):
            raise BadRow(
                "a token id is outside the target's vocabulary", f": {outside[0]}, of {settings.vocab_size:,}.", origin
            )
    tokens.identity = _number(b"".join(a.tobytes() for a in (*arrays, *(d.loss_mask for d in tokens.documents))))
    return tokens


def _number(content: bytes) -> int:
    return int.from_bytes(sha256(content).digest()[:8])


def _start_helper() -> None:
    stop_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would spend seconds importing it
