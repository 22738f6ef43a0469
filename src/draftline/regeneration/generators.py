"""Who writes a turn anew: our own servers, by token ids, or any OpenAI-compatible one, by messages."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx

from draftline.data.conversation import BadRow, Conversation, Message
from draftline.data.messages import read_messages
from draftline.data.render import Renderer, with_arguments_as_text
from draftline.errors import BadInput, RunFailed

_RETRY_SECONDS = (1, 4, 16)


@dataclass(frozen=True)
class GeneratedTurn:
    message: Message
    cut_off: bool


TurnGenerator = Callable[[Conversation], GeneratedTurn]  # of the turn that comes next


@dataclass(frozen=True)
class TokenGenerator:
    """Tool calls stay in the text, as the target wrote them."""

    renderer: Renderer
    generate: Callable[[list[int], int], list[int]]
    max_tokens: int
    max_new_tokens: int

    def __call__(self, history: Conversation) -> GeneratedTurn:
        prompt, tokenizer = self.renderer.next_prompt(history), self.renderer.tokenizer
        if (limit := min(self.max_new_tokens, self.max_tokens - len(prompt))) < 2:
            raise BadRow("the prompt leaves no room within data.max_tokens", origin=history.origin)
        tokens = self.generate(prompt, limit)
        cut_off = len(tokens) == limit and tokens[-1] not in tokenizer.all_special_ids
        text = tokenizer.decode(tokens[:-1] if tokens[-1] in tokenizer.all_special_ids else tokens)
        if tokenizer.decode(prompt[-8:]).rstrip().endswith("<think>"):
            text = f"<think>{text}"
        if text.lstrip().startswith("<think>") and "</think>" not in text:
            text += "</think>"
        return GeneratedTurn(read_messages([{"role": "assistant", "content": text}])[0], cut_off)


class ChatGenerator:
    """Its key, if it needs one, is OPENAI_API_KEY in the environment."""

    def __init__(self, url: str, model: str, options: dict[str, Any], timeout_seconds: float) -> None:
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY", "").strip()) else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout_seconds, limits=limits)
        self._url, self._key, self._options = url, key, {"model": model, **options}

    def __call__(self, history: Conversation) -> GeneratedTurn:
        body = {"messages": _for_the_api(history.messages), **self._options}
        response = self._post(body | ({"tools": history.tools} if history.tools else {}))
        said = (response.text.replace(self._key, "...") if self._key else response.text)[:300]
        if response.status_code in (400, 413, 422):
            raise BadRow("the server refuses it", f": {said}", history.origin)
        if response.is_client_error and response.status_code != 429:
            raise BadInput(
                f"{self._url} answered {response.status_code}: {said} Check --url, --model and OPENAI_API_KEY."
            )
        try:
            choice = response.raise_for_status().json()["choices"][0]
            return GeneratedTurn(read_messages([choice["message"]])[0], choice.get("finish_reason") == "length")
        except BadRow as refusal:
            raise BadRow(f"in the server's answer, {refusal.reason}", refusal.detail, history.origin) from None
        except (httpx.HTTPStatusError, ValueError, LookupError, TypeError):
            raise RunFailed(f"{self._url} answered {response.status_code}: {said}") from None

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        for pause in (*_RETRY_SECONDS, None):
            try:
                response = self._http.post("/chat/completions", content=json.dumps(body), headers=_JSON)
                if pause is None or not (response.is_server_error or response.status_code == 429):
                    break
            except httpx.TransportError as error:
                if pause is None:
                    raise RunFailed(f"Can't reach {self._url}: {error}") from error
            time.sleep(pause or 0)
        return response


_JSON = {"Content-Type": "application/json"}


def _for_the_api(messages: tuple[Message, ...]) -> list[Message]:
    """It wants arguments as strings, and an id that ties each result to its call."""
    sent: list[Message] = []
    unanswered: list[str] = []
    for index, message in enumerate(map(with_arguments_as_text, messages)):
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [{"id": f"call{index:03}{n:02}"} | c for n, c in enumerate(calls)]}
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message = message | {"tool_call_id": unanswered.pop(0)}
        sent.append(message)
    return sent
