"""The file that `draftline regenerate` writes, and goes on with after any kind of stop."""

import fcntl
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from draftline.data.conversation import BadRow
from draftline.errors import BadInput
from draftline.system.storage import make_folder, try_lock, write_atomically


class Output:
    """Rows go to it or to its rejects in their order, so the two files' lines say where to go on."""

    def __init__(self, rows: IO[bytes], rejects: IO[bytes], total: int) -> None:
        self._rows, self._rejects, self.total = rows, rejects, total
        self._counts: Counter[str] = Counter()
        for line in _whole_lines(rows):
            self._count(json.loads(line))
        self._counts["dropped"] = sum(1 for _ in _whole_lines(rejects))

    @classmethod
    @contextmanager
    def open(cls, path: Path, identity: dict[str, Any], total: int) -> Iterator["Output"]:
        make_folder(path.parent, "--out")
        settings = path.with_name(f".{path.name}.settings")
        if path.is_dir() or (path.exists() and path.stat().st_size and not settings.exists()):
            raise BadInput(f"{path} exists, and regenerate did not write it. Choose another --out.")
        with path.open("a+b") as rows, path.with_name(f".{path.name}.rejects").open("a+b") as rejects:
            if not try_lock(rows.fileno(), fcntl.LOCK_EX):
                raise BadInput(f"Another process is writing {path}.")
            if not path.stat().st_size:
                rejects.truncate(0)
                write_atomically(settings, json.dumps(identity))
            before = json.loads(settings.read_text())
            if changed := [key for key, value in identity.items() if before.get(key) != value]:
                raise BadInput(
                    f"{path} was begun with another value of {changed[0]}. Undo that, or choose another --out."
                )
            yield cls(rows, rejects, total)

    @property
    def done(self) -> int:
        return self._counts["written"] + self._counts["dropped"]

    def add(self, result: dict[str, Any] | BadRow, max_bad_share: float) -> None:
        if not isinstance(result, BadRow):
            _append(self._rows, result)
            self._count(result)
        elif self._counts["dropped"] + 1 > min(max_bad_share * self.total, self.total - 1):
            raise BadInput(f"{result}\nThat is more bad rows than data.max_bad_share allows. See {self._rejects.name}")
        else:
            _append(self._rejects, result.as_reject())
            self._counts["dropped"] += 1

    def _count(self, row: dict[str, Any]) -> None:
        self._counts.update(["written", *(key for key, value in row["regenerated"].items() if value)])

    def __str__(self) -> str:
        counts = self._counts
        return (
            f"{counts['written']:,} rows are in {self._rows.name}: {counts['cut_off']:,} end in an answer that was cut "
            f"off, {counts['turns_left_out']:,} end early, and {counts['original_turns']:,} keep an original tool call."
        ) + (f" {counts['dropped']:,} were dropped: see {self._rejects.name}" if counts["dropped"] else "")


def _append(file: IO[bytes], value: dict[str, Any]) -> None:
    file.write(json.dumps(value).encode() + b"\n")
    file.flush()


def _whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    """Cuts off the part of a line that a killed process left."""
    file.seek(0)
    for line in file:
        if line.endswith(b"\n"):
            yield line
        else:
            file.truncate(file.tell() - len(line))
