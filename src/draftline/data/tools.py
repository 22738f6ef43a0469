"""Turns tools and their calls, in each spelling, into the form that chat templates take."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from draftline.data.conversation import BadRow, Message
from draftline.data.values import a_list, first, named, unpacked, without_nulls

_ARGUMENTS = ("arguments", "partial_json", "parameters", "input", "args")
_CALL_TAG = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_LISTED_TOOLS = re.compile(r"<tools>\s*[\[{](?:(?!<tools>).)*?</tools>", re.DOTALL)


def read_tools(given: Any, is_log: bool = False) -> list[Any] | None:
    """The tools of a log get the keys that vLLM gives a template, in vLLM's order."""
    tools = []
    for tool in without_nulls([unpacked(tool, "a tool") for tool in a_list(given, "`tools`")]):
        match tool:
            case {"functionDeclarations": functions} | {"function_declarations": functions}:  # Gemini's
                tools += read_tools(functions, is_log) or []
            case {"toolSpec": {"name": str(), "inputSchema": {"json": schema}} as function}:  # Bedrock's
                tools.append(_tool(function | {"parameters": schema}, is_log=True))
            case {"function": {"name": str()} as function}:
                tools.append(_tool(function, is_log))
            case {"name": str()} if not is_log or tool.keys() & {"parameters", "input_schema"} or _is_function(tool):
                tools.append(_tool(tool, is_log))
            case {"type": "custom" | "namespace" as kind}:
                raise BadRow(f"it has a tool of type `{kind}`, which can't be rendered as vLLM renders it")
            case {"type": str()} | {"cachePoint": _} if "cachePoint" in tool or not _is_function(tool):
                pass  # vLLM does not show the model a built-in tool, such as `web_search`.
            case _:
                raise BadRow("`tools` must be a list of functions, each with a name")
    return tools or None


def _is_function(tool: dict[str, Any]) -> bool:
    return bool(tool.get("type", "function") == "function")


def _tool(given: dict[str, Any], is_log: bool) -> dict[str, Any]:
    kept = [key for key in given if key not in ("type", "cache_control")]
    function = {"parameters" if key == "input_schema" else key: given[key] for key in kept}
    if function.get("parameters"):
        function["parameters"] = without_nulls(unpacked(function["parameters"], "a tool's `parameters`"))
    if is_log:
        keys = ["name", "description", "parameters", *(key for key in ("strict", "defer_loading") if key in function)]
        function = {key: function.get(key) for key in keys}
    return {"type": "function", "function": function}


def is_definition(turn: Any) -> bool:
    """Langfuse logs each tool's definition as a turn of the role `tool`, which answers no call."""
    is_bare = isinstance(turn, dict) and turn.keys() == {"role", "content"} and turn["role"] == "tool"
    return is_bare and isinstance(turn["content"], dict) and turn["content"].keys() == {"type", "function"}


def read_calls(given: Any) -> list[Message]:
    calls = []
    for call in a_list(unpacked(given, "a tool call"), "`tool_calls`"):
        call = unpacked(call, "a tool call")
        fields = named(call) if isinstance(call, dict) else {}
        function = named(fields["function"]) if isinstance(fields.get("function"), dict) else fields
        arguments = unpacked(first(function, *_ARGUMENTS), "a call's `arguments`") or {}
        if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
            raise BadRow("a tool call needs a `name`, and `arguments` that are an object")
        function = {"name": function["name"], "arguments": without_nulls(arguments, keep=True)}
        call_id = first(fields, "call_id", "tool_use_id", "id")
        calls.append(({} if call_id is None else {"id": str(call_id)}) | {"type": "function", "function": function})
    return calls


def with_arguments_as_text(message: Message) -> Message:
    def as_text(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message


def with_call_ids(messages: Sequence[Message], replace: bool = False) -> list[Message]:
    """Makes up an id for each call that has none, or for all with `replace`. Each result gets its call's id."""
    result: list[Message] = []
    unanswered: list[tuple[str | None, str]] = []  # the row's id of each call, and the id that it has now
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            ids = [(not replace and call.get("id")) or f"call{index % 1000:03}{n:02}" for n, call in enumerate(calls)]
            unanswered = [(call.get("id"), new) for call, new in zip(calls, ids, strict=True)]
            message = message | {
                "tool_calls": [{"id": new} | c | {"id": new} for c, new in zip(calls, ids, strict=True)]
            }
        elif message["role"] == "tool" and unanswered:
            answered = next((pair for pair in unanswered if pair[0] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(answered)
            message = message | {"tool_call_id": answered[1]}
        result.append(message)
    return result


def parse_tags(messages: Sequence[Message], tools: list[Any] | None, calls_too: bool = True) -> list[Message]:
    """Turns the tags of Hermes and Qwen into calls and results. The template then writes them in the target's form."""
    parsed: list[Message] = []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "system" and tools and _LISTED_TOOLS.search(text):  # the template lists them itself
            rest = _LISTED_TOOLS.sub("", text).strip()
            parsed += [message | {"content": rest}] if rest else []
        elif role == "assistant" and calls_too and (calls := _tagged_calls(text, tools)):
            content = _CALL_TAG.sub("", text).strip()
            parsed.append(message | {"content": content, "tool_calls": message.get("tool_calls") or calls})
        elif role in ("tool", "user") and parsed and (results := _tagged_results(text)):
            # A user who only quotes the tags does not answer a call.
            is_result = role == "tool" or parsed[-1]["role"] == "tool" or "tool_calls" in parsed[-1]
            parsed += [message | {"role": "tool", "content": result} for result in results] if is_result else [message]
        else:
            parsed.append(message)
    return parsed


def _tagged_results(text: str) -> list[str]:
    text = text.strip()
    if not (text.startswith("<tool_response>") and text.endswith("</tool_response>")):
        return []
    inner = text.removeprefix("<tool_response>").removesuffix("</tool_response>")
    return [result.strip("\n") for result in re.split(r"</tool_response>\s*<tool_response>", inner)]


def _tagged_calls(text: str, tools: list[Any] | None) -> list[Message]:
    """Tags stay text if they hold no call, or if the turn goes on after them, as when it explains them."""
    if not text.rstrip().endswith("</tool_call>"):
        return []
    calls = []
    try:
        for body in _CALL_TAG.findall(text):
            xml = _XML_FUNCTION.fullmatch(body)
            calls += read_calls({"name": xml[1], "arguments": _xml_arguments(xml[1], xml[2], tools)} if xml else body)
    except BadRow:
        return []
    return calls


def _xml_arguments(name: str, body: str, tools: list[Any] | None) -> dict[str, Any]:
    """Every value is written as text, so the tool's schema says which ones are strings."""
    arguments = {}
    for parameter in body.split("<parameter=")[1:]:
        key, _, value = parameter.rpartition("</parameter>")[0].partition(">")
        arguments[key] = text = value.removeprefix("\n").removesuffix("\n")
        kind = None
        with suppress(LookupError, TypeError):
            schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools or ()}
            kind = schemas[name]["properties"][key]["type"]
        with suppress(ValueError, RecursionError):
            if kind != "string" and json.dumps(parsed := json.loads(text), ensure_ascii=False) == text:
                arguments[key] = text if isinstance(parsed, str) else parsed
    return arguments
