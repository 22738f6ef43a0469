"""Implements `draftline stop`, and cleans up after a run that was killed."""

import sys
import time
from contextlib import suppress

from draftline.errors import BadInput, RunFailed
from draftline.hidden_states.volume import Volume
from draftline.jobs.job import Job
from draftline.runs.folder import KILLED, RunFolder
from draftline.runs.status import STOP_GRACE_SECONDS
from draftline.system.locks import locked_folder
from draftline.system.printable import printable


def stop(folder: RunFolder) -> None:
    """Asks the run to stop, and waits until it has.

    The request is a file and not a signal, because a file also reaches a container and can't stop the wrong process.
    """
    if not folder.is_live:
        clean_up_killed_run(folder)
        print(f"No run is live in {folder.path}.")
        return
    folder.stop_request.touch()
    print(f"Stopping {folder.path}. A run that is training saves a checkpoint first.", flush=True)
    deadline = time.monotonic() + STOP_GRACE_SECONDS + 60
    while folder.is_live:
        if time.monotonic() > deadline:
            raise RunFailed(f"The run in {folder.path} does not answer. Its process id is {folder.status.read().pid}.")
        folder.stop_request.touch()  # A run that was still starting may have deleted the first request.
        time.sleep(0.2)
    folder.stop_request.unlink(missing_ok=True)
    status = folder.observe()
    if error := status.exception:
        raise error.passed_on("The run failed as it stopped.")
    print(f"{status.state} at step {status.step:,}.")


def clean_up_killed_run(folder: RunFolder) -> None:
    """If the run was killed, this records that in its folder and empties the volume.

    A run that is live or has ended normally is not changed.
    """
    if not folder.status.path.exists() or folder.is_live or folder.status.read().state.is_final:
        return
    try:
        with folder.owned():
            _clean_up(folder)
    except BadInput as error:
        print(printable(f"WARNING: The run's hidden states may still be in handoff.dir. {error}"), file=sys.stderr)


def _clean_up(folder: RunFolder) -> None:
    with suppress(BadInput):  # A damaged status may be that of a run that has finished.
        if folder.status.read_strictly().state.is_final:
            return
        folder.status.fail(RunFailed(KILLED))
    folder.remove_leftovers()
    handoff = (Job.read(folder.job) if folder.job.exists() else folder.read_settings()).handoff
    if handoff.dir.is_dir():
        with locked_folder(handoff.dir, "handoff.dir"):
            Volume(handoff.dir, handoff.timeout_seconds).sweep(and_remove=True)
