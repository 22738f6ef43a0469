"""Reads and writes metrics.jsonl, which has one line for each optimizer step and one for each validation."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from draftline.drafter.estimate import Estimate
from draftline.system.storage import write_atomically, writing_to

OTHER_SET_PREFIX = "acceptance_length/"  # This is followed by the name of a separately scored validation set.
_TAIL_BYTES = 2**17
_LINE = TypeAdapter(dict[str, int | float | None], config=ConfigDict(strict=True, allow_inf_nan=False))


def position_keys(shares: Sequence[float]) -> dict[str, float]:
    """Returns the acceptance rate at each position under a key of its own, because a line holds only numbers."""
    return {f"accepted_at_{slot}": share for slot, share in enumerate(shares, 1)}


def length_keys(lengths: Sequence[float]) -> dict[str, float]:
    return {f"acceptance_with_{tokens}": length for tokens, length in enumerate(lengths, 1)}


def context_keys(bands: Mapping[int, Mapping[str, float | None]]) -> dict[str, float | None]:
    """Returns the values of each band of context lengths under keys of their own, such as `context/512/tokens`."""
    return {f"context/{band}/{key}": value for band in sorted(bands) for key, value in bands[band].items()}


def by_context(line: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """Reverses `context_keys`."""
    bands: dict[int, dict[str, Any]] = {}
    for key, value in line.items():
        if named := re.fullmatch(r"context/(\d+)/(.+)", key):
            bands.setdefault(int(named[1]), {})[named[2]] = value
    return bands


def estimate_in(line: Mapping[str, Any], speculative_tokens: int | None = None) -> Estimate:
    """Returns the acceptance length in a validation's line of the metrics, by default for the whole block.

    Fewer tokens vary less. Their interval is scaled from the whole block's, so it is a little too wide.
    """
    whole, low, high = line["acceptance_length"], line.get("acceptance_low"), line.get("acceptance_high")
    value = (by_length(line)[: speculative_tokens + 1] or [whole])[-1] if speculative_tokens else whole
    return Estimate(value, (low * (value / whole), high * (value / whole)) if low and high else None)


def by_other_set(line: dict[str, Any]) -> dict[str, float]:
    return {
        key.removeprefix(OTHER_SET_PREFIX): value for key, value in line.items() if key.startswith(OTHER_SET_PREFIX)
    }


def by_position(line: Mapping[str, Any]) -> list[float]:
    return [share for key, share in line.items() if key.startswith("accepted_at_")]


def by_length(line: Mapping[str, Any]) -> list[float]:
    """Returns the acceptance length with 0, 1, 2, ... speculative tokens, or nothing if the line has no scores.

    If it has only the shares by position, their sums are a close estimate.
    """
    scored = [length for key, length in line.items() if key.startswith("acceptance_with_")]
    lengths = scored or [1 + total for total in accumulate(by_position(line))]
    return [1.0, *lengths] if lengths else []


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, **values: float | None) -> None:
        with writing_to(self.path), self.path.open("a") as file:
            file.write(json.dumps(values) + "\n")

    def read(self) -> list[dict[str, Any]]:
        return list(self.lines_from(0)[0])

    def validations(self) -> dict[int, dict[str, Any]]:
        """Returns the validation lines, by step."""
        return {line["step"]: line for line in self.read() if "acceptance_length" in line}

    def tail(self) -> list[dict[str, Any]]:
        """Returns the last few hundred lines, without reading the rest of the file."""
        size = self.path.stat().st_size if self.path.exists() else 0
        return list(self.lines_from(max(0, size - _TAIL_BYTES), mid_line=size > _TAIL_BYTES)[0])

    def lines_from(self, offset: int, mid_line: bool = False) -> tuple[Iterator[dict[str, Any]], int]:
        """Returns the lines from a byte offset onwards, and the offset after them. Damaged lines are left out."""
        lines = self._complete_lines(offset)
        return filter(None, map(_parse, lines[mid_line:])), offset + sum(map(len, lines)) + len(lines)

    def warnings(self) -> list[str]:
        damaged = sum(bool(line.strip()) and not _parse(line) for line in self._complete_lines(0))
        return [f"WARNING: {self.path} has damaged lines, which are left out: {damaged:,}."] if damaged else []

    def rewind(self, step: int) -> None:
        """Removes the lines after a checkpoint's step, because those steps will be repeated. Step 0 removes all."""
        kept = [line for line in self.read() if step and line["step"] <= step]
        write_atomically(self.path, "".join(json.dumps(line) + "\n" for line in kept))

    def _complete_lines(self, offset: int) -> list[bytes]:
        """Leaves out what follows the last line break, because that line is still being written, or never will be."""
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return []


def _parse(text: bytes) -> dict[str, Any] | None:
    """Returns the line's values, or None if it is not a line that `append` could have written."""
    try:
        line = _LINE.validate_json(text)
    except ValidationError:
        return None
    return line if isinstance(line.get("step"), int) and line.get("acceptance_length", 1) else None
