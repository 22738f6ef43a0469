"""Estimates the size of a job from a sample of its data."""

import math
from dataclasses import replace
from typing import NoReturn

import numpy as np

from draftline.data.mixing import shares
from draftline.data.prepare import prepare_corpus
from draftline.data.schedule import Schedule
from draftline.data.sources import is_here, locate
from draftline.drafter.anchors import all_anchors
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.planning.hours import Workload
from draftline.runs.settings import DataSettings

SAMPLE_ROWS = 1000
STAND_IN_TOKENS = 1e9  # the size that is assumed for data that isn't available yet
# With no run to learn from, a row is assumed to have these lengths.
_PROMPT_TOKENS, _RESPONSE_TOKENS, _THINKING_RESPONSE_TOKENS = 300, 700, 3000


def estimate_workload(job: Job, measured: Job) -> Workload:
    """Estimates the tokens, documents and anchors of a job.

    If the job's data is not available, or the target has not generated it yet, the measured run's documents are used
    instead.
    """
    data, train = job.data, job.train
    rows = _count_rows(data)
    if rows is None or (data.regenerate and measured.data.regenerate):
        sampled = measured
    else:
        limit = SAMPLE_ROWS if rows > SAMPLE_ROWS else data.max_samples
        sampled = job.with_values({"data.max_samples": limit})
    corpus, report = prepare_corpus(sampled, _no_responses, lambda _: None)
    rng = np.random.default_rng(0)
    sample = rng.permutation(len(corpus))[:SAMPLE_ROWS]
    anchors = sum(len(all_anchors(corpus[index].loss_mask)) for index in sample)
    rows_read = sum(source.read for source in report.sources) or report.conversations
    tokens = STAND_IN_TOKENS if rows is None else report.tokens * rows / rows_read
    # Whole documents never fill a step exactly, so a trial schedule measures the real tokens per step.
    order = Schedule(
        rng.choice(sample, 20_000),
        corpus.lengths,
        seed=0,
        epochs=1,
        passes=1,
        batch_tokens=train.batch_tokens,
        window_tokens=1,
    )
    work = _workload(job, tokens, float(corpus.lengths.mean()), float(anchors / corpus.lengths[sample].sum()))
    return replace(
        work,
        tokens_per_step=float(order.tokens.sum() / order.steps),
        generated_tokens=tokens * report.supervised_tokens / report.tokens if data.regenerate else 0,
    )


def workload_without_a_run(job: Job, row_tokens: int | None) -> tuple[Workload, list[str]]:
    """Returns the size of a job, and sentences that say what has been assumed for lack of data."""
    data, assumed = job.data, []
    if is_here(data) and not data.regenerate and not row_tokens:
        return estimate_workload(job, job), []
    response = _THINKING_RESPONSE_TOKENS if data.thinking else _RESPONSE_TOKENS
    response = min(response, data.max_new_tokens) if data.regenerate else response
    length = min(row_tokens or _PROMPT_TOKENS + response, data.max_tokens)
    supervised = response / (_PROMPT_TOKENS + response)
    advice = "" if row_tokens else " Give --row-tokens if you know."
    assumed.append(f"A row has {length:,} tokens, and {supervised:.0%} of them are the response.{advice}")
    counts = [source.count or math.inf for source in data.files] or [math.inf]
    rows = _count_rows(data) or min(sum(counts), data.max_samples or math.inf)
    if rows == math.inf:
        rows = STAND_IN_TOKENS / length
        assumed.append("The data is not here, so this is for a billion tokens. Give data.max_samples if you know.")
    return _workload(job, rows * length, length, supervised), assumed


def _count_rows(data: DataSettings) -> int | None:
    """Returns how many rows the job takes, or None if its data is not here."""
    if not is_here(data):
        return None
    counts = [locate(source, data.cache_dir).count() for source in data.files]
    return sum(shares(data.files, counts, data.max_samples))


def _workload(job: Job, tokens: float, length: float, supervised: float) -> Workload:
    """Describes a job of so many tokens in all, in documents of this mean length."""
    data, train = job.data, job.train
    validated = min(data.validation_share * tokens, data.validation_tokens)
    held_out = validated if data.split == "seeded" else data.validation_share * tokens
    return Workload(
        spec=job.spec,
        tokens=tokens - held_out,
        supervised=supervised,
        documents=(tokens - held_out) / length,
        tokens_per_step=max(length, train.batch_tokens - length / 2),
        held_out_tokens=validated,
        max_steps=train.max_steps,
        validate_every=train.validate_every,
        checkpoint_every=train.checkpoint_every,
        generated_tokens=tokens * supervised if data.regenerate else 0,
    )


def _no_responses(_rows: object) -> NoReturn:
    raise BadInput("The length of the target's responses is not known yet. Plan from a run with data.regenerate=true.")
