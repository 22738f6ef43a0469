"""A file's rows, one at a time. What kind of file it is comes from its contents, and never from its name."""

import csv
import json
import zlib
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import ijson
import pyarrow as pa
from pyarrow import parquet

from draftline.data.conversation import MAX_ROW_CHARACTERS, BadRow, too_deep, too_large
from draftline.data.encoding import find_encoding, open_bytes, open_text
from draftline.data.forms import COLUMNS
from draftline.data.json_document import find_rows, read_rows
from draftline.data.messages import plain_name
from draftline.data.printable import printable
from draftline.errors import BadInput

# Where a row is, and the row: a line of JSON that is yet to be parsed, its fields, or the BadRow that it is.
Record = tuple[str, Any]

_HEAD_LINES = 20
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # Parquet, and Arrow as a file and as a stream
_NOT_DATA = {
    b"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip or zstd",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip or zstd",
    b"<!doctype html": "a web page, and not the data. Download the raw file",
}


def read_records(path: Path, columns: Collection[str] = (), contents: bool = True) -> Iterator[Record]:
    """`columns` are names that mark a row, besides the usual ones. Without `contents`, rows may come as None."""
    name = printable(str(path))
    try:
        for place, row in _records(path, COLUMNS | set(map(plain_name, columns)), contents):
            yield f"{name}, {place}", row
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise BadInput(f"Can't read the data file {path}: {cause}.") from error
    except ijson.JSONError as error:
        cause = " ".join(str(error).split()).split(" (right here)")[0][:200]
        raise BadInput(f"{path} is not JSON, or is cut short: {cause}") from error


def guessed_encoding(path: Path) -> str | None:
    """That of a text file which is not in any of Unicode's."""
    with open_bytes(path) as file:
        if file.read(8).startswith(_ARROW):
            return None
    return None if (name := find_encoding(path)).startswith("utf") else name


def _records(path: Path, known: frozenset[str], contents: bool) -> Iterator[Record]:
    with open_bytes(path) as file:
        magic = file.read(32)
    for start, what in _NOT_DATA.items():
        if magic.lower().startswith(start.lower()):
            raise BadInput(f"{path} is {what}.")
    if magic.startswith(_ARROW):
        yield from _numbered(_arrow_rows(path, magic, contents))
        return
    encoding = find_encoding(path)
    with open_text(path, encoding) as text:
        head = [line for _, line in islice(_lines(text), _HEAD_LINES)]
    with open_text(path, encoding) as text:
        if _is_json_lines(head, known):
            yield from (
                (f"line {n}", too_large() if len(line) > MAX_ROW_CHARACTERS else line) for n, line in _lines(text)
            )
        elif head[0].lstrip().startswith(("[", "{")):
            with open_text(path, encoding) as again:
                key = find_rows(again, known, str(path))
            yield from _numbered(read_rows(text, key))
        else:
            yield from _table_rows(text, head, known, path)


def _numbered(rows: Iterator[Any]) -> Iterator[Record]:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Those that aren't blank. Of one that is too long, only the start is ever held."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(2**20)
        line = line.lstrip("\ufeff").rstrip("\n\x1a")  # files that were joined have a mark each
        if line and not line.isspace():
            yield number, line


def _is_json_lines(head: list[str], known: frozenset[str]) -> bool:
    if not head:
        return True
    values = list(map(_parsed, head))
    if len(head) == 1:  # a row, or a whole file of them on one line
        if values[0] is None:
            return head[0][0] == "{" and len(head[0]) <= MAX_ROW_CHARACTERS
        lists = [its for its in values[0].values() if isinstance(its, list)] if isinstance(values[0], dict) else []
        return _is_a_row(values[0], known) and not any(_is_a_row(item, known) for its in lists for item in its[:1])
    opens = head[0].rstrip().endswith(("[", "{", ",")) and values[0] is None
    return not opens and 2 * sum(value is not None for value in values) >= len(head)


def _is_a_row(value: Any, known: frozenset[str]) -> bool:
    return isinstance(value, dict) and not known.isdisjoint(map(plain_name, value))


def _parsed(line: str) -> Any:
    try:
        value = json.loads(line)
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _table_rows(text: IO[str], head: list[str], known: frozenset[str], path: Path) -> Iterator[Record]:
    """The header is the first line that names a known column. Spreadsheets may put a title above it."""

    def names(line: str, separator: str) -> list[str]:
        return next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))

    headers = [(line, s) for line in head for s in ",\t;|" if known & set(map(plain_name, names(line, s)))]
    if not headers and any(line.startswith(("[", "{")) for line in head[1:3]):
        raise BadInput(f"{path} starts with a line that is not JSON: {head[0][:40]!r}. Remove what surrounds the data.")
    header_line = headers[0][0] if headers else head[0]
    separator = max(",\t;|", key=lambda s: ((header_line, s) in headers, len(names(header_line, s))))
    header = names(header_line, separator)
    if repeated := [name for name in header if name and list(map(plain_name, header)).count(plain_name(name)) > 1]:
        raise BadInput(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    above = next(number for number, line in _lines(text) if line == header_line)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    padded = f"{separator} " in header_line
    reader, line = csv.reader(text, delimiter=separator, skipinitialspace=padded, strict=True), above + 1
    try:
        for cells in reader:
            row: Any = {name: cell or None for name, cell in zip(header, cells, strict=False)}
            if any(cells[len(header) :]) or len(cells) < len(list(filter(None, header))):
                row = BadRow("the row's cells don't match the header's", f": {len(cells)} against {len(header)}.")
            elif cells == header:
                row = BadRow("the row repeats the header")
            if any(map(str.strip, cells)):
                yield f"line {line}", row
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{path}, line {line}: not a row of a table ({error}). A cell with a quote, a line break or the separator "
            f"must be in quotes, with its own quotes doubled, and hold at most {MAX_ROW_CHARACTERS:,} characters."
        ) from error


def _arrow_rows(path: Path, magic: bytes, contents: bool) -> Iterator[Any]:
    if magic.startswith(b"PAR1"):
        batches = parquet.ParquetFile(pa.OSFile(bytes(path)), buffer_size=2**20, pre_buffer=False).iter_batches(256)
    elif magic.startswith(b"ARROW1"):
        file = pa.ipc.open_file(pa.OSFile(bytes(path)))
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pa.ipc.open_stream(pa.OSFile(bytes(path)))
    for batch in batches:
        for start in range(0, len(batch), 256):
            part = batch.slice(start, 256)
            for row in part.to_pylist() if contents else [None] * len(part):
                try:
                    yield row and {name: _without_filler(value) for name, value in row.items()}
                except RecursionError:
                    yield too_deep()


def _without_filler(value: Any) -> Any:
    """In a table every object of a column has the keys of all, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None}
    return (
        list(map(_without_filler, value)) if isinstance(value, list) and value and isinstance(value[0], dict) else value
    )
