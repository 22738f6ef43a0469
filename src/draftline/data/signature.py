"""Computes the hashes by which the rows of one conversation are recognised. `data.grouping` compares them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from draftline.data.conversation import Conversation, Document, Message
from draftline.data.generated import response_spans

STOCK_TOKENS = 10  # A response of at most so many tokens, such as "OK", may be on both sides of the split.
_PATH_PROMPTS = 8
_WINDOW_PROMPTS = 64  # A client that resends more exchanges than this is not followed.

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|\d\d?[a-z]{{0,2}}[ /-]{_MONTH},?[ /-]\d{{4}}|{_MONTH}\.? {{1,2}}\d\d?(?:st|nd|rd|th)?\b(?:,? \d{{4}})?"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?: ?[ap]m\b)?(?:z|[+-]\d\d:?\d\d)?"
_ID = (
    r"(?:id|req|request|session|trace|ticket|user|msg)(?:[ _-]?id)?[ _:=#-]{1,3}[a-z]{0,32}\d[\w-]*"
    r"|1\d{9}(?:\d{3})?(?:\.\d+)?\b"  # the seconds since 1970
    r"|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?=[a-f]{0,32}\d)(?=\d{0,32}[a-f])[\da-f]{8,}\b"
)
_STAMP = re.compile(
    rf"\b(?:(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{{0,6}},? )?(?:{_DATE})(?:[t :]{_TIME})?|{_TIME}|{_ID})", re.I
)
_DIGIT = re.compile(r"\d")


class Signature(NamedTuple):
    """Only `first_message` sees the timestamps, dates and ids in a row."""

    first_message: int
    path: Sequence[int] = ()  # for the first prompt, the system prompt and each later prompt: a hash of all so far
    wording: int = 0  # of the prompts, without any word that has a digit
    history: int = 0  # of the row up to its last prompt but one, or 0 if it has a single prompt
    endings: Sequence[int] = ()  # each `history` that continues this row without its first exchanges
    arrivals: Sequence[int] = ()  # the number of the row that first gave each response; the last is this row's own


def signature(row: Conversation, decode: Callable[[list[int]], str]) -> Signature:
    if given := row.tokenised:
        first_message = hash_of(given.input_ids[: given.loss_mask.argmax() or None].tobytes())
        system, exchanges = b"", _token_exchanges(given, decode)
    else:
        first_message = hash_of(next((m["content"] for m in row.messages if m["role"] == "user"), "").encode())
        system = _content(message for message in row.messages if message["role"] == "system")
        system += json.dumps(row.tools).encode() if row.tools else b""
        exchanges = list(_exchanges(row.messages)) or [(b"", b"")]
    prompts = [prompt for prompt, _ in exchanges]
    first, *later = map(hash_of, prompts[:_PATH_PROMPTS])
    # Each row of a regenerated file has answers of its own, so there only the prompts can match.
    is_rewritten = "documents" in (row.record or {})
    turns = [(hash_of(asked), 0 if is_rewritten else hash_of(answer)) for asked, answer in exchanges[-_WINDOW_PROMPTS:]]
    return Signature(
        first_message,
        list(accumulate([first, hash_of(system), *later], _joined)),
        hash_of(b" ".join(word for prompt in prompts for word in prompt.split() if not re.search(rb"\d", word))),
        _suffixes(turns[:-1])[-1] if len(turns) > 1 else 0,
        _suffixes(turns)[:-1],
    )


def drafted_spans(document: Document) -> list[tuple[int, int]]:
    """Returns where the responses lie that have a token to draft."""
    return [(start, end) for start, end in response_spans(document) if end - start > 1]


def response_hashes(document: Document) -> list[int]:
    """Returns a hash for each of the `drafted_spans`, or 0 for a stock reply."""
    ids, spans = document.input_ids.astype(np.int32, copy=False), drafted_spans(document)
    return [hash_of(ids[start:end].tobytes()) if end - start > STOCK_TOKENS else 0 for start, end in spans]


def hash_of(content: bytes) -> int:
    return int.from_bytes(sha256(content).digest()[:8])


def _exchanges(messages: Iterable[Message]) -> Iterator[tuple[bytes, bytes]]:
    """Yields each prompt with its answer. The results of tools are a prompt too."""
    prompt = None
    for is_answer, run in groupby((m for m in messages if m["role"] != "system"), lambda m: m["role"] == "assistant"):
        if not is_answer:
            prompt = _content(run)
        elif prompt is not None:
            yield prompt, _content(run).strip()
            prompt = None
    if prompt is not None:
        yield prompt, b""


def _token_exchanges(document: Document, decode: Callable[[list[int]], str]) -> list[tuple[bytes, bytes]]:
    ids, exchanges, position = document.input_ids, [], 0
    for start, end in response_spans(document):
        if start:
            text, stamps = _STAMP.subn("", decode(ids[position:start].clip(0).tolist()))
            exact = "" if stamps else f" {hash_of(ids[position:start].tobytes())}"  # Other tokens may decode alike.
            exchanges.append(((text + exact).encode(), ids[start:end].tobytes()))
        position = end
    return exchanges or [(ids.tobytes(), b"")]


def _content(messages: Iterable[Message]) -> bytes:
    parts = []
    for message in messages:
        text, stamps = _STAMP.subn("", text) if _DIGIT.search(text := message["content"]) else (text, 0)
        parts.append(text.strip(" \n[]()<>|:,-") if stamps else text)
        parts += [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(parts).encode()


def _suffixes(turns: list[tuple[int, int]]) -> list[int]:
    """Hashes the last exchange, the last two, and so on. A log of requests lacks the last answer, so none has it."""
    *earlier, (last_prompt, _) = turns
    return list(accumulate([last_prompt, *(_joined(*turn) for turn in reversed(earlier))], _joined))


def _joined(first: int, second: int) -> int:
    return hash_of(first.to_bytes(8) + second.to_bytes(8))
