"""Prepares a run whose loss has diverged, so that it can be resumed with a lower learning rate."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from draftline.errors import RunFailed
from draftline.jobs.job import Job
from draftline.runs.checkpoints import set_aside, step_of
from draftline.runs.folder import RunFolder

_DIVERGED = re.compile(r"(.* is not finite at step [1-9].*?) Try a lower train\.lr")
_BLOWN_UP = 3  # A loss that is this many times the first step's comes from weights that have already diverged.
_HIGHEST_ADVISED_LR = 6e-4


@contextmanager
def recovering_from_divergence(job: Job) -> Iterator[None]:
    try:
        yield
    except RunFailed as error:
        if not (found := _DIVERGED.match(str(error))):
            raise
        job.folder.diverged.touch()
        cause, train = found[1], job.config.train
        if steps := _set_aside_diverged(job.folder):
            cause += f" The checkpoints from step {steps[0]:,} on had already diverged, and are now named diverged-*."
        remedy = f"Add train.lr={min(train.lr / 3, _HIGHEST_ADVISED_LR):.2g} to the command, or another lower rate."
        remedy += " If it fails again, add train.fp8=false too." * train.fp8
        raise RunFailed(f"{cause}\nWhat to do: {remedy}") from None


def _set_aside_diverged(folder: RunFolder) -> list[int]:
    """Renames the checkpoints after which no step had a sound loss. Returns their steps."""
    losses = {line["step"]: line["loss"] for line in folder.metrics.read() if line.get("loss") is not None}
    if 1 not in losses:  # Without it, nothing shows which losses are sound.
        return []
    # A step's loss is computed before its update, so it tells about the weights of the step before.
    last_sound = max(step for step, loss in losses.items() if loss <= _BLOWN_UP * abs(losses[1])) - 1
    diverged = [path for path in folder.checkpoints() if step_of(path) > last_sound]
    for path in diverged:
        set_aside(path, "diverged")
    return list(map(step_of, diverged))
