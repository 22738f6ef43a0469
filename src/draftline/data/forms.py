"""Recognises a row's form by its columns, and makes a conversation of it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from draftline.data.conversation import MAX_ROW_CHARACTERS, BadRow, Conversation, Document, not_utf8, too_large
from draftline.data.messages import (
    REASONING_KEYS,
    first,
    named,
    plain_name,
    read_messages,
    read_tools,
    refuse_media,
    unpacked,
)

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
_RESPONSES = ("chosen", "response", "completion", "answer", "output", "solution")
# A row has one of these. A list under any other name, in an object that has none, is a list of rows.
COLUMNS = frozenset((*_TURNS, *_PROMPTS, "chosen", "input_ids"))
_SWITCHES = ("on", "off", "true", "false")  # some sets have a column `reasoning` that only says whether there is any
_IGNORED_LABEL = -100


def read_row(row: Any, origin: str, columns: Mapping[str, str] | None = None) -> Conversation:
    """`columns` gives, for one of our names, the row's own."""
    try:
        fields = _fields(row, columns or {})
        if "input_ids" in fields and (fields.keys() & {"loss_mask", "labels"} or not _has_text(fields)):
            return Conversation((), None, origin, _tokenised(fields))
        refuse_media(fields)
        messages = read_messages(_turns(fields))
        if (system := first(fields, "system", "system_prompt")) and messages[0]["role"] != "system":
            messages = read_messages([{"role": "system", "content": system}]) + messages
        tools = read_tools(first(fields, "tools", "functions"))
        _check_text(messages, tools)
        return Conversation(tuple(messages), tools, origin)
    except BadRow as error:
        raise error.at(origin) from None


def _fields(row: Any, columns: Mapping[str, str]) -> dict[str, Any]:
    if isinstance(row, BadRow):  # as its file's reader found it
        raise row
    for _ in range(2):  # a line of JSON, which may itself be a string of JSON
        row = unpacked(row, "the row")
    if isinstance(row, list) and row and all(isinstance(turn, dict) for turn in row):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow("each row must be one JSON object")
    fields = named(row)
    if columns:  # then they alone say what the text is
        taken = {ours: fields.get(plain_name(theirs)) for ours, theirs in columns.items()}
        if absent := [theirs for theirs in columns.values() if plain_name(theirs) not in map(plain_name, row)]:
            raise BadRow(f"there is no column {absent[0]!r}", f", only {_listed(row)}.")
        replaced = (*COLUMNS, *_RESPONSES) if columns.keys() & COLUMNS else _RESPONSES * ("response" in columns)
        kept = _RESPONSES * ("response" not in columns)
        fields = {key: value for key, value in fields.items() if key not in replaced or key in kept} | named(taken)
    if not COLUMNS & fields.keys():
        inner = [named(value) for value in fields.values() if isinstance(value, dict) and COLUMNS & named(value).keys()]
        if len(inner) == 1:
            return inner[0]
        if COLUMNS & set(map(plain_name, row)):
            raise BadRow("the prompt is empty")
        raise BadRow(
            f"unknown columns {_listed(row)}",
            ". A row has `messages`, or `prompt` and `response`, or the like. Map other names with `columns`.",
        )
    return fields


def _listed(row: dict[Any, Any]) -> list[str]:
    return sorted(str(name)[:40] for name in row)[:20]


def _has_text(fields: dict[str, Any]) -> bool:
    return bool(fields.keys() & COLUMNS - {"input_ids"})


def _turns(fields: dict[str, Any]) -> Any:
    if (whole := first(fields, *_TURNS)) is not None:
        whole, chosen = unpacked(whole, "the conversation"), _as_turns(first(fields, "chosen"), "assistant")
        is_open = chosen and read_messages(whole)[-1]["role"] != "assistant"
        return whole + chosen[-1:] if is_open else whole
    key = next((key for key in _PROMPTS if fields.get(key, "") != ""), None)
    prompt, response = _as_turns(fields.get(key or ""), "user"), _as_turns(first(fields, *_RESPONSES), "assistant")
    if key == "instruction" and (extra := first(fields, "input", "context")) is not None:
        prompt = [{"role": "user", "content": f"{fields[key]}\n\n{extra}"}]
    if len(response) > 1 and read_messages(response[:1])[0]["role"] in ("system", "user"):
        return response  # a preference row's answer, with its prompt again
    if not prompt:
        raise BadRow("the prompt is empty")
    reasoning = first(fields, *REASONING_KEYS)
    if response and isinstance(reasoning, str) and reasoning.lower() not in _SWITCHES:
        response[-1] = response[-1] | {"reasoning_content": reasoning}
    history = unpacked(first(fields, "history"), "`history`") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("`history` must be a list of [prompt, response] pairs")
    earlier = [
        {"role": role, "content": text} for pair in history for role, text in zip(("user", "gpt"), pair, strict=True)
    ]
    return [*earlier, *prompt, *response]


def _as_turns(value: Any, role: str) -> list[Any]:
    """Text, a turn or a list of turns. In a table, the last is a string of JSON."""
    if isinstance(value, str) and value.startswith("[") and '"role"' in value[:200]:
        try:
            value = unpacked(value, "")
        except BadRow:
            return [{"role": role, "content": value}]
    turns = value if isinstance(value, list) else [value]
    if turns and all(isinstance(turn, dict) and named(turn).keys() & {"role", "from"} for turn in turns):
        return list(turns)
    return [] if value is None else [{"role": role, "content": value}]


def _tokenised(fields: dict[str, Any]) -> Document:
    def numbers(key: str) -> np.ndarray:
        values = unpacked(fields[key], f"`{key}`")
        if not isinstance(values, list) or not values or not set(map(type, values)) <= {int, bool, float}:
            raise BadRow(f"`{key}` must be a list of numbers")
        if not all(abs(value) < 2**31 and value == int(value) for value in set(values)):
            raise BadRow(f"`{key}` must hold whole numbers below 2**31")
        return np.array(values, int)

    if not (key := next((key for key in ("loss_mask", "labels") if key in fields), None)):
        raise BadRow("`input_ids` needs a `loss_mask` or `labels` beside it")
    ids, marks = numbers("input_ids"), numbers(key)
    real = numbers("attention_mask") != 0 if "attention_mask" in fields else np.ones(len(ids), bool)
    if not len(ids) == len(marks) == len(real):
        raise BadRow("`input_ids` and its masks differ in length", f": {len(ids)} tokens, and {len(marks)} in `{key}`.")
    mask = marks != (0 if key == "loss_mask" else _IGNORED_LABEL)
    return Document(ids[real].astype(np.int32), mask[real])


def _check_text(messages: list[Any], tools: Any) -> None:
    if messages[0]["role"] == "assistant":
        raise BadRow("the assistant speaks first, with nothing to answer")
    try:
        text = json.dumps([messages, tools], ensure_ascii=False)
        text.encode()
    except UnicodeError:  # half of a surrogate pair can't be tokenised
        raise not_utf8() from None
    except TypeError as error:
        raise BadRow("it holds a value that is not JSON's", f": {error}.") from None
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large()
