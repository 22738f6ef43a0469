"""Turns the sources into a corpus. The result is cached under a key made of everything that shapes it."""

import fcntl
import hashlib
import json
import shutil
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from draftline.data import corpus
from draftline.data.conversation import BadRow, Document
from draftline.data.corpus import Corpus, write_corpus
from draftline.data.files import guessed_encoding
from draftline.data.mixing import choose_rows
from draftline.data.printable import printable
from draftline.data.render import Renderer
from draftline.data.repeats import Repeats, absorb, without_answers
from draftline.data.report import Report, SourceReport
from draftline.data.sources import Located, Row, locate
from draftline.data.tokenising import Settings, Tokens, renderer_for, tokenise
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.runs.checkpoints import Manifest
from draftline.system import machine
from draftline.system.storage import make_folder, publish

# This is given a function that reads the chosen rows. It yields each of them with the tokens that the target wrote.
Regenerate = Callable[[Callable[[], Iterator[Row]]], Iterator[Row]]

READER_VERSION = 3  # raise it whenever some file would give other documents than before
_BATCH = 1024  # rows. It shapes the corpus's file, and so the fingerprint that checkpoints hold.
_ROWS_A_PROCESS = 4096  # fewer don't repay its start
_BYTES_A_PROCESS = 4 * 2**20  # the same, for long rows
_MOST_PROCESSES = 32
_NOTHING_TO_LEARN = "under two tokens of response lie within data.max_tokens"
ALL_CONTEXT = "it is labelled bad or has weight 0, so no response in it is supervised"
REPEATED = "repeat the answers of another row, which are supervised only once"


def prepare_corpus(job: Job, regenerate: Regenerate, on_progress: Callable[[int], None]) -> tuple[Corpus, Report]:
    """`regenerate` is called only for data.regenerate, and `on_progress` with the rows done."""
    data, cache = job.data, job.data.cache_dir
    make_folder(cache, "data.cache_dir")
    target = job.target
    settings = Settings(
        target.name,
        data.thinking,
        data.max_tokens,
        target.vocab_size,
        trust_remote_code=target.trust_remote_code,
        serving=job.serving,
    )
    renderer_for.cache_clear()  # a folder's tokenizer can change under the same name
    sources = [locate(source, cache) for source in data.files]
    trained_on = {manifest.data_fingerprint for manifest in map(Manifest.read, job.folder.checkpoints()) if manifest}

    def prepared(folder: Path, settings: Settings) -> tuple[Corpus, Report]:
        with (cache / f".{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a second run on the same data waits for the first one's result
            if not (report := _report_if_whole(folder, trained_on)):
                damaged = printable(str(folder)) if folder.exists() else None
                report = _write(folder, partial(_Preparation, job, settings, sources, regenerate, on_progress))
                report.replaced = damaged
        return Corpus(folder), report

    folder = _cache_folder(job, sources, renderer_for(settings), trained_on)
    current = prepared(folder, settings)
    if trained_on and current[1].fingerprint not in trained_on and not data.regenerate:
        # The first reader may have begun this run, and its cache may be gone. It split documents in other places.
        earlier = prepared(folder.with_name(f"{folder.name}-split"), replace(settings, split_by_tokens=True))
        return earlier if earlier[1].fingerprint in trained_on else current
    return current


def _write(folder: Path, start: Callable[[IO[str]], "_Preparation"]) -> Report:
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    with (draft / "rejects.jsonl").open("w", buffering=1) as rejects:
        work = start(rejects)
        write_corpus(draft / "documents.arrow", work.batches())
        report = work.report
        if not report.documents:
            raise BadInput(f"No row is usable.{' Raise data.max_tokens.' * bool(report.left_out)} {report}")
        report.rejects = printable(str(folder / "rejects.jsonl")) if rejects.tell() else None
    report.fingerprint = digest(draft / "documents.arrow")
    (draft / "report.json").write_text(report.model_dump_json(indent=2), encoding="utf-8")
    publish(draft, folder)
    return report


def fit(documents: Sequence[Document], max_tokens: int, origin: str, report: Report) -> list[Document]:
    """Cuts documents to length, and leaves out those that then have no anchor. The report counts both."""
    kept = []
    for whole in documents:
        document = Document(whole.input_ids[:max_tokens], whole.loss_mask[:max_tokens])
        if not (document.loss_mask[:-1] & document.loss_mask[1:]).any():
            report.left_out.append(origin)
            continue
        kept.append(document)
        report.documents += 1
        report.tokens += len(document.input_ids)
        report.supervised_tokens += int(document.loss_mask.sum())
        report.truncated += len(whole.input_ids) > max_tokens
    report.conversations += 1
    return kept


@dataclass
class _Preparation:
    job: Job
    settings: Settings
    sources: list[Located]
    regenerate: Regenerate
    on_progress: Callable[[int], None]
    rejects: IO[str]

    def __post_init__(self) -> None:
        job = self.job
        self.data, self.report = job.data, Report(sources=list(map(_describe, self.sources)))
        rows = [source.rows for source in self.report.sources]
        self._chosen = choose_rows(self.data.files, rows, self.data.max_samples, job.run.seed)
        self._counts = [int(flags.sum()) for flags in self._chosen]
        self._seen: set[int] = set()
        self._repeats = Repeats()
        self._lengths = [array("i") for _ in self.sources]
        self._bad = [0] * len(self.sources)
        self._first_refusal: dict[int, BadRow] = {}

    def batches(self) -> Iterator[list[tuple[Document, int]]]:
        def read() -> Iterator[Row]:
            return chain.from_iterable(map(Located.rows, self.sources, self._chosen))

        rows = self.regenerate(read) if self.data.regenerate else read()
        source_of = (index for index, count in enumerate(self._counts) for _ in range(count))
        for results in tokenise(iter(lambda: list(islice(rows, _BATCH)), []), self.settings, self._processes()):
            pairs = zip(results, source_of, strict=False)
            admitted = [(row, index) for row, index in pairs if self._admit(row, index) and isinstance(row, Tokens)]
            if self.data.deduplicate and not self.settings.split_by_tokens:
                self._train_each_answer_once([tokens for tokens, _ in admitted])
            yield [(document, tokens.group) for tokens, index in admitted for document in self._keep(tokens, index)]
            self.on_progress(sum(source.read for source in self.report.sources))
        for source, lengths in zip(self.report.sources, self._lengths, strict=True):
            source.note_lengths(np.asarray(lengths))

    def _processes(self) -> int:
        sizes = [sum(path.stat().st_size for path in located.files) for located in self.sources]
        chosen_bytes = sum(size * flags.mean() for size, flags in zip(sizes, self._chosen, strict=True))
        repaid = max(sum(self._counts) // _ROWS_A_PROCESS, int(chosen_bytes // _BYTES_A_PROCESS))
        return max(1, min(machine.cores(), _MOST_PROCESSES, sum(self._counts), repaid))

    def _admit(self, result: Tokens | BadRow, index: int) -> bool:
        source = self.report.sources[index]
        source.read += 1
        if isinstance(result, BadRow):
            self._drop(result, index)
            self._bad[index] += 1
            first, limit = self._first_refusal.setdefault(index, result), self.data.max_bad_share
            if self._bad[index] > limit * self._counts[index] or self._bad[index] == self._counts[index]:
                raise BadInput(
                    f"{first}\nThat makes {self._bad[index]:,} bad rows of the {source.read:,} read so far from "
                    f"{source.name}, and data.max_bad_share allows {limit:.0%} of its {self._counts[index]:,}. "
                    f"They are listed in {self.rejects.name}"
                )
            return False
        if self.data.deduplicate and result.identity in self._seen and (result.documents or result.turns):
            source.duplicated += 1
            return False
        self._seen.add(result.identity)
        return True

    def _train_each_answer_once(self, conversations: list[Tokens]) -> None:
        """Where a row goes on from another one of the batch, its document takes the place of that row's last."""
        by_last_answer: dict[int, Tokens] = {}
        # Many logs are exported with the newest row first. Only the row that ends in an answer has its reasoning.
        for tokens in sorted(conversations, key=lambda tokens: len(tokens.keys)):
            if count := self._repeats.count(tokens.keys):
                tokens.documents = without_answers(tokens.documents, tokens.answers, count)
                tokens.notes.add(REPEATED)
                earlier = by_last_answer.get(tokens.keys[count - 1])
                pair = [*earlier.documents[-1:], *tokens.documents[:1]] if earlier else []
                if earlier and len(pair) == 2 and (joined := absorb(*pair)):
                    earlier.documents, tokens.documents[0] = earlier.documents[:-1], joined
            if tokens.keys:
                by_last_answer[tokens.keys[-1]] = tokens

    def _keep(self, tokens: Tokens, index: int) -> list[Document]:
        source, max_tokens = self.report.sources[index], self.data.max_tokens
        if not tokens.documents and not tokens.keys:
            self._drop(BadRow(ALL_CONTEXT, origin=tokens.origin), index)
            return []
        if not tokens.documents and len(tokens.answers) == len(tokens.keys):  # other rows hold all of its answers
            source.duplicated += 1
            return []
        kept = fit(tokens.documents, max_tokens, tokens.origin, self.report)
        source.note_row(tokens)
        if not kept:
            self._drop(BadRow(_NOTHING_TO_LEARN, origin=tokens.origin), index)
            return []
        source.kept += 1
        source.truncated += any(len(document.input_ids) > max_tokens for document in tokens.documents)
        source.note_documents(kept)
        self._lengths[index].extend(len(document.input_ids) for document in kept)
        return kept

    def _drop(self, refusal: BadRow, index: int) -> None:
        self.report.sources[index].drop(refusal)
        print(json.dumps(refusal.as_reject()), file=self.rejects)


def _describe(located: Located) -> SourceReport:
    if not (rows := located.count()):
        raise BadInput(f"{located.source.name} has no rows.")
    encodings = {name for path in located.files if (name := guessed_encoding(path))}
    return SourceReport(name=printable(located.source.name), rows=rows, encodings=sorted(encodings))


def _cache_folder(job: Job, sources: Sequence[Located], renderer: Renderer, trained_on: set[str]) -> Path:
    data, seed = job.data, job.run.seed
    parts: list[object] = [corpus.FORMAT, renderer.identity, data.max_tokens, data.max_samples]
    parts += [digest(path) for located in sources for path in located.files]
    if data.max_samples:
        parts.append(seed)
    if data.regenerate:
        # A folder's weights can change under the same name.
        weights = [(path.name, path.stat().st_mtime_ns) for path in Path(job.target.name).glob("*.safetensors")]
        parts += [job.target.name, sorted(weights), data.max_new_tokens]
    if data.regenerate and job.serving.sampling.temperature:
        parts.append(job.serving.sampling)
    if job.serving.template_kwargs or job.serving.revision:
        parts += [job.serving.template_kwargs, job.serving.revision]

    def folder(*more: object) -> Path:
        return data.cache_dir / hashlib.sha256(json.dumps([*parts, *more]).encode()).hexdigest()[:24]

    mix = [(len(s.files), s.source.count, s.source.weight, s.source.columns) for s in sources]
    is_mixed = any(count or weight for _, count, weight, _ in mix)
    rest = (mix, is_mixed and seed, data.thinking, data.deduplicate, data.max_bad_share, job.target.vocab_size)
    # Earlier versions used these keys, and misread some files. What they prepared stays in use only if this run has
    # trained on it, or if it holds the target's responses, which took hours.
    had_no_settings = data.thinking is None and not is_mixed and not any(s.columns for s in data.files)
    earlier = [path for path in (*[folder()] * had_no_settings, folder(*rest)) if path.exists()]
    resumed = [
        path for path in earlier if (report := _report_if_whole(path, trained_on)) and report.fingerprint in trained_on
    ]
    current = folder(*rest, READER_VERSION, sorted(renderer.stop_tokens))
    return [*resumed, *earlier * data.regenerate, current][0]


def _report_if_whole(folder: Path, trained_on: set[str]) -> Report | None:
    """Returns the report of a cached corpus, if its documents are still the ones that were written.

    The fingerprint in a checkpoint shows that too, so a run does not lose its data with a damaged report.
    """
    if not (folder / "documents.arrow").is_file():
        return None
    fingerprint = digest(folder / "documents.arrow")
    with suppress(FileNotFoundError, ValueError):
        if (report := Report.model_validate_json((folder / "report.json").read_bytes())).fingerprint == fingerprint:
            return report
    if fingerprint not in trained_on:
        return None
    whole, report = Corpus(folder), Report(fingerprint=fingerprint)
    for index in range(len(whole)):
        fit([whole[index]], whole.lengths[index], str(folder), report)
    return report.model_copy(update={"conversations": len(np.unique(whole.groups))})


def digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"Can't read the data file {path}: {error.strerror}.") from error
