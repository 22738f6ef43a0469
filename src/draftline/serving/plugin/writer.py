"""Appends responses to a folder of recorded traffic, on a thread of its own, so that no request waits for the disk."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from draftline.recorded.rows import FILES, Encoder, Response

logger = logging.getLogger("vllm.draftline")

_LARGEST_FILE = 128 * 2**20  # The tokens of the open file are in memory too, at about two thirds of its size.
_FILES_IN_QUOTA = 8
_MOST_WAITING_TOKENS = 2**24
_WARNING_SECONDS = 60


class Writer:
    def __init__(self, folder: Path, quota: int, count: Callable[[str], None]) -> None:
        """`count` is told the outcome of each response."""
        self._folder, self._quota, self._count = folder, quota, count
        self._file_bytes = min(_LARGEST_FILE, quota // _FILES_IN_QUOTA)
        self._file: IO[bytes] | None = None
        self._encoder = Encoder()
        self._waiting: queue.SimpleQueue[Response | None] = queue.SimpleQueue()
        self._tokens_given = self._tokens_taken = 0  # Each is changed by only one thread.
        self._warned_at = -float("inf")
        with suppress(OSError):  # The first response reports it. Until then, `tune` finds an empty folder.
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._thread = threading.Thread(target=self._run, name="draftline-writer", daemon=True)
        self._thread.start()

    def add(self, response: Response) -> None:
        if self._tokens_given - self._tokens_taken > _MOST_WAITING_TOKENS:
            self._count("slow_disk")
        else:
            self._tokens_given += len(response.tokens)
            self._waiting.put(response)

    def close(self, seconds: float = 2) -> None:
        """Gives the responses that are waiting a moment to be written."""
        self._waiting.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        while response := self._waiting.get():
            try:
                self._count(self._write(response))
            except Exception as error:
                self._end_file()  # Later rows must not build on one that is missing.
                self._count("disk_error" if isinstance(error, OSError) else "fault")
                if time.monotonic() - self._warned_at > _WARNING_SECONDS:
                    self._warned_at = time.monotonic()
                    logger.warning("Responses are not being recorded in %s: %r", self._folder, error)
            self._tokens_taken += len(response.tokens)
        self._end_file()

    def _write(self, response: Response) -> str:
        if self._file and not Path(self._file.name).exists():  # Somebody has moved or deleted it.
            self._end_file()
        line = self._encoder.line(response)
        if self._file and self._file.tell() + len(line) > self._file_bytes:
            self._end_file()
            line = self._encoder.line(response)
        if len(line) > self._file_bytes:
            self._end_file()
            return "over_quota"
        self._file = self._file or self._begin_file()
        _append(self._file, line)
        return "recorded"

    def _begin_file(self) -> IO[bytes]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._make_room()
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        stamp = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{nanoseconds // 1000:06}Z"
        path = self._folder / FILES.replace("*", f"{stamp}-{os.urandom(4).hex()}")
        return open(path, "xb", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))

    def _end_file(self) -> None:
        with suppress(OSError):
            if self._file:
                self._file.close()
        self._file, self._encoder = None, Encoder()

    def _make_room(self) -> None:
        """Deletes the oldest files until a whole new one fits in the quota."""
        room = self._quota - self._file_bytes
        for path in sorted(self._folder.glob(FILES), reverse=True):
            with suppress(FileNotFoundError):  # Another API process has just deleted it.
                if (room := room - path.stat().st_size) < 0:
                    path.unlink()
                    logger.info("Deleted %s, to stay within DRAFTLINE_RECORD_QUOTA.", path)


def _append(file: IO[bytes], line: bytes) -> None:
    """If the disk takes only a part of the line, that part is removed again."""
    size, rest = file.tell(), memoryview(line)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        file.truncate(size)
        if not size:
            Path(file.name).unlink()
        raise
