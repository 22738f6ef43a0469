"""Renders conversations with the target's own chat template, as tokens and a loss mask.

Each assistant turn is rendered as the target meets it when serving: the turns before it, the generation
prompt, and then what it writes. So the mask needs no markers and no generation tags.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftline.data.conversation import BadRow, Conversation, Document, Message
from draftline.errors import BadInput

# Templates look for a turn's reasoning under any of these.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    response: list[int]  # up to and with the end-of-turn token


class Renderer:
    def __init__(self, model: str, thinking: bool | None = None, trust_remote_code: bool = False) -> None:
        """With `thinking` at None, the template does as it does by default."""
        from transformers import AutoTokenizer  # takes seconds, which bad input should not wait for

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise BadInput(f"Can't load the tokenizer of {model}: {error}") from error
        if not self.tokenizer.chat_template:
            raise BadInput(f"{model} has no chat template. Use its instruction-tuned version.")
        self._template = str(self.tokenizer.chat_template)
        self._switches: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        reads = re.search(r"""[.'"](reasoning_content|reasoning|thinking)\b""", self._template)
        self._shows_reasoning = thinking is not False and bool(reads or "<think>" in self._template)

    @property
    def identity(self) -> str:
        """Changes whenever the rendering might."""
        tokenizer = self.tokenizer
        return json.dumps([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map])

    def prompts(self, conversation: Conversation, max_tokens: float = math.inf) -> list[list[int]]:
        """What the target sees before each assistant turn, and at the end if one is still due.

        Like `turns`, it ends with the first that is over `max_tokens`.
        """
        if given := conversation.tokenised:
            starts = np.flatnonzero(given.loss_mask[1:] & ~given.loss_mask[:-1]) + 1
            if not len(starts):
                raise BadRow("no prompt comes before its supervised tokens", origin=conversation.origin)
            return [given.input_ids[:start].tolist() for start in starts]
        ends, prompts = _assistant_turns(conversation), []
        if conversation.messages[-1]["role"] != "assistant":
            ends.append(len(conversation.messages))
        for end in ends:
            prompts.append(self._encode(self._text(conversation, end, generating=True)))
            if len(prompts[-1]) > max_tokens:
                break
        return prompts

    def next_prompt(self, conversation: Conversation) -> list[int]:
        return self._encode(self._text(conversation, len(conversation.messages), generating=True))

    def turns(self, conversation: Conversation, max_tokens: float = math.inf) -> list[Turn]:
        turns = []
        for index in _assistant_turns(conversation):
            before = self._text(conversation, index, generating=True)
            response = self._response(conversation, index, before)
            prompt, whole = self._encode(before), self._encode(before + response)
            merged = whole[: len(prompt)] != prompt  # a token spans the border, as it can't when serving
            turns.append(Turn(prompt, self._encode(response) if merged else whole[len(prompt) :]))
            if len(prompt) > max_tokens:
                break
        if not turns:
            raise BadRow("there is no response", ". Add one, or set data.regenerate=true.", conversation.origin)
        return turns

    def loses_reasoning(self, conversation: Conversation) -> bool:
        return not self._shows_reasoning and any(m.get("reasoning_content") for m in conversation.messages)

    def _response(self, conversation: Conversation, index: int, before: str) -> str:
        """What the target writes after the prompt `before`, for this turn."""
        # The line break after the end-of-turn token is the template's: the target has stopped by then.
        after, message = self._text(conversation, index + 1, generating=False).rstrip(), conversation.messages[index]
        for call in message.get("tool_calls", ()):
            if call.get("function", call)["name"] not in after:
                raise self._would_lose("tool_calls", conversation)
        if after.startswith(before):
            return after[len(before) :]
        if after.startswith(before.rstrip()):
            return after[len(before.rstrip()) :].lstrip()
        # Some templates open a thought in the prompt, and leave it out of every finished turn.
        if (thought := _OPEN_THOUGHT.search(before)) and after.startswith(opening := before[: thought.start()]):
            answer = after[len(opening) :].removeprefix("</think>").lstrip()
            if not answer.startswith("<think>"):
                reasoning = message.get("reasoning_content", "") if self._shows_reasoning else ""
                return f"{reasoning}\n</think>\n\n{answer}"
        raise BadRow(
            "the chat template renders a turn unlike its own generation prompt",
            f", so the target would never write turn {index + 1} so. Set data.regenerate=true, or data.thinking.",
            conversation.origin,
        )

    def _text(self, conversation: Conversation, end: int, generating: bool) -> str:
        messages, tools = list(map(self._for_template, conversation.messages[:end])), conversation.tools
        for key, used in (("tools", tools), ("tool_calls", any(m.get("tool_calls") for m in messages))):
            if used and key not in self._template:
                raise self._would_lose(key, conversation)
        options = {"tools": tools, "add_generation_prompt": generating, "tokenize": False} | self._switches
        try:
            try:
                text: str = self.tokenizer.apply_chat_template(messages, **options)
            except TypeError:  # it may want a call's arguments as a string
                text = self.tokenizer.apply_chat_template(list(map(with_arguments_as_text, messages)), **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow("the target's chat template refuses it", f": {error}", conversation.origin) from error
        if any(tool.get("function", tool)["name"] not in text for tool in tools or ()):
            raise self._would_lose("tools", conversation)
        return text

    def _for_template(self, message: Message) -> Message:
        if "reasoning_content" not in message:
            return message
        return message | dict.fromkeys(_REASONING_KEYS, message["reasoning_content"] * self._shows_reasoning)

    def _would_lose(self, key: str, conversation: Conversation) -> BadRow:
        reason = f"the target's chat template would lose its `{key}`"
        return BadRow(
            reason, ". Leave such rows out for this target, or raise data.max_bad_share.", conversation.origin
        )

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def with_arguments_as_text(message: Message) -> Message:
    def as_text(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message


def join_turns(turns: Iterable[Turn]) -> list[Document]:
    """Turns share a document while each prompt extends the text so far.

    A template that rewrites earlier turns, as Qwen's does with their reasoning, starts a new one.
    """
    documents: list[tuple[list[int], list[bool]]] = []
    for turn in turns:
        ids, mask = documents[-1] if documents else ([], [])
        if not ids or turn.prompt[: len(ids)] != ids:
            ids, mask = [], []
            documents.append((ids, mask))
        mask += [False] * (len(turn.prompt) - len(ids)) + [True] * len(turn.response)
        ids[:] = turn.prompt + turn.response
    return [Document(np.array(ids, np.int32), np.array(mask, bool)) for ids, mask in documents]


def _assistant_turns(conversation: Conversation) -> list[int]:
    messages: Sequence[dict[str, str]] = conversation.messages
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]
