"""Deletes the files of requests that nobody awaits: those of a crashed server, or that it answered too late."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from draftline.handoff.volume import Volume


class Janitor:
    """It reads no clock, as the server's may differ. An orphan outlasts every request that could own it."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._requests: set[object] = set()
        self._change = threading.Condition()

    @contextmanager
    def awaiting_a_file(self) -> Iterator[None]:
        """From before a request is sent until its file has been claimed or deleted."""
        with self._change:
            self._requests.add(request := object())
        try:
            yield
        finally:
            with self._change:
                self._requests.remove(request)
                self._change.notify_all()

    def sweep(self, patience_seconds: float = 15) -> None:
        """Leaves it to a later sweep if a request outlasts that time, as one to a stalled server does."""
        suspects, deadline = self._volume.unclaimed(), time.monotonic() + patience_seconds
        with self._change:
            owners = set(self._requests)
        while suspects := [path for path in suspects if path.exists()]:
            with self._change:
                if self._change.wait_for(lambda: owners.isdisjoint(self._requests), timeout=0.05):
                    break
            if time.monotonic() > deadline:
                return
        for path in suspects:
            path.unlink(missing_ok=True)
