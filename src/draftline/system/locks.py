"""Locks files and folders with the kernel's `flock`, which ends with its process and so is never stale.

filelock takes only exclusive locks, and only on files that it may write. Some of its releases also delete the
file, which another process may be observing. So these locks call `flock` themselves.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from draftline.errors import BadInput
from draftline.system.storage import make_folder

PROBE_SECONDS = 0.5  # Whoever takes a lock waits this long, because `is_locked` holds it for a moment.


@contextmanager
def locked_folder(folder: Path, key: str, private: bool = False) -> Iterator[None]:
    """Locks a folder against other runs, and leaves no file in it."""
    make_folder(folder, key, private)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not try_lock(descriptor, fcntl.LOCK_EX, PROBE_SECONDS):
            raise in_use(folder, key)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def locked_file(file: Path, seconds: float, refusal: BadInput) -> Iterator[None]:
    """Waits up to `seconds` for the lock, and then raises `refusal`."""
    with file.open("ab") as held:
        if not try_lock(held.fileno(), fcntl.LOCK_EX, seconds):
            raise refusal
        yield


def in_use(folder: Path, key: str) -> BadInput:
    return BadInput(f"Another run is using {folder}. Stop it, or choose another {key}.")


def is_locked(path: Path) -> bool:
    """Returns whether anybody holds an exclusive lock on a file or a folder. It is enough that it can be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return not try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, kind: int, seconds: float = 0) -> bool:
    """Tries to take a lock for up to `seconds`, and returns whether it succeeded."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
