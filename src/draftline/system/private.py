"""Keeps users' text, tokens and states readable only by their owner, whatever the umask.

The umask itself is left alone. It belongs to the caller of the Python API, and the model cache, the compilers' caches
and the drafters must follow it. Hidden states need no call here, because safetensors gives its files the mode 0600.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600


def open_private(path: Path, mode: str, **options: Any) -> IO[Any]:
    """Works like `open`. A new file is private from its first moment, and one that exists is made private first."""
    if path.is_file():
        make_private(path.resolve())
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, _PRIVATE_FILE), **options)


def make_private(*paths: Path) -> None:
    """Closes these files, and these folders with all that is in them, to other users. It follows no link inside them.

    This is for what a library or an earlier release has written. Never give it a folder that the user has named.
    """
    for path in paths:
        inside = [entry for entry in path.rglob("*") if not entry.is_symlink()] if path.is_dir() else []
        for entry in (path, *inside):
            with suppress(OSError):  # It may be missing or another user's, or its file system may keep no modes.
                if (mode := entry.stat().st_mode) & (stat.S_IRWXG | stat.S_IRWXO):
                    entry.chmod(mode & stat.S_IRWXU)
