"""Runs child processes that stop on request and never outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from draftline.errors import DraftlineError, Killed, RunFailed
from draftline.system.command import ErrorFile
from draftline.system.logs import RESTART_MARK, error_excerpt
from draftline.system.private import open_private

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: None


class Child:
    """Runs a Python module in a new process group. Signals are only ever sent to that group."""

    def __init__(self, name: str, module: Sequence[str], env: Mapping[str, str], log: Path | None = None) -> None:
        self.name, self.log, self._error_file = name, log, ErrorFile()
        with ExitStack() as stack:
            output = stack.enter_context(open_private(log, "ab")) if log else None
            if output and output.tell():
                output.write(f"\n{RESTART_MARK}\n".encode())
                output.flush()
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", *module],  # -P keeps the working folder off sys.path.
                env={**env, **self._error_file.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=stop_with_parent,
            )

    @property
    def exit_status(self) -> int | None:
        return self.process.poll()

    def ask_to_stop(self) -> None:
        self.process.terminate()

    def stop(self, grace_seconds: float) -> None:
        """Sends SIGTERM, waits for up to `grace_seconds`, and then kills what is left of the process group."""
        self.ask_to_stop()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    @property
    def ending(self) -> str:
        status = self.process.returncode
        if status < 0:
            return f"{self.name} was killed by {signal.Signals(-status).name}."
        # vLLM exits with 0 after its engine has crashed, and that status would read as a success.
        return f"{self.name} ended with status {status}." if status else f"{self.name} ended unexpectedly."

    def failure(self) -> DraftlineError:
        """Returns an error that says how the process ended, with what it has reported and an excerpt of its log."""
        if reported := self._error_file.read():
            error = reported.passed_on(self.ending)
        else:
            error = (Killed if self.process.returncode == -signal.SIGKILL else RunFailed)(self.ending)
        return error.with_parts(details=error_excerpt(self.log)) if self.log else error


class Service:
    """A child that is restarted when it ends or hangs, up to `restarts` times, but not if it was never ready.

    A server can hang and still pass its health check. So its clients judge that, and make the file `hang_report`.
    """

    def __init__(
        self,
        start: Callable[[], Child],
        is_ready: Callable[[], bool],
        restarts: int,
        say: Callable[[str], None],
        hang_report: Path | None = None,
    ) -> None:
        self._start, self._is_ready, self._restarts, self._log = start, is_ready, restarts, say
        self._hang_report, self._is_loading = hang_report, True
        self.child, self.has_served = start(), False

    def has_ended(self) -> bool:
        """Returns whether the service has ended permanently. If the child needs a restart and may have one, does that.

        Call this often, and from the main thread, because a child ends when the thread that started it ends.
        """
        if self.child.exit_status is not None:
            if not (self.has_served and self._restarts):
                return True
            self._restart(self.child.ending)
        elif self._is_loading:
            if self._is_ready():
                self.has_served, self._is_loading = True, False
                if self._hang_report:  # Any report so far is about an earlier process.
                    self._hang_report.unlink(missing_ok=True)
        elif self._restarts and self._hang_report and self._hang_report.exists():
            kill_descendants(self.child.process.pid)  # They may hang too, and some are in other process groups.
            self._restart(f"{self.child.name} left a request unanswered for its whole time limit, and was killed.")
        return False

    def _restart(self, cause: str) -> None:
        self._restarts -= 1
        self._log(f"{cause} Starting it again; server.restarts allows {self._restarts} more after this.")
        self.child.stop(grace_seconds=0)
        self.child, self._is_loading = self._start(), True


def kill_descendants(pid: int) -> None:
    """The process must be this one, or a child that has not been waited for, so that its id is still its own."""
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def stop_with_parent() -> None:
    """Tells the kernel to send SIGTERM to this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def end_after_parent(seconds: float) -> None:
    """Makes this process exit `seconds` after its parent has ended, even if it is hanging by then."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        time.sleep(seconds)
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()


def adopt_orphans() -> None:
    """Makes descendants that lose their parent become children of this process, so that it can still find them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
