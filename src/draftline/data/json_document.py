"""Streams the rows of a file that is one JSON document, so that neither its size nor its depth costs memory."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import ijson

from draftline.data.conversation import MAX_DEPTH, MAX_ROW_CHARACTERS, not_utf8, too_deep, too_large
from draftline.data.encoding import UNDECODED
from draftline.data.layout import laid_out_by_columns
from draftline.data.values import plain_name
from draftline.errors import BadInput

Event = tuple[int, str, Any]  # with the number of containers around it, not counting one that it opens or closes
PROMPT_LISTS = frozenset(("prompts", "questions", "queries"))  # an object may hold a list of strings under these
_OWN_DEPTH = 8  # how deep a row itself may be, around its tools and their arguments
_STRAY_BYTE = "\ufdd0"  # Unicode keeps this for a program's own use. The parser would stop at the byte itself.


def read_rows(text: IO[str], key: str | None) -> Iterator[Any]:
    """Yields the items of a list, or of the list under `key` in an object, or else the objects themselves."""
    events, row_depth, inside = _events(text), 0, key is None
    for depth, event, value in events:
        if key is not None and (depth, event) == (1, "map_key"):
            inside, row_depth = value == key, 2
        elif key is None and (depth, event) == (0, "start_array"):
            row_depth = 1
        elif inside and depth == row_depth and not event.startswith("end_"):
            yield _build((depth, event, value), events) if event.startswith("start_") else _scalar(value)
        elif depth == 0:
            row_depth = 0


def find_rows(text: IO[str], columns: frozenset[str], name: str) -> str | None:
    """Returns the key of the one list of rows in a file's first object, or None if that object is a row itself."""
    lists: dict[str, None] = {}
    key, in_a_list, is_a_row = "", False, False
    for depth, event, value in _events(text):
        is_index = (depth == 1 and not key) or (depth == 2 and plain_name(key) in columns)
        if event == "map_key" and is_index and value.isdigit():
            raise laid_out_by_columns().at(name)  # otherwise a large file would be refused for its size
        if (depth, event) == (1, "map_key"):
            is_a_row |= plain_name(key := value) in columns
        if (depth, event, in_a_list) == (3, "map_key", True) and {plain_name(key), plain_name(value)} <= columns:
            return key  # such as `conversations`, for rows that each have `messages`
        if depth == 1:
            in_a_list = event == "start_array"
        if (depth, event, in_a_list) == (2, "start_map", True) or (in_a_list and plain_name(key) in PROMPT_LISTS):
            lists[key] = None
        if depth == 0 and event != "start_map":
            break
    if is_a_row:
        return None
    for other in ("features", "choices"):  # the schema in an answer of the Hub's viewer, and a logged response
        lists.pop(other, None)
    if len(lists) > 1:
        raise BadInput(f"{name} holds several lists of rows: {', '.join(islice(lists, 10))}. Save one of them alone.")
    return next(iter(lists), None)


def _scalar(value: Any) -> Any:
    """A row that is a string is passed on as a line of JSON."""
    return not_utf8() if _STRAY_BYTE in str(value) else json.dumps(value)


def _build(first: Event, events: Iterator[Event]) -> Any:
    builder, fault, size = ijson.ObjectBuilder(), None, 0
    builder.event(*first[1:])
    for depth, event, value in events:
        size += len(value) if isinstance(value, str) else 1
        if not fault and (size > MAX_ROW_CHARACTERS or depth > MAX_DEPTH + _OWN_DEPTH):
            fault = too_large() if size > MAX_ROW_CHARACTERS else too_deep()
        if not fault and isinstance(value, str) and _STRAY_BYTE in value:
            fault = not_utf8()
        if not fault:
            builder.event(event, value)
        if depth == first[0]:
            break
    return fault or builder.value


def _events(text: IO[str]) -> Iterator[Event]:
    depth = 0
    for event, value in ijson.basic_parse(_Utf8(text), buf_size=2**20, use_float=True, multiple_values=True):
        depth -= event.startswith("end_")
        yield depth, event, value
        depth += event.startswith("start_")


class _Utf8:
    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return UNDECODED.sub(_STRAY_BYTE, self._text.read(size // 4)).encode()
