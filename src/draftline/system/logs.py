"""Reads another process's log, either while it grows or to find out why the process failed."""

import re
from contextlib import suppress
from pathlib import Path

from draftline.system.known_failures import recognise

_ERROR = re.compile(r"(^|[\])] )[\w.]+Error: ")  # the last line of a traceback, after any logger prefix
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogFollower:
    def __init__(self, log: Path) -> None:
        self.log, self._offset = log, 0

    def new_lines(self) -> list[str]:
        """Returns the complete lines that were written since the last call."""
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(self._offset)
            complete = b"".join(file.read().rpartition(b"\n")[:2])
            self._offset += len(complete)
            return _plain_lines(complete)
        return []


def tail(log: Path, most_bytes: int) -> list[str]:
    with suppress(FileNotFoundError), log.open("rb") as file:
        start = file.seek(max(0, log.stat().st_size - most_bytes))
        lines = _plain_lines(file.read())
        return lines[1:] if start and len(lines) > 1 else lines
    return []


def error_excerpt(log: Path, count: int = 8) -> str:
    """Returns the end of a log, preceded by the earlier lines that show the cause of a failure.

    vLLM's processes fail one after another, so the last lines alone often do not show the cause.
    """
    lines = tail(log, 2**20)
    earlier, last = lines[:-count], lines[-count:]
    causes = [line for line in earlier if _ERROR.search(line)][:1]
    if (known := recognise("\n".join(earlier))) and known[1] not in causes:
        causes.append(known[1])
    if causes:
        causes.append("...")
    return "\n  ".join([f" From {log}:", *causes, *last]) if last else ""


def _plain_lines(output: bytes) -> list[str]:
    """Splits the output into lines, removes colours, and keeps only the last state of a progress bar."""
    lines = _COLOUR.sub("", output.decode(errors="replace")).removesuffix("\n").split("\n") if output else []
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines]
