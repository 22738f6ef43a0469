"""Describes a node by a run on it, whose metrics give the costs."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from draftline.config import Config
from draftline.errors import BadInput
from draftline.hidden_states.sources import choose_source
from draftline.jobs.traffic import crossings
from draftline.planning.hours import Costs, turn_seconds_per_token
from draftline.planning.node import Node
from draftline.runs.folder import RunFolder
from draftline.runs.rates import WARM_UP_STEPS, Rates, measured_steps
from draftline.system import machine

_FEWEST_STEPS = 10
_ADVICE = "`make test-run` takes enough steps, and so does any run with train.min_steps=24."


def measured_node(config: Config, run_dir: Path | None) -> Node:
    folder = RunFolder.find(run_dir) if run_dir else _find_run(config)
    run, (costs, steps) = folder.read_settings(), measure(folder)
    if run.target.model != config.target_name:
        raise BadInput(f"{folder.path} is a run of {run.target.model}, and says nothing of {config.target.model}.")
    keys = ["run.device", "server.engine", "server.take_turns"]
    if not (config.server.gpus or config.server.replicas or config.server.tensor_parallel):
        keys += ["server.replicas", "server.tensor_parallel"]
    settings = {key: run.values()[key] for key in keys}
    settings["train.workers"] = len(config.train.gpus or ()) or run.train.workers
    modelled = [f"The hours, from {steps} of that run's steps. They leave out preparing the data."]
    if config.data.regenerate and costs.generated_token:
        modelled.append("Regeneration. It takes less time if that run's rows did not fill the GPUs.")
    elif config.data.regenerate:
        modelled.append("The hours leave out regeneration, because that run took its responses from the cache.")
    turn_seconds = costs.startup + costs.checkpoint
    return Node(
        name=f"the machine that ran {folder.path}",
        settings=settings | config.given(),
        gpu_bytes=machine.gpu_memory(machine.visible_gpus()) if run.run.device == "cuda" else None,
        costs=lambda job, work, _: replace(costs, turn_token=turn_seconds_per_token(job, work, turn_seconds)),
        basis={"measured": [f"In {folder.path}, {Rates.of(folder)}."], "modelled": modelled, "assumed": []},
        details={"gpu": None, "measured": {"run": str(folder.path), "steps": steps}},
        run=run,
        shared=costs.shared,
    )


def measure(folder: RunFolder) -> tuple[Costs, int]:
    """Returns a run's costs, and the number of steps from which they were computed."""
    settings, status, lines = folder.read_settings(), folder.observe(), measured_steps(folder)
    keys = ("seconds", "waited", "computing", "flops", "serving_seconds")
    seconds, waited, computing, flops, serving = (np.array([line[key] for line in lines], float) for key in keys)
    serving = np.diff(serving, prepend=0)  # the server's time during each step
    # A server on the same device slows the trainer down, so only steps in which it was idle are used.
    steady = (np.arange(len(lines)) >= WARM_UP_STEPS) & ((serving == 0) | (not status.shared_device))
    if steady.sum() < _FEWEST_STEPS or not lines[-1]["served_tokens"]:
        condition = " with the server at rest" if status.shared_device else ""
        raise BadInput(
            f"{folder.path} has too few steps to plan from: {steady.sum()} after warm-up"
            f"{condition}, and {_FEWEST_STEPS} are needed. {_ADVICE}"
        )
    flop = computing[steady].sum() / flops[steady].sum()
    step = max(0, (seconds - waited - computing)[steady].mean())
    updating = min(step, np.array([line.get("updating") or 0 for line in lines])[steady].mean())
    busy = serving.sum()
    if status.shared_device and not settings.server.take_turns:
        # Part of the time counted for the server was really used by the trainer.
        busy = max(busy / 4, busy - ((step + flop * flops) * np.minimum(1, serving / seconds)).sum())
    workers, server_gpus = settings.train.workers, choose_source(settings).size(settings.server)
    costs = Costs(
        served_token=float(busy / lines[-1]["served_tokens"]) * server_gpus,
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
    return costs, int(steady.sum())


def _find_run(config: Config) -> RunFolder:
    """Returns the job's own run if it has enough steps, or else the newest such run of its target under runs/."""
    model, refusal = config.target_name, None
    for folder in (RunFolder(config.run_dir), *RunFolder.newest_first()):
        with suppress(BadInput):  # The folder may hold no run yet.
            if folder.read_settings().target.model == model:
                try:
                    measure(folder)
                    return folder
                except BadInput as error:
                    refusal = refusal or error
    raise refusal or BadInput(
        f"No run of {model} has measured this machine yet. {_ADVICE} Or plan with no run: give --gpu NAME --gpus N."
    )
