"""Recognises a row's form by its columns, and makes a conversation of it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from draftline.data.columns import Columns
from draftline.data.conversation import MAX_ROW_CHARACTERS, BadRow, Conversation, Document, Message, not_utf8, too_large
from draftline.data.generated import RECORD, as_regenerated
from draftline.data.layout import Layout, find_layout, laid_out_by_columns
from draftline.data.logs import is_failure, logged_answer, refuse_raw_response, with_ending
from draftline.data.messages import is_turn, is_zero, read_messages, refuse_media, role_of
from draftline.data.tools import is_definition, parse_tags, read_tools
from draftline.data.values import named, unpacked

_CONTEXTS = ("input", "context", "contexts", "passage", "passages")
_TURNS_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|type|id|name)["']\s*:""")
_PYTHON_TURNS = re.compile(r"\[\{'(role|from|content)':")
_SWITCHES = ("on", "off", "true", "false")  # some sets have a column `reasoning` that only says whether there is any
_BAD_LABELS = ("false", "bad", "rejected", "undesirable")
_IGNORED_LABEL = -100
_REDACTED = "redacted-by-litellm"
_TEMPLATE_MARKER = re.compile(r"\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|<start_of_turn>|<bos>|(<s>\s*)?\[INST\])")
_TEMPLATED = "have a prompt that starts with a chat template's marker, so a template is applied to it twice"
OPENING_LEFT_OUT = "open with the assistant, so the turns before the first user's turn are left out"


def _from_messages(row: Layout) -> list[Any]:
    """Reads OpenAI's, Anthropic's or ShareGPT's turns, and any response that is logged beside them."""
    turns = unpacked(row.take("messages"), "the conversation")
    last = read_messages(turns[-1:] if isinstance(turns, list) else turns)[-1]
    if last["role"] != "assistant":
        response = _response(row)
        return turns + (response[-1:] if _repeats_prompt(response) else response)
    if not (answer := row.take_logged_answer()):
        return turns
    *earlier, logged = read_messages(answer)
    if logged["content"].strip() != last["content"].strip() and logged["content"] in last["content"]:
        return turns
    if last["content"].strip() not in logged["content"]:
        logged["content"] = last["content"] + logged["content"]  # the request began the answer for the model
    return [*turns[:-1], *earlier, logged]


def _from_pair(row: Layout) -> list[Any]:
    """Reads a prompt, with its context, its history and its response, where the row has those."""
    prompt, response = row.take("prompt"), _response(row)
    if _repeats_prompt(response):
        return response
    if not response and isinstance(prompt, list) and (prompts := _as_prompts(prompt)):
        return prompts
    turns = _as_turns(prompt, "user")
    if isinstance(prompt, str | int | float) and turns[0].get("content") is prompt:
        turns = [{"role": "user", "content": _with_context(row, prompt)}]
    history = unpacked(row.columns.take(row.find("history")), "`history`") or []
    if not isinstance(history, list) or not all(is_turn(item) or _is_pair(item) for item in history):
        raise BadRow("`history` must be a list of [prompt, response] pairs")
    earlier = [turn for item in history for turn in ([item] if is_turn(item) else _exchange(*item))]
    # OpenAI's Responses API repeats these in the response, so they are known even if only the input was logged.
    path = row.find("instructions")
    if not path and role_of(turns[0]) != "system":
        path = row.columns.find(["instructions"], ("response.", "response.body."))
    if row.path("prompt") == row.scope + "input" and (instructions := row.columns.take(path)):
        earlier.insert(0, {"role": "system", "content": instructions})
    return [*earlier, *turns, *response]


def _from_turns(row: Layout) -> list[Any]:
    """Reads MT-Bench's prompts, each of which follows the answer to the one before it."""
    turns = unpacked(row.take("turns"), "`turns`")
    return (isinstance(turns, list) and _as_prompts(turns)) or turns


def _from_chosen(row: Layout) -> list[Any]:
    """Reads a preference whose answers each hold the whole conversation."""
    if _repeats_prompt(response := _response(row)):
        return response
    raise BadRow("the prompt is empty", ": `chosen` needs a `prompt` beside it, or must be a list of turns.")


# The first form whose column a row has reads that row.
_FORMS: dict[str, Callable[[Layout], list[Any]]] = {
    "messages": _from_messages,
    "prompt": _from_pair,
    "chosen": _from_chosen,
    "turns": _from_turns,
}


def read_row(row: Any, origin: str, columns: Mapping[str, str] | None = None) -> Conversation:
    """`columns` gives, for one of our names, the row's own name or dotted path."""
    try:
        fields = _as_object(row)
        visible = {name: value for name, value in fields.items() if name != RECORD} if RECORD in fields else fields
        conversation = _conversation(find_layout(Columns(visible, columns or {})), origin)
        return as_regenerated(conversation, fields) if isinstance(fields.get("regenerated"), dict) else conversation
    except BadRow as error:
        raise error.at(origin) from None


def without_opening(messages: Sequence[Message]) -> list[Message]:
    """Leaves out what the assistant and its tools say before the first user's turn."""
    start = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if start is None:
        raise BadRow("the assistant speaks first, with nothing to answer")
    return [message for index, message in enumerate(messages) if index >= start or message["role"] == "system"]


def _conversation(row: Layout, origin: str) -> Conversation:
    columns, form = row.columns, next((form for ours, form in _FORMS.items() if row.path(ours)), None)
    if row.path("input_ids") and (row.path("loss_mask") or row.path("labels") or not form):
        document = _tokenised(row)
        return Conversation((), None, origin, document, used_columns=columns.used(), unused_columns=columns.unused())
    refuse_media({path.removeprefix(row.scope): value for path, value in columns.values.items()})
    if row.find("previous_response_id"):
        raise BadRow("the request has a `previous_response_id`, so its earlier turns are not in the row")
    if not form:
        raise BadRow("the prompt is empty")
    given, defined = form(row), []
    if isinstance(given, list) and (defined := [turn["content"] for turn in given if is_definition(turn)]):
        given = [turn for turn in given if not is_definition(turn)]
    messages = read_messages(given)
    if any(message["content"] == _REDACTED for message in messages):
        raise BadRow("the gateway redacted its text", ". Turn on the logging of messages in LiteLLM.")
    if messages[0]["role"] != "system" and (system := row.take("system")):
        messages = read_messages([{"role": "system", "content": system}]) + messages
    notes: tuple[str, ...] = (OPENING_LEFT_OUT,) if messages[0]["role"] == "assistant" else ()
    messages = without_opening(messages) if notes else messages
    if any(message["role"] == "user" and _TEMPLATE_MARKER.match(message["content"]) for message in messages[:2]):
        notes += (_TEMPLATED,)
    if _is_labelled_bad(row):
        messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
    tools = read_tools(row.take("tools") or defined)
    # The target wrote the calls of a regenerated row itself, so they stay exactly as they are.
    parsed = parse_tags(messages, tools, calls_too="regenerated" not in columns.values)
    _check_text(parsed, tools)
    turns, alternative = (parsed, None) if tools or parsed == messages else (messages, tuple(parsed))
    return Conversation(tuple(turns), tools, origin, None, alternative, columns.used(), columns.unused(), notes)


def _as_object(row: Any) -> dict[Any, Any]:
    if isinstance(row, BadRow):  # the file's reader has refused it
        raise row
    row = unpacked(row, "the row")
    if isinstance(row, str):
        row = unpacked(row, "the row") if re.match(r'\s*(\[\s*)?\{\s*"', row) else {"prompt": row}
    if isinstance(row, list) and row and all(isinstance(turn, dict) for turn in row):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow("each row must be one JSON object, or a prompt as a string")
    return row


def _response(row: Layout) -> list[Any]:
    """Returns the turns of the row's response. A request that failed has none."""
    path = row.path("response")
    value = row.columns.values.get(path or "")
    if isinstance(value, list) and len(value) > 1 and _is_strings(value) and _is_strings(row.take("prompt")):
        raise laid_out_by_columns()
    refuse_raw_response(value)
    turns = logged_answer(value) or []
    # Beside a plain prompt, a `status` or a `level` belongs to the data set's subject, and not to a request.
    prompt = row.columns.values.get(row.path("prompt") or "")
    is_log = row.scope or row.path("messages") or not isinstance(prompt, str) or _TURNS_AS_TEXT.match(prompt)
    if not turns and is_log and is_failure(value, row.columns.values):
        return []
    turns = turns or ([] if isinstance(value, dict) else _as_turns(value, "assistant"))
    if turns:
        row.columns.take(path)
    elif "response" not in row.columns.mapped:
        turns = row.take_logged_answer()
    has_failed = any("error" in other for other in row.columns.values)
    if isinstance(value, dict) and not turns and not has_failed:
        raise BadRow(f"`{path}` must be text, turns or a logged response", ". Give the answer's path in `columns`.")
    reasoning = row.columns.values.get(row.path("reasoning") or "")
    if turns and isinstance(reasoning, str) and reasoning.lower() not in _SWITCHES:
        turns[-1] = turns[-1] | {"reasoning_content": row.take("reasoning")}
    return with_ending(turns, row.columns.values)


def _repeats_prompt(response: list[Any]) -> bool:
    """In a preference row, an answer may have its prompt again."""
    return len(response) > 1 and role_of(response[0]) in ("system", "user")


def _with_context(row: Layout, prompt: Any) -> Any:
    """A prompt that is already formatted holds its context, which is then not added again."""
    own = row.path("prompt")
    for path in filter(None, map(row.find, _CONTEXTS)):
        value = row.columns.values[path]
        if path in (own, *row.columns.mapped.values()) or not (
            isinstance(value, str | int | float) or _is_strings(value)
        ):
            continue
        context = "\n\n".join(value) if isinstance(row.columns.take(path), list) else str(value)
        is_there = (
            own != row.scope + "instruction"
            and context in str(prompt)
            and (" " in context or f"\n{context}" in str(prompt))
        )
        if not is_there:
            prompt = f"{prompt}\n\n{context}"
    return prompt


def _as_turns(value: Any, role: str) -> list[Any]:
    """Reads text, a turn or a list of turns. A table holds the last two in a string."""
    given = value
    if isinstance(value, str) and _TURNS_AS_TEXT.match(value):
        try:
            given = unpacked(value, f"the {role}'s text")
        except BadRow:
            if _PYTHON_TURNS.match(value):
                raise
    turns = given if isinstance(given, list) else [given]
    if turns and all(map(is_turn if given is value else _is_whole_turn, turns)):
        return list(turns)
    return [] if value is None else [{"role": role, "content": value}]


def _is_whole_turn(value: Any) -> bool:
    """Text that only looks like a turn, such as an answer in JSON with a `role`, stays text."""
    return bool(
        role_of(value) and named(value).keys() & {"content", "value", "text", "tool_calls", "call_id", "summary"}
    )


def _as_prompts(values: list[Any]) -> list[Any]:
    """Reads a list of the user's turns, and holds a place for the answer between each two."""
    texts = [value["content"] if isinstance(value, dict) and list(value) == ["content"] else value for value in values]
    if not _is_strings(texts):
        return []
    place = {"role": "assistant", "content": "", "unanswered": True}
    return [turn for text in texts for turn in ({"role": "user", "content": text}, place)][:-1]


def _exchange(prompt: Any, response: Any) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _is_labelled_bad(row: Layout) -> bool:
    """A `label` of 0 may be a class, so only a word or a boolean there marks a bad answer."""
    label, weight = row.find("label"), row.find("kto_tag", "weight", "loss_weight")
    if label and str(row.columns.values[label]).strip().lower() in (*_BAD_LABELS, "true"):
        return str(row.columns.take(label)).strip().lower() != "true"
    return bool(weight) and is_zero(row.columns.take(weight))


def _tokenised(row: Layout) -> Document:
    def numbers(path: str | None) -> np.ndarray:
        values = unpacked(row.columns.take(path), f"`{path}`")
        if not isinstance(values, list) or not values or not set(map(type, values)) <= {int, bool, float}:
            raise BadRow(f"`{path}` must be a list of numbers")
        if not all(abs(value) < 2**31 and value == int(value) for value in set(values)):
            raise BadRow(f"`{path}` must hold whole numbers below 2**31")
        return np.array(values, int)

    if not (key := next(filter(row.path, ("loss_mask", "labels")), None)):
        raise BadRow("`input_ids` needs a `loss_mask` or `labels` beside it")
    ids, marks, attention = numbers(row.path("input_ids")), numbers(row.path(key)), row.find("attention_mask")
    real = numbers(attention) != 0 if attention else np.ones(len(ids), bool)
    if not len(ids) == len(marks) == len(real):
        raise BadRow("`input_ids` and its masks differ in length", f": {len(ids)} tokens, and {len(marks)} in `{key}`.")
    mask = marks != (0 if key == "loss_mask" else _IGNORED_LABEL)
    return Document(ids[real].astype(np.int32), mask[real])


def _check_text(messages: list[Any], tools: Any) -> None:
    try:
        text = json.dumps([messages, tools], ensure_ascii=False)
        text.encode()
    except UnicodeError:  # half of a surrogate pair can't be tokenised
        raise not_utf8() from None
    except TypeError as error:
        raise BadRow("it holds a value that is not JSON's", f": {error}.") from None
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large()
