"""Reads and writes the hidden file that says with which settings a file of regenerated rows was begun."""

import json
from collections.abc import Set
from pathlib import Path
from typing import Any

from draftline import migrations
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.jobs.writer import SMALL_FILES, WEIGHTS, generation_settings
from draftline.system.storage import write_atomically

FORMAT = 3


def sidecar(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")


def write_settings(path: Path, settings: dict[str, Any]) -> None:
    write_atomically(sidecar(path, "settings"), json.dumps({"format": FORMAT} | settings), private=True)


def read_settings(path: Path, now: dict[str, Any], target: str) -> dict[str, Any] | None:
    """Returns None if the settings are missing or damaged."""
    try:
        stored = json.loads(sidecar(path, "settings").read_bytes())
        if stored["format"] > FORMAT:
            raise BadInput(f"{path} is from a later version of draftline. Upgrade to use it.")
        return migrations.regeneration_settings(stored, now, target)
    except (OSError, ValueError, TypeError, KeyError):
        return None


def differences(stored: dict[str, Any], now: dict[str, Any]) -> set[str]:
    return {key for key in (stored | now).keys() - {"format"} if stored.get(key) != now.get(key)}


def has_settings(path: Path, job: Job) -> bool:
    """Returns whether `draftline regenerate` wrote this file, with this job's settings."""
    stored = path.is_file() and read_settings(path, now := generation_settings(job), job.target.name)
    return bool(stored and not differences(stored, now))


def check_can_continue(path: Path, settings: dict[str, Any], target: str, free: Set[str] = frozenset()) -> set[str]:
    """Only the `free` settings may have changed. Returns those that have."""
    if not sidecar(path, "settings").exists():
        raise BadInput(f"{path} exists, and regenerate did not write it. Choose another --out.")
    if not (stored := read_settings(path, settings, target)):
        raise BadInput(
            f"{sidecar(path, 'settings')} is damaged, so it is not known how the rows of {path} were generated. "
            "You can still train on that file. To regenerate more, choose another --out."
        )
    changed = sorted(differences(stored, settings) - free)
    if of_target := next((key for key in (WEIGHTS, SMALL_FILES) if key in changed), None):
        raise BadInput(f"{path} was begun before a change of {of_target}. Move it away, or choose another --out.")
    if changed:
        raise BadInput(f"{path} was begun with another value of {changed[0]}. Undo that, or choose another --out.")
    return differences(stored, settings)
