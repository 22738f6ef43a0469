"""Checks that the server can get the target, and split it over its GPUs."""

from collections.abc import Iterator

from draftline.jobs.finding import Finding, gib, judge
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.target.files import read_weights


def check_heads(job: Job, _placement: Placement) -> Iterator[Finding]:
    if (size := job.server.tensor_parallel) > 1:
        fits = job.target.splits_over(size)
        sizes = ", ".join(str(n) for n in range(1, 17) if job.target.splits_over(n))
        text = f"The target's heads {'split' if fits else 'do not split'} over {size} GPUs."
        yield judge(fits, text, f"Give the server one of these numbers of GPUs: {sizes}.")


def check_access(job: Job, _placement: Placement) -> Iterator[Finding]:
    weights = read_weights(job.target.locator)
    if weights.refusal:
        yield Finding(weights.refusal, weights.remedy)
    else:
        where = f"{gib(weights.to_download)} is still to download" if weights.to_download else "all are here"
        yield Finding(f"The target's weights take {gib(weights.size)}, and {where}.")
