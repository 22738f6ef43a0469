"""Manages the folder that the server and the trainer share. Nothing outside it is ever opened, moved or deleted.

The server writes `cmpl-ID.safetensors`. The trainer claims each file by renaming it to `doc-KEY.safetensors`. The key
comes from the schedule, so any worker can find a document without asking the others.
"""

import fcntl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from draftline.drafter.excerpt import Excerpt
from draftline.errors import RetryableError, ServerFault
from draftline.system.locks import try_lock
from draftline.system.storage import write_atomically

_POLL_SECONDS = 0.005
_FAILURE = "draftline-failure.txt"
_LAUNCH_ID = "draftline-roll-call.txt"
# `.tmp` is safetensors' name for a file that it has not finished.
_UNCLAIMED = ("cmpl-*.safetensors", "cmpl-*.safetensors.lock", ".tmp??????")
_RUN_FILES = (*_UNCLAIMED, "doc-*.safetensors", f"*{_FAILURE}*", _LAUNCH_ID)


@dataclass(frozen=True)
class StateRequest:
    key: str
    input_ids: list[int]
    size: int  # bytes on the volume
    last_step: int  # The file is deleted once this step is done.
    in_transit: int = 0  # extra bytes that it takes until the file has been cut and quantized
    excerpt: Excerpt | None = None
    conversation: int | None = None  # set if it shares a history with other requests
    new_tokens: int = 0  # about how many the server computes for it, if it is long

    @property
    def kept_ids(self) -> list[int]:
        return [self.input_ids[at] for at in self.excerpt.positions] if self.excerpt else self.input_ids


class Volume:
    def __init__(self, folder: Path, timeout_seconds: float) -> None:
        self.folder, self.timeout_seconds = folder.resolve(), timeout_seconds

    def await_file(self, reply_path: str) -> Path:
        """Waits until the file that a reply names is complete, and returns its path."""
        written = self._await_writer(reply_path)
        if not written.is_file():
            raise RetryableError(
                f"The server named {written}, and did not write it. Is the volume full, "
                "or is it not the same folder for both services? See the server's log."
            )
        return written

    def publish(self, written: Path, key: str) -> None:
        """Gives a checked file the name under which the workers look for it."""
        written.rename(self._path(key))

    def discard(self, reply_path: str) -> None:
        self._await_writer(reply_path).unlink(missing_ok=True)

    def skip(self, key: str) -> None:
        """Tells all the workers that this document will not arrive."""
        self._path(f"{key}-skipped").touch()

    def is_skipped(self, key: str) -> bool:
        return self._path(f"{key}-skipped").exists()

    def has_arrived(self, key: str) -> bool:
        """Returns whether the document has arrived or has been skipped. Raises an error if it will never arrive."""
        if self._path(key).exists() or self.is_skipped(key):
            return True
        with suppress(FileNotFoundError):
            raise ServerFault((self.folder / _FAILURE).read_text() or f"No space left on device: {self.folder}")
        return False

    def wait_for(self, key: str) -> Path:
        """Waits for a document. It needs no time limit, because the prefetcher has one and reports its failure here."""
        while not self.has_arrived(key):
            time.sleep(_POLL_SECONDS)
        return self._path(key)

    def announce_failure(self, cause: str) -> None:
        try:
            write_atomically(self.folder / _FAILURE, cause, private=True)
        except OSError:
            (self.folder / _FAILURE).touch()  # An empty file can be created even on a full volume.

    def delete(self, key: str) -> None:
        for path in (self._path(key), self.labels(key), self._path(f"{key}-skipped")):
            path.unlink(missing_ok=True)

    def labels(self, key: str) -> Path:
        """Returns the path where the first worker that reads a document saves its labels for the later passes."""
        return self._path(f"{key}-labels")

    @property
    def launch_id_file(self) -> Path:
        """A trainer on another host reads this file to check that it sees the same folder."""
        return self.folder / _LAUNCH_ID

    def unclaimed(self) -> list[Path]:
        return [path for pattern in _UNCLAIMED for path in self.folder.glob(pattern)]

    def sweep(self, and_remove: bool = False) -> None:
        """Deletes every file that a run leaves here, complete or not. Other files are kept."""
        for pattern in _RUN_FILES:
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)
        if and_remove and self.folder.name.startswith("draftline-"):  # It is a default folder, not the user's.
            with suppress(OSError):  # The folder is removed only if it is empty.
                self.folder.rmdir()

    def _path(self, key: str) -> Path:
        return self.folder / f"doc-{key}.safetensors"

    def _await_writer(self, reply_path: str) -> Path:
        """Waits for the write to end. vLLM replies first and writes later, with an exclusive lock on FILE.lock."""
        named = Path(reply_path)
        path, lock = self.folder / named.name, self.folder / f"{named.name}.lock"
        if "\0" in reply_path or named.suffix != ".safetensors" or named.parent.resolve() != self.folder:
            raise self._bad_path_error(reply_path)
        if path.is_symlink() or lock.is_symlink():
            raise self._bad_path_error(reply_path)
        with suppress(FileNotFoundError), lock.open() as lock_file:
            if not try_lock(lock_file.fileno(), fcntl.LOCK_SH, self.timeout_seconds):
                raise RetryableError(f"The server has not finished {path} in {self.timeout_seconds:g} s.")
            lock.unlink(missing_ok=True)
        return path

    def _bad_path_error(self, reply_path: str) -> ServerFault:
        return ServerFault(
            f"The server named {reply_path}, which is not a state file in {self.folder}. "
            "Give both services the same handoff.dir, mounted at the same path."
        )


class OrphanCleanup:
    """Deletes state files that no request will claim.

    It does not use the files' times, because the server's clock may differ. A file is an orphan if it is still there
    after every request that could own it has ended.
    """

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._requests: set[object] = set()
        self._change = threading.Condition()

    @contextmanager
    def awaiting_a_file(self) -> Iterator[None]:
        """Marks a request as open. Hold it from before the request is sent until its file is claimed or deleted."""
        with self._change:
            self._requests.add(request := object())
        try:
            yield
        finally:
            with self._change:
                self._requests.remove(request)
                self._change.notify_all()

    def sweep(self, patience_seconds: float = 15) -> None:
        """Deletes the orphans.

        If a request stays open for longer than `patience_seconds`, as it does on a stalled server, the orphans are left
        for a later sweep.
        """
        candidates, deadline = self._volume.unclaimed(), time.monotonic() + patience_seconds
        with self._change:
            owners = set(self._requests)
        while candidates := [path for path in candidates if path.exists()]:
            with self._change:
                if self._change.wait_for(lambda: owners.isdisjoint(self._requests), timeout=0.05):
                    break
            if time.monotonic() > deadline:
                return
        for path in candidates:
            path.unlink(missing_ok=True)
