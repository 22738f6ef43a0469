"""What a finished run has achieved, and how to use it."""

import shlex
from collections.abc import Iterator

from draftline.drafter.formats import serving_flags, speculation_flags
from draftline.drafter.spec import DrafterSpec
from draftline.jobs.job import Job
from draftline.runs.checkpoints import best_of


def verdict(job: Job) -> Iterator[str]:
    if (status := job.folder.status.read()).skipped_documents or status.skipped_steps:
        yield f"{status.skipped_documents:,} documents and {status.skipped_steps:,} steps were skipped."
    scores = {step: line["acceptance_length"] for step, line in job.folder.metrics.validations().items()}
    start = "the starting drafter" if job.config.drafter.init else "untrained"
    yield f"Acceptance length on held-out documents: {scores[max(scores)]:.2f} ({start}: {scores[min(scores)]:.2f})."
    yield from better_drafters(job, scores)
    yield f"Serve the drafter with:\n\n  {shlex.join(serve_command(job))}"


def better_drafters(job: Job, scores: dict[int, float]) -> list[str]:
    """Warnings, from the held-out acceptance length at each step that was validated."""
    first, last, warnings = scores[min(scores)], scores[max(scores)], []
    if job.config.drafter.init and first > last:
        warnings.append(
            f"WARNING: The starting drafter scored better than the last step: {first:.3f} against {last:.3f}. "
            "Keep it, or train again with a lower train.lr or more data."
        )
    if (best := best_of(job.folder.checkpoints())) and (best.acceptance_length or 0) > last:
        command = shlex.join(["draftline", "export", str(job.folder.path), "OUT", "--checkpoint", "best"])
        warnings.append(
            f"WARNING: Step {best.step:,} scored better than the last: {best.acceptance_length:.3f} against "
            f"{last:.3f}. To have that drafter: {command}"
        )
    return warnings


def serve_command(job: Job) -> list[str]:
    spec, thinking = DrafterSpec.of(job.config, job.target), job.config.data.thinking
    flags = speculation_flags(str(job.folder.drafter), spec.speculative_tokens, thinking, spec.architecture.vllm_method)
    return ["vllm", "serve", job.target.name, *flags, *serving_flags(job.target)]
