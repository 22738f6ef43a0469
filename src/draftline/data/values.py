"""Reads the values in a row: names in any spelling, and structures that are held in strings."""

import ast
import json
import re
import warnings
from typing import Any

from draftline.data.conversation import MAX_DEPTH, BadRow, too_deep

_PYTHON_TEXT = re.compile(r"\s*(\[\s*)*(array\(\[)?[{\[(]\s*'")


def plain_name(name: Any) -> str:
    return str(name).strip().lower().replace("-", "_").replace(" ", "_")


def named(fields: dict[Any, Any]) -> dict[str, Any]:
    """Returns the fields under plain names, and without the nulls that Parquet adds."""
    return {plain_name(key): value for key, value in fields.items() if value is not None}


def first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key, "") != ""), None)


def unpacked(value: Any, what: str) -> Any:
    """Parses a string that holds JSON, or a list or a dict as pandas writes it. Other values pass unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        if not _PYTHON_TEXT.match(value):
            raise BadRow(f"{what} is not JSON", f" ({error}).") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy puts a line break and no comma between dicts. Within a string, a line break is always escaped.
            return ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", value.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadRow(
            f"{what} is in Python's quoting, and is damaged, cut short or holds arrays",
            '. Save the table with to_json(orient="records", lines=True).',
        ) from None


def a_list(value: Any, what: str) -> list[Any]:
    """One object counts as a list of one."""
    value = unpacked(value, what) or []
    if not isinstance(value, list | dict):
        raise BadRow(f"{what} must be a list")
    return [value] if isinstance(value, dict) else value


def without_nulls(value: Any, keep: bool = False, depth: int = 0) -> Any:
    """In a schema, only a default can be null. Elsewhere a null has a meaning, and `keep` only checks the depth."""
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, list):
        return [without_nulls(item, keep, depth + 1) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if keep or item is not None or key == "default"}
        return {key: without_nulls(item, keep, depth + 1) for key, item in kept.items()}
    return value
