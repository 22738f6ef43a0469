"""metrics.jsonl: one line an optimizer step, and one a validation."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from draftline.system.storage import write_atomically

OTHER_SET_PREFIX = "acceptance_length/"  # The name of a validation set that is scored apart follows this.
_TAIL_BYTES = 2**17


def position_keys(shares: Sequence[float]) -> dict[str, float]:
    """Acceptance by position, for a line, which holds only numbers."""
    return {f"accepted_at_{slot}": share for slot, share in enumerate(shares, 1)}


def by_other_set(line: dict[str, Any]) -> dict[str, float]:
    return {
        key.removeprefix(OTHER_SET_PREFIX): value for key, value in line.items() if key.startswith(OTHER_SET_PREFIX)
    }


def by_position(line: dict[str, Any]) -> list[float]:
    return [share for key, share in line.items() if key.startswith("accepted_at_")]


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, **values: float | None) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(values) + "\n")

    def read(self) -> list[dict[str, Any]]:
        return list(self.lines_from(0)[0])

    def validations(self) -> dict[int, dict[str, Any]]:
        """By step."""
        return {line["step"]: line for line in self.read() if "acceptance_length" in line}

    def tail(self) -> list[dict[str, Any]]:
        """The last few hundred lines, however long the file is."""
        size = self.path.stat().st_size if self.path.exists() else 0
        return list(self.lines_from(max(0, size - _TAIL_BYTES), mid_line=size > _TAIL_BYTES)[0])

    def lines_from(self, offset: int, mid_line: bool = False) -> tuple[Iterator[dict[str, Any]], int]:
        """And the offset after them. Whole lines only: a kill may leave part of one, and a loss of power zeros."""
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                *lines, _ = file.read().partition(b"\0")[0].split(b"\n")
        except FileNotFoundError:
            lines = []
        return map(from_json, lines[mid_line:]), offset + sum(map(len, lines)) + len(lines)

    def rewind(self, step: int) -> None:
        """Forgets the steps after a checkpoint, which will be taken again. At 0, forgets everything."""
        kept = [line for line in self.read() if step and line["step"] <= step]
        write_atomically(self.path, "".join(json.dumps(line) + "\n" for line in kept))
