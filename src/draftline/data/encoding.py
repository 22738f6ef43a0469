"""Opens a data file as text, whatever its compression, encoding and line ends."""

import gzip
import io
import json
import re
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO

import chardet
import pyarrow as pa

UNDECODED = re.compile("[\ud800-\udfff]")  # what `open_text` puts in the place of a byte that it can't decode
# Spreadsheets save in these. Among all encodings, chardet takes a lone Western quote or dash for KOI8 or a DOS page.
_CODE_PAGES = [*(f"cp125{n}" for n in range(7)), "gb18030", "cp950", "cp932", "cp949", "mac-roman"]


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"\x28\xb5\x2f\xfd":
        return io.BufferedReader(pa.CompressedInputStream(pa.OSFile(bytes(path)), "zstd"))
    return gzip.open(path) if magic.startswith(b"\x1f\x8b") else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path, encoding: str) -> IO[str]:
    """A byte that can't be decoded becomes half a surrogate pair, so it costs only its own row."""
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(open_bytes(path), encoding, errors)


def find_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    stat = path.stat()
    return _utf8_or_code_page(path, stat.st_size, stat.st_mtime_ns) if encoding == "utf-8" else encoding


@cache  # a file of ASCII alone is read to its end, and a start opens each file several times
def _utf8_or_code_page(path: Path, _size: int, _changed: int) -> str:
    """A file is UTF-8 if any of its text beyond ASCII is, because chardet rules UTF-8 out at the first stray byte.

    chardet is given only that text. Among many rows of English it would read a few of Russian as Western.
    """
    with open_text(path, "utf-8") as text:
        blocks = (block for block in iter(lambda: text.read(2**20), "") if not block.isascii())
        strings = list(islice((s for block in blocks for s in re.split('["\n]', block) if not s.isascii()), 1000))
    if not strings or not all(map(UNDECODED.search, strings)):
        return "utf-8"
    sample = "\n".join(strings).encode(errors="surrogateescape")
    return chardet.detect(sample, include_encodings=_CODE_PAGES, compat_names=False)["encoding"] or "utf-8"
