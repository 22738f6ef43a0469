"""`draftline status` and `draftline logs`."""

import sys
import time

from draftline.errors import RunFailed
from draftline.run.folder import RunFolder
from draftline.run.logs import Follower
from draftline.run.status import State


def show_status(folder: RunFolder, as_json: bool) -> None:
    status = folder.observe()
    if as_json:
        print(status.model_dump_json())
        return
    facts = [f"{folder.path}: {status.state}"]
    if not status.state.is_final:
        facts.append(status.activity)
    if status.steps:
        facts.append(f"step {status.step:,} of {status.steps:,}")
    if status.loss is not None:
        facts.append(f"loss {status.loss:.3f}")
    if status.acceptance_length is not None:
        facts.append(f"acceptance length {status.acceptance_length:.2f} at step {status.validated_step:,}")
    print(", ".join(facts) + (f"\n{status.error}" if status.error else ""))


def show_logs(folder: RunFolder, follow: bool) -> None:
    """When following, ends as the run does, and with its exit status."""
    follower, shown = Follower(folder.log("run")), ""
    while True:
        live = follow and folder.is_live
        for line in follower.new_lines():
            print(line, flush=True)
            shown = (shown + line + "\n")[-(2**16) :]
        if not live:
            break
        time.sleep(0.2)
    status = folder.observe()
    if follow and status.state != State.DONE:
        if status.error and status.error in shown:
            sys.exit(status.exit_status)
        raise RunFailed(status.error or "Stopped before the end.")
