"""Renders conversations with the target's own chat template, as tokens and a loss mask.

Each assistant turn is rendered as the target meets it when serving: the turns before it, the generation
prompt, and then what it writes. So the mask needs no markers and no generation tags.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from draftline.data.conversation import BadRow, Conversation, Document, Message, Request
from draftline.data.forms import OPENING_LEFT_OUT, without_opening
from draftline.data.template import NoTemplate, Served, Template, Tools
from draftline.errors import BadInput
from draftline.target.config import Target
from draftline.target.files import at_revision, locate, read_json
from draftline.target.serving import ServingSettings

NO_RESPONSE = "there is no response"
_SENT_BACK = "have earlier answers that the client sent back without their thought, which are context only"
_WINDOW_TURNS = 8  # how many turns are rendered before the window moves on
_OVERLAP = 100  # how many characters are encoded again, so that new text is split as it would be within the whole


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    response: list[int]  # up to and with the stop token


@dataclass(frozen=True)
class Answer:
    """Says where the tokens of one supervised message lie."""

    message: int
    document: int
    start: int
    end: int


@dataclass(frozen=True)
class Rendered:
    messages: Sequence[Message]
    documents: list[Document]
    answers: list[Answer]
    notes: set[str]  # what the report says about the row


class Renderer:
    def __init__(
        self,
        model: str,
        thinking: bool | None = None,
        trust_remote_code: bool = False,
        serving: ServingSettings | None = None,
    ) -> None:
        """With `thinking` at None, the template does as it does by default. `serving` may change the template."""
        from transformers import AutoTokenizer  # takes seconds, which bad input should not wait for

        serving = serving or ServingSettings()
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(
                model, revision=serving.revision, trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise BadInput(f"Can't load the tokenizer of {model}: {error}") from error
        self.tokenizer.chat_template = serving.chat_template or self.tokenizer.chat_template
        if not self.tokenizer.chat_template:
            raise BadInput(
                f"{model} has no chat template. Use its instruction-tuned version, or set target.chat_template."
            )
        generation = read_json(at_revision(locate(model), serving.revision), "generation_config.json")
        configured = generation.get("eos_token_id")
        listed = configured if isinstance(configured, list) else [configured]
        self.stop_tokens: set[int] = {token for token in (*listed, self.tokenizer.eos_token_id) if token is not None}
        self._thinking, self._kwargs = thinking, serving.template_kwargs
        self._templates = lru_cache(maxsize=64)(self._new_template)

    @classmethod
    def of(cls, target: Target, serving: ServingSettings) -> Self:
        return cls(target.name, serving.thinking, target.trust_remote_code, serving)

    @cached_property
    def digest(self) -> str:
        """A regenerated row records this. Unlike `identity`, it stays the same when the tokenizers package changes."""
        parts = [self.tokenizer.get_vocab(), self.tokenizer.chat_template, [self._thinking, self._kwargs]]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def identity(self) -> str:
        """This changes whenever the tokenizer or the template does."""
        tokenizer = self.tokenizer
        return json.dumps([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map])

    def prompts(self, conversation: Conversation, max_tokens: float = math.inf) -> list[list[int]]:
        """Returns what the target sees before each assistant turn, and at the end if one is still due.

        The list ends with the first prompt that is over `max_tokens`, or whose answer the later ones would need.
        """
        if given := conversation.tokenised:
            starts = np.flatnonzero(given.loss_mask[1:] & ~given.loss_mask[:-1]) + 1
            if not len(starts):
                raise BadRow("no prompt comes before its supervised tokens", origin=conversation.origin)
            return [given.input_ids[:start].tolist() for start in starts]
        prompts, template = [], self._template(conversation)
        with _about(conversation):
            messages, _ = self._accepted(conversation)
            due = [] if messages[-1]["role"] == "assistant" else [{"role": "assistant"}]
            for end, message in enumerate([*messages, *due]):
                if message["role"] == "assistant":
                    prompts.append(self._encode(template.prompt(messages[:end], conversation.tools)))
                    if len(prompts[-1]) > max_tokens or message.get("unanswered"):
                        break
        return prompts

    def next_prompt(self, conversation: Conversation) -> list[int]:
        with _about(conversation):
            return self._encode(self._template(conversation).prompt(conversation.messages, conversation.tools))

    def render(self, conversation: Conversation, max_tokens: float = math.inf) -> Rendered:
        """Turns share a document while each prompt extends the text so far.

        It ends with the first turn whose prompt is over `max_tokens`.
        """
        with _about(conversation):
            if not _has_response(conversation):
                raise BadRow(NO_RESPONSE, ". Add one, or leave out data.regenerate=false.")
            messages, notes = self._accepted(conversation)
            rendered = None
            if len(messages) > 2 * _WINDOW_TURNS:
                with suppress(BadRow):
                    rendered = self._render(messages, conversation, max_tokens, windowed=True)
            rendered = rendered or self._render(messages, conversation, max_tokens, windowed=False)
        rendered.notes.update(notes)
        return rendered

    def turns(self, conversation: Conversation, max_tokens: float = math.inf) -> list[Turn]:
        rendered = self.render(conversation, max_tokens)
        ids = [document.input_ids.tolist() for document in rendered.documents]
        return [Turn(ids[a.document][: a.start], ids[a.document][a.start : a.end]) for a in rendered.answers]

    def _template(self, conversation: Conversation) -> Template:
        return self._templates(json.dumps(conversation.request and asdict(conversation.request)))

    def _new_template(self, request_as_json: str) -> Template:
        request = Request(**fields) if (fields := json.loads(request_as_json)) else None
        kind = NoTemplate if request and request.is_completion else Template
        return kind(self.tokenizer, self._thinking, self.stop_tokens, self._kwargs, request)

    def _accepted(self, conversation: Conversation) -> tuple[Sequence[Message], list[str]]:
        """Returns the turns in a form that the template takes, and notes on what that left out."""
        template, notes = self._template(conversation), []
        given = (template.renders_calls and conversation.with_parsed_tags) or conversation.messages
        messages = list(map(template.with_thought_apart, given))
        if conversation.request and messages[-1].get("reasoning_content") and template.shows_reasoning:
            # The target wrote its earlier answers after a thought too, so it never wrote them as they stand here.
            for index, message in enumerate(messages):
                if is_supervised(message) and not message.get("reasoning_content"):
                    messages[index], notes = message | {"sent_back": True}, [_SENT_BACK]
        if [message["role"] for message in messages[:2]] == ["system", "assistant"]:
            try:
                template.served(messages[:1], messages[1], conversation.tools)
            except BadRow:
                return without_opening(messages), [*notes, OPENING_LEFT_OUT]
        return messages, notes

    def _render(self, messages: Sequence[Message], row: Conversation, max_tokens: float, windowed: bool) -> Rendered:
        documents: list[list[int]] = []
        answers, notes, tail = [], set[str](), ""
        turns = _ServedTurns(self._template(row), messages, row.tools, windowed)
        for index, is_new, context, served in turns:
            if is_new:
                documents.append([])
                tail = ""
            ids = documents[-1]
            ids += self._encode_after(tail, context)
            start, tail = len(ids), (tail + context)[-_OVERLAP:]
            ids += self._encode_after(tail, served.response)
            tail = (tail + served.response)[-_OVERLAP:]
            answers.append(Answer(index, len(documents) - 1, start, len(ids)))
            notes |= served.notes
            if start > max_tokens:
                break
        turns.verify()
        masks = [np.zeros(len(ids), bool) for ids in documents]
        for answer in answers:
            masks[answer.document][answer.start : answer.end] = True
        arrays = [Document(np.array(ids, np.int32), mask) for ids, mask in zip(documents, masks, strict=True)]
        return Rendered(messages, arrays, answers, notes)

    def _encode_after(self, tail: str, text: str) -> list[int]:
        """No token spans the border between a prompt and a response, as none can when serving."""
        known, whole = self._encode(tail) if tail else [], self._encode(tail + text)
        return whole[len(known) :] if whole[: len(known)] == known else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


class _ServedTurns:
    """Yields each supervised turn's index, whether it starts a document, the context that it adds, and its text.

    Rendering the whole history for each turn takes quadratic time. With `windowed`, the template sees only the
    opening and the last few turns, and each document is then compared with one rendering of the whole.
    """

    def __init__(self, template: Template, messages: Sequence[Message], tools: Tools, windowed: bool) -> None:
        self._template, self._messages, self._tools, self._windowed = template, messages, tools, windowed
        self._assistants = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        self._pieces: list[str] = []  # of the present document
        self._unverified: int | None = None  # the index of its last turn, if any turn was rendered in a window

    def __iter__(self) -> Iterator[tuple[int, bool, str, Served]]:
        indexes = [index for index in self._assistants if is_supervised(self._messages[index])]
        start, text, age = 0, "", 0
        for number, index in enumerate(indexes):
            if self._windowed and age >= _WINDOW_TURNS:
                start, age = indexes[number - 2], 0
                text = _whole(self._served(indexes[number - 1], start))
            served = self._served(index, start)
            if is_new := not (text and served.prompt.startswith(text)):
                self.verify()
                served, start, age = self._served(index, 0) if start else served, 0, 0
                self._pieces, text = [], ""
            context, text, age = served.prompt[len(text) :], _whole(served), age + 1
            self._pieces += [context, served.response]
            self._unverified = index if start else None
            yield index, is_new, context, served

    def verify(self) -> None:
        if self._unverified is not None and "".join(self._pieces) != _whole(self._served(self._unverified, 0)):
            raise BadRow("the template's text for a turn depends on turns long before it")

    def _served(self, index: int, start: int) -> Served:
        opening = self._messages[: self._assistants[0]] if start else []
        return self._template.served([*opening, *self._messages[start:index]], self._messages[index], self._tools)


def is_supervised(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0 and "sent_back" not in message


def _has_response(conversation: Conversation) -> bool:
    return any(message["role"] == "assistant" and not message.get("unanswered") for message in conversation.messages)


def join_turns(turns: Iterable[Turn]) -> list[Document]:
    """Turns share a document while each prompt extends the tokens so far.

    A template that rewrites earlier turns, as Qwen's does with their reasoning, starts a new one.
    """
    documents: list[tuple[list[int], list[bool]]] = []
    for turn in turns:
        ids, mask = documents[-1] if documents else ([], [])
        if not ids or turn.prompt[: len(ids)] != ids:
            ids, mask = [], []
            documents.append((ids, mask))
        mask += [False] * (len(turn.prompt) - len(ids)) + [True] * len(turn.response)
        ids += turn.prompt[len(ids) :] + turn.response
    return [Document(np.array(ids, np.int32), np.array(mask, bool)) for ids, mask in documents]


def _whole(served: Served) -> str:
    return served.prompt + served.response


@contextmanager
def _about(conversation: Conversation) -> Iterator[None]:
    try:
        yield
    except BadRow as refusal:
        raise refusal.at(conversation.origin) from None
