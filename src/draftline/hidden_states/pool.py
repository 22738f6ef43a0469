"""Uses several independent servers as one, and retries the requests that fail.

Each request goes to the server that has its conversation's history, or else to the one with the fewest tokens in
flight. A server that fails a request is quarantined until it passes a probe. This separates a bad document from a bad
server: while the probe fails too, no retries are used up.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import tenacity

from draftline.errors import RetryableError, ServerFault
from draftline.hidden_states.client import StateClient
from draftline.hidden_states.volume import OrphanCleanup, Volume
from draftline.jobs.job import Job

Answer = TypeVar("Answer")

_FAILING_SECONDS = 60  # the time limit for a server that reports itself healthy, and so is not loading
_LONGEST_PAUSE = 2.0


class Served(NamedTuple):
    """The totals so far. Their ratio is the rate that all the servers reach together while they have work."""

    served_tokens: int
    serving_seconds: float  # the time with a request in flight, averaged over the servers


@dataclass
class _Server:
    client: StateClient
    load: int = 0  # tokens in flight
    warm: bool = False  # whether it has answered at least once
    faults: set[str] = field(default_factory=set)  # since it last passed the probe. With any, it is quarantined.
    lost: str | None = None  # why the run has stopped waiting for it to recover
    busy_seconds: float = 0
    changed: float = field(default_factory=time.monotonic)

    def add_load(self, tokens: int) -> None:
        now = time.monotonic()
        if self.load and self.warm:
            self.busy_seconds += now - self.changed
        self.load, self.changed = self.load + tokens, now


class Pool:
    """A pool is safe to share between threads. Close it before anything else uses its volume."""

    def __init__(self, job: Job, clients: Sequence[StateClient], probe: Callable[[StateClient], object]) -> None:
        """`probe` sends a server a request that is known to be good, and raises an error if the server fails it."""
        self.job, self._probe = job, probe
        self.volume = Volume(job.handoff.dir, job.handoff.timeout_seconds)
        self.cleanup = OrphanCleanup(self.volume)
        self.concurrency = job.handoff.requests * len(clients)  # how many requests for states to keep in flight
        self._servers = {client: _Server(client) for client in clients}
        self._tokens = 0
        self._homes: dict[int | None, StateClient] = {}  # the server that each conversation last went to
        self._change, self._closed = threading.Condition(), threading.Event()
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(RetryableError),
            stop=tenacity.stop_after_attempt(1 + job.handoff.retries),
            after=lambda _: self.cleanup.sweep(),  # The next try needs the space that this try's file may have taken.
            reraise=True,
        )

    def send(
        self,
        request: Callable[[StateClient], Answer],
        tokens: int,
        first_goes_alone: bool = True,
        conversation: int | None = None,
    ) -> Answer:
        """Calls `request` with a server's client, and again after a failure. The last try's error is raised.

        Before it returns, `request` must rename or delete any file that the server has written for it.
        """
        return self._retrying(self._send_once, request, tokens, first_goes_alone, conversation)

    def quarantine(self, client: StateClient, cause: str) -> None:
        """The requests that are in flight may fail after the first, so each new cause is reported, and only once."""
        server = self._servers[client]
        with self._change:
            in_use, is_new = not server.faults, cause not in server.faults
            server.faults.add(cause)
        if is_new:
            self.job.folder.report_fault(f"{cause} It gets no requests until it passes the probe.")
        if in_use:
            threading.Thread(target=self._await_recovery, args=[server, cause], name="recovery", daemon=True).start()

    def served(self) -> Served:
        with self._change:
            for server in (servers := self._servers.values()):
                server.add_load(0)
            return Served(self._tokens, sum(server.busy_seconds for server in servers) / len(servers))

    def awaited(self) -> list[str]:
        """Returns the URLs of the quarantined servers that still have time to recover."""
        return [server.client.url for server in self._servers.values() if server.faults and not server.lost]

    def close(self) -> None:
        """Stops probing the quarantined servers."""
        self._closed.set()

    def _send_once(
        self, request: Callable[[StateClient], Answer], tokens: int, first_goes_alone: bool, conversation: int | None
    ) -> Answer:
        with self._chosen_server(tokens, first_goes_alone, conversation) as client, self.cleanup.awaiting_a_file():
            try:
                return request(client)
            except RetryableError as failure:
                self.quarantine(client, str(failure))
                raise

    @contextmanager
    def _chosen_server(self, tokens: int, first_goes_alone: bool, conversation: int | None) -> Iterator[StateClient]:
        """Yields the client of the best server for a request, and waits while all servers are quarantined.

        A server's first request compiles kernels, so it is not counted in the rate.
        """

        def available_servers() -> list[_Server]:
            servers = self._servers.values()
            if all(server.lost for server in servers):
                raise ServerFault("\n".join(str(server.lost) for server in servers))
            return [s for s in servers if not s.faults and (s.warm or not (s.load and first_goes_alone))]

        with self._change:
            servers = self._change.wait_for(available_servers)
            server = min(servers, key=lambda server: (server.client is not self._homes.get(conversation), server.load))
            if conversation is not None:
                self._homes[conversation] = server.client
            server.add_load(tokens)
        try:
            yield server.client
        finally:
            with self._change:
                server.add_load(-tokens)
                if server.warm and not server.faults:
                    self._tokens += tokens
                server.warm = True
                self._change.notify_all()

    def _await_recovery(self, server: _Server, cause: str) -> None:
        """Probes the server until it passes.

        It keeps trying after the time limit, because the run may continue with the other servers.
        """
        client, pause = server.client, 0.01
        began = last_unready = time.monotonic()
        while not self._closed.wait(pause := min(2 * pause, _LONGEST_PAUSE)):
            try:
                if client.is_ready():
                    self.cleanup.sweep()
                    with self.cleanup.awaiting_a_file():
                        self._probe(client)
                    return self._restore(server, time.monotonic() - began)
                last_unready = time.monotonic()
            except RetryableError as failure:
                cause = str(failure)
            except Exception as error:  # For example, it has come back with wrong states or with another API key.
                return self._give_up(server, str(error))
            now = time.monotonic()
            is_late = now - began > self.job.handoff.recovery_seconds or now - last_unready > _FAILING_SECONDS
            if is_late and not server.lost:
                self._give_up(server, f"{client.url} has not recovered in {now - began:.0f} s. {cause}")
        return None

    def _restore(self, server: _Server, seconds: float) -> None:
        self.cleanup.sweep()  # The server has now answered every request that was sent before the probe.
        self.job.folder.report_fault(f"{server.client.url} has passed the probe, after {seconds:.0f} s.")
        with self._change:
            server.faults, server.lost = set(), None
            self._change.notify_all()

    def _give_up(self, server: _Server, cause: str) -> None:
        self.job.folder.report_fault(cause)
        with self._change:
            server.lost = cause
            self._change.notify_all()
