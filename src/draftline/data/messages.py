"""Turns the turns of a conversation, in each spelling, into the form that chat templates take."""

import html
import json
import re
from typing import Any

from draftline.data.conversation import MAX_TURNS, BadRow, Message, TextParts
from draftline.data.tools import read_calls
from draftline.data.values import first, is_strings, named, plain_name, unpacked, without_nulls

_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot model ai bard bing",
    "tool": "tool observation function function_response function_result tool_response tool_result ipython "
    "function_call_output tool_call_response",
    "call": "function_call tool_call tool_calls tool_use",
    "thought": "reasoning reasoning_content reasoning_text thinking thought",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_ITEMS = ("reasoning", "function_call", "function_call_output", "human", "ai")  # These have a type, and no role.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
WEIGHT_KEYS = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_RESULT_KEYS = (*_CONTENT_KEYS, "output", "response", "result")
_BARE_RESULT = {"role", "from", "type", "name", "call_id", "tool_call_id"}
_PART_KEYS = {"type", "text", "value", "content", "cache_control", "citations", "annotations", "_meta"}
_MARKS = {"cut_off": bool, "unanswered": bool, "stop_token": int, "prefill": str}  # as `Message` describes them
_MEDIA = ("image", "audio", "video")
_MENTIONED_TAG = re.compile(r"""([`'"(]|(?<![.!?]) )</think>(?!\n)""")
_OPEN_WEBUI_THOUGHT = re.compile(r'\s*<details type="reasoning"[^>]*>(?>.*?</summary>)(.*?)</details>', re.DOTALL)
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n?")  # Claude Code sends it, and vLLM drops it.


def read_messages(turns: Any, joins_systems: bool = True) -> list[Message]:
    if not isinstance(turns, list) or not turns:
        raise BadRow("`messages` must be a list of turns")
    if len(turns) > MAX_TURNS:
        raise BadRow(f"the row is over the limit of {MAX_TURNS:,} turns")
    messages: list[Message] = []
    last_role = None
    for role, message in (pair for turn in turns for pair in _read_turn(turn)):
        last = messages[-1] if messages else {"role": None}
        if last_role == "thought" and message["role"] == "assistant":  # OpenAI gives it an item of its own
            thoughts = filter(None, (last.get("reasoning_content"), message.get("reasoning_content")))
            last |= message | ({"reasoning_content": text} if (text := "\n\n".join(thoughts)) else {})
        elif role == "call" and last["role"] == "assistant":  # ShareGPT gives each call a turn of its own
            calls = last.get("tool_calls", []) + message["tool_calls"]
            last |= message | {"content": last["content"], "tool_calls": calls}
        elif role == last["role"] == "system" and joins_systems:
            last["content"] += "\n\n" + message["content"]
        else:
            messages.append(message)
        last_role = role
    return messages


def is_turn(value: Any) -> bool:
    fields = named(value) if isinstance(value, dict) else {}
    return bool(fields.keys() & {"role", "from"}) or fields.get("type") in _ITEMS


def role_of(turn: Any) -> str | None:
    return _ROLES.get(plain_name(first(named(turn), "role", "from", "type"))) if is_turn(turn) else None


def is_zero(weight: Any) -> bool:
    """A table holds numbers and booleans as text."""
    return str(weight).strip().lower() in ("0", "0.0", "false")


def refuse_media(fields: dict[str, Any]) -> None:
    if any(fields.get(kind + ending) for kind in _MEDIA for ending in ("", "s", "_url")):
        raise BadRow("it has images, audio or video, and only text can be trained on")


def _read_turn(turn: Any) -> list[tuple[str, Message]]:
    turn = unpacked(turn, "a turn")
    fields = named(turn) if isinstance(turn, dict) else {}
    spelt = first(fields, "role", "from", "speaker", "type")
    if (role := _ROLES.get(plain_name(spelt))) is None:
        got = f"; got {str(spelt)[:40]!r}." if spelt else ""
        raise BadRow("each turn needs a `role`, such as system, user, assistant, tool", got)
    refuse_media(fields)
    if role == "tool" and "parts" not in fields and (fields.keys() & _RESULT_KEYS or fields.keys() <= _BARE_RESULT):
        return [(role, _result(fields))]
    given, calls = first(fields, *_CONTENT_KEYS), read_calls(first(fields, "tool_calls", "function_call"))
    if role == "call":
        given, calls = None, calls or read_calls(given or turn)
    elif role == "thought" and "role" not in fields and "from" not in fields:
        given, fields = None, fields | {"reasoning": given or fields.get("summary") or ""}
    if not (calls or fields.keys() & {*_CONTENT_KEYS, *REASONING_KEYS}):
        raise BadRow("a turn has no `content`", f", only {sorted(fields)[:10]}.")
    parts = _read_parts(given, role)
    if role == "system":
        parts["text"] = list(filter(None, (_BILLING_HEADER.sub("", text) for text in parts["text"])))
    message: Message = {"role": role, "content": TextParts.of(parts["text"])}
    if role in ("assistant", "call", "thought"):
        text = "".join(parts["text"]) if "parts" in fields else message["content"]
        message = _assistant_message(fields, text, "".join(parts["thought"]), calls + parts["call"])
    results = [("tool", result) for result in parts["tool"]]
    return results + [(role, message)] * bool(message["content"] or not results)


def _result(fields: dict[str, Any]) -> Message:
    """Reads a tool's turn, or a part that holds a tool's result."""
    given, call_id = first(fields, *_RESULT_KEYS), first(fields, "tool_call_id", "call_id", "tool_use_id")
    if isinstance(given, dict | list | bool) and not _is_text_in_parts(given):
        given = json.dumps(without_nulls(given, keep=True), ensure_ascii=False, default=str)
    labels = {key: str(label) for key, label in named({"name": fields.get("name"), "tool_call_id": call_id}).items()}
    return {"role": "tool", "content": TextParts.of(_read_parts(given, "tool")["text"])} | labels


def _is_text_in_parts(result: Any) -> bool:
    """A tool's result may also be a list of records that have a `text` or a `type` among their own fields."""

    def is_part(fields: dict[str, Any]) -> bool:
        kind = str(fields.get("type", "text" * ("text" in fields)))
        return any(medium in kind for medium in _MEDIA) or ("text" in kind and fields.keys() <= _PART_KEYS)

    if not isinstance(result, list) or is_strings(result):
        return is_strings(result) and len(result) == 1
    return all(isinstance(part, dict) and is_part(named(part)) for part in result)


def _read_parts(given: Any, role: str) -> dict[str, list[Any]]:
    """Returns the texts, thoughts, calls and tools' results in a turn's content."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        given = str(given)  # spreadsheets store an answer that is a number as a number
    parts: dict[str, list[Any]] = {"text": [], "thought": [], "call": [], "tool": []}
    # Several bare strings may be as many answers, or a table's column, and must not be run together.
    for part in given if isinstance(given, list) and not (is_strings(given) and len(given) > 1) else [given or ""]:
        fields = named(part) if isinstance(part, dict) and part is not given else {"text": part}
        # Bedrock and Gemini give a part no type, but one key that names it.
        keys = [key for key in fields if key in _ROLES or key in _CONTENT_KEYS] or [*fields, "text"]
        kind = "thought" if fields.get("thought") is True else plain_name(fields.get("type", keys[0]))
        refuse_media(fields | {medium: True for medium in _MEDIA if medium in kind})
        value, inner = first(fields, "text", "value", "content", kind), fields.get(kind)
        if _ROLES.get(kind) == "call":
            parts["call"] += read_calls(value or part)
        elif _ROLES.get(kind) == "tool":
            result = named(inner) if isinstance(inner, dict) else fields
            parts["tool"].append(_result(result | {"call_id": result.get("id", "")}))
        elif _ROLES.get(kind) == "thought":
            parts["thought"].append(_reasoning_text(value))
        elif kind in (*_CONTENT_KEYS, "input_text", "output_text", "text_delta"):
            if not isinstance(value, str | None):
                raise BadRow(f"the {role}'s content must be text")
            parts["text"] += [value] if value else []
        elif kind not in ("redacted_thinking", "cache_point"):  # These hold no text.
            raise BadRow("a part of a turn has an unknown type", f": {kind[:40]!r}.")
    return parts


def _assistant_message(fields: dict[str, Any], text: str, reasoning: str, calls: list[Message]) -> Message:
    if isinstance(more := fields.get("provider_specific_fields"), dict):  # as LiteLLM writes it
        fields = named(more) | fields
    given = (_reasoning_text(first(fields, *REASONING_KEYS, "reasoning_details")) or reasoning).strip()
    inline, answer, is_open = _split_thought(text)
    is_empty_thought = text.lstrip().startswith("<think>") and not inline.strip()
    if is_split := given in ("", inline.strip()) or is_empty_thought:
        given, text = given or inline.strip(), answer
    message: Message = {"role": "assistant", "content": text}
    # Given no reasoning, Qwen's template would take a `</think>` in the answer for the end of some.
    if given or "</think>" in text:
        message["reasoning_content"] = given
    if calls:
        message["tool_calls"] = calls
    if any(is_zero(fields[key]) for key in WEIGHT_KEYS if key in fields) or fields.get("masked") is True:
        message["weight"] = 0
    if is_split and is_open:
        message["cut_off"] = True
    return message | {key: fields[key] for key, kind in _MARKS.items() if fields.get(key) and type(fields[key]) is kind}


def _split_thought(text: str) -> tuple[str, str, bool]:
    """Returns the reasoning at the start of a response, the answer, and whether the thought was never closed."""
    if shown := _OPEN_WEBUI_THOUGHT.match(text):  # It quotes each line, and its later releases escape them too.
        quoted = html.unescape(shown[1]) if shown[1].lstrip().startswith("&gt;") else shown[1]
        return re.sub(r"(?m)^> ?", "", quoted), text[shown.end() :].lstrip(), 'done="false"' in shown[0]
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
    if isinstance(value := without_nulls(value), dict):
        return _reasoning_text(first(named(value), "text", "content", "summary", "thinking", "reasoning_text"))
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_reasoning_text, value)))
    if not isinstance(value, str | None):
        raise BadRow("a turn's reasoning must be text")
    return value or ""
