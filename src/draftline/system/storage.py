"""Writes and locks files in ways that stay correct when a process dies."""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from draftline.errors import BadInput

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def write_atomically(path: Path, text: str) -> None:
    """Writes a file so that a reader sees either the old text or the new text, and never a part of it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def full_disk_error(folder: Path) -> OSError | None:
    """Tries to write a small file, and returns the error if there is no room for it."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**16))
    except OSError as error:
        return error if error.errno in DISK_FULL else None
    return None


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, final: Path) -> None:
    """Flushes a finished folder to disk, and only then renames it to `final`, replacing any older folder there."""
    for file in draft.iterdir():  # safetensors ignores the umask, and another user may have to serve the drafter.
        file.chmod(draft.stat().st_mode & 0o666)
    for path in (*draft.iterdir(), draft):
        flush(path)
    previous = final.with_name(f".{final.name}.previous")
    if final.exists():
        shutil.rmtree(previous, ignore_errors=True)
        final.rename(previous)
    draft.rename(final)
    flush(final.parent)
    shutil.rmtree(previous, ignore_errors=True)


def make_folder(folder: Path, key: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Can't make {folder}: {error.strerror}. Choose another {key}.") from error
    if not os.access(folder, os.W_OK):
        raise BadInput(f"User {os.getuid()} can't write in {folder}. Change its owner, or choose another {key}.")


@contextmanager
def locked_folder(folder: Path, key: str, through: str | None = None) -> Iterator[None]:
    """Locks a folder against other runs. The kernel releases the lock when the process ends, so it is never stale.

    The lock is taken on the folder itself, or on the file in it that `through` names.
    """
    make_folder(folder, key)
    descriptor = os.open(folder / through, os.O_RDWR | os.O_CREAT, 0o666) if through else os.open(folder, os.O_RDONLY)
    try:
        if not try_lock(descriptor, fcntl.LOCK_EX, seconds=0.5):  # `is_locked` holds the lock for a moment.
            raise in_use(folder, key)
        yield
    finally:
        os.close(descriptor)


def in_use(folder: Path, key: str) -> BadInput:
    return BadInput(f"Another run is using {folder}. Stop it, or choose another {key}.")


def is_locked(path: Path, shared_too: bool = False) -> bool:
    try:
        descriptor = os.open(path, os.O_RDWR if shared_too else os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return not try_lock(descriptor, fcntl.LOCK_EX if shared_too else fcntl.LOCK_SH)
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
