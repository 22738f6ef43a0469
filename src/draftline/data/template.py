"""Runs the target's chat template, and finds the text that the target would generate for a turn.

The rule is the same for every template. The prompt is what a server renders before the turn. The response is the
turn's own text in the finished conversation, through the token at which a server would stop.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from typing import Any

from draftline.data.conversation import BadRow, Message, Request, TextParts
from draftline.data.tools import with_arguments_as_text, with_call_ids

# Templates look for a turn's reasoning under any of these.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# For each text that opens a thought, this closes it. It is needed where a template never renders a finished one.
_THOUGHTS = {
    "<think>": "\n</think>\n\n",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "\n<channel|>",
}
_MARK = "Zq7Mark"  # stands in for a turn's text, to show where the template puts that
_ASKED: Message = {"role": "user", "content": "Q"}
_ANSWERED: Message = {"role": "assistant", "content": _MARK}

WITHOUT_REASONING = "have reasoning that the template or data.thinking leaves out"
_WITHOUT_TEXT = "have a response with text that the template leaves out"
EMPTY_THOUGHT = (
    "have a response with no reasoning, although the prompt opens a thought. Regenerate them, or set "
    "data.thinking=false if the target is served so"
)
_CUT_OFF = "have a response that was cut off, which is supervised with no stop token"

Tools = list[Any] | None


@dataclass(frozen=True)
class Served:
    """One assistant turn as text."""

    prompt: str
    response: str
    notes: frozenset[str]  # what the report says about the turn's row


class Template:
    def __init__(
        self,
        tokenizer: Any,
        thinking: bool | None,
        stop_tokens: set[int],
        kwargs: dict[str, Any],
        request: Request | None = None,
    ) -> None:
        """As in vLLM, a logged request's own arguments win over the server's."""
        self._tokenizer, self._source, self._request = tokenizer, str(tokenizer.chat_template), request
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        reserved = {*signature(tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        own = {key: value for key, value in (request.template_kwargs if request else {}).items() if key not in reserved}
        self._switches = switches | kwargs | own
        self._keeps_reasoning = thinking is not False or bool(own.get("enable_thinking") or own.get("thinking"))
        self._stop_tokens = stop_tokens
        self._stops = list(filter(None, (tokenizer.decode([token]) for token in sorted(stop_tokens))))
        self.renders_calls = "tool_calls" in self._source

    def prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        return self._render(self._with_systems_joined(messages), tools, generating=True)

    def with_thought_apart(self, message: Message) -> Message:
        """A thought between the markers of another family of models is reasoning, and not a part of the answer."""
        text = message["content"].lstrip()
        opening = next(filter(text.startswith, _THOUGHTS), None)
        if message["role"] != "assistant" or "reasoning_content" in message or not opening:
            return message
        if opening in self._source or opening in self._tokenizer.get_added_vocab():  # the target writes it so itself
            return message
        thought, closing, answer = text.removeprefix(opening).partition(_THOUGHTS[opening].strip())
        apart = message | {"content": answer.lstrip(), "reasoning_content": thought.strip()}
        return apart if closing else apart | {"cut_off": True}

    def served(self, history: Sequence[Message], message: Message, tools: Tools) -> Served:
        message = self._as_generated(message)
        history = self._with_systems_joined(history)
        prompt, reasoning = self.prompt(history, tools), message.get("reasoning_content", "")
        opens_thought, answer = bool(_open_thought(prompt)), message["content"].strip()
        if message.get("cut_off") and opens_thought and not reasoning:  # the target was still thinking
            return Served(prompt, message["content"], frozenset([_CUT_OFF]))
        response = self._response(history, message, tools, prompt)
        notes = {
            WITHOUT_REASONING: reasoning not in response,
            _WITHOUT_TEXT: answer not in response,
            EMPTY_THOUGHT: opens_thought and not reasoning and "prefill" not in message,
            _CUT_OFF: message.get("cut_off"),
        }
        if message.get("cut_off") and not message.get("tool_calls"):
            last = answer or reasoning
            response = response[: response.rfind(last) + len(last)] if last and last in response else ""
        elif message.get("cut_off"):
            response = response.removesuffix(self._ending[0])
        else:
            response = self._through_stop(response, bool(message.get("tool_calls")))
        if "prefill" in message and answer in response:
            start = response.rindex(answer) + len(message["prefill"].lstrip())
            prompt, response = prompt + response[:start], response[start:]
        return Served(prompt, response, frozenset(note for note, applies in notes.items() if applies))

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether the target writes its reasoning as a part of a response."""
        with suppress(BadRow):
            return "Zq7Why" in self.served([_ASKED], _ANSWERED | {"reasoning_content": "Zq7Why"}, None).response
        return False

    def _as_generated(self, message: Message) -> Message:
        """The target writes one text, and no parts. A stop token that only the request named is not its ending."""
        is_cut_off = "stop_token" in message and message["stop_token"] not in self._stop_tokens
        return message | {"content": str(message["content"])} | ({"cut_off": True} if is_cut_off else {})

    def _with_systems_joined(self, messages: Sequence[Message]) -> Sequence[Message]:
        """vLLM moves a request's later system turns into the first, unless the template takes them as they are."""
        if not (request := self._request) or all(message["role"] != "system" for message in messages[1:]):
            return messages
        if self._takes_later_systems and not request.has_developer:
            return messages
        text = request.system_separator.join(m["content"] for m in messages if m["role"] == "system" and m["content"])
        return [{"role": "system", "content": text}, *(m for m in messages if m["role"] != "system")]

    @cached_property
    def _takes_later_systems(self) -> bool:
        return bool(self._probe([{"role": "system", "content": "S"}, _ASKED] * 2))

    def _response(self, history: Sequence[Message], message: Message, tools: Tools, prompt: str) -> str:
        def finished(turn: Message) -> str:
            # The line break after the end-of-turn token is the template's: the target has stopped by then.
            return self._render([*history, turn], tools, generating=False).rstrip()

        whole = finished(message)
        if any(call["function"]["name"] not in whole for call in message.get("tool_calls", ())):
            raise _would_lose("tool_calls")
        if (response := _after(prompt, whole)) is not None:
            return response
        reasoning, opening = message.get("reasoning_content", "") * self._keeps_reasoning, _open_thought(prompt)
        # The finished conversation does not start with the prompt. So a mark shows where the answer stands in it.
        head, mark, _ = finished(_ANSWERED).rpartition(_MARK)
        lead = self._lead if mark and (self._lead or not opening) else None
        if lead is not None and head.endswith(lead) and (response := _after(head.removesuffix(lead), whole)):
            return response
        bare = finished({key: value for key, value in message.items() if key != "reasoning_content"})
        answer = _after(head, bare) if mark else None
        if answer is None and opening and (answer := _after(prompt.rpartition(opening)[0], bare)):
            answer = answer.removeprefix(_THOUGHTS[opening].strip())
        if answer is None:
            raise BadRow(
                "the chat template renders a turn unlike its own generation prompt",
                ", so the target would never write it so. Regenerate it, or set data.thinking.",
            )
        return reasoning + _THOUGHTS[opening] + answer.lstrip() if opening else answer

    @cached_property
    def _lead(self) -> str | None:
        """Returns what the target writes between its prompt and an answer's text, if the template shows that."""
        prompt = self._probe([_ASKED], generating=True)
        return _after(prompt, self._probe([_ASKED, _ANSWERED]).partition(_MARK)[0]) if prompt else None

    def _through_stop(self, response: str, has_calls: bool) -> str:
        written, generated = self._ending
        if written:
            return response.removesuffix(written) + generated if response.endswith(written) else response
        # A template with no end of turn stops at the token that opens the next turn.
        return response + (self._result_opener if has_calls else self._user_opener)

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """Returns what the template writes after the last answer, and the part of it that the target generates."""
        written = generated = self._probe([_ASKED, _ANSWERED]).partition(_MARK)[2].rstrip()
        eos, closed = self._tokenizer.eos_token, self._probe([_ASKED]).rstrip()
        if eos and closed.endswith(eos) and not self._probe([_ASKED], generating=True).startswith(closed):
            generated = written.removesuffix(eos).rstrip() or written  # this token ends the text, and not the turn
        ends = [generated.index(stop) + len(stop) for stop in self._stops if stop in generated]
        return written, generated[: min(ends, default=None)]

    @cached_property
    def _user_opener(self) -> str:
        return self._opener([_ASKED, _ANSWERED], _ASKED)

    @cached_property
    def _result_opener(self) -> str:
        calls = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
        return self._opener([_ASKED, _ANSWERED | {"tool_calls": calls}], {"role": "tool", "content": "R"})

    def _opener(self, messages: list[Message], following: Message) -> str:
        """Returns the special token with which the following turn starts, if it has one."""
        before = self._probe(messages).rstrip()
        rest = (before and _after(before, self._probe([*messages, following]))) or ""
        tokens = [
            token for token in self._tokenizer.get_added_vocab() if token.strip() and rest.lstrip().startswith(token)
        ]
        return rest[: len(rest) - len(rest.lstrip())] + max(tokens, key=len) if tokens else ""

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """Returns the roles whose text the template takes as a list of parts."""
        parts = [{"type": "text", "text": text} for text in (_MARK, "second")]
        around = {"system": ([], [_ASKED]), "user": ([], []), "assistant": ([_ASKED], [_ASKED])}
        roles = set()
        for role, (before, after) in around.items():
            text = self._probe([*before, {"role": role, "content": parts}, *after], generating=True)
            if _MARK in text and "second" in text and not re.search(f"""["']{_MARK}""", text):
                roles.add(role)
        return roles

    def _probe(self, messages: list[Message], generating: bool = False) -> str:
        with suppress(BadRow):
            return self._render(messages, None, generating)
        return ""

    def _render(self, messages: Sequence[Message], tools: Tools, generating: bool) -> str:
        has_calls = any(message.get("tool_calls") for message in messages)
        for key, used in (("tools", tools), ("tool_calls", has_calls)):
            if used and key not in self._source:
                raise _would_lose(key)
        try:
            text = self._apply(with_call_ids(messages) if has_calls else messages, tools, generating)
        except BadRow:
            if not has_calls:
                raise
            text = self._apply(with_call_ids(messages, replace=True), tools, generating)  # it may want shorter ids
        if any(tool.get("function", tool)["name"] not in text for tool in tools or ()):
            raise _would_lose("tools")
        return text

    def _apply(self, messages: Sequence[Message], tools: Tools, generating: bool) -> str:
        turns = list(map(self._for_template, messages))
        options = {"tools": tools, "add_generation_prompt": generating, "tokenize": False} | self._switches
        try:
            try:
                return self._tokenizer.apply_chat_template(turns, **options)
            except TypeError:  # it may want a call's arguments as a string
                return self._tokenizer.apply_chat_template(list(map(with_arguments_as_text, turns)), **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("the target's chat template refuses it", f": {error}") from error

    def _for_template(self, message: Message) -> Message:
        if isinstance(message["content"], TextParts) and message["role"] in self._roles_with_parts:
            message = message | {"content": [{"type": "text", "text": text} for text in message["content"].parts]}
        if "reasoning_content" not in message:
            return message
        return message | dict.fromkeys(_REASONING_KEYS, message["reasoning_content"] * self._keeps_reasoning)


class NoTemplate(Template):
    """A request to /v1/completions is served as its bare text."""

    shows_reasoning = False

    def with_thought_apart(self, message: Message) -> Message:
        return message

    def prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        has_bos = self._tokenizer.encode("")[:1] == [self._tokenizer.bos_token_id]
        return (self._tokenizer.bos_token if has_bos else "") + "".join(message["content"] for message in messages)

    def served(self, history: Sequence[Message], message: Message, tools: Tools) -> Served:
        if self._as_generated(message).get("cut_off"):
            return Served(self.prompt(history, tools), message["content"], frozenset([_CUT_OFF]))
        stop = self._tokenizer.decode([message.get("stop_token", self._tokenizer.eos_token_id)])
        return Served(self.prompt(history, tools), message["content"] + stop, frozenset())


def _after(start: str, text: str) -> str | None:
    """Returns the rest of a text that has this start, apart from white space at the border."""
    if text.startswith(start):
        return text[len(start) :]
    return text[len(start.rstrip()) :].lstrip() if text.startswith(start.rstrip()) else None


def _open_thought(prompt: str) -> str | None:
    return next(filter(prompt[-100:].rstrip().endswith, _THOUGHTS), None)


def _would_lose(key: str) -> BadRow:
    reason = f"the target's chat template would lose its `{key}`"
    return BadRow(reason, ". Leave such rows out for this target, or raise data.max_bad_share.")
