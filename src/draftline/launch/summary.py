"""Describes what a finished run has achieved, and which drafter to serve."""

from collections.abc import Iterator

from draftline.drafter.estimate import FEWEST_CONVERSATIONS
from draftline.evaluation.verdict import Verdict
from draftline.jobs.job import Job
from draftline.runs.overfitting import what_would_help
from draftline.runs.rates import Rates
from draftline.runs.tuning import is_round
from draftline.serving.adviser import advice_on_run
from draftline.serving.line import GREEDY_ONLY, is_for_cpu


def summary(job: Job, verdict: Verdict | None) -> Iterator[str]:
    if (status := job.folder.status.read()).skipped_documents or status.skipped_steps:
        yield f"{status.skipped_documents:,} documents and {status.skipped_steps:,} steps were skipped."
    if not status.takes_turns and (rates := Rates.of_whole_run(job.folder)):
        yield f"The bottleneck was the {rates.bottleneck}. The wait for states took {rates.waiting:.0%} of the time."
    if verdict:
        yield from _scores_and_advice(verdict, job.drafter.init)
    # With replay, the two losses are of different text.
    is_comparable = verdict and verdict.outcome == "better" and not (job.data.replay_files and job.data.replay_share)
    if is_comparable and (lever := what_would_help(job.folder.metrics.read())):
        yield lever
    if drafter := job.folder.exported_drafter:
        yield f"The drafter is in {drafter}."
    if not is_round(job.folder) and (advice := advice_on_run(job.folder)):  # `tune` says what becomes of its drafters.
        yield f"\n{advice}"
        if advice.serves_drafter and job.run.device == "cpu" and not is_for_cpu(job):
            yield f"\nThat line is for a GPU. {GREEDY_ONLY} Here, `draftline serve-drafter` serves it greedily."


def _scores_and_advice(verdict: Verdict, init: str | None) -> Iterator[str]:
    scores = verdict.held_out
    start = "the starting drafter" if init else "untrained"
    tokens = verdict.speculative_tokens
    served = f", with {tokens} speculative token{'s' * (tokens != 1)}" * bool(tokens)
    lengths = f"{scores.best.value:.2f} ({start}: {scores.start.value:.2f})"
    yield f"Acceptance length on held-out documents: {lengths}{served}."
    yield f"{verdict.title}: {verdict}"
    yield from verdict.context_notes()
    for name, other in verdict.others.items():
        too_few = f" An outcome needs {FEWEST_CONVERSATIONS}." if other.is_too_small else ""
        yield (
            f"On {name}: {other.outcome}. It has {other.best.value:.2f} "
            f"against {other.start.value:.2f}, or {other.ratio} times, on {other.conversations:,} conversations."
            f"{too_few}"
        )
    if any(other.outcome == "worse" for other in verdict.others.values()):
        yield "To forget less, train again with a lower train.lr, or replay more: see data.replay_share."
    if verdict.outcome == "mixed":
        yield f"It gains on the new data and loses elsewhere. Unless you serve only the new traffic, keep {init}."
    if verdict.outcome == "worse":
        yield "Train again, with a lower train.lr or more data."
