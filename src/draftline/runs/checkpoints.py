"""Reads the manifests of a run's checkpoints, checks their files for damage, and deletes old checkpoints."""

import json
import re
import shutil
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, Field

from draftline import migrations
from draftline.errors import BadInput

if TYPE_CHECKING:
    from draftline.runs.settings import Settings

CHECKPOINT_FORMAT = 1


class Manifest(BaseModel, frozen=True, defer_build=True):
    """The contents of a checkpoint's manifest.json."""

    format: int = CHECKPOINT_FORMAT
    step: int
    data_fingerprint: str
    flat_settings: dict[str, Any] = Field(alias="settings")  # by dotted key
    chosen: tuple[str, ...] = ()  # the settings that the user did not ask for
    target_weights: str | None = None  # their identity, if it is known
    skipped_steps: int = 0  # the steps so far that did not update the weights
    acceptance_length: float | None = None  # None unless this step was validated
    validation_checksum: int | None = None  # It identifies the documents on which that score is measured.
    checksums: dict[str, int] = {}  # each part's CRC-32

    @cached_property
    def settings(self) -> "Settings":
        # `draftline status` reads manifests but not their settings, and these imports would double its time.
        from draftline.config.schema import by_section
        from draftline.runs.settings import Settings

        return Settings.model_validate(by_section(self.flat_settings))

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        """Returns a checkpoint's manifest, or None if the manifest is missing or damaged."""
        try:
            values = json.loads((checkpoint / "manifest.json").read_bytes())
            if values.get("format", CHECKPOINT_FORMAT) > CHECKPOINT_FORMAT:
                raise BadInput(f"{checkpoint} is from a later version of draftline. Upgrade to use it.")
            stated = values.pop("manifest_checksum", None)
            manifest = cls.model_validate(migrations.manifest(values, checkpoint))
            # Without a checksum, damage shows only if the settings are not valid.
            is_intact = manifest.settings if stated is None else stated == _checksum_of(values)
        except PermissionError as error:
            raise BadInput(f"Can't read {error.filename}: {error.strerror}.") from error
        except (OSError, ValueError, TypeError, KeyError, AttributeError):  # Damage can give JSON of any form.
            return None
        is_misnamed = re.fullmatch(r"step-\d{8}", checkpoint.name) and step_of(checkpoint) != manifest.step
        return manifest if is_intact and not is_misnamed else None

    def write(self, checkpoint: Path) -> None:
        values = self.model_dump(mode="json", by_alias=True)
        text = json.dumps(values | {"manifest_checksum": _checksum_of(values)}, indent=2)
        (checkpoint / "manifest.json").write_text(text + "\n")


def _checksum_of(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):  # malloc would keep larger buffers after they are freed.
            crc = zlib.crc32(chunk, crc)
    return crc


def damage(checkpoint: Path) -> str | None:
    """Reads a whole checkpoint, and returns a description of its damage, or None if it is intact."""
    if not (manifest := Manifest.read(checkpoint)) or not manifest.checksums:
        return "its manifest.json is missing, unreadable or changed"

    def damage_to(name: str) -> str | None:
        part = checkpoint / name
        try:
            intact = checksum(part) == manifest.checksums[name]
        except PermissionError as error:
            raise BadInput(f"Can't read {part}: {error.strerror}.") from error
        except OSError as error:
            return f"{name} can't be read ({error.strerror})"
        return None if intact else f"{name} has been changed or cut short"

    with ThreadPoolExecutor(8) as threads:
        return next(filter(None, threads.map(damage_to, manifest.checksums)), None)


def best_of(checkpoints: list[Path]) -> Manifest | None:
    """Returns the manifest with the highest held-out acceptance length. In a tie, the later step wins."""
    scored = [manifest for manifest in map(Manifest.read, checkpoints) if manifest and manifest.acceptance_length]
    return max(scored, key=lambda manifest: (manifest.acceptance_length, manifest.step), default=None)


def scored_alike(manifests: Sequence[Manifest]) -> bool:
    """Whether the checkpoints were validated on the same documents in the same way, so that they can be ranked."""
    have_checksums = all(manifest.validation_checksum is not None for manifest in manifests)

    def conditions(manifest: Manifest) -> tuple[object, ...]:
        settings, data = manifest.settings, manifest.settings.data
        scoring = settings.target.model, data.temperature or 0, data.draft_sample_method, str(data.extra_sampling)
        if have_checksums:
            return manifest.validation_checksum, scoring
        # Without a checksum, the documents are known to be the same only if the same data was split in the same way.
        seed = settings.run.seed if data.split == "seeded" else None
        return manifest.data_fingerprint, seed, data.split, data.validation_share, data.validation_tokens, scoring

    return len(set(map(conditions, manifests))) <= 1


def set_aside(checkpoint: Path, reason: str) -> Path:
    """Renames a checkpoint, so that the run neither uses nor deletes it."""
    return checkpoint.rename(checkpoint.with_name(f"{reason}-{checkpoint.name}-{time.time():.0f}"))


def prune(checkpoints: list[Path], keep: int) -> None:
    """Deletes all checkpoints except the last `keep` and the best one.

    Each is renamed before it is deleted, so that nobody sees a partly deleted checkpoint.
    """
    best = best_of(checkpoints)
    for old in checkpoints[:-keep]:
        if not (best and Manifest.read(old) == best):
            shutil.rmtree(old.rename(old.with_name(f".{old.name}")), ignore_errors=True)


def has_expected_size(part: Path) -> bool:
    """Returns whether a safetensors file is as long as its header says. Without a checksum, no more can be checked."""
    size = part.stat().st_size
    with part.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            tensors = json.loads(file.read(min(length, 2**24)))
        except ValueError:
            return False
    return 8 + length + max((entry.get("data_offsets", [0])[-1] for entry in tensors.values()), default=0) == size
