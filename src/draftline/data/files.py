"""Yields a file's rows, one at a time. The kind of file is found from its contents."""

import csv
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson
import pyarrow as pa
from pyarrow import parquet

from draftline.data.conversation import MAX_ROW_CHARACTERS, BadRow, too_deep, too_large
from draftline.data.encoding import find_encoding, open_bytes, open_text
from draftline.data.json_document import find_rows, read_rows
from draftline.data.layout import COLUMNS
from draftline.data.traffic import recorded_rows
from draftline.data.values import plain_name
from draftline.errors import BadInput
from draftline.recorded.rows import MAGIC
from draftline.system.printable import printable

Placed = tuple[str, Any]  # a row's place in its file, and the row


class HalfWritten(NamedTuple):
    """A last line that the writer of a live log has not finished. It counts neither as a row nor as a bad row."""

    content: Any


_HEAD_LINES = 20
_SEPARATORS = ",\t;|"
_OPENS_JSON = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*(["'\[{\]]|$|[-\d.,\s]+\]?\s*$))""")
_JSON_STRING = re.compile(r'\s*"([^"\\]|\\.)*+"\s*')
_COLUMN_NAME = re.compile(r"[\w.#()/-]*( [\w.#()/-]+){0,2}")
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # Parquet, and Arrow as a file and as a stream
_NOT_DATA = {
    b"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip or zstd",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip or zstd",
    b"<!doctype html": "a web page, and not the data. Download the raw file",
}


def read_file(path: Path, columns: Collection[str], contents: bool, code_page: str | None) -> Iterator[Placed]:
    """Yields each row as a line of JSON that is yet to be parsed, as its fields, as a BadRow or as HalfWritten.

    `columns` are names that mark a row, besides the usual ones. Without `contents`, rows may come as None.
    """
    mapped = {plain_name(part) for column in columns for part in (column, re.split(r"[.\[]", column)[0])}
    with _reading(path):
        yield from _rows(path, COLUMNS | mapped, contents, code_page)


def guess_code_page(path: Path) -> str | None:
    """Returns the encoding of a text file, if that is not one of Unicode's."""
    with _reading(path), open_bytes(path) as file:
        is_unicode = file.read(8).startswith(_ARROW) or find_encoding(path).startswith("utf")
        return None if is_unicode else find_encoding(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(printable(str(error))) from error
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise BadInput(printable(f"Can't read the data file {path}: {cause}.")) from error
    except ijson.JSONError as error:
        cause = " ".join(str(error).split()).split(" (right here)")[0][:200]
        raise BadInput(printable(f"{path} is not JSON, or is cut short: {cause}")) from error


def _rows(path: Path, known: frozenset[str], contents: bool, code_page: str | None) -> Iterator[Placed]:
    with open_bytes(path) as file:
        magic = file.read(32)
    for start, what in _NOT_DATA.items():
        if magic.lower().startswith(start.lower()):
            raise BadInput(f"{path} is {what}.")
    if magic.startswith(MAGIC):
        yield from recorded_rows(path, contents)
        return
    if magic.startswith(_ARROW):
        yield from _numbered(_arrow_rows(path, magic, contents))
        return
    encoding = code_page if code_page and guess_code_page(path) else find_encoding(path)
    with open_text(path, encoding) as text:
        head = [line for _, line, _ in islice(_lines(text), _HEAD_LINES)]
    with open_text(path, encoding) as text:
        if _is_json_lines(head, known):
            yield from _json_lines(text)
        elif _OPENS_JSON.match(head[0]):
            with open_text(path, encoding) as again:
                key = find_rows(again, known, str(path))
            yield from _numbered(read_rows(text, key))
        elif header := _find_header(head, known, path):
            yield from _table_rows(text, *header, path)
        elif 2 * sum(bool(_JSON_STRING.fullmatch(line)) for line in head) > len(head):
            yield from _json_lines(text)
        elif _endings(path) <= {".gz", ".zst"} or ".txt" in _endings(path):
            yield from _line_rows(text, lambda line, _: {"prompt": line.strip()})
        else:
            raise BadInput(f"{path} is not JSON or a table. If it has one prompt on each line, end its name with .txt.")


def _endings(path: Path) -> set[str]:
    return set(map(str.lower, path.suffixes))


def _line_rows(text: IO[str], as_row: Callable[[str, bool], Any]) -> Iterator[Placed]:
    for number, line, has_end in _lines(text):
        yield f"line {number}", too_large() if len(line) > MAX_ROW_CHARACTERS else as_row(line, has_end)


def _json_lines(text: IO[str]) -> Iterator[Placed]:
    return _line_rows(text, lambda line, has_end: line if has_end or not _is_unfinished(line) else HalfWritten(line))


def _is_unfinished(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError) as error:
        return isinstance(error, ValueError) and line.lstrip().startswith(("{", "[", '"'))
    return False


def _numbered(rows: Iterator[Any]) -> Iterator[Placed]:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _lines(text: IO[str]) -> Iterator[tuple[int, str, bool]]:
    """Yields each line that is not blank, with its number and whether it has a line end.

    Only the start of a line that is too long is ever held in memory.
    """
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(2**20)
        line = line.lstrip("\ufeff").rstrip("\n\x1a")  # files that were joined have a mark each
        if line and not line.isspace():
            yield number, line, bool(rest)
            if not rest:  # Whatever has been written since is the rest of this line.
                return


def _is_json_lines(head: list[str], known: frozenset[str]) -> bool:
    if not head:
        return True
    values = list(map(_parsed, head))
    if len(head) == 1:  # a row, or a whole file of them on one line
        if values[0] is None:
            return head[0][0] == "{" and bool(_OPENS_JSON.match(head[0])) and len(head[0]) <= MAX_ROW_CHARACTERS
        lists = [v for v in values[0].values() if isinstance(v, list)] if isinstance(values[0], dict) else []
        return _is_a_row(values[0], known) and not any(_is_a_row(item, known) for rows in lists for item in rows[:1])
    opens = head[0].rstrip().endswith(("[", "{", ",")) and values[0] is None
    return not opens and 2 * sum(value is not None for value in values) >= len(head)


def _is_a_row(value: Any, known: frozenset[str]) -> bool:
    return isinstance(value, dict) and _count_known(value, known) > 0


def _count_known(names: Iterable[Any], known: frozenset[str]) -> int:
    """pandas gives nested fields dotted names, such as `request.messages`."""
    return sum(name in known or name.rpartition(".")[2] in known for name in map(plain_name, names))


def _parsed(line: str) -> Any:
    try:
        value = json.loads(line)
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))


def _find_header(head: list[str], known: frozenset[str], path: Path) -> tuple[str, str] | None:
    """Returns a table's header and separator, or None for lines of plain text.

    The header is the first line that names a known column, as a spreadsheet may put a title above it. Prose has
    commas and such words too, so the file's name decides where the contents leave a doubt.
    """
    is_text = ".txt" in _endings(path)
    for line in head:
        found = [s for s in _SEPARATORS if _count_known(_cells(line, s), known)]
        cells = max((_cells(line, s) for s in found), key=len, default=[])
        if found and (not is_text or "\t" in line or (_is_names(cells) and (len(cells) > 1 or line == head[0]))):
            return line, max(found, key=lambda s: len(_cells(line, s)))
    if any(line.startswith(("[", "{")) and _OPENS_JSON.match(line) for line in head[1:3]) and (
        not is_text or sum(_parsed(line) is not None for line in head) > len(head) / 2
    ):
        raise BadInput(f"{path} starts with a line that is not JSON: {head[0][:40]!r}. Remove what surrounds the data.")
    if any("\0" in line for line in head):
        raise BadInput(f"{path} is not text, Parquet or Arrow.")
    separator = max(_SEPARATORS, key=lambda s: len(_cells(head[0], s)))
    names = _cells(head[0], separator)
    is_even = len(names) > 1 and all(len(_cells(line, separator)) == len(names) for line in head)
    if is_text:
        is_table = is_even and len(head) > 1 and (separator == "\t" or not any(" " in name for name in names))
    else:
        is_table = _is_names(names) or bool({".csv", ".tsv"} & _endings(path))
    return (head[0], separator) if is_table else None


def _is_names(cells: list[str]) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell.strip()) and not cell.endswith(".") for cell in cells)


def _table_rows(text: IO[str], header_line: str, separator: str, path: Path) -> Iterator[Placed]:
    header = _cells(header_line, separator)
    if repeated := [name for name in header if name and list(map(plain_name, header)).count(plain_name(name)) > 1]:
        raise BadInput(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    above = next((number for number, line, _ in _lines(text) if line == header_line), 0)  # It may have been truncated.
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    padded = f"{separator} " in header_line
    last, line = "\n", above + 1
    lines = (last := one for one in takewhile(lambda _: last.endswith("\n"), text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    try:
        for cells in reader:
            row: Any = {name: cell or None for name, cell in zip(header, cells, strict=False)}
            is_short = len(cells) < len(list(filter(None, header)))
            if is_short or any(cells[len(header) :]):
                row = BadRow("the row's cells don't match the header's", f": {len(cells)} against {len(header)}.")
                row = HalfWritten(row) if is_short and not last.endswith("\n") else row
            elif cells == header:
                row = BadRow("the row repeats the header")
            if any(map(str.strip, cells)):
                yield f"line {line}", row
            line = above + reader.line_num + 1
    except csv.Error as error:
        # A quote that stays open over several lines is more likely a stray one, which has swallowed the rows after it.
        if not last.endswith("\n") and line == above + reader.line_num and last.count('"') % 2:
            yield f"line {line}", HalfWritten(BadRow("a quote is not closed"))
            return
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
