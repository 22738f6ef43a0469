"""Opens a data file as text, whatever its compression, encoding and line ends."""

import gzip
import io
import json
import re
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO

import charset_normalizer
import pyarrow as pa

UNDECODED = re.compile("[\ud800-\udfff]")  # what `open_text` puts in the place of a byte that it can't decode
_CODE_PAGES = [*(f"cp125{n}" for n in "2013456"), "gb18030", "cp950", "cp932", "cp949"]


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
    """Returns one of Unicode's encodings, unless the file has text beyond ASCII and none of that is UTF-8."""
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    stat = path.stat()
    return encoding if encoding != "utf-8" else _code_page(path, stat.st_size, stat.st_mtime_ns) or encoding


@cache  # a file of ASCII alone is read to its end, and a start opens each file several times
def _code_page(path: Path, _size: int, _changed: int) -> str | None:
    """Returns the Windows code page in which a spreadsheet saved the file, or None for UTF-8."""
    with open_text(path, "utf-8") as text:
        blocks = (block for block in iter(lambda: text.read(2**20), "") if not block.isascii())
        strings = list(islice((s for block in blocks for s in re.split('["\n]', block) if not s.isascii()), 1000))
    if not strings or not all(map(UNDECODED.search, strings)):
        return None
    sample = "\n".join(strings).encode(errors="surrogateescape")
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if sum(map(len, runs)) < 1.5 * len(runs):  # the library takes lone accents and quotes for Cyrillic or Korean
        return "cp1252"
    guess = charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES).best()
    return guess.encoding if guess else None
