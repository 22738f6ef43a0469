"""Finds a run to plan from, and computes its costs from its metrics."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from draftline.config import Config
from draftline.errors import BadInput
from draftline.hidden_states.sources import choose_source
from draftline.jobs.traffic import crossings
from draftline.planning.hours import Costs
from draftline.runs.folder import RunFolder
from draftline.runs.rates import WARM_UP_STEPS, measured_steps
from draftline.runs.settings import Settings

FEWEST_STEPS = 10
_ADVICE = "`make test-run` takes enough steps, and so does any run with train.min_steps=24."
_WITHOUT_A_RUN = "Or plan with no run: give --gpu NAME --gpus N."


@dataclass(frozen=True)
class Measured:
    folder: RunFolder
    settings: Settings
    costs: Costs
    steps: int  # the number of steps from which the costs were computed

    @classmethod
    def find(cls, config: Config) -> Self:
        """Uses the job's own run if it has enough steps, or else the newest run under runs/ with the same target."""
        job_folder, model = RunFolder(config.run_dir), config.target_name
        errors = []
        for folder in (job_folder, *RunFolder.newest_first()):
            with suppress(BadInput):
                if folder.read_settings().target.model == model:
                    try:
                        return cls.of(folder)
                    except BadInput as error:
                        errors.append(error)
        raise next(
            iter(errors), BadInput(f"No run of {model} has measured this machine yet. {_ADVICE} {_WITHOUT_A_RUN}")
        )

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        settings, status, lines = folder.read_settings(), folder.observe(), measured_steps(folder)
        seconds, waited, computing, flops, serving = _columns(lines, "seconds waited computing flops serving_seconds")
        serving = np.diff(serving, prepend=0)  # the server's time during each step
        # A server on the same device slows the trainer down, so only steps in which it was idle are used.
        steady = (np.arange(len(lines)) >= WARM_UP_STEPS) & ((serving == 0) | (not status.shared_device))
        if steady.sum() < FEWEST_STEPS or not lines[-1]["served_tokens"]:
            condition = " with the server at rest" if status.shared_device else ""
            raise BadInput(
                f"{folder.path} has too few steps to plan from: {steady.sum()} after warm-up"
                f"{condition}, and {FEWEST_STEPS} are needed. {_ADVICE}"
            )
        flop = computing[steady].sum() / flops[steady].sum()
        step = max(0, (seconds - waited - computing)[steady].mean())
        # A run of release 0.1.0 did not time its updates apart.
        updating = min(step, np.array([line.get("updating") or 0 for line in lines])[steady].mean())
        busy = serving.sum()
        if status.shared_device and not settings.server.take_turns:
            # Part of the time counted for the server was really used by the trainer.
            busy = max(busy / 4, busy - ((step + flop * flops) * np.minimum(1, serving / seconds)).sum())
        workers = settings.train.workers
        costs = Costs(
            served_token=float(busy / lines[-1]["served_tokens"]) * server_gpus(settings),
            flop=float(flop) * workers,
            step=float(step - updating),
            validated_anchor=workers / status.validation_rate if status.validation_rate else 0,
            checkpoint=status.checkpoint_seconds or 0,
            startup=status.startup_seconds or 0,
            shared=status.shared_device,
            generated_token=1 / status.generation_rate if status.generation_rate else 0,
            # Among several workers, the update is mostly traffic.
            traffic=float(updating) / crossings(workers) if workers > 1 else 0,
            optimizer=float(updating) if workers == 1 else 0,
        )
        return cls(folder, settings, costs, int(steady.sum()))


def server_gpus(settings: Settings) -> int:
    """Returns the number of the server's GPUs. A remote server counts as one GPU, and so do offline states."""
    return choose_source(settings).size(settings.server)


def _columns(lines: Sequence[dict[str, Any]], keys: str) -> list[np.ndarray]:
    return [np.array([line[key] for line in lines], float) for key in keys.split()]
