"""Reads the fields of a logged request that shape its prompt, as vLLM reads them."""

from typing import Any

from draftline.data.conversation import BadRow, Message, Request, TextParts
from draftline.data.layout import Layout
from draftline.data.logs import opened
from draftline.data.messages import is_zero, read_messages
from draftline.data.values import named, unpacked

# With one of these, a logged request's prompt is not what the row's turns give.
_UNRENDERABLE = ("chat_template", "truncate_prompt_tokens", "suffix", "echo", "prompt_embeds")


def with_system(row: Layout, messages: list[Message]) -> list[Message]:
    """Where the system prompt is a field of its own, as in Anthropic's API, vLLM puts nothing between its blocks."""
    if messages[0]["role"] == "system" or not (system := row.take("system")):
        return messages
    messages = [*read_messages([{"role": "system", "content": opened(system, "`system`")}]), *messages]
    for message in messages:
        if message["role"] == "system" and isinstance(message["content"], TextParts):
            message["content"] = "".join(message["content"].parts)
    return messages


def read_request(row: Layout, turns: list[Any]) -> Request:
    """Reads the fields of a request from which vLLM makes the arguments of the chat template."""

    def setting(*names: str) -> Any:
        return row.columns.take(row.setting(*names))

    if key := next(filter(setting, _UNRENDERABLE), None):
        raise BadRow(f"the request has its own `{key}`, so its prompt can't be rendered as it was served")
    kwargs = unpacked(setting("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(kwargs, dict):
        raise BadRow("`chat_template_kwargs` must be an object")
    effort = setting("reasoning_effort", "reasoning.effort", "output_config.effort")
    effort = "none" if setting("thinking.type") == "disabled" else effort
    # A table holds each argument in a column of its own, and Ollama has `think`.
    thinks = kwargs.get("enable_thinking") if kwargs else setting("chat_template_kwargs.enable_thinking", "think")
    thinking = (effort and effort != "none") if thinks is None else not is_zero(thinks)
    implied = {"enable_thinking": thinking, "reasoning_effort": effort, "documents": setting("documents")}
    is_raw = bool(row.answer and row.answer.is_completion) or row.columns.values.get(row.scope + "raw") is True
    roles = [turn.get("role") for turn in turns if isinstance(turn, dict)]
    return Request(
        {key: value for key, value in (kwargs | named(implied)).items() if value is not None},
        is_completion=is_raw and roles == ["user", "assistant"],
        has_developer="developer" in roles,
        system_separator="" if row.path("system") else "\n\n",
    )
