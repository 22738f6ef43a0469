"""Finds the answer in a logged response of OpenAI's, Anthropic's or Ollama's API."""

import re
from contextlib import suppress
from typing import Any

from draftline.data.conversation import BadRow
from draftline.data.messages import is_turn, role_of
from draftline.data.values import named, unpacked

_CUT_OFF = {"finish_reason": "length", "stop_reason": "max_tokens", "done_reason": "length"}
_BODY = re.compile(r"""["'](object|usage|finish_reason|stop_reason|role)["']\s*:""")
_MAX_NESTING = 4


def logged_answer(value: Any, depth: int = 0) -> list[Any] | None:
    """Returns the turns that the model wrote, or None if this is no API's response. It may be in any envelope."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")) and _BODY.search(value):
        with suppress(BadRow):
            value = unpacked(value, "the response")
    if isinstance(value, list) and value and isinstance(value[0], dict):
        if "choices" in value[0] or "delta" in value[0] or value[0].get("type") == "message_start":
            if len(value) > 1:
                raise _streamed()
            value = value[0]
        elif "message" in value[0] or "finish_reason" in value[0]:
            value = {"choices": value}
    if not isinstance(value, dict) or depth > _MAX_NESTING:
        return None
    fields = named(value)
    choices, output = fields.get("choices"), fields.get("output")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        choice = named(choices[0])
        if "delta" in choice:
            raise _streamed()
        if isinstance(message := choice.get("message"), dict):
            return with_ending([{"role": "assistant", "content": ""} | named(message)], choice)
        if "text" in choice and choice.keys() & {"finish_reason", "index"}:
            return with_ending([{"role": "assistant", "content": choice["text"]}], choice)
    if isinstance(output, list) and any(map(is_turn, output)):
        return with_ending(output, fields)
    if role_of(fields) == "assistant" and fields.keys() & {"content", "value", "tool_calls"}:
        return with_ending([fields], fields)
    answers = filter(
        None, (logged_answer(inner, depth + 1) for inner in fields.values() if isinstance(inner, dict | str))
    )
    return next((with_ending(answer, fields) for answer in answers), None)


def with_ending(turns: list[Any], fields: dict[str, Any]) -> list[Any]:
    """Marks the last turn as cut off, if the fields beside it say that it reached the limit of tokens."""
    is_incomplete = fields.get("status") == "incomplete" and isinstance(fields.get("output"), list)
    is_cut_off = turns and (is_incomplete or any(fields.get(key) == value for key, value in _CUT_OFF.items()))
    return [*turns[:-1], turns[-1] | {"cut_off": True}] if is_cut_off and isinstance(turns[-1], dict) else turns


def _streamed() -> BadRow:
    return BadRow("the response is a stream of chunks", ". Log the finished response, or join the chunks first.")
