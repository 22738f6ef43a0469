"""Writes and locks files in ways that stay correct when a process dies."""

import errno
import fcntl
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from draftline.errors import BadInput

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def atomic(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yields a new path, at which the block makes a file or a folder. That draft then replaces `path`.

    A reader never sees a part of it, even after a power cut. If the block fails, the draft is removed. Of several
    writers, the last one wins. `sync=False` is for live readings, which are worthless after a power cut.
    """
    draft = _new_draft(path)
    try:
        yield draft
        publish(draft, path, sync)
    finally:
        _remove(draft)


def write_atomically(path: Path, text: str, sync: bool = True) -> None:
    with atomic(path, sync) as draft:
        draft.write_text(text, encoding="utf-8")


def remove_drafts(path: Path) -> None:
    """Removes the drafts of `path` that killed processes have left. Nobody else may be writing it."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 12}.draft"):
        _remove(draft)


def _new_draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}.draft")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def publish(draft: Path, path: Path, sync: bool = True) -> None:
    contents = list(draft.rglob("*")) if draft.is_dir() else []
    for file in filter(Path.is_file, contents):
        file.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask, and another user may serve the file.
    if sync:
        for written in (*contents, draft):
            flush(written)
    displaced = _rename_over(draft, path)
    if sync:
        flush(path.parent)
    for older in displaced:
        _remove(older)


def _rename_over(draft: Path, path: Path) -> list[Path]:
    """Renames the draft. A folder can't replace what is in its way, so this moves that aside, and returns where to."""
    displaced: list[Path] = []
    while True:
        try:
            draft.replace(path)
            return displaced
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
        with suppress(FileNotFoundError):  # Another writer has just moved it.
            displaced.append(path.rename(_new_draft(path)))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def full_disk_error(folder: Path) -> OSError | None:
    """Tries to write a small file, and returns the error if there is no room for it."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**16))
    except OSError as error:
        return error if error.errno in DISK_FULL else None
    return None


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
