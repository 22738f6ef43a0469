"""Turns the sources into a corpus, once: the result is cached under a key made of all that shapes it."""

import fcntl
import hashlib
import json
import shutil
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from draftline.data import corpus
from draftline.data.conversation import BadRow, Document
from draftline.data.corpus import Corpus, write_corpus
from draftline.data.files import guessed_encoding
from draftline.data.mixing import choose_rows
from draftline.data.render import Renderer, join_turns
from draftline.data.report import Report, SourceReport
from draftline.data.sources import Located, locate
from draftline.data.tokenising import Settings, Tokens, renderer_for, tokenise
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.system import machine
from draftline.system.storage import make_folder, publish

# Has the target continue each prompt, by at most so many tokens.
Generate = Callable[[Sequence[list[int]], Sequence[int]], list[list[int]]]

_BATCH = 1024  # rows. It shapes the corpus's file, and so the fingerprint that checkpoints hold.
_ROWS_A_PROCESS = 4096  # fewer don't repay its start
_MOST_PROCESSES = 32
_NOTHING_TO_LEARN = "under two tokens of response lie within data.max_tokens"


def prepare(job: Job, generate: Generate, on_progress: Callable[[int], None]) -> tuple[Corpus, Report]:
    """`generate` is called only for data.regenerate, and `on_progress` with the rows done."""
    data, cache = job.config.data, job.config.data.cache_dir
    make_folder(cache, "data.cache_dir")
    target = job.target
    settings = Settings(
        target.name, data.thinking, data.max_tokens, target.vocab_size, data.regenerate, target.trust_remote_code
    )
    renderer_for.cache_clear()  # a folder's tokenizer can change under the same name
    sources = [locate(source, cache) for source in data.sources]
    folder = _cache_folder(job, sources, renderer_for(settings))
    with (cache / f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second run on the same data waits for the first one's result
        if not folder.exists():
            draft = cache / f".{folder.name}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            with (draft / "rejects.jsonl").open("w", buffering=1) as rejects:
                work = _Preparation(job, settings, sources, generate, on_progress, rejects)
                write_corpus(draft / "documents.arrow", work.batches())
                report = work.report
                if not report.documents:
                    raise BadInput(f"No row is usable. Raise data.max_tokens. {report}")
                report.rejects = str(folder / "rejects.jsonl") if rejects.tell() else None
            report.fingerprint = digest(draft / "documents.arrow")
            (draft / "report.json").write_text(report.model_dump_json(indent=2))
            publish(draft, folder)
    return Corpus(folder), Report.model_validate_json((folder / "report.json").read_bytes())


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
    generate: Generate
    on_progress: Callable[[int], None]
    rejects: IO[str]

    def __post_init__(self) -> None:
        config = self.job.config
        self.data, self.report = config.data, Report(sources=list(map(_describe, self.sources)))
        rows = [its.rows for its in self.report.sources]
        self._chosen = choose_rows(self.data.sources, rows, self.data.max_samples, config.run.seed)
        self._counts = [int(flags.sum()) for flags in self._chosen]
        self._seen: set[int] = set()
        self._lengths = [array("i") for _ in self.sources]
        self._bad = [0] * len(self.sources)
        self._first_refusal: dict[int, BadRow] = {}

    def batches(self) -> Iterator[list[tuple[Document, int]]]:
        rows = chain.from_iterable(map(Located.rows, self.sources, self._chosen))
        source_of = (index for index, count in enumerate(self._counts) for _ in range(count))
        processes = max(1, min(machine.cores(), _MOST_PROCESSES, sum(self._counts) // _ROWS_A_PROCESS))
        for results in tokenise(iter(lambda: list(islice(rows, _BATCH)), []), self.settings, processes):
            pairs = zip(results, source_of, strict=False)
            admitted = [(its, index) for its, index in pairs if self._admit(its, index) and isinstance(its, Tokens)]
            if self.data.regenerate:
                self._regenerate([tokens for tokens, _ in admitted])
            yield [(document, tokens.group) for tokens, index in admitted for document in self._keep(tokens, index)]
            self.on_progress(sum(its.read for its in self.report.sources))
        for its, lengths in zip(self.report.sources, self._lengths, strict=True):
            its.note_lengths(np.asarray(lengths))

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
        if self.data.deduplicate and result.identity in self._seen:
            source.duplicated += 1
            return False
        self._seen.add(result.identity)
        return True

    def _keep(self, tokens: Tokens, index: int) -> list[Document]:
        source, max_tokens = self.report.sources[index], self.data.max_tokens
        kept = fit(tokens.documents, max_tokens, tokens.origin, self.report)
        if not kept:
            self._drop(BadRow(_NOTHING_TO_LEARN, origin=tokens.origin), index)
            return []
        source.kept += 1
        source.truncated += any(len(document.input_ids) > max_tokens for document in tokens.documents)
        source.without_reasoning += tokens.lost_reasoning
        self._lengths[index].extend(len(document.input_ids) for document in kept)
        return kept

    def _drop(self, refusal: BadRow, index: int) -> None:
        self.report.sources[index].drop(refusal)
        print(json.dumps(refusal.as_reject()), file=self.rejects)

    def _regenerate(self, conversations: list[Tokens]) -> None:
        """Each turn is written after the conversation's own history, so that tool results still fit it."""
        max_tokens = self.data.max_tokens
        with_room = [turn for its in conversations for turn in its.turns if len(turn.prompt) + 2 <= max_tokens]
        with_room.sort(key=lambda turn: len(turn.prompt))  # neighbours are batched, and like lengths pad least
        limits = [min(self.data.max_new_tokens, max_tokens - len(turn.prompt)) for turn in with_room]
        for turn, response in zip(with_room, self.generate([t.prompt for t in with_room], limits), strict=True):
            turn.response.extend(response)
        for its in conversations:
            its.documents = join_turns(its.turns)


def _describe(located: Located) -> SourceReport:
    if not (rows := located.count()):
        raise BadInput(f"{located.source.name} has no rows.")
    encodings = {name for path in located.files if (name := guessed_encoding(path))}
    return SourceReport(name=located.source.name, rows=rows, encodings=sorted(encodings))


def _cache_folder(job: Job, sources: Sequence[Located], renderer: Renderer) -> Path:
    data, seed = job.config.data, job.config.run.seed
    parts: list[object] = [corpus.FORMAT, renderer.identity, data.max_tokens, data.max_samples]
    parts += [digest(path) for located in sources for path in located.files]
    if data.max_samples:
        parts.append(seed)
    if data.regenerate:
        # A folder's weights can change under the same name.
        weights = [(path.name, path.stat().st_mtime_ns) for path in Path(job.target.name).glob("*.safetensors")]
        parts += [job.target.name, sorted(weights), data.max_new_tokens]

    def folder(*more: object) -> Path:
        return data.cache_dir / hashlib.sha256(json.dumps([*parts, *more]).encode()).hexdigest()[:24]

    mix = [(len(its.files), its.source.count, its.source.weight, its.source.columns) for its in sources]
    is_mixed = any(count or weight for _, count, weight, _ in mix)
    # Version 0.1 keyed by the above alone. What it prepared, perhaps with hours of the target, stays in use.
    if folder().exists() and data.thinking is None and not is_mixed and not any(s.columns for s in data.sources):
        return folder()
    return folder(mix, is_mixed and seed, data.thinking, data.deduplicate, data.max_bad_share, job.target.vocab_size)


def digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"Can't read the data file {path}: {error.strerror}.") from error
