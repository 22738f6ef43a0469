"""`draftline run --detach`: the run goes on with no terminal."""

import os
import shlex
import sys
import tempfile
import time
from contextlib import suppress

from draftline.run.folder import RunFolder


def detach(folder: RunFolder) -> None:
    """Returns in the background process alone. The caller's ends once the run has started, or been refused."""
    began = time.time()
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as refusal:
        if not (run := os.fork()):
            os.setsid()
            nothing = os.open(os.devnull, os.O_RDWR)
            for stream, replacement in enumerate((nothing, nothing, refusal.fileno())):
                os.dup2(replacement, stream)
            return
        while not _has_started(folder, began):
            ended, status = os.waitpid(run, os.WNOHANG)
            if ended:
                refusal.seek(0)
                sys.stderr.write(refusal.read())
                sys.exit(abs(os.waitstatus_to_exitcode(status)))
            time.sleep(0.05)
    where = shlex.quote(str(folder.path))
    print(f"Running in the background.\n  draftline logs --follow {where}\n  draftline stop {where}")
    sys.exit(0)


def _has_started(folder: RunFolder, since: float) -> bool:
    with suppress(OSError, ValueError):
        return folder.status.read().started >= since
    return False
