"""A run's folder: what lives where."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field, ValidationError

from draftline import __version__
from draftline.config import Config
from draftline.errors import BadInput
from draftline.run import machine
from draftline.run.metrics import MetricsFile
from draftline.run.status import StatusFile
from draftline.run.storage import write_whole

RUN_FORMAT = 1
CHECKPOINT_FORMAT = 1


class Manifest(BaseModel, frozen=True):
    """What a checkpoint says about itself."""

    format: int = Field(default=CHECKPOINT_FORMAT, le=CHECKPOINT_FORMAT)
    step: int
    data_fingerprint: str
    settings: dict[str, Any]  # the resolved config, by dotted key


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def drafter(self) -> Path:
        return self.path / "drafter"

    @property
    def status(self) -> StatusFile:
        return StatusFile(self.path / "status.json")

    @property
    def metrics(self) -> MetricsFile:
        return MetricsFile(self.path / "metrics.jsonl")

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoints(self) -> list[Path]:
        """Finished ones, oldest first."""
        return sorted(self.path.glob("checkpoints/step-" + "[0-9]" * 8))

    def latest_checkpoint(self) -> Manifest | None:
        if not (found := self.checkpoints()):
            return None
        try:
            return Manifest.model_validate_json((found[-1] / "manifest.json").read_bytes())
        except (OSError, ValidationError) as error:
            raise BadInput(
                f"{found[-1]} is damaged, or from a later version of draftline. "
                "Upgrade, or move it away to resume from the checkpoint before."
            ) from error

    def start(self) -> None:
        """Clears what the last start said, so that nothing stale is read. Its results stay."""
        ours = [path for path in (self.config, self.drafter, self.metrics.path) if path.exists()]
        if ours and not self.status.path.exists() and not self.checkpoints():
            raise BadInput(f"{self.path} is not a run's folder, and {ours[0].name} would be lost. Change run.dir.")
        self.status.reset()
        logs = self.log("server").parent
        logs.mkdir(exist_ok=True)
        for log in (*logs.glob("server.log"), *logs.glob("worker-*.log")):
            log.unlink()

    def write_config(self, config: Config, data_fingerprint: str | None = None) -> None:
        packages = ("torch", "transformers", "deepspeed", "vllm")
        versions = {"draftline": __version__} | {name: machine.installed(name) for name in packages}
        recorded = {"format": RUN_FORMAT, "versions": versions, "data_fingerprint": data_fingerprint}
        values = config.model_dump(mode="json") | {"recorded": recorded}
        write_whole(self.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
