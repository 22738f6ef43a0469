"""How the stack's two containers know that the other lives: each holds a lock on a file in the volume.

The kernel drops a lock with its process, however that ends, so this needs no Docker socket and no one watching.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from draftline.system.storage import is_locked, make_folder

PATIENCE_SECONDS = 60  # Compose starts both containers at once


class LivenessLock:
    def __init__(self, volume: Path, service: Literal["server", "trainer"]) -> None:
        self.path = volume / f".draftline-{service}"

    @contextmanager
    def held(self) -> Iterator[None]:
        make_folder(self.path.parent, "handoff.dir")
        with self.path.open("w") as file:  # emptied before it is lit, so nobody hears an earlier start
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    @property
    def is_held(self) -> bool:
        return is_locked(self.path)

    def appears(self) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.is_held:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def say(self, text: str) -> None:
        with suppress(OSError):  # on a full volume, the other side still sees the light go out
            self.path.write_text(text + "\0")

    def said(self) -> str | None:
        text = self.path.read_text()
        return text[:-1] if text.endswith("\0") else None
