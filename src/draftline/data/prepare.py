"""Turns the sources into a corpus. The result is cached under a key made of everything that shapes it."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from draftline import migrations
from draftline.data import corpus
from draftline.data.conversation import BadRow, Document, Row
from draftline.data.corpus import Corpus, write_corpus
from draftline.data.keeping import NOTHING_TO_LEARN, Keeper
from draftline.data.length import bad_share
from draftline.data.repeats import Repeats
from draftline.data.report import Report, SourceReport
from draftline.data.signature import Signature
from draftline.data.snapshot import Snapshot, take
from draftline.data.sources import Record
from draftline.data.tokenising import Settings, Tokens, Turns, renderer_for, tokenise, tokenise_records
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.jobs.writer import generation_settings, writer_of
from draftline.runs.checkpoints import Manifest
from draftline.system import machine
from draftline.system.printable import printable
from draftline.system.private import PRIVATE_FOLDER, make_private, open_private
from draftline.system.storage import atomic, make_folder, remove_drafts
from draftline.target.serving import Sampling

Regenerate = Callable[[Iterable[Row]], Iterator[Row]]  # It yields each row with the documents that the target wrote.

READER_VERSION = 4  # raise it whenever some file would give other documents than before
BATCH = 1024  # rows. It shapes the corpus's file, and so the fingerprint that checkpoints hold.
_ROWS_A_PROCESS = 4096  # fewer don't repay its start
_BYTES_A_PROCESS = 4 * 2**20  # the same, for long rows
_MOST_PROCESSES = 32
_HALF_WRITTEN = "left out, as the last line of a file that is still being written"


def prepare_corpus(
    job: Job,
    regenerate: Regenerate,
    on_progress: Callable[[int], None],
    snapshot: Snapshot | None = None,
    turns: Turns | None = None,
) -> tuple[Corpus, Report]:
    """`regenerate` is called only for data.regenerate, and `on_progress` with the rows done.

    Without a `snapshot`, one is taken of data.files. `turns` is as in `Settings`.
    """
    data, target = job.data, job.target
    make_folder(data.cache_dir, "data.cache_dir")
    settings = Settings(
        target.name, data.thinking, data.max_tokens, target.vocab_size, target.trust_remote_code, job.serving, turns
    )
    renderer_for.cache_clear()  # a folder's tokenizer can change under the same name
    if snapshot is None:
        snapshot = take(data.files, data.max_samples, job.run.seed, data.cache_dir)
        snapshot = snapshot.with_sources(regenerate=data.regenerate)
    folder = _cache_folder(job, _cache_key(job, snapshot, settings))
    if report := _report_if_whole(job.folder.rows / folder.name, trained_on(job)):
        return Corpus(job.folder.rows / folder.name), report
    make_private(folder, *data.cache_dir.glob("regenerated/*.jsonl"), *data.cache_dir.glob(".*.rejects.jsonl"))
    with FileLock(
        data.cache_dir / f".{folder.name}.lock"
    ):  # A second run on the same data waits for this one's result.
        if not (report := _report_if_whole(folder, trained_on(job))):
            damaged = printable(str(folder)) if folder.exists() else None
            if data.regenerate:
                rows = _with_responses(snapshot, regenerate)
                batches = snapshot.batches((tokenise(row, settings) for row in rows), BATCH)
            else:
                batches = tokenise_records(snapshot.batches(snapshot.records(), BATCH), settings, _processes(snapshot))
            report = _write(folder, job, snapshot, batches, on_progress)
            report.replaced = damaged
    return Corpus(folder), report


def trained_on(job: Job) -> set[str]:
    """Returns the fingerprints of the data in the run's checkpoints."""
    return {manifest.data_fingerprint for manifest in map(Manifest.read, job.folder.checkpoints()) if manifest}


def keep_corpus(corpus: Path, fingerprints: set[str], folder: Path) -> None:
    """Copies a prepared folder into a run's own. The target would not write the same responses a second time."""
    if not _report_if_whole(folder / corpus.name, fingerprints):
        with atomic(folder / corpus.name) as draft:
            shutil.copytree(corpus, draft)


def _with_responses(snapshot: Snapshot, regenerate: Regenerate) -> Iterator[Row]:
    """In a replay, some sources may keep their own responses. Those come first."""
    rows = map(Record.parse, snapshot.records())
    yield from islice(rows, sum(source.taken for source in snapshot.sources if not source.regenerate))
    yield from regenerate(rows)


def _processes(snapshot: Snapshot) -> int:
    repaid = max(len(snapshot) // _ROWS_A_PROCESS, snapshot.size // _BYTES_A_PROCESS)
    return max(1, min(machine.cores(), _MOST_PROCESSES, len(snapshot), repaid))


def _write(
    folder: Path,
    job: Job,
    snapshot: Snapshot,
    batches: Iterable[list[Tokens | BadRow]],
    on_progress: Callable[[int], None],
) -> Report:
    remove_drafts(folder)
    # This file is outside the draft at first, so that it can be read after too many bad rows have stopped the work.
    early_rejects = folder.with_name(f".{folder.name}.rejects.jsonl")
    with atomic(folder) as draft, open_private(early_rejects, "w", buffering=1) as rejects:
        draft.mkdir(PRIVATE_FOLDER)
        work = _Preparation(job, snapshot, rejects)
        write_corpus(draft / "documents.arrow", work.documents(batches, on_progress), job.data.split == "linked")
        report = work.report
        if not report.documents:
            is_too_long = any(NOTHING_TO_LEARN in source.dropped for source in report.sources)
            raise BadInput(f"No row is usable.{' Raise data.max_tokens.' * is_too_long} {report}")
        report.rejects = printable(str(folder / "rejects.jsonl")) if rejects.tell() else None
        report.fingerprint = digest(draft / "documents.arrow")
        Path(rejects.name).rename(draft / "rejects.jsonl")
        (draft / "report.json").write_text(report.model_dump_json(indent=2), encoding="utf-8")
    return report


class _Preparation:
    def __init__(self, job: Job, snapshot: Snapshot, rejects: IO[str]) -> None:
        self._data, self._snapshot, self._rejects = job.data, snapshot, rejects
        self.report = Report()
        for rows in snapshot.sources:
            name, encodings = printable(rows.source.name), sorted(set(rows.code_pages))
            notes = {_HALF_WRITTEN: rows.half_written} if rows.half_written else {}
            self.report.sources.append(SourceReport(name=name, rows=rows.rows, encodings=encodings, notes=notes))
        self._bad_share = bad_share(job, snapshot)
        self._keepers = [Keeper(s, self.report, self._data.max_tokens, self._reject) for s in self.report.sources]
        self._seen: set[int] = set()
        self._first_refusal: dict[int, BadRow] = {}

    def documents(
        self, batches: Iterable[list[Tokens | BadRow]], on_progress: Callable[[int], None]
    ) -> Iterator[list[tuple[Document, Signature]]]:
        """Yields the kept documents of each batch, each with its row's signature."""
        indexes, repeats = self._snapshot.source_indexes(), Repeats()
        for batch in batches:
            pairs = zip(batch, indexes, strict=False)
            admitted = [(row, index) for row, index in pairs if self._admit(row, index) and isinstance(row, Tokens)]
            if self._data.deduplicate:
                repeats.remove_from(row for row, _ in admitted)
            yield [(kept, row.signature) for row, index in admitted for kept in self._keepers[index].keep(row)]
            on_progress(sum(source.read for source in self.report.sources))
        for keeper in self._keepers:
            keeper.source.note_lengths(keeper.lengths)

    def _admit(self, row: Tokens | BadRow, index: int) -> bool:
        source = self.report.sources[index]
        source.read += 1
        if isinstance(row, BadRow):
            self._keepers[index].drop(row)
            if not row.is_bad:
                return False
            source.bad += 1
            first, limit = self._first_refusal.setdefault(index, row), self._bad_share
            bad, taken = source.bad, self._snapshot.sources[index].taken
            if bad > limit * taken or bad == taken:
                raise BadInput(
                    f"{first}\nThat makes {bad:,} bad rows of the {source.read:,} read so far from {source.name}, and "
                    f"data.max_bad_share allows {limit:.0%} of its {taken:,}. They are listed in {self._rejects.name}"
                )
            return False
        if self._data.deduplicate and row.identity in self._seen:
            source.duplicated += 1
            return False
        self._seen.add(row.identity)
        return True

    def _reject(self, refusal: BadRow) -> None:
        print(json.dumps(refusal.as_reject()), file=self._rejects)


def _cache_key(job: Job, snapshot: Snapshot, settings: Settings) -> dict[str, list[Any]]:
    data, seed, serving, renderer = job.data, job.run.seed, job.serving, renderer_for(settings)
    parts: list[Any] = [corpus.FORMAT, renderer.identity, data.max_tokens, data.max_samples]
    parts += [stamp.digest for rows in snapshot.sources for stamp in rows.files]
    if data.max_samples:
        parts.append(seed)
    served: list[Any] = []
    if data.regenerate and serving.sampling != Sampling():
        served.append([*serving.sampling[:3], *serving.sampling.extra.items()])
    if serving.template_kwargs or serving.revision:
        served += [serving.template_kwargs, serving.revision]
    mix = [(len(s.files), s.source.count, s.source.weight, s.source.columns) for s in snapshot.sources]
    is_mixed = any(count or weight for _, count, weight, _ in mix)
    # Another release of chardet may guess otherwise, so the guesses are a part of the key.
    code_pages = [name for rows in snapshot.sources for name in rows.code_pages]
    counts = [(s.rows, s.taken, s.regenerate) for s in snapshot.sources]
    return {
        "data": parts,
        "writer": [writer_of(generation_settings(job)), data.max_new_tokens] if data.regenerate else [],
        "serving": served,
        "mix": [mix, is_mixed and seed, data.thinking, data.deduplicate, data.max_bad_share, job.target.vocab_size],
        "reader": [READER_VERSION, sorted(renderer.stop_tokens)],
        "split": ["linked"] * (data.split == "linked"),
        "reading": [*code_pages, settings.turns.__name__] if settings.turns else code_pages,
        # If a file has grown while it was read, or the rows are from other snapshots, only this says which they are.
        "rows": [] if snapshot.is_of_digests and not snapshot.gaps else [snapshot.digest, snapshot.gaps, counts],
    }


def _cache_folder(job: Job, key: dict[str, list[Any]]) -> Path:
    data, fingerprints = job.data, trained_on(job)

    def folder(parts: Iterable[Any]) -> Path:
        return data.cache_dir / hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()[:24]

    current = folder(chain(*key.values()))
    earlier = migrations.earlier_cache_keys(key, job.target.name, resumes=bool(fingerprints) and not current.exists())
    others = {folder(parts): is_open for parts, is_open in earlier}
    others = {path: is_open for path, is_open in others.items() if path != current and path.exists()}
    for path in others:
        if (report := _report_if_whole(path, fingerprints)) and report.fingerprint in fingerprints:
            return path
    return next(filter(others.get, others), current)


def _report_if_whole(folder: Path, fingerprints: set[str]) -> Report | None:
    """Returns the report of a cached corpus, if its documents are still the ones that were written.

    The `fingerprints` in a run's checkpoints show that too, so a run does not lose its data with a damaged report.
    """
    if not (folder / "documents.arrow").is_file():
        return None
    fingerprint = digest(folder / "documents.arrow")
    with suppress(FileNotFoundError, ValueError):
        if (report := Report.model_validate_json((folder / "report.json").read_bytes())).fingerprint == fingerprint:
            return report
    if fingerprint not in fingerprints:
        return None
    whole = Corpus(folder)
    report = Report(fingerprint=fingerprint, conversations=len(np.unique(whole.groups)))
    for index in range(len(whole)):
        report.note_document(whole[index])
    return report


def digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"Can't read {path}: {error.strerror}.") from error
