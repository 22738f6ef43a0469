"""Reads gauges/, where each service's heartbeat stores its latest readings of the GPUs and the volume."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

SILENT_SECONDS = 20  # A heartbeat counts as stopped when its last reading is this old.


class GpuReading(BaseModel, frozen=True):
    label: str  # such as "2 (trainer)"
    name: str
    used_bytes: int
    total_bytes: int
    load: float | None  # the share of the time in which a kernel ran


class Gauges(BaseModel, frozen=True):
    format: int = 1
    time: float
    host: str
    gpus: list[GpuReading] = []
    volume_bytes: int | None = None
    quota_bytes: int | None = None

    @property
    def is_fresh(self) -> bool:
        return time.time() - self.time < SILENT_SECONDS


def read_gauges(folder: Path) -> dict[str, Gauges]:
    """Returns the readings by the name of the service. The run's launcher has the name `trainer`."""
    found = {}
    for path in sorted(folder.glob("*.json")):
        with suppress(OSError, ValidationError):
            found[path.stem] = Gauges.model_validate_json(path.read_bytes())
    return found
