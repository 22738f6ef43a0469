"""A resolved job, and the sizes and addresses that follow from it."""

import hashlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftline.config import Config
from draftline.runs.folder import RunFolder
from draftline.system import node
from draftline.system.machine import local_url
from draftline.target.config import Target
from draftline.target.serving import ServingSettings
from draftline.target.taps import served_layers

DEFAULT_PORT = 8000
PROBE_TOKENS = 1024  # the most that are held against transformers
LARGEST_DEFAULT_QUOTA = 64 * 2**30


@dataclass(frozen=True)
class Job:
    """A config with nothing left to choose, and the target that it names."""

    config: Config
    target: Target
    notice: str | None = None  # where it differs from what the config asked for

    def with_values(self, values: dict[str, Any]) -> "Job":
        return replace(self, config=self.config.with_values(values))

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run.dir)

    @property
    def serving(self) -> ServingSettings:
        return ServingSettings.of(self.config)

    @property
    def served_layers(self) -> tuple[int, ...]:
        return served_layers(self.config.target.layers, self.target.layers)

    @property
    def bytes_per_token(self) -> int:
        """In a state file: the states, and the token's id."""
        itemsize = 4 if self.config.server.dtype == "float32" else 2
        return len(self.served_layers) * self.target.hidden_size * itemsize + 8

    @property
    def held_bytes_per_token(self) -> int:
        """On the volume, while its document is in the window."""
        if not self.config.handoff.fp8:
            return self.bytes_per_token
        return (len(self.served_layers) - 1) * (self.target.hidden_size + 4) + 2 * self.target.hidden_size + 8

    @property
    def port(self) -> int:
        return self.config.server.port or DEFAULT_PORT

    @property
    def ports(self) -> range:
        """One for each replica."""
        return range(self.port, self.port + self.config.server.replicas)

    @property
    def server_url(self) -> str:
        return self.server_urls[0]

    @property
    def server_urls(self) -> tuple[str, ...]:
        return self.config.server.urls or tuple(map(self.own_url, self.ports))

    def own_url(self, port: int) -> str:
        return local_url(self.config.server.host, port)


def volume_dir(config: Config) -> Path:
    """The default follows from the run's folder, so that `serve` and `train` agree on it."""
    memory = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())
    own = memory / f"draftline-{hashlib.sha256(bytes(config.run_dir)).hexdigest()[:12]}"
    return node.place(config.handoff.dir or node.volume() or own).resolve()


def unfit_for_fp8(job: Job) -> dict[str, int]:
    """The sizes, by name, that are not the multiples of 16 that FP8's products need."""
    sizes = {f"drafter.{key}": getattr(job.config.drafter, key) for key in ("ffn_size", "head_dim", "vocab_size")}
    return {name: size for name, size in (sizes | {"the target's width": job.target.hidden_size}).items() if size % 16}
