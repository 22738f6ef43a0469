"""Splits the command in two processes, so that whichever is killed, the other leaves nothing behind.

The one that the user sees only waits. If it is killed, the kernel tells the launcher to stop as on Ctrl-C,
with a checkpoint. If the launcher is killed, the guardian ends its orphans and empties the volume.
"""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil

from draftline.control.stop import tidy
from draftline.errors import RunFailed
from draftline.run.children import adopt_orphans, stop_with_parent
from draftline.run.folder import KILLED, RunFolder
from draftline.run.status import SAVING, STOP_GRACE_SECONDS

_ORPHAN_SECONDS = 20


def guard(folder: RunFolder) -> None:
    """Returns in the launcher alone. Call it before any thread has started."""
    guardian = os.getpid()
    adopt_orphans()
    sys.stdout.flush()
    if not (launcher := os.fork()):
        os.setsid()  # or it would get a terminal's signals twice
        stop_with_parent()
        if os.getppid() != guardian:
            raise KeyboardInterrupt
        return

    def forward(number: int, _frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(launcher, signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP]))
    for number in numbers:
        signal.signal(number, forward)
    while (ended := os.wait())[0] != launcher:
        pass  # an orphan
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)
    _end_orphans(folder)
    if (status := os.waitstatus_to_exitcode(ended[1])) < 0:
        tidy(folder)
        raise RunFailed(KILLED)
    sys.exit(status)


def _end_orphans(folder: RunFolder) -> None:
    """They have had SIGTERM from the kernel. Only a checkpoint is worth a long wait."""
    began = busy = time.monotonic()
    while psutil.wait_procs(psutil.Process().children(recursive=True), timeout=0.2)[1]:
        now = time.monotonic()
        with suppress(OSError):
            if folder.status.read().activity == SAVING and now - began < STOP_GRACE_SECONDS:
                busy = now
        if now - busy > _ORPHAN_SECONDS:
            for orphan in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    orphan.kill()
            return
