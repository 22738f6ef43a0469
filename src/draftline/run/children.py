"""Child processes that end when they are told to, and never outlive their parent."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_ERROR = re.compile(r"(^|[\])] )[\w.]+Error: ")  # a traceback's last line, after any prefix of the logger's


class Child:
    """A Python module, run in a process group of its own. Only that group is ever signalled."""

    def __init__(self, name: str, module: Sequence[str], env: Mapping[str, str], log: Path | None = None) -> None:
        self.name, self.log = name, log
        tie = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM) if sys.platform == "linux" else None
        with ExitStack() as stack:
            output = stack.enter_context(log.open("ab")) if log else None
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", *module],  # -P: files in the working folder shadow nothing
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=tie,
            )

    @property
    def exit_status(self) -> int | None:
        return self.process.poll()

    def ask_to_stop(self) -> None:
        self.process.terminate()

    def stop(self, grace_seconds: float) -> None:
        """Asks, waits, and then kills whatever is left of the group."""
        self.ask_to_stop()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def obituary(self, lines: int = 8) -> str:
        """How it ended, and its last words."""
        status = self.process.returncode
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        if self.log is None:
            return f"{self.name} {how}."
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 2**20))
            output = file.read().decode(errors="replace").splitlines()
        # vLLM's processes fail one after another, and only the first says why.
        first_error = [line for line in output[:-lines] if _ERROR.search(line)][:1]
        shown = [*first_error, "...", *output[-lines:]] if first_error else output[-lines:]
        return "\n  ".join([f"{self.name} {how}. From {self.log}:", *shown])


def interrupt_on_sigterm() -> None:
    """Lets SIGTERM unwind the stack as Ctrl-C does, so that children are stopped on the way out."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
