"""Says what the user can do next with a run that has ended."""

import shlex
from typing import NamedTuple

from draftline.runs.checkpoints import best_of
from draftline.runs.folder import RunFolder
from draftline.runs.status import State, Status
from draftline.system import node


class NextStep(NamedTuple):
    purpose: str
    command: str


def next_steps(folder: RunFolder, status: Status) -> list[NextStep]:
    """Inside the stack's containers, the commands are given as the make targets that the host has."""
    in_docker, run = node.volume() is not None, str(folder.path)
    config = shlex.quote(str(folder.config))
    if status.state == State.STOPPED:
        return [NextStep("Resume it", f"make train CONFIG={config}" if in_docker else f"draftline run {config}")]
    if status.state != State.DONE:  # A failure's own message says what to do.
        return []
    if status.verdict == "worse":
        again = f"{shlex.quote(f'run.dir={run}-again')} handoff.dir=null train.lr=LOWER_RATE"
        command = (
            f"make train CONFIG={config} SET={shlex.quote(again)}" if in_docker else f"draftline run {config} {again}"
        )
        return [NextStep("Do not serve it. Train again", command)]
    export = shlex.join([run, f"{run}-drafter", *["--checkpoint", "best"] * bool(best_of(folder.checkpoints()))])
    return [
        NextStep("Serve it", f"make serve CONFIG={config}" if in_docker else f"draftline serve-drafter {config}"),
        NextStep("Export it", f"make export ARGS={shlex.quote(export)}" if in_docker else f"draftline export {export}"),
    ]
