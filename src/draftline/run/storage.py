"""Writing and locking that hold up when a process dies."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from draftline.errors import BadInput


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def publish(draft: Path, final: Path) -> None:
    """Flushes a finished folder to disk, and only then gives it its name, in place of any older one."""
    for path in (*draft.iterdir(), draft):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    previous = final.with_name(f".{final.name}.previous")
    if final.exists():
        shutil.rmtree(previous, ignore_errors=True)
        final.rename(previous)
    draft.rename(final)
    shutil.rmtree(previous, ignore_errors=True)


def make_folder(folder: Path, key: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Can't make {folder}: {error.strerror}. Choose another {key}.") from error


@contextmanager
def owning(folder: Path, key: str) -> Iterator[None]:
    """Keeps other runs out of a folder. The kernel drops the lock with the process, so it is never stale."""
    make_folder(folder, key)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"Another run is using {folder}. Stop it, or choose another {key}.") from None
        yield
    finally:
        os.close(descriptor)
