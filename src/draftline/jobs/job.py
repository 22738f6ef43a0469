"""Defines a resolved job, and the sizes and addresses that follow from it."""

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
PROBE_TOKENS = 1024  # the most tokens that the parity check compares with transformers
LARGEST_DEFAULT_QUOTA = 64 * 2**30
VOLUME_OVER_DEFAULT_QUOTA = 2  # A run with no quota takes half of its volume.


@dataclass(frozen=True)
class Job:
    """A job holds a config in which every default is resolved, and the target that the config names."""

    config: Config
    target: Target
    notice: str | None = None  # how the job differs from what the config asked for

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
        """Returns the bytes that a token takes in a state file, for its hidden states and its id."""
        itemsize = 4 if self.config.server.dtype == "float32" else 2
        return len(self.served_layers) * self.target.hidden_size * itemsize + 8

    @property
    def held_bytes_per_token(self) -> int:
        """Returns the bytes that a token takes on the volume while its document is in the window."""
        if not self.config.handoff.fp8:
            return self.bytes_per_token
        return (len(self.served_layers) - 1) * (self.target.hidden_size + 4) + 2 * self.target.hidden_size + 8

    @property
    def port(self) -> int:
        return self.config.server.port or DEFAULT_PORT

    @property
    def ports(self) -> range:
        """Returns one port for each replica."""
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
    """Returns the volume's folder. The default depends on the run's folder, so `serve` and `train` agree on it."""
    memory = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())
    default = memory / f"draftline-{hashlib.sha256(bytes(config.run_dir)).hexdigest()[:12]}"
    return node.place(config.handoff.dir or node.volume() or default).resolve()


def unfit_for_fp8(job: Job) -> dict[str, int]:
    """Returns the sizes that are not multiples of 16, by name. FP8 matrix products need multiples of 16."""
    sizes = {f"drafter.{key}": getattr(job.config.drafter, key) for key in ("ffn_size", "head_dim", "vocab_size")}
    return {name: size for name, size in (sizes | {"the target's width": job.target.hidden_size}).items() if size % 16}
