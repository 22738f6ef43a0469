"""Prepares a run whose loss has diverged, so that it can be resumed with a lower learning rate."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from draftline.errors import RunFailed
from draftline.jobs.job import Job
from draftline.runs.checkpoints import set_aside, step_of
from draftline.runs.folder import RunFolder

_DIVERGED = re.compile(r"(.* is not finite at step [1-9].*?) Try a lower train\.lr")
# A loss that is this many times the median of the recent sound ones comes from weights that have already diverged.
_BLOWN_UP, _RECENT_STEPS = 3, 100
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
    if not losses:
        return []
    sound, last_sound = deque[float](maxlen=_RECENT_STEPS), 0
    for step, loss in losses.items():
        if not sound or loss <= _BLOWN_UP * median(sound):
            sound.append(abs(loss))
            last_sound = step - 1  # A step's loss is computed before its update, with the weights of the step before.
    diverged = [path for path in folder.checkpoints() if step_of(path) > last_sound]
    for path in diverged:
        set_aside(path, "diverged")
    return list(map(step_of, diverged))
