"""Reads the conversations that `bench` replays: each turn's prompt, and the length of the response that it had."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from draftline.data.conversation import BadRow, Conversation, Row
from draftline.data.generated import response_spans
from draftline.data.prompts import NO_ROOM, check_usable
from draftline.data.render import NO_RESPONSE
from draftline.data.signature import hash_of
from draftline.data.sources import Located, locate, source_at
from draftline.data.tokenising import Settings, renderer_for, tokenise
from draftline.data.traffic import check_target, recorded_target
from draftline.jobs.job import Job
from draftline.recorded.rows import FILES
from draftline.system import node
from draftline.target.config import Target

_STRETCHES, _SHORTEST_STRETCH = 4, 256
_NEWEST_BYTES = 256 * 2**20
_OPENING_OF_A_THOUGHT = 4  # A prompt may end in so many tokens that its conversation's next prompt does not repeat.


class Request(NamedTuple):
    prompt: np.ndarray  # [tokens], int
    max_tokens: int


Session = Sequence[Request]  # the turns of one conversation, in order


@dataclass(frozen=True)
class Trace:
    """The conversations to replay."""

    sessions: list[Session]
    files: Sequence[str] = ()
    bad_rows: int = 0  # how many rows were left out

    @property
    def longest(self) -> int:
        """The most tokens of any request, with its response."""
        return max(len(turn.prompt) + turn.max_tokens for session in self.sessions for turn in session)

    def __str__(self) -> str:
        turns = [turn for session in self.sessions for turn in session]
        prompt, response = np.median([(len(turn.prompt), turn.max_tokens) for turn in turns], axis=0)
        return (
            f"{len(turns):,} turns of {len(self.sessions):,} conversations, with a median of {prompt:,.0f} tokens in a "
            f"prompt and up to {response:,.0f} in a response"
        )


def read_trace(names: Sequence[str], job: Job, context: int) -> Trace:
    """Returns the conversations of these files in a seeded order. No request is longer than `context` tokens."""
    target, bench = job.target, job.bench
    settings = Settings(
        target.name, job.data.thinking, context, target.vocab_size, target.trust_remote_code, job.serving
    )
    rows, refusals, length = [], [], max(_SHORTEST_STRETCH, max(bench.concurrency) * bench.requests_per_stream)
    for name in names:
        for row in _stretches(_files(name, target), length):
            try:
                rows.append(_turns(row, settings, bench.max_new_tokens))
            except BadRow as refusal:
                refusals.append(refusal.with_traceback(None))
    check_usable(len(rows), refusals)
    sessions = _joined(rows)
    random.Random(job.run.seed).shuffle(sessions)  # A low concurrency uses only the first few.
    return Trace(sessions, names, len(refusals))


def _files(name: str, target: Target) -> Located:
    """A folder of recorded traffic may hold many gigabytes, so only its newest files are read."""
    located = locate(source_at(node.data_path(name)))
    files, size = [], 0
    for path in reversed(located.files):
        if size < _NEWEST_BYTES or not path.match(FILES):
            check_target({str(path): recorded_target(path) or ()}, target)
            files.append(path)
            size += path.stat().st_size if path.match(FILES) else 0
    return replace(located, files=tuple(reversed(files)))


def _stretches(located: Located, length: int) -> Iterator[Row]:
    """Yields a few evenly spaced stretches of rows. A random sample of a log would tear its conversations apart."""
    period = max(length, -(-located.count() // _STRETCHES))
    return (record.parse() for number, record in enumerate(located.records()) if number % period < length)


def _turns(row: Row, settings: Settings, most: int) -> list[Request]:
    """A response may be as long as the row's own, and at most `most` tokens. One that is still due may have `most`."""
    if isinstance(row, BadRow):
        raise row
    if isinstance(tokens := tokenise(row, settings), BadRow) and tokens.reason != NO_RESPONSE:
        raise tokens
    turns = [
        (document.input_ids[:start], end - start)
        for document in (() if isinstance(tokens, BadRow) else tokens.documents)
        for start, end in response_spans(document)
        if start
    ]
    if not turns or _awaits_a_response(row):
        turns.append((np.array(renderer_for(settings).prompts(row, settings.max_tokens)[-1], np.int32), most))
    fitting = [(prompt, min(own, most, settings.max_tokens - len(prompt))) for prompt, own in turns]
    if not (requests := [Request(prompt, limit) for prompt, limit in fitting if limit > 0]):
        raise BadRow(NO_ROOM, origin=row.origin)
    return requests


def _awaits_a_response(row: Conversation) -> bool:
    return bool(row.messages) and row.messages[-1]["role"] != "assistant"


def _joined(rows: list[list[Request]]) -> list[Session]:
    """Joins the rows whose prompts extend one another, as those of a log do, and keeps each prompt once.

    In sorted order, a row is followed by all that extend it.
    """

    def stem(turns: list[Request]) -> bytes:
        prompt = turns[0].prompt.astype(np.int32)
        return prompt[: max(1, len(prompt) - _OPENING_OF_A_THOUGHT)].tobytes()

    sessions: list[dict[int, Request]] = []
    opening = None
    for turns in sorted(rows, key=stem):
        if opening is None or not stem(turns).startswith(opening):
            opening = stem(turns)
            sessions.append({})
        for turn in turns:
            # A later row may repeat this response without its reasoning, so the longest one is the real one.
            known = sessions[-1].get(key := hash_of(turn.prompt.astype(np.int32).tobytes()), turn)
            sessions[-1][key] = max(known, turn, key=lambda request: request.max_tokens)
    return [sorted(session.values(), key=lambda turn: len(turn.prompt)) for session in sessions]
