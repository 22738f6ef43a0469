"""Splits a command into two processes, so that whichever one is killed, the other cleans up.

The supervisor is the process that the user sees, and it only waits. If it is killed, the kernel tells the launcher to
stop with a checkpoint. If the launcher is killed, the supervisor ends its orphans and empties the volume.
"""

import os
import shlex
import signal
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from draftline.errors import RunFailed
from draftline.launch.stop import clean_up_killed_run
from draftline.runs.folder import KILLED, RunFolder
from draftline.runs.status import STOP_GRACE_SECONDS, Phase
from draftline.system.processes import adopt_orphans, kill_descendants, stop_with_parent
from draftline.system.stopping import requests_held_back

_ORPHAN_SECONDS = 20


def supervise(folder: RunFolder) -> None:
    """Forks, and returns only in the launcher. Call it before any thread has started."""
    supervisor = os.getpid()
    adopt_orphans()
    sys.stdout.flush()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP]))

    def forward(number: int, _frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(launcher, signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    with requests_held_back():
        if not (launcher := os.fork()):
            os.setsid()  # Otherwise the launcher would get a terminal's signals twice.
            stop_with_parent()
            if os.getppid() != supervisor:
                raise KeyboardInterrupt
            return
        for number in numbers:
            signal.signal(number, forward)
    while (ended := os.wait())[0] != launcher:
        pass  # The process that ended was an orphan.
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)
    _end_orphans(folder)
    if (status := os.waitstatus_to_exitcode(ended[1])) < 0:
        clean_up_killed_run(folder)
        raise RunFailed(KILLED)
    sys.exit(status)


def _end_orphans(folder: RunFolder) -> None:
    """Waits for the orphans to end, and kills those that do not.

    The kernel has already sent them SIGTERM. They get a long wait only while they are saving a checkpoint.
    """
    began = last_saving = time.monotonic()
    while psutil.wait_procs(psutil.Process().children(recursive=True), timeout=0.2)[1]:
        now = time.monotonic()
        with suppress(OSError):  # The orphans must be ended even if the folder can't be read.
            if folder.status.read().phase == Phase.SAVING and now - began < STOP_GRACE_SECONDS:
                last_saving = now
        if now - last_saving > _ORPHAN_SECONDS:
            kill_descendants(os.getpid())
            return


def detach(folder: RunFolder) -> None:
    """Forks, and returns only in the background process.

    The calling process exits once the run has started or has been refused.
    """
    began, run = time.time(), 0
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as error_output:
        try:
            with requests_held_back():
                if not (run := os.fork()):
                    os.setsid()
                    devnull = os.open(os.devnull, os.O_RDWR)
                    for stream, replacement in enumerate((devnull, devnull, error_output.fileno())):
                        os.dup2(replacement, stream)
                    return
            while not _has_started(folder, began):
                ended, status = os.waitpid(run, os.WNOHANG)
                if ended:
                    error_output.seek(0)
                    sys.stderr.write(error_output.read())
                    sys.exit(abs(os.waitstatus_to_exitcode(status)))
                time.sleep(0.05)
        except KeyboardInterrupt:
            if run:  # The terminal's signals no longer reach it.
                os.kill(run, signal.SIGTERM)
            raise
    quoted_path = shlex.quote(str(folder.path))
    print(f"Running in the background.\n  draftline logs --follow {quoted_path}\n  draftline stop {quoted_path}")
    sys.exit(0)


def _has_started(folder: RunFolder, since: float) -> bool:
    with suppress(OSError):  # The run itself says what is wrong with its folder.
        return folder.status.read().started >= since
    return False
