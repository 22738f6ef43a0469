"""Uses several independent servers as one. Each request goes to the one with the fewest tokens in flight."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self, TypeVar

from draftline.errors import RetryableError, ServerFault
from draftline.hidden_states.client import Client
from draftline.runs.settings import HandoffSettings

Answer = TypeVar("Answer")


class StateClient(Protocol):
    """A server's client, or an object that takes its place, such as the offline store."""

    url: str

    def is_ready(self) -> bool: ...

    def request_states(self, input_ids: Sequence[int]) -> str: ...

    def generate(
        self, prompt: Sequence[int], limit: int, temperature: float = 0, top_p: float = 1, top_k: int = 0
    ) -> tuple[list[int], str | None]: ...


class Served(NamedTuple):
    """The totals so far. Their ratio is the rate that all the servers reach together while they have work."""

    served_tokens: int
    serving_seconds: float  # the time with a request in flight, averaged over the servers


@dataclass
class _Server:
    client: StateClient
    load: int = 0  # tokens in flight
    warm: bool = False  # whether it has answered at least once
    quarantined: bool = False  # If so, it gets no requests until it is restored.
    lost: str | None = None  # why the run has stopped waiting for it to recover
    busy_seconds: float = 0
    changed: float = field(default_factory=time.monotonic)

    def add_load(self, tokens: int) -> None:
        now = time.monotonic()
        if self.load and self.warm:
            self.busy_seconds += now - self.changed
        self.load, self.changed = self.load + tokens, now


class Pool:
    """A pool is safe to share between threads."""

    def __init__(self, clients: Sequence[StateClient]) -> None:
        self.clients = tuple(clients)
        self._servers = {client: _Server(client) for client in clients}
        self._tokens = 0
        self._change = threading.Condition()

    @classmethod
    def at(cls, urls: Sequence[str], timeout_seconds: float) -> Self:
        return cls([Client(url, timeout_seconds) for url in urls])

    def request_states(self, input_ids: Sequence[int]) -> str:
        with self.least_loaded(len(input_ids)) as client:
            return client.request_states(input_ids)

    def generate(
        self, prompt: Sequence[int], limit: int, temperature: float = 0, top_p: float = 1, top_k: int = 0
    ) -> tuple[list[int], str | None]:
        with self.least_loaded(len(prompt) + limit, first_goes_alone=False) as client:
            return client.generate(prompt, limit, temperature, top_p, top_k)

    def served(self) -> Served:
        with self._change:
            for server in (servers := self._servers.values()):
                server.add_load(0)
            return Served(self._tokens, sum(server.busy_seconds for server in servers) / len(servers))

    @contextmanager
    def least_loaded(self, tokens: int, first_goes_alone: bool = True) -> Iterator[StateClient]:
        """Yields the client of the least loaded server, and waits while all servers are quarantined.

        A server's first request compiles kernels, so it is not counted in the rate.
        """

        def available_servers() -> list[_Server]:
            servers = self._servers.values()
            if all(server.lost for server in servers):
                raise ServerFault("\n".join(str(server.lost) for server in servers))
            return [s for s in servers if not s.quarantined and (s.warm or not (s.load and first_goes_alone))]

        with self._change:
            server = min(self._change.wait_for(available_servers), key=lambda server: server.load)
            server.add_load(tokens)
        try:
            yield server.client
        finally:
            with self._change:
                server.add_load(-tokens)
                if server.warm and not server.quarantined:
                    self._tokens += tokens
                server.warm = True
                self._change.notify_all()

    def quarantine(self, client: StateClient) -> bool:
        """Stops sending requests to this server. Returns whether it was in use until now."""
        with self._change:
            server = self._servers[client]
            in_use, server.quarantined = not server.quarantined, True
            return in_use

    def give_up(self, client: StateClient, cause: str) -> None:
        with self._change:
            self._servers[client].lost = cause
            self._change.notify_all()

    def restore(self, client: StateClient) -> None:
        with self._change:
            self._servers[client].quarantined, self._servers[client].lost = False, None
            self._change.notify_all()

    def awaited(self) -> list[str]:
        """Returns the URLs of the quarantined servers that still have time to recover."""
        return [server.client.url for server in self._servers.values() if server.quarantined and not server.lost]


def retry(request: Callable[[], Answer], pool: Pool, handoff: HandoffSettings) -> Answer:
    """Sends a request again after it has failed, and waits for a server that is being restarted."""
    deadline = math.inf
    for _ in range(handoff.retries):
        with suppress(RetryableError):
            return request()
        deadline = min(deadline, time.monotonic() + handoff.recovery_seconds)
        time.sleep(0.5)
        while not all(client.is_ready() for client in pool.clients) and time.monotonic() < deadline:
            time.sleep(1)
    return request()
