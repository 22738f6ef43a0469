"""The target can write a turn in two ways: from token ids on our own servers, or from messages through a chat API."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx
import tenacity

from draftline.data.conversation import BadRow, Conversation, Message
from draftline.data.messages import read_messages
from draftline.data.render import Renderer, Turn
from draftline.data.tools import with_arguments_as_text, with_call_ids
from draftline.errors import BadInput, RunFailed
from draftline.hidden_states.client import as_the_server_asks

_ATTEMPTS = 4
_PAUSE = tenacity.wait_exponential(exp_base=4)  # 1, 4 and 16 seconds
_JSON_HEADERS = {"Content-Type": "application/json"}
NO_ROOM = "the prompt leaves no room within data.max_tokens"
UNFINISHED = "the server did not finish its response"
_EMPTY = "the target's response is empty"
# These are the finish reasons of a real stop: OpenAI's, and then the names that compatible servers have for "stop".
_STOPS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn")
_TOO_LONG = re.compile(r"context.(length|window|size)|max\w*.model.len|too (long|large)|too many tokens", re.IGNORECASE)


class Unanswered(BadRow):
    """The server has given no response, and may give one next time. So no part of the row is stored."""


@dataclass(frozen=True)
class GeneratedTurn:
    message: Message
    cut_off: bool
    tokens: Turn | None = None  # exactly what the target read and wrote, if the server returns the ids
    renderer: str | None = None  # the digest of the renderer that made the prompt, if draftline rendered it


TurnGenerator = Callable[[Conversation], GeneratedTurn]  # It writes the turn that comes next.


@dataclass(frozen=True)
class TokenGenerator:
    """Generates a turn from token ids. Tool calls stay in the text, as the target wrote them."""

    renderer: Renderer
    generate: Callable[[list[int], int], list[int]]
    max_tokens: int
    max_new_tokens: int

    def __call__(self, history: Conversation) -> GeneratedTurn:
        renderer, tokenised = self.renderer, history.tokenised
        prompt = tokenised.input_ids.tolist() if tokenised else renderer.next_prompt(history)
        if (limit := min(self.max_new_tokens, self.max_tokens - len(prompt))) < 2:
            raise BadRow(NO_ROOM, origin=history.origin)
        try:
            tokens = self.generate(prompt, limit)
        except BadRow as refusal:
            raise Unanswered(refusal.reason, refusal.detail, history.origin) from None
        has_stopped = len(tokens) < limit or tokens[-1] in renderer.stop_tokens
        text = renderer.tokenizer.decode(tokens[:-1] if has_stopped else tokens)
        if has_stopped and not text.strip():
            raise Unanswered(_EMPTY, origin=history.origin)
        if renderer.tokenizer.decode(prompt[-8:]).rstrip().endswith("<think>"):
            text = f"<think>{text}"
        message = read_messages([{"role": "assistant", "content": text}])[0]
        return GeneratedTurn(message, not has_stopped, Turn(prompt, tokens), renderer.digest)


class ChatGenerator:
    """Generates a turn through a chat API. If the API needs a key, it is read from OPENAI_API_KEY."""

    def __init__(self, url: str, model: str, options: dict[str, Any], timeout_seconds: float) -> None:
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY", "").strip()) else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout_seconds, limits=limits)
        self._url, self._key, self._options = url, key, {"model": model, **options}

    def __call__(self, history: Conversation) -> GeneratedTurn:
        if history.tokenised:
            raise BadRow("it holds only tokens, which a chat API does not take", origin=history.origin)
        if history.request and history.request.is_completion:
            raise BadRow("it was a request to /v1/completions, which a chat API does not take", origin=history.origin)
        body = {"messages": _for_the_api(history.messages), **self._options}
        if history.request and history.request.template_kwargs and self._is_vllm:
            body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | history.request.template_kwargs
        body |= {"return_token_ids": True} if self._is_vllm else {}
        response = self._post(body | ({"tools": history.tools} if history.tools else {}))
        reply_text = (response.text.replace(self._key, "...") if self._key else response.text)[:300]
        if response.status_code in (400, 413, 422):
            is_lasting = response.status_code == 413 or _TOO_LONG.search(response.text)
            raise (BadRow if is_lasting else Unanswered)("the server refuses it", f": {reply_text}", history.origin)
        if response.is_client_error and not _is_temporary(response):
            raise BadInput(
                f"{self._url} answered {response.status_code}: {reply_text} Check --url, --model and OPENAI_API_KEY."
            )
        try:
            choice = (reply := response.raise_for_status().json())["choices"][0]
            prompt, written = reply.get("prompt_token_ids"), choice.get("token_ids")
            reason = choice.get("finish_reason")
            message = read_messages([choice["message"]])[0] if reason in (*_STOPS, "length") else None
        except BadRow as refusal:
            raise Unanswered(f"in the server's answer, {refusal.reason}", refusal.detail, history.origin) from None
        except (httpx.HTTPStatusError, ValueError, LookupError, TypeError):
            raise RunFailed(f"{self._url} answered {response.status_code}: {reply_text}") from None
        if not message:
            raise Unanswered(UNFINISHED, f": its finish reason is {reason}.", history.origin)
        is_cut_thought = reason == "length" and message.get("reasoning_content")
        if not (message["content"].strip() or message.get("tool_calls") or is_cut_thought):
            raise Unanswered(_EMPTY, origin=history.origin)
        return GeneratedTurn(message, reason == "length", Turn(prompt, written) if prompt and written else None)

    @cached_property
    def _is_vllm(self) -> bool:
        """vLLM can return the token ids. Other APIs may refuse a request that asks for them."""
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            return bool(self._http.get("/models", timeout=10).json()["data"][0]["owned_by"] == "vllm")
        return False

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        """Tries again while the server is away, busy or failing. The last attempt's answer is returned as it is."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx.TransportError) | tenacity.retry_if_result(_is_temporary),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=as_the_server_asks(_PAUSE),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            return retrying(self._http.post, "/chat/completions", content=json.dumps(body), headers=_JSON_HEADERS)
        except httpx.TransportError as error:
            raise RunFailed(f"Can't reach {self._url}: {error}") from error


def _is_temporary(response: httpx.Response) -> bool:
    return response.is_server_error or response.status_code in (408, 429)


def _for_the_api(messages: tuple[Message, ...]) -> list[Message]:
    """Converts messages for a chat API.

    The API needs tool arguments as strings, and an id that links each result to its call. draftline's own keys are
    removed.
    """
    turns = map(with_arguments_as_text, with_call_ids(messages))
    return [{key: value for key, value in turn.items() if key not in ("weight", "cut_off")} for turn in turns]
