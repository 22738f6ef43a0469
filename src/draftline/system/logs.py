"""Reading another process's log: as it grows, and for its last words."""

import re
from contextlib import suppress
from pathlib import Path

from draftline.system.known_failures import recognise

_ERROR = re.compile(r"(^|[\])] )[\w.]+Error: ")  # a traceback's last line, after any prefix of the logger's
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogFollower:
    def __init__(self, log: Path) -> None:
        self.log, self._offset = log, 0

    def new_lines(self) -> list[str]:
        """The whole lines written since the last call."""
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(self._offset)
            whole = b"".join(file.read().rpartition(b"\n")[:2])
            self._offset += len(whole)
            return _plain_lines(whole)
        return []


def tail(log: Path, most_bytes: int) -> list[str]:
    with suppress(FileNotFoundError), log.open("rb") as file:
        start = file.seek(max(0, log.stat().st_size - most_bytes))
        lines = _plain_lines(file.read())
        return lines[1:] if start and len(lines) > 1 else lines
    return []


def error_excerpt(log: Path, count: int = 8) -> str:
    """The end of a log, after the earlier lines that say why: vLLM's processes fail one after another."""
    lines = tail(log, 2**20)
    earlier, last = lines[:-count], lines[-count:]
    telling = [line for line in earlier if _ERROR.search(line)][:1]
    if (known := recognise("\n".join(earlier))) and known[1] not in telling:
        telling.append(known[1])
    return "\n  ".join([f" From {log}:", *telling, *["..."] * bool(telling), *last]) if last else ""


def _plain_lines(output: bytes) -> list[str]:
    """Without colours, and with only the last state of a progress bar."""
    lines = _COLOUR.sub("", output.decode(errors="replace")).removesuffix("\n").split("\n") if output else []
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines]
