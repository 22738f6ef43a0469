"""Estimates the size of a job from a sample of its data."""

from typing import NoReturn

import numpy as np

from draftline.data.mixing import shares
from draftline.data.prepare import prepare_corpus
from draftline.data.schedule import Schedule
from draftline.data.sources import is_here, locate
from draftline.drafter.anchors import all_anchors
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.planning.hours import Workload

SAMPLE_ROWS = 1000
STAND_IN_TOKENS = 1e9  # the size that is assumed for data that isn't available yet


def estimate_workload(job: Job, measured: Job) -> Workload:
    """Estimates the tokens, documents and anchors of a job.

    If the job's data is not available, or the target has not generated it yet, the measured run's documents are used
    instead.
    """
    data, train = job.config.data, job.config.train
    rows = None
    if is_here(data):
        counts = [locate(source, data.cache_dir).count() for source in data.sources]
        rows = sum(shares(data.sources, counts, data.max_samples))
    if rows is None or (data.regenerate and measured.config.data.regenerate):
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
    validated = min(data.validation_share * tokens, data.validation_tokens)
    held_out = validated if data.split == "seeded" else data.validation_share * tokens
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
    return Workload(
        spec=DrafterSpec.of(job.config, job.target),
        tokens=tokens - held_out,
        supervised=float(anchors / corpus.lengths[sample].sum()),
        documents=float((tokens - held_out) / corpus.lengths.mean()),
        tokens_per_step=float(order.tokens.sum() / order.steps),
        held_out_tokens=validated,
        max_steps=train.max_steps,
        validate_every=train.validate_every,
        checkpoint_every=train.checkpoint_every,
        generated_tokens=tokens * report.supervised_tokens / report.tokens if data.regenerate else 0,
    )


def _no_responses(_rows: object) -> NoReturn:
    raise BadInput("The length of the target's responses is not known yet. Plan from a run with data.regenerate=true.")
