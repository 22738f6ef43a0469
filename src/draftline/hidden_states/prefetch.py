"""Requests hidden states before the schedule needs them, as far ahead as the quota allows."""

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
    last_step: int  # The file is deleted once this step is done.
    in_transit: int = 0  # extra bytes that it takes until the file has been rewritten


class Prefetcher:
    """A run has one prefetcher.

    It reserves a request's bytes before it sends the request, strictly in the order of the schedule. So a later
    document never takes the space of an earlier one, and no deadlock is possible.
    """

    def __init__(
        self,
        client: Pool | StateClient,
        volume: Volume,
        state_requests: Iterable[StateRequest],
        quota: int,
        requests: int,  # how many are in flight at once
        rewrite: Callable[[Path, list[int]], None] | None = None,  # It runs on each file before workers see it.
        recovery: Recovery | None = None,  # Without it, the first failed request ends the run.
    ) -> None:
        self._pool = client if isinstance(client, Pool) else Pool([client])
        self._volume, self._pending, self._rewrite, self._recovery = volume, iter(state_requests), rewrite, recovery
        self._cleanup = recovery.cleanup if recovery else OrphanCleanup(volume)
        self._free, self.fetched, self.skipped = quota, 0, 0
        self._held: list[tuple[int, str, int]] = []  # a heap of (last step, key, size)
        self._closed = threading.Event()
        self._reservation_lock = threading.Lock()  # The thread that reserves the next request holds it.
        self._space_changed = threading.Condition()  # It guards _free, _held and the counts.
        self._deleter = ThreadPoolExecutor(1, "deleter")
        for work in (self._keep_sweeping, *[self._keep_fetching] * requests):
            threading.Thread(target=self._run_and_report_failure, args=[work], name="fetcher", daemon=True).start()

    def release(self, step: int) -> None:
        """Deletes the files that no later step needs. Call it once every worker has read this step's files."""
        with self._space_changed:
            while self._held and self._held[0][0] <= step:
                _, key, size = heapq.heappop(self._held)
                self._volume.delete(key)
                self._free += size
            self._space_changed.notify_all()

    def release_soon(self, step: int) -> None:
        """Calls `release` on another thread.

        Freeing a large file's pages takes milliseconds, and the GPUs would be idle during that time.
        """
        self._deleter.submit(self._run_and_report_failure, lambda: self.release(step))

    def close(self) -> None:
        with self._space_changed:
            self._closed.set()
            self._space_changed.notify_all()

    def _keep_fetching(self) -> None:
        while request := self._reserve_next():
            self._fetch_or_skip(request)
            with self._space_changed:
                self._free, self.fetched = self._free + request.in_transit, self.fetched + 1
                self._space_changed.notify_all()

    def _keep_sweeping(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            self._cleanup.sweep(patience_seconds=math.inf)

    def _run_and_report_failure(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            with self._space_changed:
                if not self._closed.is_set():
                    self.close()
                    self._volume.announce_failure(str(error))

    def _fetch_or_skip(self, request: StateRequest) -> None:
        if not (recovery := self._recovery):
            return self._fetch(request)
        for _ in range(1 + recovery.retries):
            try:
                return self._fetch(request)
            except RetryableError as failure:
                cause = str(failure)
            self._cleanup.sweep()  # The next try needs the space that this try's file has taken.
        with self._space_changed:
            self.skipped += 1
            if self.skipped > recovery.max_skipped:
                raise ServerFault(f"More than handoff.max_skipped ({recovery.max_skipped}) documents failed. {cause}")
        recovery.report(
            f"Skipping document {request.key}, of {len(request.input_ids):,} tokens, as every try failed. {cause}"
        )
        return self._volume.skip(request.key)

    def _fetch(self, request: StateRequest) -> None:
        with self._pool.least_loaded(len(request.input_ids)) as client, self._cleanup.awaiting_a_file():
            try:
                written = self._volume.await_file(client.request_states(request.input_ids))
                if self._rewrite:
                    self._rewrite(written, request.input_ids)
            except RetryableError as failure:
                if self._recovery:
                    self._recovery.quarantine(client, failure)
                raise
            self._volume.publish(written, request.key)

    def _reserve_next(self) -> StateRequest | None:
        with self._reservation_lock, self._space_changed:
            request = next(self._pending, None)
            while request and request.size + request.in_transit > self._free and not self._closed.is_set():
                self._space_changed.wait()
            if request is None or self._closed.is_set():
                return None
            self._free -= request.size + request.in_transit
            heapq.heappush(self._held, (request.last_step, request.key, request.size))
            return request
