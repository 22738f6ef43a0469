"""Lets each of the stack's two containers check that the other is alive.

Each container holds a lock on a file in the shared volume. The kernel releases a lock when its process ends, for any
reason, so this needs neither a Docker socket nor a monitoring process.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock

from draftline.system.locks import is_locked
from draftline.system.private import open_private
from draftline.system.storage import make_folder

PATIENCE_SECONDS = 60  # Compose starts both containers at the same time, so neither has to wait long.


class LivenessLock:
    def __init__(self, volume: Path, service: Literal["server", "trainer"]) -> None:
        self.path = volume / f".draftline-{service}"

    @contextmanager
    def held(self) -> Iterator[None]:
        make_folder(self.path.parent, "handoff.dir", private=True)
        open_private(self.path, "w").close()  # This comes first, so that nobody reads a message from an earlier start.
        with FileLock(self.path, preserve_lock_file=True):
            yield

    @property
    def is_held(self) -> bool:
        return is_locked(self.path)

    def wait_until_held(self) -> bool:
        """Waits for the service to take its lock, and returns whether it did so in time."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.is_held:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def write_message(self, text: str) -> None:
        """Leaves a message for the other container, with a zero byte at its end. An empty one needs no free space."""
        with open_private(self.path, "w") as file:
            file.write(text and text + "\0")

    def read_message(self) -> str | None:
        """Returns the service's message, or None if it has not written a complete one."""
        text = self.path.read_text()
        return text[:-1] if text.endswith("\0") else None
