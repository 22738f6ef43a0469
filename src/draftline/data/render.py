"""Renders conversations with the target's own chat template, as tokens and a loss mask.

Each assistant turn is rendered as the target meets it when serving: the turns before it, the generation
prompt, and then what it writes. So the mask needs no markers and no generation tags.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jinja2
import numpy as np

from draftline.data.rows import Conversation
from draftline.errors import BadInput


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    response: list[int]  # up to and with the end-of-turn token


@dataclass(frozen=True)
class Document:
    input_ids: np.ndarray  # [tokens], int
    loss_mask: np.ndarray  # [tokens], bool


class Renderer:
    def __init__(self, model: str) -> None:
        from transformers import AutoTokenizer  # takes seconds, which bad input should not wait for

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model)
        except (OSError, ValueError) as error:
            raise BadInput(f"Can't load the tokenizer of {model}: {error}") from error
        if not self.tokenizer.chat_template:
            raise BadInput(f"{model} has no chat template. Use its instruction-tuned version.")

    @property
    def identity(self) -> str:
        """Changes whenever the rendering might."""
        tokenizer = self.tokenizer
        return json.dumps([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map])

    def prompts(self, conversation: Conversation) -> list[list[int]]:
        """What the target sees before each assistant turn, and at the end if one is still due."""
        ends = _assistant_turns(conversation)
        if conversation.messages[-1]["role"] != "assistant":
            ends.append(len(conversation.messages))
        return [self._encode(self._text(conversation, end, generating=True)) for end in ends]

    def turns(self, conversation: Conversation) -> list[Turn]:
        turns = []
        for index in _assistant_turns(conversation):
            before = self._text(conversation, index, generating=True)
            # The line break after the end-of-turn token is the template's: the target has stopped by then.
            after = self._text(conversation, index + 1, generating=False).rstrip()
            if not after.startswith(before.rstrip()):
                raise BadInput(
                    f"{conversation.origin}: the chat template renders turn {index + 1} unlike its own "
                    "generation prompt, so the target would never write it so. Set data.regenerate=true."
                )
            prompt, whole = self._encode(before), self._encode(after)
            merged = whole[: len(prompt)] != prompt  # a token spans the border, as it can't when serving
            turns.append(Turn(prompt, self._encode(after[len(before) :]) if merged else whole[len(prompt) :]))
        if not turns:
            raise BadInput(f"{conversation.origin}: there is no response. Add one, or set data.regenerate=true.")
        return turns

    def _text(self, conversation: Conversation, end: int, generating: bool) -> str:
        messages = list(conversation.messages[:end])
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=conversation.tools, add_generation_prompt=generating, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"{conversation.origin}: the target's chat template refuses it: {error}") from error
        for key, used in (("tools", conversation.tools), ("tool_calls", any(m.get("tool_calls") for m in messages))):
            if used and key not in str(self.tokenizer.chat_template):
                raise BadInput(
                    f"{conversation.origin}: the target's chat template would lose its `{key}`. "
                    "Leave such rows out for this target."
                )
        return text

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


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
