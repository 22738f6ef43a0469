"""Recognises a row's form by its columns, and makes a conversation of it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from draftline.data.columns import Columns
from draftline.data.conversation import MAX_ROW_CHARACTERS, BadRow, Conversation, Document, Message, not_utf8, too_large
from draftline.data.gateways import is_failure, refuse_marks, refuse_other_steps
from draftline.data.generated import RECORD, as_regenerated
from draftline.data.layout import Layout, find_layout, laid_out_by_columns
from draftline.data.logs import opened, with_ending
from draftline.data.messages import is_turn, is_zero, read_messages, refuse_media, role_of
from draftline.data.requests import read_request, with_system
from draftline.data.tools import is_definition, parse_tags, read_tools
from draftline.data.values import a_list, is_strings, unpacked

_CONTEXTS = ("input", "context", "contexts", "passage", "passages")
_PARTS = ("text", "output_text", "thinking", "redacted_thinking", "tool_use", "tool_call")
_EMPTY_ANSWERS = ({"role": "assistant", "content": ""}, {"role": "assistant", "content": "", "cut_off": True})
_SWITCHES = ("on", "off", "true", "false")  # some sets have a column `reasoning` that only says whether there is any
_BAD_LABELS = ("false", "bad", "rejected", "undesirable")
_IGNORED_LABEL = -100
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
    if not (answer := row.take_answer()):
        return turns
    *earlier, logged = read_messages(answer)
    given, written = last["content"], logged["content"]
    if row.columns.take(row.setting("continue_final_message")) is True:
        return [*turns[:-1], logged | {"content": given + written, "prefill": given}]
    if given.strip() == written.strip():  # The log has the answer in both places.
        return [*turns[:-1], *earlier, logged]
    return turns if written in given else [*turns[:-1], last | {"weight": 0}, *answer]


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
    earlier = [turn for item in a_list(row.columns.take(row.find("history")), "`history`") for turn in _exchange(item)]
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
        refuse_other_steps((found := Columns(visible, columns or {})).values)
        conversation = _conversation(find_layout(found), origin)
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
    messages = with_system(row, read_messages(given, joins_systems=not row.is_log))
    if row.answer and messages[-1] in _EMPTY_ANSWERS and len(messages) > 1:  # as in the last chunk of a stream
        given, messages = given[:-1], messages[:-1]
    notes: tuple[str, ...] = (OPENING_LEFT_OUT,) if messages[0]["role"] == "assistant" else ()
    messages = without_opening(messages) if notes else messages
    request = read_request(row, given) if row.is_log or row.setting("chat_template_kwargs") else None
    if request and request.is_completion:  # Its text stays exactly as it is.
        messages = [messages[-2], given[-1]]
    elif any(message["role"] == "user" and _TEMPLATE_MARKER.match(message["content"]) for message in messages[:2]):
        notes += (_TEMPLATED,)
    if _is_labelled_bad(row):
        messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
    tools = read_tools(row.take("tools") or defined, row.is_log)
    # vLLM leaves the tags in a request as they are. The target wrote the calls of a regenerated row itself.
    parsed = messages if row.is_log else parse_tags(messages, tools, calls_too="regenerated" not in columns.values)
    _check_text([parsed, tools, request and request.template_kwargs])
    turns, alternative = (parsed, None) if tools or parsed == messages else (messages, tuple(parsed))
    used, unused = columns.used(), columns.unused()
    return Conversation(tuple(turns), tools, origin, None, alternative, used, unused, notes, request)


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
    path, values = row.path("response"), row.columns.values
    value, prompt = values.get(path or ""), values.get(row.path("prompt") or "")
    if is_strings(value) and len(value) > 1 and is_strings(prompt):
        raise laid_out_by_columns()
    # Beside a plain prompt, a `status` or an error belongs to the data set's subject, and not to a request.
    is_plain = not (row.scope or row.path("messages")) and isinstance(opened(prompt, "the prompt"), str)
    if not is_plain and is_failure(value, values):
        return []
    turns = row.take_answer(path) if path else []
    body = None if row.answer else opened(value, "the response")
    if body is not None and _is_turns_or_text(body):
        turns = with_ending(_as_turns(row.columns.take(path), "assistant"), values)
    elif not row.answer and "response" not in row.columns.mapped:
        turns = row.take_answer()
    if body and not (turns or row.answer or any("error" in other for other in values)):
        raise BadRow(f"`{path}` is not text, turns or a known API's response", ". Give the answer's path in `columns`.")
    reasoning = values.get(row.path("reasoning") or "")
    if turns and isinstance(reasoning, str) and reasoning.lower() not in _SWITCHES:
        turns[-1] = turns[-1] | {"reasoning_content": row.take("reasoning")}
    return turns


def _is_turns_or_text(body: Any) -> bool:
    """Any other list may be the chunks of an unknown stream."""
    if isinstance(body, list) and len(body) > 1:
        return all(is_turn(item) or (isinstance(item, dict) and item.get("type") in _PARTS) for item in body)
    return not isinstance(body, dict)


def _repeats_prompt(response: list[Any]) -> bool:
    """In a preference row, an answer may have its prompt again."""
    return len(response) > 1 and role_of(response[0]) in ("system", "user")


def _with_context(row: Layout, prompt: Any) -> Any:
    """A prompt that is already formatted holds its context, which is then not added again."""
    own = row.path("prompt")
    for path in filter(None, map(row.find, _CONTEXTS)):
        is_text = isinstance(value := row.columns.values[path], str | int | float)
        if path not in (own, *row.columns.mapped.values()) and (is_text or is_strings(value)):
            context = "\n\n".join(value) if isinstance(row.columns.take(path), list) else str(value)
            is_there = context in str(prompt) and (" " in context or f"\n{context}" in str(prompt))
            prompt = prompt if is_there and own != row.scope + "instruction" else f"{prompt}\n\n{context}"
    return prompt


def _as_turns(value: Any, role: str) -> list[Any]:
    """Reads text, a turn or a list of turns. A table holds the last two in a string."""
    given = opened(value, "the prompt")
    turns = given if isinstance(given, list) else [given]
    return list(turns) if turns and all(map(is_turn, turns)) else [{"role": role, "content": given}]


def _as_prompts(values: list[Any]) -> list[Any]:
    """Reads a list of the user's turns, and holds a place for the answer between each two."""
    texts = [value["content"] if isinstance(value, dict) and list(value) == ["content"] else value for value in values]
    if not is_strings(texts):
        return []
    place = {"role": "assistant", "content": "", "unanswered": True}
    return [turn for text in texts for turn in ({"role": "user", "content": text}, place)][:-1]


def _exchange(item: Any) -> list[Any]:
    match item:
        case [prompt, response]:
            return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        case _ if is_turn(item):
            return [item]
    raise BadRow("`history` must be a list of [prompt, response] pairs")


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


def _check_text(values: list[Any]) -> None:
    try:
        text = json.dumps(values, ensure_ascii=False)
        text.encode()
    except UnicodeError:  # half of a surrogate pair can't be tokenised
        raise not_utf8() from None
    except TypeError as error:
        raise BadRow("it holds a value that is not JSON's", f": {error}.") from None
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large()
    refuse_marks(text)
