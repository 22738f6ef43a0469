"""The record of the last `make train` or `make test-run` in a checkout.

The record says only where that run is, and which installation can read it. The run's folder says all the rest.
"""

import os
import time
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

from draftline import migrations
from draftline.errors import BadInput
from draftline.runs.folder import RunFolder
from draftline.system.storage import write_atomically

RECORD = Path(".draftline/last")


@dataclass(frozen=True)
class LastStart:
    """The file has one field a line. scripts/stack.sh reads the first five, because it needs them to reach Python."""

    mode: str  # `docker` or `local`
    device: str  # which image or virtual environment to use
    run_dir: Path
    program: str  # DRAFTLINE, or empty
    project: str  # COMPOSE_PROJECT_NAME, or empty
    time: float  # in seconds since 1970

    @classmethod
    def now(cls, mode: str, device: str, run_dir: Path) -> Self:
        program, project = (os.environ.get(name, "") for name in ("DRAFTLINE", "COMPOSE_PROJECT_NAME"))
        return cls(mode, device, run_dir, program, project, time.time())

    @classmethod
    def read(cls) -> Self | None:
        try:
            mode, device, run_dir, program, project, stamp = migrations.last_start(RECORD.read_text().splitlines())
            return cls(mode, device, Path(run_dir), program, project, float(stamp))
        except FileNotFoundError:
            return None
        except ValueError:
            raise BadInput(f"{RECORD.absolute()} is damaged. Stop any live run, and delete that file.") from None

    def write(self) -> None:
        write_atomically(RECORD, "".join(f"{field}\n" for field in astuple(self)))


def run_begun_since(run_dir: Path, since: float) -> RunFolder | None:
    """Returns the folder if a run has begun in it since that time. Until then, the folder describes an earlier run."""
    folder = RunFolder(run_dir)
    return folder if folder.has_started_since(since) else None


def last_run() -> RunFolder | None:
    """Returns the folder of the last start, unless that start was refused or is still being checked."""
    last = LastStart.read()
    return run_begun_since(last.run_dir, last.time) if last else None
