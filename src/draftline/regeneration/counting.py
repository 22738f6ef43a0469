"""Counts the tokens that the servers write, long before their responses arrive.

The servers' own counter is read once a second. Streaming would cost the launcher a message for every token.
"""

import threading
from collections.abc import Sequence
from typing import Self

from draftline.hidden_states.client import Client

_EVERY_SECONDS = 1


class TokenCounter:
    """Counts while its block runs. A server that has no counter, or that does not answer, adds nothing."""

    def __init__(self, urls: Sequence[str] = ()) -> None:
        self.tokens = 0
        self._clients, self._closed = [Client(url, timeout_seconds=5) for url in urls], threading.Event()
        self._last: dict[Client, int] = {}

    def __enter__(self) -> Self:
        self._read()
        threading.Thread(target=self._follow, name="tokens", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def _follow(self) -> None:
        while not self._closed.wait(_EVERY_SECONDS):
            self._read()

    def _read(self) -> None:
        for client in self._clients:
            if (count := client.generated_tokens()) is not None:
                last = self._last.get(client, count)
                self.tokens += count - last if count >= last else count  # A restarted server counts from zero.
                self._last[client] = count
