"""Finds the answer in a logged response of OpenAI's, Anthropic's or Ollama's API."""

import re
from contextlib import suppress
from typing import Any

from draftline.data.conversation import BadRow
from draftline.data.messages import is_turn, role_of
from draftline.data.values import named, unpacked

_ENDINGS = ("finish_reason", "stop_reason", "done_reason")
_CUT_OFF = ("length", "max_tokens", "model_context_window_exceeded", "content_filter", "abort")
_STATUSES = ("status", "status_code", "statuscode", "response_status", "http_status", "level")
_FAILED = re.compile(r"[45]\d\d(\.0)?|fail(ed|ure)|error(ed)?", re.IGNORECASE)
_ERROR_BODY = re.compile(r"""\s*\{\s*("type":\s*"error",\s*)?["']error["']\s*:\s*\{\s*["'](message|type|code)["']""")
_EVENTS = re.compile(r"""\s*(event: [\w.]+\s+)?data: ?\{.*"(choices|type)"\s*:""")
_PRINTED_OBJECT = re.compile(r"(ChatCompletion|ModelResponse|Message|Response)\(id=['\"]")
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
    """Marks the last turn as cut off, if the fields beside it say that the server ended it early."""
    is_incomplete = fields.get("status") == "incomplete" and isinstance(fields.get("output"), list)
    is_cut_off = turns and (is_incomplete or any(fields.get(key) in _CUT_OFF for key in _ENDINGS))
    return [*turns[:-1], turns[-1] | {"cut_off": True}] if is_cut_off and isinstance(turns[-1], dict) else turns


def is_failure(response: Any, fields: dict[str, Any]) -> bool:
    """Says whether a log holds an error in the place of an answer. `fields` are the row's values by their paths."""
    if isinstance(response, str) and _ERROR_BODY.match(response):
        return True
    statuses = (fields.get(scope + name) for scope in ("", "response.") for name in _STATUSES)
    return any(_FAILED.fullmatch(str(status)) for status in statuses)


def refuse_raw_response(value: Any) -> None:
    """Some logs hold what the client received as text, which must not be taken for the answer."""
    if isinstance(value, str) and _EVENTS.match(value):
        raise _streamed()
    if isinstance(value, str) and _PRINTED_OBJECT.match(value):
        raise BadRow("the response is a printed Python object", ". Log its `model_dump()` as JSON.")


def _streamed() -> BadRow:
    return BadRow("the response is a stream of chunks", ". Log the finished response, or join the chunks first.")
