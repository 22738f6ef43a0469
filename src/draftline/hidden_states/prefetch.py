"""Requests hidden states before the schedule needs them, as far ahead as the quota allows."""

import heapq
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from draftline.errors import RetryableError, ServerFault
from draftline.hidden_states.fetch import fetch
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.volume import StateRequest

_SWEEP_SECONDS = 2
# Long documents get fewer requests in flight, so that the last of them does not time out in the server's queue.
_TOKENS_A_REQUEST = 8192


class Prefetcher:
    """A run has one prefetcher.

    It reserves a request's bytes before it sends the request, strictly in the order of the schedule. So a later
    document never takes the space of an earlier one, and no deadlock is possible.
    """

    def __init__(
        self, pool: Pool, requests: Iterable[StateRequest], quota: int, quantize: Callable[[Path, list[int]], None]
    ) -> None:
        """Under `handoff.fp8`, `quantize` rewrites each checked file before the workers see it."""
        self.pool, self._volume, self._pending, self._quantize = pool, pool.volume, iter(requests), quantize
        self._free, self.fetched, self.skipped = quota, 0, 0
        self._tokens_in_flight = 0
        self._held: list[tuple[int, str, int]] = []  # a heap of (last step, key, size)
        self._closed = threading.Event()
        self._reservation_lock = threading.Lock()  # The thread that reserves the next request holds it.
        self._space_changed = threading.Condition()  # It guards _free, _held and the counts.
        self._deleter = ThreadPoolExecutor(1, "deleter")
        for work in (self._keep_sweeping, *[self._keep_fetching] * pool.concurrency):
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
        self.pool.close()
        with self._space_changed:
            self._closed.set()
            self._space_changed.notify_all()

    def _keep_fetching(self) -> None:
        while request := self._reserve_next():
            self._fetch_or_skip(request)
            with self._space_changed:
                self._free, self.fetched = self._free + request.in_transit, self.fetched + 1
                self._tokens_in_flight -= request.new_tokens
                self._space_changed.notify_all()

    def _keep_sweeping(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            self.pool.cleanup.sweep(patience_seconds=math.inf)

    def _run_and_report_failure(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            with self._space_changed:
                if not self._closed.is_set():
                    self.close()
                    self._volume.announce_failure(str(error))

    def _fetch_or_skip(self, request: StateRequest) -> None:
        job = self.pool.job

        def publish(path: Path) -> None:
            if job.handoff.fp8:
                self._quantize(path, request.kept_ids)
            self._volume.publish(path, request.key)

        try:
            fetch(self.pool, request.input_ids, publish, request.excerpt, request.conversation)
        except RetryableError as cause:
            with self._space_changed:
                self.skipped += 1
                if self.skipped > (limit := job.handoff.max_skipped):
                    raise ServerFault(f"More than handoff.max_skipped ({limit}) documents failed. {cause}") from None
            job.folder.report_fault(
                f"Skipping document {request.key}, of {len(request.input_ids):,} tokens, as every try failed. {cause}"
            )
            self._volume.skip(request.key)

    def _has_room(self, request: StateRequest) -> bool:
        is_busy = self._tokens_in_flight > self.pool.concurrency * _TOKENS_A_REQUEST
        return request.size + request.in_transit <= self._free and not is_busy

    def _reserve_next(self) -> StateRequest | None:
        with self._reservation_lock, self._space_changed:
            request = next(self._pending, None)
            while request and not self._has_room(request) and not self._closed.is_set():
                self._space_changed.wait()
            if request is None or self._closed.is_set():
                return None
            self._free -= request.size + request.in_transit
            self._tokens_in_flight += request.new_tokens
            heapq.heappush(self._held, (request.last_step, request.key, request.size))
            return request
