"""Finds the files for which an entry of data.files stands."""

import glob
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from draftline.config.schema import Source
from draftline.data.conversation import BadRow, Row
from draftline.data.files import HalfWritten, Placed, guess_code_page, read_file
from draftline.data.forms import read_row
from draftline.data.traffic import RECORDED, as_conversation
from draftline.errors import BadInput
from draftline.jobs import preflight
from draftline.runs.settings import DataSettings
from draftline.system.node import data_path
from draftline.system.printable import printable
from draftline.system.private import make_private
from draftline.system.storage import make_folder, write_atomically
from draftline.system.visibility import public_among

# These files lie beside the data in a folder.
_BESIDE = re.compile(
    r"(readme|licen[cs]e|notice)(\..*)?|dataset_(infos?|dict)\.json|state\.json|.*\.(md|py|pt|safetensors|ya?ml|lock)",
    re.IGNORECASE,
)


class Record(NamedTuple):
    """A row as its file holds it. Parsing is a separate step, so that it can be left to another process."""

    origin: str
    content: Any
    columns: Mapping[str, str]

    def parse(self) -> Row:
        try:
            if isinstance(self.content, dict) and RECORDED in self.content:
                return as_conversation(self.content, self.origin)
            return read_row(self.content, self.origin, self.columns)
        except BadRow as refusal:
            return refusal.with_traceback(None)


@dataclass(frozen=True)
class Located:
    source: Source
    files: tuple[Path, ...]
    code_page: str | None = None  # It is used in place of a guess.

    def read(self, path: Path, contents: bool = True) -> Iterator[Placed]:
        return read_file(path, self.source.columns.values(), contents, self.code_page)

    def records(self) -> Iterator[Record]:
        for path in self.files:
            for place, content in self.read(path):
                if not isinstance(content, HalfWritten):
                    yield Record(f"{printable(str(path))}, {place}", content, self.source.columns)

    def count(self) -> int:
        return sum(1 for path in self.files for _ in self.read(path, contents=False))

    def code_pages(self) -> list[str]:
        """Returns the encoding of each file that is not in one of Unicode's."""
        return [self.code_page or guess for guess in map(guess_code_page, self.files) if guess]


def source_at(path: Path, columns: Mapping[str, str] | None = None) -> Source:
    """A file's name may not be UTF-8, which the validation of a config would refuse."""
    return Source.model_construct(path=str(path), columns=dict(columns or {}))


def locate(source: Source, cache_dir: Path | None = None, code_page: str | None = None) -> Located:
    """Downloads a Hub data set, the first time."""
    files = _download(source, cache_dir) if cache_dir and source.hub else _expand(source)
    return Located(source, tuple(files), code_page)


def is_here(data: DataSettings) -> bool:
    """Says whether all the data can be read with no download."""
    return bool(data.files) and all(local_files(source, data.cache_dir) for source in data.files)


def local_files(source: Source, cache_dir: Path | None = None) -> list[Path]:
    """Returns a source's files if all of them are here, and otherwise none. It downloads nothing."""
    if source.hub:
        return _downloaded(source, cache_dir) if cache_dir else []
    try:
        files = _expand(source)
    except BadInput:
        return []
    return files if all(path.is_file() for path in files) else []


def _expand(source: Source) -> list[Path]:
    path = data_path(str(source.path))
    if path.is_file() or not (path.is_dir() or glob.has_magic(str(source.path))):
        return [path]
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = list(
        dict.fromkeys(file for match in matches for file in (_in_folder(match) if match.is_dir() else [match]))
    )
    if not files:
        raise BadInput(f"No data file is in, or matches, {path}.")
    return files


def _in_folder(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(path.name for path in folder.iterdir() if path.is_dir()))
        raise BadInput(f"{folder} holds the splits {splits}. Name the folder of one.")
    if (folder / "state.json").is_file() and (saved := sorted(folder.glob("data-*.arrow"))):  # by `datasets`
        return saved
    entries = [path for path in sorted(folder.iterdir()) if path.name[0] != "." and not _BESIDE.fullmatch(path.name)]
    return [file for path in entries for file in (_in_folder(path) if path.is_dir() else [path])]


def _download(source: Source, cache_dir: Path) -> list[Path]:
    """The first download stays in use, because a resumed run needs the same rows, whatever the Hub has by then."""
    if files := _downloaded(source, cache_dir):
        make_private(*files)
        return files
    preflight.require("train", "datasets")
    import datasets

    datasets.disable_progress_bars()
    make_folder(folder := _memo(source, cache_dir).with_suffix(""), "data.cache_dir", private=True)
    try:
        loaded = datasets.load_dataset(source.hub, source.config, split=source.split, cache_dir=str(folder))
    except Exception as error:  # of many kinds, from the network, the Hub and the readers
        raise BadInput(
            f"Can't load {source.name} from the Hub: {error} If it is gated, accept its terms and set HF_TOKEN."
        ) from error
    make_private(folder, *_raw_download_unless_public(str(source.hub)))
    write_atomically(_memo(source, cache_dir), json.dumps([file["filename"] for file in loaded.cache_files]))
    return _downloaded(source, cache_dir)


def _raw_download_unless_public(name: str) -> list[Path]:
    """`datasets` keeps the Hub's own files in Hugging Face's cache, where other users may share the public ones."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
    return [folder] if folder.is_dir() and not public_among([("dataset", name)]) else []


def _downloaded(source: Source, cache_dir: Path) -> list[Path]:
    try:
        files = list(map(Path, json.loads(_memo(source, cache_dir).read_bytes())))
    except (FileNotFoundError, ValueError):  # If the list is damaged, `datasets` finds the files in its own cache.
        return []
    return files if all(path.is_file() for path in files) else []


def _memo(source: Source, cache_dir: Path) -> Path:
    return cache_dir / "hub" / f"{hashlib.sha256(source.name.encode()).hexdigest()[:24]}.json"
