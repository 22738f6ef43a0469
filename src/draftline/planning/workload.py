"""Estimates the size of a job, from a sample of its data if there is one."""

from itertools import islice
from typing import NamedTuple, NoReturn

import numpy as np

from draftline.data.conversation import BadRow
from draftline.data.corpus import MAIN
from draftline.data.mixing import shares
from draftline.data.prepare import prepare_corpus
from draftline.data.schedule import Schedule
from draftline.data.snapshot import Snapshot, read_index
from draftline.data.sources import is_here, locate
from draftline.data.split import MOST_HELD_OUT
from draftline.drafter.anchors import all_anchors
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.planning.hours import Workload
from draftline.regeneration.own_rows import OwnRows
from draftline.runs.settings import DataSettings, Settings

_SAMPLE_ROWS, _CHECKED_ROWS = 1000, 20
_STAND_IN_TOKENS = 1e9  # the size that is assumed for data that isn't available yet
# With no sample to learn from, a row is assumed to have these lengths.
_PROMPT_TOKENS, _RESPONSE_TOKENS, _THINKING_RESPONSE_TOKENS = 300, 700, 3000


class _Documents(NamedTuple):
    """What a job's documents are like, on average."""

    length: float
    tokens_a_row: float  # A row may give no document, or several.
    supervised: float  # the share of tokens that can be anchors
    response: float  # the share of tokens that the target writes, if it regenerates them
    tokens_per_step: float
    read: float  # These two are as in `Workload`. All other lengths count only the excerpt of a long document.
    computed: float


def estimate_workload(job: Job, run: Settings | None, row_tokens: int | None) -> tuple[Workload, list[str]]:
    """Returns the size of a job, and sentences that say what has been assumed for lack of data.

    If the job's data is not here, or the target has not generated it yet, the measured run's documents stand in for it.
    """
    if job.data.regenerate and is_here(job.data) and _is_written_already(job):
        job = job.with_values({"data.regenerate": False})
    data, train, assumed = job.data, job.train, []
    rows = _count_rows(data) if is_here(data) else None
    if run and (rows is None or (data.regenerate and run.data.regenerate)):
        measured = Job(settings=run, target=job.target)
        kept = read_index(measured.folder.rows).get(MAIN)
        documents = _sample(measured, train.batch_tokens, kept.opened(measured.folder.rows) if kept else None)
    elif rows is not None and not data.regenerate and (run or not row_tokens):
        limit = _SAMPLE_ROWS if rows > _SAMPLE_ROWS else data.max_samples
        documents = _sample(job.with_values({"data.max_samples": limit}), train.batch_tokens)
    else:
        documents, rows = _assume(job, row_tokens), rows or _stated_rows(data)
        whole, response = documents.length * documents.read, documents.response / documents.read
        lengths = f"A row has {whole:,.0f} tokens, and {response:.0%} of them are the response."
        assumed.append(lengths if row_tokens else f"{lengths} Give --row-tokens if you know.")
    if rows is None:
        more = " like that run's." if run else ". Give data.max_samples if you know."
        assumed.append(f"The data is not here, so this is for a billion tokens{more}")
    tokens = _STAND_IN_TOKENS if rows is None else rows * documents.tokens_a_row
    for_a_verdict = data.fewest_held_out * documents.tokens_a_row
    held_out = max(data.validation_share * tokens, for_a_verdict if for_a_verdict <= MOST_HELD_OUT * tokens else 0)
    validated = min(held_out, data.validation_tokens)
    trained = tokens - (validated if data.split == "seeded" else held_out)
    work = Workload(
        spec=job.spec,
        tokens=trained,
        supervised=documents.supervised,
        documents=trained / documents.length,
        tokens_per_step=documents.tokens_per_step,
        held_out_tokens=validated,
        max_steps=train.max_steps,
        validate_every=train.validate_every,
        checkpoint_every=train.checkpoint_every,
        generated_tokens=tokens * documents.response if data.regenerate else 0,
        read=documents.read,
        computed=documents.computed,
    )
    return work, assumed


def _is_written_already(job: Job) -> bool:
    """Returns whether the first rows of every source are the target's own."""
    firsts = (islice(locate(source, job.data.cache_dir).records(), _CHECKED_ROWS) for source in job.data.files)
    rows = OwnRows(job).mark(record.parse() for records in firsts for record in records)
    return all(isinstance(row, BadRow) or row.is_kept for row in rows)


def _sample(job: Job, batch_tokens: int, snapshot: Snapshot | None = None) -> _Documents:
    corpus, report = prepare_corpus(job, _no_responses, lambda _: None, snapshot)
    rng = np.random.default_rng(0)
    sample = rng.permutation(len(corpus))[:_SAMPLE_ROWS]
    anchors = sum(len(all_anchors(corpus[index].loss_mask)) for index in sample)
    # Whole documents never fill a step exactly, so a trial schedule measures the real tokens per step.
    drawn = rng.choice(sample, 20_000)
    excerpts = corpus.excerpts(job.spec.window, job.data.short_tokens)
    lengths, kept = excerpts.lengths, int(excerpts.lengths.sum())
    trial = Schedule(drawn, lengths, seed=0, epochs=1, passes=1, batch_tokens=batch_tokens, window_tokens=1)
    return _Documents(
        length=float(lengths.mean()),
        tokens_a_row=kept / (sum(source.read for source in report.sources) or report.conversations),
        supervised=float(anchors / lengths[sample].sum()),
        response=report.supervised_tokens / kept,
        tokens_per_step=float(trial.tokens.sum() / trial.steps),
        read=report.tokens / kept,
        computed=float(excerpts.new_tokens.sum() if job.gives_excerpts else report.tokens) / kept,
    )


def _assume(job: Job, row_tokens: int | None) -> _Documents:
    data = job.data
    response = _THINKING_RESPONSE_TOKENS if data.thinking else _RESPONSE_TOKENS
    limit = data.max_new_tokens if data.regenerate else data.max_tokens
    length = min(row_tokens or _PROMPT_TOKENS + min(response, limit), data.max_tokens)
    share = min(response / (_PROMPT_TOKENS + response), limit / length)
    is_long = length > (data.short_tokens or length)
    kept = min(length, share * length + job.spec.window) if is_long and job.spec.window else length
    read, step = length / kept, max(kept, job.train.batch_tokens - kept / 2)
    return _Documents(kept, kept, share * read, share * read, step, read, computed=read)


def _count_rows(data: DataSettings) -> int:
    counts = [locate(source, data.cache_dir).count() for source in data.files]
    return sum(shares(data.files, counts, data.max_samples))


def _stated_rows(data: DataSettings) -> int | None:
    """Returns the most rows that the config allows, or None if it sets no limit."""
    counts = [source.count for source in data.files if source.count]
    total = sum(counts) if len(counts) == len(data.files) else None
    return min(filter(None, (total, data.max_samples)), default=None)


def _no_responses(_rows: object) -> NoReturn:
    raise BadInput("That run's prepared data is no longer in the cache, so the length of its responses is not known.")
