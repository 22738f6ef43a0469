"""Fits the defaults that depend on the prepared data, once, before a run's first step."""

from numpy.typing import ArrayLike

from draftline.data.corpus import Corpus
from draftline.data.split import for_a_verdict
from draftline.jobs.job import Job
from draftline.train.plan import DataPlan

# Small data gets smaller steps, so that it has enough of them. Below the smallest, a GPU mostly waits for its host.
_ENOUGH_STEPS, _SMALLEST_STEP_TOKENS = 1500, 8192


def fit_to_data(job: Job, corpus: Corpus, known_to_start: ArrayLike = ()) -> DataPlan:
    """Returns the plan of a job whose defaults fit the quota together, if any can. Its `job` has those values."""
    if job.drafter.init and "data.held_out_for_verdict" in job.defaults:
        # The choice is stored, because a resumed run may no longer have the starting drafter's record.
        chosen = for_a_verdict(corpus, job.data, known_to_start)
        if chosen != for_a_verdict(corpus, job.data):
            job = job.with_values({"data.held_out_for_verdict": chosen})
    if "train.batch_tokens" in job.defaults:
        kept = corpus.excerpts(job.spec.window, job.data.short_tokens).lengths
        visited = int(kept.sum()) * job.train.epochs * job.train.passes
        smallest = _SMALLEST_STEP_TOKENS * job.train.workers
        tokens = min(job.train.batch_tokens, max(smallest, visited // _ENOUGH_STEPS))
        job = job.with_values({"train.batch_tokens": tokens})
    plan = DataPlan(job, corpus, known_to_start)
    while sum(plan.bytes_needed()) > job.handoff.quota and (smaller := _smaller(plan)):
        plan = DataPlan(plan.job.with_values(smaller), corpus, known_to_start)
    return plan


def _smaller(plan: DataPlan) -> dict[str, int] | None:
    """A narrower window costs the least. But validation may take at most half of the quota before it does."""
    job, lengths = plan.job, plan.excerpts.lengths
    in_use = {
        "train.window_tokens": min(job.train.window_tokens, int(plan.schedule.tokens.sum())),
        "data.validation_tokens": min(job.data.validation_tokens, int(lengths[plan.validated].sum())),
        "train.batch_tokens": job.train.batch_tokens,
    }
    keys = [key for key, tokens in in_use.items() if key in job.defaults and tokens > 1]
    if "data.validation_tokens" in keys and plan.bytes_needed()[1] > job.handoff.quota / 2:
        keys = ["data.validation_tokens"]
    return {keys[0]: in_use[keys[0]] * 7 // 8} if keys else None
