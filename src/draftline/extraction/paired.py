"""`draftline serve --paired` is the Compose stack's server. It runs exactly as long as the stack's trainer does.

The trainer checks and resolves the job, and names its file. The server then reads the job from there, as
it would under `draftline run`. So the two can't disagree, and no model is loaded for a job that is refused.
"""

import json
import math
import os
import time
from contextlib import suppress
from pathlib import Path

from draftline.errors import RunFailed
from draftline.hidden_states.sources import start_server
from draftline.jobs.job import Job
from draftline.runs.folder import RunFolder
from draftline.runs.heartbeat import gpu_labels, heartbeat
from draftline.system import machine
from draftline.system.liveness import PATIENCE_SECONDS, LivenessLock
from draftline.system.logs import LogFollower


def serve_paired(volume: Path) -> RunFolder | None:
    """Serves until the trainer has ended. Returns the run's folder, if the trainer has named one."""
    server_lock, trainer_lock = LivenessLock(volume, "server"), LivenessLock(volume, "trainer")
    folder, gpus = None, machine.visible_gpus()  # If the container loses them later, its server reports that.
    with server_lock.held():
        if not trainer_lock.wait_until_held():
            raise RunFailed(f"No trainer was seen in {PATIENCE_SECONDS} s, so the server ends. See the trainer's log.")
        while trainer_lock.is_held:
            if request := trainer_lock.read_message():
                folder = _serve_while_requested(request, gpus, server_lock, trainer_lock)
            time.sleep(0.1)
    print("The trainer has ended, and so does the server.")
    return folder


def _serve_while_requested(
    request: str, gpus: tuple[str, ...], server_lock: LivenessLock, trainer_lock: LivenessLock
) -> RunFolder:
    job = Job.read(Path(request))
    folder = job.folder
    follower = LogFollower(folder.log("server"))
    follower.new_lines()  # What an earlier stage's server wrote has been shown already.
    server = start_server(Path(request), os.environ)

    def watch(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (
            trainer_lock.is_held
            and trainer_lock.read_message() == request
            and not server.has_ended()
            and time.monotonic() < deadline
        ):
            _echo(follower)
            time.sleep(0.2)

    try:
        with heartbeat(folder.gauges("server"), gpu_labels("server", gpus, job.server.gpus)):
            watch(math.inf)
        if server.child.exit_status is not None:
            error = server.child.failure()
            with suppress(OSError):  # If the volume is full, the trainer still sees that the lock is released.
                server_lock.write_message(json.dumps(error.as_json()))
            raise error
    except KeyboardInterrupt:
        watch(30)  # Docker may be stopping both at once, and the trainer's last step still needs states.
        raise
    finally:
        server.child.stop(grace_seconds=20)
        _echo(follower)
    return folder


def _echo(follower: LogFollower) -> None:
    for line in follower.new_lines():
        print(line, flush=True)
