"""Checks that the server can get the target, split it over its GPUs, and return its hidden states."""

from collections.abc import Iterator

from packaging.version import Version

from draftline.jobs.finding import Finding, gib, judge
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.system import machine
from draftline.target.files import read_weights


def check_vllm(job: Job, _placement: Placement) -> Iterator[Finding]:
    server = job.server
    if server.engine != "vllm" or not (installed := machine.installed("vllm")):
        return
    fixed_in = [("0.24", "has no states for a chunked prompt")]
    if job.target.hybrid:
        fixed_in.append(("0.25", "refuses a hybrid, or returns zeros for it"))
    if server.tensor_parallel > 1:
        fixed_in.append(("0.31", "leaks cache blocks under tensor parallelism"))
    faults = [fault for version, fault in fixed_in if Version(installed).release < Version(version).release]
    text = f"vLLM {installed} {' and '.join(faults) or 'can return these states'}."
    yield judge(not faults, text, "Install the pinned version: `make build`, or `make setup-vllm`.")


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
