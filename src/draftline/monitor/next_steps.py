"""Says what the user can do next with a run that has ended."""

import shlex
from contextlib import suppress
from typing import NamedTuple

from draftline.errors import BadInput, Diverged
from draftline.runs.checkpoints import step_of
from draftline.runs.folder import RunFolder
from draftline.runs.status import Stage, State, Status
from draftline.serving.advice import Advice
from draftline.system import node


class NextStep(NamedTuple):
    purpose: str
    command: str


def next_steps(folder: RunFolder, status: Status, advice: Advice | None) -> list[NextStep]:
    """Inside the stack's containers, the commands are given as the make targets that the host has."""
    in_docker, run = node.volume() is not None or status.launch_mode == "paired", str(folder.path)

    def with_config(target: str, command: str, overrides: list[str]) -> str:
        if not in_docker:
            return shlex.join(["draftline", command, str(folder.config), *overrides])
        settings = f" SET={shlex.quote(shlex.join(overrides))}" * bool(overrides)
        return f"make {target} CONFIG={shlex.quote(str(folder.config))}{settings}"

    trains = "train" if status.launch_mode == "foreign" else "run"  # `run` would start a server of its own.
    if status.state in (State.STOPPED, State.FAILED):
        overrides, error = _overrides_if_moved(folder), status.exception
        if isinstance(error, Diverged) and error.lower_lr:
            overrides.append(f"train.lr={error.lower_lr:.2g}")
        return [NextStep(_how_it_resumes(folder, status), with_config("train", trains, overrides))]
    if status.state != State.DONE:
        return []
    if status.verdict == "worse":
        again = [f"run.dir={run}-again", "handoff.dir=null", _lower_rate(folder)]
        return [NextStep("Do not serve it. Train again", with_config("train", trains, again))]
    moved, export = _overrides_if_moved(folder), shlex.join([run, f"{run}-drafter"])
    steps = []
    if not advice or advice.serves_drafter:
        serve = "Serve it only on the new traffic" if status.verdict == "mixed" else "Serve it"
        steps.append(NextStep(serve, with_config("serve", "serve-drafter", moved)))
    if not advice or advice.basis != "measured":
        steps.append(NextStep("Measure its speed", with_config("bench", "bench", moved)))
    return [
        *steps,
        NextStep("Export it", f"make export ARGS={shlex.quote(export)}" if in_docker else f"draftline export {export}"),
    ]


def _how_it_resumes(folder: RunFolder, status: Status) -> str:
    if status.stage in (Stage.COMPARE, Stage.EXPORT):
        return f"Training has finished, so the run goes on with the {status.stage} stage. Resume it"
    if checkpoints := folder.checkpoints():
        return f"The run goes on after step {step_of(checkpoints[-1]):,}. Resume it"
    if status.stage == Stage.REGENERATE:
        return "The finished rows are kept, so the run goes on with the next row. Resume it"
    if Stage.REGENERATE in status.stages:
        return "The regenerated rows are kept, and training begins at its first step. Resume it"
    return "No step has been saved yet. Start it again"


def _lower_rate(folder: RunFolder) -> str:
    with suppress(BadInput):
        return f"train.lr={folder.read_settings().train.lr / 3:.2g}"
    return "train.lr=LOWER_RATE"


def _overrides_if_moved(folder: RunFolder) -> list[str]:
    """The config of a run that was moved or copied still names the folders in which it ran."""
    with suppress(BadInput):
        if folder.read_settings().run.dir.resolve() != folder.path.resolve():
            return [f"run.dir={folder.path}", "handoff.dir=null"]
    return []
