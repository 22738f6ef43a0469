"""Reads another process's log, either while it grows or to find out why the process failed."""

import re
from contextlib import suppress
from pathlib import Path

from draftline.system.known_failures import recognise

RESTART_MARK = "--- A new start ---"  # It separates one process's output from that of an earlier one in the same log.
# This is the last line of a traceback, after any logger's prefix.
_EXCEPTION = re.compile(r"(^|[\])]:? )(?P<text>[\w.]*(Error|Exception)(: .*|$))")
_HARMLESS = re.compile(r"^(\(.*?\) )?(WARNING|INFO|DEBUG) ")  # vLLM logs the tracebacks of optional imports too.
_LOGGED_ERROR = re.compile(r"^(\(.*?\) )?ERROR ")
_SECOND_HAND = re.compile(r"See (root cause|stack trace)")  # vLLM's outer processes only point to the real error.
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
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
    """Returns nothing for another user's log, which is private."""
    with suppress(FileNotFoundError, PermissionError), log.open("rb") as file:
        start = file.seek(max(0, log.stat().st_size - most_bytes))
        lines = _plain_lines(file.read())
        return lines[1:] if start and len(lines) > 1 else lines
    return []


def error_excerpt(log: Path, count: int = 8) -> str:
    """Returns the end of a log, preceded by the earlier lines that show the cause of a failure.

    vLLM's processes fail one after another, so the last lines alone often do not show the cause.
    """
    lines = tail(log, 2**20)
    if RESTART_MARK in lines:
        lines = lines[len(lines) - lines[::-1].index(RESTART_MARK) :]
    causes, last = _first_failure(lines), lines[-count:]
    if causes and any(map(_SECOND_HAND.search, last)):
        last = last[-1:]
    if (known := recognise("\n".join(lines))) and known[1] not in causes:
        causes.append(known[1])
    causes = [line for line in causes if line not in last]
    return "\n  ".join([f"From {log}:", *causes, *["..."] * bool(causes), *last]) if last else ""


def telling_line(excerpt: str) -> str:
    """Returns the exception that an excerpt shows as the cause, without a logger's prefix, or else its last line."""
    lines = [line.removeprefix("  ") for line in excerpt.strip().splitlines()]
    exceptions = filter(None, map(_EXCEPTION.search, _first_failure(lines) or lines))
    return next((match["text"] for match in exceptions), lines[-1]).strip()


def _first_failure(lines: list[str]) -> list[str]:
    """Returns the first exception that matters, and those that it has led to in the same traceback."""
    found = [
        index
        for index, line in enumerate(lines)
        if _EXCEPTION.search(line) and not _HARMLESS.match(line) and not _SECOND_HAND.search(line)
    ]
    # A process that dies logs why. A library may have printed a harmless traceback before that.
    found = [index for index in found if _LOGGED_ERROR.match(lines[index])] or found
    chain = found[:1]
    for index in found[1:]:
        if any(words in line for line in lines[chain[-1] : index] for words in _CHAINED):
            chain.append(index)
        else:
            break
    return [lines[index] for index in chain]


def _plain_lines(output: bytes) -> list[str]:
    """Splits the output into lines, removes colours, and keeps only the last state of a progress bar."""
    lines = _COLOUR.sub("", output.decode(errors="replace")).removesuffix("\n").split("\n") if output else []
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines]
