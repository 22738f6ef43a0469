"""Asks the server ahead for what the schedule needs, as far as the quota allows."""

import heapq
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from draftline.errors import RetryableError, ServerFault
from draftline.hidden_states.pool import Pool, StateClient
from draftline.hidden_states.recovery import Recovery
from draftline.hidden_states.volume import OrphanCleanup, Volume

_SWEEP_SECONDS = 2


@dataclass(frozen=True)
class StateRequest:
    key: str
    input_ids: list[int]
    size: int  # bytes on the volume
    last_step: int  # deleted once this step is done
    in_transit: int = 0  # bytes more, until the file has been rewritten


class Prefetcher:
    """One for the whole run. Bytes are reserved before a request is sent, and strictly in the order of
    the schedule, so a later document never takes the room of an earlier one and nothing can deadlock."""

    def __init__(
        self,
        client: Pool | StateClient,
        volume: Volume,
        orders: Iterable[StateRequest],
        quota: int,
        requests: int,
        rewrite: Callable[[Path, list[int]], None] | None = None,  # done to each file before the workers see it
        recovery: Recovery | None = None,  # without it, the first setback is the end
    ) -> None:
        self._pool = client if isinstance(client, Pool) else Pool([client])
        self._volume, self._orders, self._rewrite, self._recovery = volume, iter(orders), rewrite, recovery
        self._cleanup = recovery.cleanup if recovery else OrphanCleanup(volume)
        self._free, self.fetched, self.skipped = quota, 0, 0
        self._held: list[tuple[int, str, int]] = []  # a heap of (last step, key, size)
        self._closed = threading.Event()
        self._turn = threading.Lock()  # held by the thread whose order is next
        self._room = threading.Condition()  # guards _free, _held and the counts
        self._deleter = ThreadPoolExecutor(1, "deleter")
        for work in (self._keep_sweeping, *[self._keep_fetching] * requests):
            threading.Thread(target=self._or_fail, args=[work], name="fetcher", daemon=True).start()

    def release(self, step: int) -> None:
        """Call once every worker has read what this step needs."""
        with self._room:
            while self._held and self._held[0][0] <= step:
                _, key, size = heapq.heappop(self._held)
                self._volume.delete(key)
                self._free += size
            self._room.notify_all()

    def release_soon(self, step: int) -> None:
        """The same on another thread: freeing a large file's pages takes milliseconds, in which GPUs would idle."""
        self._deleter.submit(self._or_fail, lambda: self.release(step))

    def close(self) -> None:
        with self._room:
            self._closed.set()
            self._room.notify_all()

    def _keep_fetching(self) -> None:
        while order := self._reserve_next():
            self._fetch_or_skip(order)
            with self._room:
                self._free, self.fetched = self._free + order.in_transit, self.fetched + 1
                self._room.notify_all()

    def _keep_sweeping(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            self._cleanup.sweep(patience_seconds=math.inf)

    def _or_fail(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            with self._room:
                if not self._closed.is_set():
                    self.close()
                    self._volume.announce_failure(str(error))

    def _fetch_or_skip(self, order: StateRequest) -> None:
        if not (recovery := self._recovery):
            return self._fetch(order)
        for _ in range(1 + recovery.retries):
            try:
                return self._fetch(order)
            except RetryableError as failure:
                cause = str(failure)
            self._cleanup.sweep()  # the next try needs the room that this one's file has taken
        with self._room:
            self.skipped += 1
            if self.skipped > recovery.max_skipped:
                raise ServerFault(f"More than handoff.max_skipped ({recovery.max_skipped}) documents failed. {cause}")
        recovery.report(
            f"Skipping document {order.key}, of {len(order.input_ids):,} tokens, as every try failed. {cause}"
        )
        return self._volume.skip(order.key)

    def _fetch(self, order: StateRequest) -> None:
        with self._pool.least_loaded(len(order.input_ids)) as client, self._cleanup.awaiting_a_file():
            try:
                written = self._volume.await_file(client.request_states(order.input_ids))
                if self._rewrite:
                    self._rewrite(written, order.input_ids)
            except RetryableError as failure:
                if self._recovery:
                    self._recovery.quarantine(client, failure)
                raise
            self._volume.show(written, order.key)

    def _reserve_next(self) -> StateRequest | None:
        with self._turn, self._room:
            order = next(self._orders, None)
            while order and order.size + order.in_transit > self._free and not self._closed.is_set():
                self._room.wait()
            if order is None or self._closed.is_set():
                return None
            self._free -= order.size + order.in_transit
            heapq.heappush(self._held, (order.last_step, order.key, order.size))
            return order
