"""Reads the values in a row: names in any spelling, and structures that are held in strings."""

import ast
import json
import math
import re
import warnings
from functools import lru_cache
from typing import Any, TypeGuard

from draftline.data.conversation import MAX_DEPTH, BadRow, too_deep
from draftline.data.gateways import refuse_marks

CUT_SHORT = "is raw JSON that is cut short or damaged"
_PYTHON_TEXT = re.compile(r"\s*(\[\s*)*(array\(\[?)?[{\[(]\s*'")
# NumPy puts no comma between items, and wraps inner lists in `array(..., dtype=object)`. Strings are matched whole.
_NUMPY_TOKEN = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\])])(?P<gap>\s++(?=['"{\[]|array\())?"""
    r"""|\barray(?=\()|,\s*+dtype=[\w'<]+|(?P<nan>\bnan\b)"""
)


def plain_name(name: Any) -> str:
    return _in_snake_case(str(name))


@lru_cache(maxsize=4096)
def _in_snake_case(name: str) -> str:
    return re.sub(r"[- ]|(?<=[a-z])(?=[A-Z][a-z])", "_", name.strip()).lower()


def is_null(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def named(fields: dict[Any, Any]) -> dict[str, Any]:
    """Returns the fields under plain names, and without the nulls that Parquet adds."""
    return {plain_name(key): value for key, value in fields.items() if not is_null(value)}


def first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key, "") != ""), None)


def is_strings(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def unpacked(value: Any, what: str, fault: str = "is not JSON") -> Any:
    """Parses a string that holds JSON, or a list or a dict as pandas writes it. Other values pass unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        refuse_marks(value)
        if not _PYTHON_TEXT.match(value):
            raise BadRow(f"{what} {fault}", f" ({error}).") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_NUMPY_TOKEN.sub(_as_python, value.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadRow(
            f"{what} is in Python's quoting, and is damaged, cut short or holds objects",
            '. Save the table with to_json(orient="records", lines=True).',
        ) from None


def _as_python(token: re.Match[str]) -> str:
    return "None" if token["nan"] else (token["item"] or "") + "," * bool(token["gap"])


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
