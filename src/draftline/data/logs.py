"""Finds the answer in a logged response, which must have one of the known `SHAPES`."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from draftline.data.conversation import BadRow
from draftline.data.messages import is_turn, role_of
from draftline.data.streams import ENDINGS, chunks_in, joined
from draftline.data.values import CUT_SHORT, is_strings, named, unpacked


class Shape(NamedTuple):
    path: str  # of the answer in the body
    kind: type  # The answer is its text, its turn or a list of its turns.
    signs: tuple[str, ...] = ()  # One of these keys must stand in the answer, or beside it.
    is_completion: bool = False  # whether the server applies no chat template


class Answer(NamedTuple):
    turns: list[Any]  # A request that failed has none.
    is_completion: bool = False


# A body may lie in any envelope, and a stream is first joined into a body.
SHAPES = (
    Shape("choices.0.message", dict),  # OpenAI's chat completions
    Shape("0.message", dict),  # their choices alone
    Shape("choices.0.text", str, ("index", "finish_reason"), is_completion=True),  # OpenAI's completions
    Shape("0.text", str, ("finish_reason",), is_completion=True),  # their choices alone
    Shape("output", list),  # OpenAI's Responses
    Shape("output.message", dict),  # Bedrock's Converse
    Shape("candidates.0.content", dict),  # Gemini's
    Shape("message", dict, ("done",)),  # Ollama's chat
    Shape("response", str, ("done",)),  # Ollama's generate
    Shape("0", dict, ("finish_reason",)),  # OpenTelemetry's output messages
    Shape("", dict),  # Anthropic's Messages, or a turn alone
)
_MAX_NESTING = 4
_OWN_ENDING = re.compile(r"(?i)|none|stop|end(_turn)?|eos(_token)?|completed?|(tool|function)_(calls?|use)")

_PRINTED_OBJECT = re.compile(
    r"(?s)\[?(Chat|Model|AI|Human|System)?(Completion|Response|Message)\w{0,6}\((id=|(content|model|choices)=.*[)\]]$)"
    r"|content=.* additional_kwargs=|<[\w. ]+ at 0x\w+>$|<Response \[|\[object Object\]$|b'(data: )?\{"
)
_EVENTS = re.compile(r"""\s*+((event|id|retry)?:.*\s++)*+data:( ?\{"|.*\n\s*data:)""")
_JSON_LINES = re.compile(r"\s*\{.*\}\s*\n\{")
_OPENING = re.compile(r"""\s*"?(\[\s*"?)?(\{|data: |event: )""")
_COMPACT = str.maketrans("'", '"', " \t\r\n\\")
# Only turns and the bodies of APIs have one of these, so any other JSON is text that a model or its user wrote.
_SIGNS = re.compile(
    r"""
    ^(?=.*"(role|from)":"(?i:system|user|human|assistant|gpt|model)").*"(content|value|text|parts|tool_calls)":
    | ^(?=.*"type":"(human|ai)").*"content": | "lc":1, | "type":"message_start"
    | ^\[\{"type":"(text|thinking|tool_use|reasoning|function_call)", | ^\{"id":"(msg|resp)_\w{16}
    | "object":"(chat\.completion|text_completion|response"|embedding"|error") | "id":"(chatcmpl|cmpl)-
    | ^\{"model":"[^"]*","created | "(prompt|input)_tokens":\d | "(generated_text|tokens_predicted)":
    | "(finish|stop|done)_?[rR]eason": | "choices":\[\{("index":0,"(?!text)|"message":|"delta":)
    | ^\{"model":.*"(messages|input|prompt)": | ^(?=.*"response":).*"done":(?i:true|false)
    """,
    re.VERBOSE,
)


def is_structure(text: str) -> bool:
    """Says whether a string holds turns or a body, even a damaged one. A question that follows one makes it text."""
    if not (_OPENING.match(text) and _SIGNS.search(text.translate(_COMPACT))):
        return False
    with suppress(ValueError, RecursionError):
        return text[json.JSONDecoder().raw_decode(text)[1] :].strip()[:1] in ("", "{")
    return True


def opened(value: Any, what: str) -> Any:
    """Parses a string that holds turns, a body or a stream. Plain text and other values pass unchanged."""
    if is_strings(value) and (_EVENTS.match(lines := "\n".join(value)) or is_structure(value[0])):
        return chunks_in(lines)
    if not isinstance(value, str):
        return value
    if _PRINTED_OBJECT.match(value):
        raise BadRow(f"{what} is a printed Python object", ". Log its `model_dump()` as JSON.")
    if _EVENTS.match(value) or (_JSON_LINES.match(value) and is_structure(value)):
        return chunks_in(value)
    return opened(unpacked(value, what, CUT_SHORT), what) if is_structure(value) else value


def logged_answer(value: Any, depth: int = 0) -> Answer | None:
    """Returns None if this is no response of a known API."""
    match body := opened(value, "the response"):
        case {"choices": [{"message": dict()}, *_]}:  # Helicone keeps a `delta` beside the message that it has joined.
            pass
        case {"choices": [{"delta": dict()}, *_]} | {"delta": _} | {"done": False} | {"type": "message_start"}:
            raise BadRow("the response is only one chunk of a stream", ". Log all of its chunks in one row.")
        case [{"choices": [{"message": dict()}, *_]} as whole]:
            body = whole
        case list():
            body = joined(body)
    if not isinstance(body, dict | list):
        return None
    fields = named(body) if isinstance(body, dict) else {}
    if fields.get("error") or fields.get("object") == "error":
        return Answer([])
    if answer := next(filter(None, (_read_as(shape, body) for shape in SHAPES)), None):
        return answer
    inner = (logged_answer(value, depth + 1) for value in fields.values() if depth < _MAX_NESTING)
    return next((found._replace(turns=with_ending(found.turns, fields)) for found in inner if found), None)


def with_ending(turns: list[Any], *objects: Any) -> list[Any]:
    """Marks the last turn, if one of the objects around it says that the model did not end it in the usual way."""
    marks: dict[str, Any] = {}
    for fields in (named(item) for item in objects if isinstance(item, dict)):
        is_incomplete = fields.get("status") == "incomplete" and isinstance(fields.get("output"), list)
        for ending in ["incomplete"] * is_incomplete + [str(fields.get(key, "")) for key in ENDINGS]:
            if not _OWN_ENDING.fullmatch(ending):  # vLLM gives the id of a stop token, or the text of a stop string.
                marks |= {"stop_token": int(ending)} if re.fullmatch(r"\d{1,9}", ending) else {"cut_off": True}
    return [*turns[:-1], turns[-1] | marks] if turns and isinstance(turns[-1], dict) else turns


def _read_as(shape: Shape, body: Any) -> Answer | None:
    outer, answer = [], body
    for step in filter(None, shape.path.split(".")):
        outer.append(answer)
        answer = (named(answer) if isinstance(answer, dict) else {"0": next(iter(answer), None)}).get(step)
        if not isinstance(answer, dict | list | str):
            return None
    beside = named(outer[-1]) if outer and isinstance(outer[-1], dict) else {}
    fields = named(answer if isinstance(answer, dict) else {"content": answer, "thinking": beside.get("thinking")})
    if not isinstance(answer, shape.kind) or (shape.signs and not (beside | fields).keys() & shape.signs):
        return None
    if shape.path.endswith(("message", "text", "response")):  # These need neither a role nor any text.
        fields = {"role": "assistant", "content": ""} | fields
    turns = answer if isinstance(answer, list) else [fields]
    is_answer = any(map(is_turn, turns)) if isinstance(answer, list) else role_of(fields) == "assistant"
    return Answer(with_ending(turns, *outer, answer), shape.is_completion) if is_answer else None
