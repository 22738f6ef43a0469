"""Says what the user can do next with a run that has ended."""

import shlex
from contextlib import suppress
from typing import NamedTuple

from draftline.errors import BadInput
from draftline.runs.folder import RunFolder
from draftline.runs.status import State, Status
from draftline.serving.advice import Advice
from draftline.system import node


class NextStep(NamedTuple):
    purpose: str
    command: str


def next_steps(folder: RunFolder, status: Status, advice: Advice | None) -> list[NextStep]:
    """Inside the stack's containers, the commands are given as the make targets that the host has."""
    in_docker, run = node.volume() is not None, str(folder.path)

    def with_config(target: str, command: str, overrides: list[str]) -> str:
        if not in_docker:
            return shlex.join(["draftline", command, str(folder.config), *overrides])
        settings = f" SET={shlex.quote(shlex.join(overrides))}" * bool(overrides)
        return f"make {target} CONFIG={shlex.quote(str(folder.config))}{settings}"

    if status.state == State.STOPPED:
        return [NextStep("Resume it", with_config("train", "run", _overrides_if_moved(folder)))]
    if status.state != State.DONE:  # A failure's own message says what to do.
        return []
    if status.verdict == "worse":
        again = [f"run.dir={run}-again", "handoff.dir=null", "train.lr=LOWER_RATE"]
        return [NextStep("Do not serve it. Train again", with_config("train", "run", again))]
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


def _overrides_if_moved(folder: RunFolder) -> list[str]:
    """The config of a run that was moved or copied still names the folders in which it ran."""
    with suppress(BadInput):
        if folder.read_settings().run.dir.resolve() != folder.path.resolve():
            return [f"run.dir={folder.path}", "handoff.dir=null"]
    return []
