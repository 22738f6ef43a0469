"""A snapshot is a private copy of the rows that were chosen from some sources.

A live log grows, and is truncated or rotated, at any time. So a command reads its sources once, into a snapshot, and
everything else reads from there. Each line of the copy has a row's file and place, a tab, and the row, both as JSON.
"""

import hashlib
import io
import json
import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import compress, islice
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from draftline.config.schema import Source
from draftline.data.conversation import BadRow
from draftline.data.files import HalfWritten
from draftline.data.mixing import choose_rows
from draftline.data.sources import Located, Record, locate
from draftline.data.traffic import recorded_target
from draftline.errors import BadInput
from draftline.system.printable import printable
from draftline.system.private import open_private
from draftline.system.storage import atomic, make_folder, write_atomically, writing_to

Item = TypeVar("Item")

_ATTEMPTS = 3
_BAD_ROW, _OPAQUE = "\0bad row", "\0opaque"  # These keys mark the values that JSON has no form for.


@dataclass(frozen=True)
class Stamp:
    """Describes a file as it was when it was read."""

    path: str
    size: int
    modified: int
    digest: str

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            stat = path.stat()
            return cls(str(path), stat.st_size, stat.st_mtime_ns, _digest(path, stat.st_size))
        except OSError as error:
            raise BadInput(printable(f"Can't read the data file {path}: {error.strerror}.")) from error

    @property
    def is_untouched(self) -> bool:
        try:
            stat = Path(self.path).stat()
        except OSError:
            return False
        return (stat.st_size, stat.st_mtime_ns) == (self.size, self.modified)

    def is_in(self, path: Path, may_have_grown: bool = False) -> bool:
        """Returns whether that file has these bytes."""
        if str(path) == self.path and self.is_untouched:
            return True
        try:
            return (may_have_grown or path.stat().st_size == self.size) and _digest(path, self.size) == self.digest
        except OSError:
            return False


@dataclass(frozen=True)
class SourceRows:
    source: Source
    files: list[Stamp]
    code_pages: list[str]  # the encoding of each file that is not in one of Unicode's
    rows: int
    taken: int
    half_written: int = 0  # the last lines that were chosen and left out
    regenerate: bool = False  # whether the target writes their responses
    link: str | None = None  # the symbolic link by which the config names the source. Rotation may point it elsewhere.
    recorded: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the target of each file of recorded traffic


class _Copy:
    """Holds the file of rows open for as long as a snapshot uses it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        weakref.finalize(self, _discard, file)

    def reader(self) -> io.BufferedReader:
        self.file.flush()
        return io.BufferedReader(_FromTheStart(self), 2**20)

    def digest(self) -> str:
        return hashlib.file_digest(self.reader(), "sha256").hexdigest()


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing the file tries the failed write again.
        file.close()


class _FromTheStart(io.RawIOBase):
    """Has a position of its own, so that several readers can share a file that has no name."""

    def __init__(self, copy: _Copy) -> None:
        self._copy, self._position = copy, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._copy.file.fileno(), [buffer], self._position)
        self._position += count
        return count


@dataclass(frozen=True)
class Snapshot:
    sources: list[SourceRows]
    limit: int | None
    seed: int
    digest: str  # of the copy. It does not depend on the files' names.
    size: int
    gaps: list[int]  # where the half-written lines were, among the chosen rows
    # For the replay of earlier runs, this has the digest of each snapshot that it was drawn from, with its folder.
    drawn_from: dict[str, str] | None
    is_of_digests: bool = False  # whether the rows are from exactly the bytes that the files' digests describe
    copy: _Copy | None = field(default=None, compare=False)  # None until a stored snapshot is opened

    def __len__(self) -> int:
        return sum(rows.taken for rows in self.sources)

    @property
    def regenerates(self) -> bool:
        return any(rows.regenerate for rows in self.sources)

    @property
    def is_recorded(self) -> bool:
        """Whether all of it is recorded traffic, which has nothing to regenerate."""
        return all(len(rows.recorded) == len(rows.files) for rows in self.sources)

    def with_sources(self, **values: Any) -> Self:
        return replace(self, sources=[replace(rows, **values) for rows in self.sources])

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Yields each row's line with the index of its source."""
        assert self.copy
        return zip(self.source_indexes(), self.copy.reader(), strict=True)

    def source_indexes(self) -> Iterator[int]:
        return (index for index, rows in enumerate(self.sources) for _ in range(rows.taken))

    def record(self, index: int, line: bytes) -> Record:
        where, _, content = line.partition(b"\t")
        (file, place), rows = json.loads(where), self.sources[index]
        origin = f"{printable(rows.files[file].path)}, {place}"
        return Record(origin, _DECODER.decode(content.decode()), rows.source.columns)

    def records(self) -> Iterator[Record]:
        return (self.record(index, line) for index, line in self.lines())

    def batches(self, items: Iterator[Item], size: int) -> Iterator[list[Item]]:
        """Takes an item for each row. A half-written line keeps its place, so the batches after it stay the same."""
        gaps = Counter(gap // size for gap in self.gaps)
        for number, _ in enumerate(range(0, len(self) + len(self.gaps), size)):
            if batch := list(islice(items, size - gaps[number])):
                yield batch
        next(items, None)  # This lets a generator release what it holds.

    def store(self, folder: Path) -> None:
        assert self.copy
        with atomic(folder / f"{self.digest}.rows") as draft, open_private(draft, "wb") as file:
            shutil.copyfileobj(self.copy.reader(), file)

    def opened(self, folder: Path) -> Self | None:
        """Returns this snapshot with the rows that the folder has for it, or None if they are damaged or missing."""
        try:
            copy = _Copy((folder / f"{self.digest}.rows").open("rb"))
        except OSError:
            return None
        return replace(self, copy=copy) if copy.digest() == self.digest else None


def take(
    sources: Sequence[Source], limit: int | None, seed: int, cache_dir: Path | None = None, code_page: str | None = None
) -> Snapshot:
    """Copies the rows that the mix and the limit choose. They are chosen by number, and none is parsed.

    If a file does more than grow in the meantime, it starts again. `code_page` replaces each guess of one.
    """
    for _ in range(_ATTEMPTS):
        located = [locate(source, cache_dir, code_page) for source in sources]
        stamps = [list(map(Stamp.of, one.files)) for one in located]
        try:
            with writing_to(cache_dir or Path(tempfile.gettempdir())):
                outcome: Snapshot | BadInput = _copy_chosen(located, stamps, limit, seed, cache_dir)
        except BadInput as error:
            outcome = error
        changed = [s.path for files in stamps for s in files if not s.is_in(Path(s.path), may_have_grown=True)]
        if not changed and isinstance(outcome, BadInput):
            raise outcome
        if not changed and isinstance(outcome, Snapshot):
            return replace(outcome, is_of_digests=all(stamp.is_untouched for files in stamps for stamp in files))
    raise BadInput(printable(f"{changed[0]} was rewritten each time that it was read. Name a copy of it."))


def _copy_chosen(
    located: Sequence[Located], stamps: list[list[Stamp]], limit: int | None, seed: int, cache_dir: Path | None
) -> Snapshot:
    counts = [[sum(1 for _ in one.read(path, contents=False)) for path in one.files] for one in located]
    if empty := next((one for one, in_each in zip(located, counts, strict=True) if not any(in_each)), None):
        raise BadInput(printable(f"{empty.source.name} has no rows."))
    chosen = choose_rows([one.source for one in located], list(map(sum, counts)), limit, seed)
    copy, sources, gaps = _new_copy(cache_dir), list[SourceRows](), list[int]()
    for one, files, in_each, flags in zip(located, stamps, counts, chosen, strict=True):
        placed = (
            (file, *row) for file, path in enumerate(one.files) for row in islice(one.read(path), in_each[file])
        )  # A file may have grown since it was counted.
        before, taken, half_written = sum(rows.taken for rows in sources), 0, 0
        for file, place, content in compress(placed, flags):
            if isinstance(content, HalfWritten):
                gaps.append(before + taken + len(gaps))
                half_written += 1
            else:
                copy.file.write(f"{_ENCODER.encode([file, place])}\t{_ENCODER.encode(content)}\n".encode())
                taken += 1
        count = len(flags) - half_written
        recorded = {str(path): target for path in one.files if (target := recorded_target(path)) is not None}
        sources.append(SourceRows(one.source, files, one.code_pages(), count, taken, half_written, recorded=recorded))
    return Snapshot(sources, limit, seed, copy.digest(), copy.file.tell(), gaps, None, copy=copy)


def draw(pool: Sequence[Snapshot], without: Snapshot, limit: int, seed: int, cache_dir: Path) -> Snapshot:
    """Returns a sample of the pool's rows, apart from those that `without` has. No row is given twice."""
    seen, is_new = set(_row_hashes(without)), list[list[bool]]()
    for snapshot in pool:
        hashes = list(_row_hashes(snapshot))
        is_new.append([row not in seen for row in hashes])
        seen.update(hashes)
    (chosen,) = choose_rows([Source(path="pool")], [sum(map(sum, is_new))], limit, seed)
    copy, sources, flags = _new_copy(cache_dir), list[SourceRows](), iter(chosen)
    # The rows that are regenerated must come last.
    for regenerate in (False, True):
        for snapshot, new in zip(pool, is_new, strict=True):
            offered, taken = Counter[int](), Counter[int]()
            for index, line in compress(snapshot.lines(), new):
                if snapshot.sources[index].regenerate == regenerate:
                    offered[index] += 1
                    if next(flags):
                        taken[index] += 1
                        copy.file.write(line)
            sources += [replace(snapshot.sources[i], rows=offered[i], taken=taken[i], half_written=0) for i in offered]
    return Snapshot(sources, limit, seed, copy.digest(), copy.file.tell(), [], {}, copy=copy)


def _row_hashes(snapshot: Snapshot) -> Iterator[bytes]:
    columns = [json.dumps(rows.source.columns).encode() for rows in snapshot.sources]
    return (hashlib.sha256(columns[i] + line.partition(b"\t")[2]).digest()[:12] for i, line in snapshot.lines())


def _new_copy(cache_dir: Path | None) -> _Copy:
    """The file has no name, so nobody else can read it, and it is gone however the process ends."""
    if cache_dir:
        make_folder(cache_dir, "data.cache_dir", private=True)
    return _Copy(tempfile.TemporaryFile(dir=cache_dir))


def write_index(folder: Path, snapshots: Mapping[str, Snapshot]) -> None:
    """The second line is a checksum of the first."""
    described = {name: asdict(replace(snapshot, copy=None)) for name, snapshot in snapshots.items()}
    text = json.dumps(described, default=dict)
    write_atomically(folder / "index.json", f'{text}\n"{hashlib.sha256(text.encode()).hexdigest()}"\n', private=True)


def read_index(folder: Path) -> dict[str, Snapshot]:
    """Returns the snapshots that are stored in a folder, by name and unopened. A damaged index lists none."""
    try:
        text, _, checksum = (folder / "index.json").read_bytes().partition(b"\n")
    except OSError:
        return {}
    if hashlib.sha256(text).hexdigest().encode() not in checksum:
        return {}

    def source_rows(values: dict[str, Any]) -> SourceRows:
        files = [Stamp(**stamp) for stamp in values["files"]]
        return replace(SourceRows(**values), source=Source(**values["source"]), files=files)

    return {
        name: Snapshot(**values | {"sources": list(map(source_rows, values["sources"]))})
        for name, values in json.loads(text).items()
    }


def _digest(path: Path, size: int) -> str:
    """Returns the SHA-256 of a file's first bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(2**20, size - file.tell())):
            digest.update(block)
    return digest.hexdigest()


def _marked(value: Any) -> dict[str, Any]:
    if isinstance(value, BadRow):
        return {_BAD_ROW: [value.reason, value.detail]}
    return {_OPAQUE: [type(value).__name__, str(value)]}


def _unmarked(fields: dict[str, Any]) -> Any:
    """A date or bytes in a Parquet file must not turn into text. What stands for it prints as it did, in messages."""
    if _OPAQUE in fields:
        name, text = fields[_OPAQUE]
        return _opaque_type(name)(text)
    return BadRow(*fields[_BAD_ROW]) if _BAD_ROW in fields else fields


@dataclass(frozen=True, repr=False)
class _Opaque:
    text: str

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:  # Other processes tokenise the rows.
        return _unmarked, ({_OPAQUE: [type(self).__name__, self.text]},)


@cache
def _opaque_type(name: str) -> type[_Opaque]:
    return type(name, (_Opaque,), {})


_ENCODER, _DECODER = json.JSONEncoder(default=_marked), json.JSONDecoder(object_hook=_unmarked)
