"""Gives a row's values by their dotted paths, and records which of them were used."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from draftline.data.conversation import BadRow
from draftline.data.logs import is_structure
from draftline.data.values import is_null, plain_name, unpacked

_MAX_NESTING = 5
_MOST_NAMED = 20
# Logs often hold the bodies of a request and of its response as strings.
_ENVELOPE = re.compile(r"request|body|payload|param|kwargs|json|^req$|^resp?$|^result$|^raw")


class Columns:
    def __init__(self, row: dict[Any, Any], mapping: Mapping[str, str]) -> None:
        """`mapping` gives, for one of our names, the row's own path."""
        self.row = row
        self.values: dict[str, Any] = {}  # by plain path, outer ones first, and without nulls
        self._spelling: dict[str, str] = {}
        self._used: dict[str, None] = {}
        level = [("", row)]
        for _ in range(_MAX_NESTING):
            pairs = [(f"{prefix}{key}", value) for prefix, fields in level for key, value in fields.items()]
            level = [(f"{name}.", inner) for name, value in pairs if isinstance(inner := self._add(name, value), dict)]
        self.mapped = {ours: self._resolve(theirs) for ours, theirs in mapping.items()}

    def find(self, names: Iterable[str], scopes: Iterable[str] = ("",)) -> str | None:
        """Returns the path of the first of these names that has a value. Each scope is a path with its final dot."""
        paths = (scope + name for scope in scopes for name in names)
        return next((path for path in paths if self.values.get(path, "") != ""), None)

    def take(self, path: str | None) -> Any:
        """Returns a value, and records that it was used."""
        if path is None or self.values.get(path, "") == "":
            return None
        self._used[path] = None
        return self.values[path]

    def is_used(self, path: str) -> bool:
        """Says whether the value, a part of it or an object around it was used."""
        return any(f"{path}.".startswith(f"{used}.") or used.startswith(f"{path}.") for used in self._used)

    def used(self) -> tuple[str, ...]:
        return tuple(self._spelling[path] for path in self._used)

    def unused(self) -> tuple[str, ...]:
        """Names the columns with text that was not used, the longest first."""
        lengths = {
            path: len(value if isinstance(value, str) else str(value))
            for path, value in self.values.items()
            if path and _has_text(value) and not self.is_used(path)
        }
        return tuple(self._spelling[path] for path in sorted(lengths, key=lambda path: -lengths[path])[:_MOST_NAMED])

    def names(self) -> list[str]:
        return sorted(str(name)[:40] for name in self.row)[:_MOST_NAMED]

    def _add(self, name: str, value: Any) -> Any:
        path = plain_name(name)
        if isinstance(value, str) and self._may_be_a_body(path.removesuffix(".value").rpartition(".")[2], value):
            with suppress(BadRow):
                value = unpacked(value, name)
        if not is_null(value):
            self.values[path], self._spelling[path] = value, name.strip()[:80]
        return value

    def _may_be_a_body(self, name: str, text: str) -> bool:
        """An `input` beside an instruction is its context, even if it looks like a request."""
        if name in ("input", "inputs") and is_structure(text):
            return not {"instruction", "prompt", "question"} & set(map(plain_name, self.row))
        return bool(_ENVELOPE.search(name)) and text.lstrip().startswith("{")

    def _resolve(self, name: str) -> str:
        """Follows a path such as `response.choices.0.text` or `response.choices[0].text`."""
        path = plain_name(name)
        if path in self.values or path in map(plain_name, self.row):
            return path
        steps = re.sub(r"\[(-?\d+)\]", r".\1", name).split(".")
        path = plain_name(".".join(steps))
        start = next((n for n in range(len(steps), 0, -1) if plain_name(".".join(steps[:n])) in self.values), 0)
        value = self.values[plain_name(".".join(steps[:start]))] if start else self.row
        try:
            for step in steps[start:]:
                value = unpacked(value, name)
                if isinstance(value, dict):
                    value = {plain_name(key): item for key, item in value.items()}[plain_name(step)]
                else:
                    value = None if value is None else value[int(step)]
        except (BadRow, LookupError, TypeError, ValueError):
            raise BadRow(f"there is no column {name!r}", f", only {self.names()}.") from None
        if value is not None:
            self.values[path], self._spelling[path] = value, name
        return path


def _has_text(value: Any) -> bool:
    """An object's own fields are judged one by one, under their paths."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], str | dict | list)
    return isinstance(value, str) and bool(value.strip())
