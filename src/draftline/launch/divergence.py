"""Prepares a run whose loss has diverged, so that it can be resumed with a lower learning rate."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from draftline.errors import Diverged
from draftline.jobs.job import Job
from draftline.runs.checkpoints import set_aside, step_of
from draftline.runs.folder import RunFolder

_BLOWN_UP = 3  # A step is bad if its loss is this many times the median of the recent good ones.
_RECOVERY_STEPS = 100  # A run has recovered from a bad step after this many good ones.
_HIGHEST_ADVISED_LR = 6e-4


@contextmanager
def recovering_from_divergence(job: Job) -> Iterator[None]:
    try:
        yield
    except Diverged as error:
        if not error.step:  # No learning rate has had any effect yet.
            raise
        job.folder.diverged.touch()
        cause, train = error.cause, job.train
        if steps := _set_aside_diverged(job.folder, error.step):
            cause += f" The checkpoints from step {steps[0]:,} on had already diverged, and are now named diverged-*."
        lower_lr = min(train.lr / 3, _HIGHEST_ADVISED_LR)
        remedy = f"Add train.lr={lower_lr:.2g} to the command, or another lower rate."
        remedy += " If it fails again, add train.fp8=false too." * train.fp8
        raise Diverged(cause, remedy, step=error.step, lower_lr=lower_lr) from None


def _set_aside_diverged(folder: RunFolder, failed_at: int) -> list[int]:
    """Renames the checkpoints that hold diverged weights, and returns their steps."""
    # A step's loss is computed before its update, so the weights of the step before it were already bad.
    first_bad = _start_of_divergence(folder.metrics.read(), failed_at) - 1
    diverged = [path for path in folder.checkpoints() if step_of(path) >= first_bad]
    for path in diverged:
        set_aside(path, "diverged")
    return list(map(step_of, diverged))


def _start_of_divergence(metrics: list[dict[str, Any]], failed_at: int) -> int:
    """Returns the first of the bad steps that led to the failure.

    A few ordinary losses between them are no recovery, because weights that overflow give a uniform guess.
    """
    recent, bad = deque[float](maxlen=_RECOVERY_STEPS), []
    for line in metrics:
        if "loss" not in line or (line["loss"] is None and line.get("skipped_documents")):
            continue
        loss = line["loss"]
        if loss is None or not line.get("gradient_norm") or (recent and loss > _BLOWN_UP * median(recent)):
            bad.append(line["step"])
        else:
            recent.append(abs(loss))
    start = failed_at
    while bad and start - bad[-1] <= _RECOVERY_STEPS:
        start = bad.pop()
    return start
