"""Runs a process's main function, and reports its error: as text to the user, and as data to the parent process."""

import json
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from draftline.errors import BadInput, DraftlineError, RunFailed
from draftline.system import open_files
from draftline.system.known_failures import explain, recognise
from draftline.system.printable import printable
from draftline.system.stopping import stopping_on_request

_ERROR_FILE = "DRAFTLINE_ERROR_FILE"


class ErrorFile:
    """Receives the error of a child that is started with `environment`, and that uses `run_command`."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"draftline-error-{os.urandom(16).hex()}")  # Only a failure makes it.
        self.environment = {_ERROR_FILE: str(self._path)}
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def read(self) -> DraftlineError | None:
        """Returns None if the child has reported nothing, as when it has crashed or is another program."""
        try:
            return DraftlineError.from_json(json.loads(self._path.read_bytes()))
        except (FileNotFoundError, json.JSONDecodeError):
            return None


def run_command(main: Callable[[], object]) -> None:
    error_file = os.environ.pop(_ERROR_FILE, None)
    open_files.raise_limit()
    with stopping_on_request():
        try:
            main()
        except DraftlineError as error:
            _exit_with(error, error_file)
        except PermissionError as error:
            if not error.filename:
                raise
            advice = "Run this as its owner, or choose another path. A run's logs and cached data are private."
            _exit_with(BadInput(f"User {os.getuid()} may not use {error.filename}. {advice}"), error_file)
        except OSError as error:
            if not recognise(str(error)):
                raise
            _exit_with(RunFailed(str(error)), error_file)


def _exit_with(error: DraftlineError, error_file: str | None) -> None:
    if error_file:
        with suppress(OSError):  # On a full disk, the parent still has the exit status and the output.
            Path(error_file).touch(mode=0o600)
            Path(error_file).write_text(json.dumps(error.as_json()))
    with suppress(OSError):  # The terminal may have closed.
        print(printable(f"draftline: {explain(error)}"), file=sys.stderr)
    sys.exit(error.exit_status)
