"""Turns the turns of a conversation, in each spelling, into the form that chat templates take."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from draftline.data.conversation import MAX_TURNS, BadRow, Message, TextParts
from draftline.data.tools import read_calls
from draftline.data.values import first, named, plain_name, unpacked, without_nulls

_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot model ai bard bing",
    "tool": "tool observation function function_response function_result tool_response tool_result ipython",
    "call": "function_call tool_call tool_calls",
    "thought": "reasoning",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
WEIGHT_KEYS = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_CONTENT_KEYS = ("content", "value", "text", "refusal")
_PART_KEYS = {"type", "text", "value", "content", "cache_control", "citations", "annotations", "_meta"}
_MEDIA = ("image", "audio", "video")
_MENTIONED_TAG = re.compile(r"""([`'"(]|(?<![.!?]) )</think>(?!\n)""")


@dataclass
class _Content:
    texts: list[str] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Message] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def read_messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not turns:
        raise BadRow("`messages` must be a list of turns")
    if len(turns) > MAX_TURNS:
        raise BadRow(f"the row is over the limit of {MAX_TURNS:,} turns")
    messages: list[Message] = []
    last_role = None
    for turn in turns:
        for role, message in _read_turn(turn):
            last = messages[-1] if messages else {"role": None}
            if last_role == "thought" and message["role"] == "assistant":  # OpenAI gives it an item of its own
                thoughts = filter(None, (last.get("reasoning_content"), message.get("reasoning_content")))
                last |= message | ({"reasoning_content": text} if (text := "\n\n".join(thoughts)) else {})
            elif role == "call" and last["role"] == "assistant":  # ShareGPT gives each call a turn of its own
                last |= message | {
                    "content": last["content"],
                    "tool_calls": last.get("tool_calls", []) + message["tool_calls"],
                }
            elif role == last["role"] == "system":
                last["content"] += "\n\n" + message["content"]
            else:
                messages.append(message)
            last_role = role
    return messages


def is_turn(value: Any) -> bool:
    """An item of OpenAI's Responses API counts as a turn, although only some of them have a role."""
    fields = named(value) if isinstance(value, dict) else {}
    return bool(fields.keys() & {"role", "from"}) or fields.get("type") in (
        "reasoning",
        "function_call",
        "function_call_output",
    )


def role_of(turn: Any) -> str | None:
    return _ROLES.get(plain_name(first(named(turn), "role", "from", "speaker", "type"))) if is_turn(turn) else None


def is_zero(weight: Any) -> bool:
    """A table holds numbers and booleans as text."""
    return str(weight).strip().lower() in ("0", "0.0", "false")


def refuse_media(fields: dict[str, Any]) -> None:
    if any(fields.get(kind + ending) for kind in _MEDIA for ending in ("", "s", "_url")):
        raise BadRow("it has images, audio or video, and only text can be trained on")


def _read_turn(turn: Any) -> list[tuple[str, Message]]:
    turn = unpacked(turn, "a turn")
    fields = _from_item(named(turn)) if isinstance(turn, dict) else {}
    spelt = first(fields, "role", "from", "speaker", "type")
    if (role := _ROLES.get(plain_name(spelt))) is None:
        known = ", ".join(list(_SPELLINGS)[:4])
        raise BadRow(f"each turn needs a `role`, such as {known}", f"; got {str(spelt)[:40]!r}." if spelt else "")
    refuse_media(fields)
    given, calls = first(fields, *_CONTENT_KEYS), read_calls(first(fields, "tool_calls", "function_call"))
    if not (calls or fields.keys() & {*_CONTENT_KEYS, *REASONING_KEYS} or (role == "tool" and _is_bare(fields))):
        raise BadRow("a turn has no `content`", f", only {sorted(fields)[:10]}.")
    if role == "call":
        given, calls = None, calls or read_calls(given or "?")
    if role == "tool" and isinstance(given, dict | list | bool) and not _is_result_in_parts(given):
        given = json.dumps(without_nulls(given, keep=True), ensure_ascii=False, default=str)
    content = _read_content(given, role)
    message: Message = {"role": role, "content": TextParts.of(content.texts)}
    if role == "tool":
        message |= {key: str(fields[key]) for key in ("name", "tool_call_id") if key in fields}
    elif role not in ("system", "user"):
        message = _assistant_message(fields, message["content"], content.reasoning, calls + content.calls)
    results = [("tool", result) for result in content.results]
    return results + [(role, message)] * bool(message["content"] or not results)


def _is_bare(fields: dict[str, Any]) -> bool:
    return fields.keys() <= {"role", "from", "name", "tool_call_id"}


def _from_item(fields: dict[str, Any]) -> dict[str, Any]:
    """Spells an item of OpenAI's Responses API as a turn."""
    match None if "role" in fields else fields.get("type"):
        case "function_call":
            return {"role": "function_call", "function_call": fields}
        case "function_call_output":
            return named({"role": "tool", "content": fields.get("output"), "tool_call_id": fields.get("call_id")})
        case "reasoning":
            return {"role": "reasoning", "reasoning": fields.get("content") or fields.get("summary") or ""}
    return fields


def _assistant_message(fields: dict[str, Any], text: str, reasoning: str, calls: list[Message]) -> Message:
    if isinstance(more := fields.get("provider_specific_fields"), dict):  # as LiteLLM writes it
        fields = named(more) | fields
    given = _reasoning_text(first(fields, *REASONING_KEYS, "reasoning_details")) or reasoning
    inline, answer, is_open = _split_thought(text)
    if (
        not given.strip()
        or given.strip() == inline.strip()
        or (text.lstrip().startswith("<think>") and not inline.strip())
    ):
        given, text = given.strip() or inline, answer
    else:
        is_open = False
    message: Message = {"role": "assistant", "content": text}
    # Given no reasoning, Qwen's template would take a `</think>` in the answer for the end of some.
    if given.strip() or "</think>" in text:
        message["reasoning_content"] = given.strip()
    if calls:
        message["tool_calls"] = calls
    if any(is_zero(fields[key]) for key in WEIGHT_KEYS if key in fields) or fields.get("masked") is True:
        message["weight"] = 0
    if is_open or fields.get("cut_off") is True:
        message["cut_off"] = True
    if fields.get("unanswered") is True:
        message["unanswered"] = True
    return message


def _split_thought(text: str) -> tuple[str, str, bool]:
    """Returns the reasoning at the start of a response, the answer, and whether the thought was never closed."""
    thought, closing, answer = text.partition("</think>")
    if thought.lstrip().startswith("<think>"):
        return thought.lstrip().removeprefix("<think>"), answer.lstrip(), not closing
    # The prompt opened the thought, so a server with no reasoning parser returns only the closing tag.
    is_quoted = thought.count("```") % 2 or _MENTIONED_TAG.match(text, max(0, len(thought) - 1))
    if closing and "<think>" not in thought and not is_quoted:
        return thought, answer.lstrip(), False
    return "", text, False


def _reasoning_text(value: Any) -> str:
    """Reasoning is text, or a list of parts. A part that is encrypted has no text."""
    if isinstance(value, str | None):
        return value or ""
    parts = value if isinstance(value, list) else [value]
    texts = [first(named(p), "text", "content", "summary", "thinking") if isinstance(p, dict) else p for p in parts]
    if not all(isinstance(text, str | None) for text in texts):
        raise BadRow("a turn's reasoning must be text")
    return "\n\n".join(filter(None, texts))


def _read_content(given: Any, role: str) -> _Content:
    if isinstance(given, int | float) and not isinstance(given, bool) and given == given:
        given = str(given)  # spreadsheets store an answer that is a number as a number
    if given is None or isinstance(given, str):
        return _Content([given or ""])
    if not _is_parts(given):
        raise BadRow(f"the {role}'s content must be text")
    content = _Content()
    for part in given:
        fields = {"text": part} if isinstance(part, str) else named(part)
        is_text = fields.keys() & {"text", "value", "content"}
        kind = plain_name(fields.get("type", "text" if is_text else next(iter(fields), "text")))
        refuse_media(fields | {medium: True for medium in _MEDIA if medium in kind})
        value = first(fields, "text", "value", "content", kind)
        if kind in ("tool_call", "tool_use", "function_call"):
            content.calls += read_calls(value or part)
        elif kind == "tool_result":
            result = {"role": "tool", "content": value, "tool_call_id": fields.get("tool_use_id")}
            content.results += [message for _, message in _read_turn(result)]
        elif kind in (*REASONING_KEYS, "reasoning_text"):
            content.reasoning += _reasoning_text(value)
        elif kind in ("text", "input_text", "output_text", "refusal"):
            if not isinstance(value, str | None):
                raise BadRow(f"the {role}'s content must be text")
            content.texts += [value] if value else []
        elif kind != "redacted_thinking":  # it is encrypted, and holds no text
            raise BadRow("a part of a turn has an unknown type", f": {kind[:40]!r}.")
    return content


def _is_result_in_parts(content: Any) -> bool:
    """A tool's result may be a list of records that have a `text` or a `type` among their own fields."""

    def is_part(fields: dict[str, Any]) -> bool:
        if any(medium in str(fields.get("type")) for medium in _MEDIA):
            return True
        return "text" in str(fields.get("type", "text")) and fields.keys() <= _PART_KEYS

    return _is_parts(content) and all(is_part(named(part)) for part in content if isinstance(part, dict))


def _is_parts(content: Any) -> bool:
    """Says whether this is a list of typed parts, and not a tool's result that happens to be a list."""
    kinds = ("text", "tool", "function", "refusal", *REASONING_KEYS, *_MEDIA)
    if not isinstance(content, list) or not all(isinstance(part, dict | str) for part in content):
        return False
    typed = [named(part) for part in content if isinstance(part, dict)]
    if not typed:  # several bare strings may be as many answers, or a table's column, and must not be run together
        return len(content) < 2
    return any("text" in part or any(kind in str(part.get("type")) for kind in kinds) for part in typed)
