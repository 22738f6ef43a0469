"""Runs the loop once or on a schedule, and never twice at the same time."""

import fcntl
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from draftline.config import Config
from draftline.errors import BadInput, DraftlineError
from draftline.launch.tuning.loop import Loop
from draftline.runs.tuning import TuningFolder
from draftline.system import node
from draftline.system.locks import try_lock
from draftline.system.printable import printable
from draftline.system.storage import make_folder

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d{1,9}(?:\.\d+)?)([smhd])"


def tune(config: Config, url: str, traffic: Path, every: str | None = None) -> None:
    seconds = None if every is None else parse_duration(every)
    if not (traffic := node.place(traffic).resolve()).is_dir():
        raise BadInput(f"{traffic} is not a folder. Give the one that the server records to.")
    make_folder(folder := TuningFolder.of(config.run_dir).path, "run.dir")
    with _alone_in(folder), _alone_in(traffic):
        loop = Loop(config, url, traffic)
        if seconds is None:
            loop.go_round()
        else:
            _repeat(loop, seconds)


def parse_duration(text: str) -> float:
    parts = re.findall(_PART, text) if re.fullmatch(f"({_PART})+", text) else []
    if not 1 <= (seconds := sum(float(number) * _UNITS[unit] for number, unit in parts)) <= 366 * _UNITS["d"]:
        raise BadInput(f"--every is `{text}`. Give from a second to a year, with units: 90s, 30m, 1h30m or 1d.")
    return seconds


def _repeat(loop: Loop, seconds: float) -> None:
    """A failed round is reported, and the next one is tried. Only bad input in the first round ends the command."""
    is_first = True
    while True:
        due = time.monotonic() + seconds
        try:
            loop.go_round()
            loop.judge_trial(idle_seconds=due - time.monotonic())
        except DraftlineError as error:
            if is_first and isinstance(error, BadInput):
                raise
            print(printable(f"draftline: {error}"), file=sys.stderr, flush=True)
        is_first = False
        time.sleep(max(0, due - time.monotonic()))


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, because the traffic's may be read-only."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not try_lock(descriptor, fcntl.LOCK_EX):
            raise BadInput(f"Another `draftline tune` is using {folder}. Wait for it, or stop it first.")
        yield
    finally:
        os.close(descriptor)
