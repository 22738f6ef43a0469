"""Writes files and folders in a way that stays correct when a process dies or the power fails."""

import errno
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from draftline.errors import BadInput
from draftline.system.private import PRIVATE_FOLDER, open_private

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def atomic(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yields a new path, at which the block makes a file or a folder. That draft then replaces `path`.

    A reader never sees a part of it, even after a power cut. If the block fails, the draft is removed. Of several
    writers, the last one wins. `sync=False` is for live readings, which are worthless after a power cut.
    """
    draft = _new_draft(path)
    try:
        with writing_to(path):
            yield draft
            _publish(draft, path, sync)
    finally:
        _remove(draft)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Adds the path to the error of a full disk, because a failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL and not error.filename:
            error.filename = str(path)
        raise


def write_atomically(path: Path, text: str, sync: bool = True, private: bool = False) -> None:
    with atomic(path, sync) as draft, (open_private if private else open)(draft, "w", encoding="utf-8") as file:
        file.write(text)


def remove_drafts(path: Path) -> None:
    """Removes the drafts of `path` that killed processes have left. Nobody else may be writing it."""
    remove_drafts_in(path.parent, glob.escape(path.name))


def remove_drafts_in(folder: Path, pattern: str = "*") -> None:
    for draft in folder.glob(f".{pattern}.{'?' * 12}.draft"):
        _remove(draft)


def _new_draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}.draft")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def _publish(draft: Path, path: Path, sync: bool) -> None:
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


def make_folder(folder: Path, key: str, private: bool = False) -> None:
    """A folder that exists keeps its mode, because the user may have named one that serves other purposes too."""
    try:
        folder.mkdir(PRIVATE_FOLDER if private else 0o777, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Can't make {folder}: {error.strerror}. Choose another {key}.") from error
    if not os.access(folder, os.W_OK):
        raise BadInput(f"User {os.getuid()} can't write in {folder}. Change its owner, or choose another {key}.")
