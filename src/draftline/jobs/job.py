"""Defines a job, and the sizes and addresses that follow from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from draftline.drafter.spec import DrafterSpec
from draftline.runs import settings as sections
from draftline.runs.folder import RunFolder
from draftline.runs.settings import Settings
from draftline.system.machine import local_url
from draftline.system.storage import write_atomically
from draftline.target.config import Target
from draftline.target.serving import ServingSettings
from draftline.target.taps import served_layers

PROBE_TOKENS = 1024  # the most tokens that the parity check compares with transformers


class Job(BaseModel, frozen=True):
    """What was decided. `jobs.resolve` makes it from a config, once, and every child process reads it from a file."""

    settings: Settings
    target: Target  # what `settings.target` names
    chosen: tuple[str, ...] = ()  # the settings that the user did not ask for, by dotted key
    defaults: frozenset[str] = frozenset()  # those of them that this start has chosen, and may still fit to the data
    notice: str | None = None  # how the job differs from what the config asked for

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n")

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns a related job, such as that of a server which only writes text. The values are by dotted key."""
        return self.model_copy(update={"settings": self.settings.with_values(values)})

    @property
    def run(self) -> sections.RunSettings:
        return self.settings.run

    @property
    def drafter(self) -> sections.DrafterSettings:
        return self.settings.drafter

    @property
    def data(self) -> sections.DataSettings:
        return self.settings.data

    @property
    def server(self) -> sections.ServerSettings:
        return self.settings.server

    @property
    def handoff(self) -> sections.HandoffSettings:
        return self.settings.handoff

    @property
    def train(self) -> sections.TrainSettings:
        return self.settings.train

    @property
    def bench(self) -> sections.BenchSettings:
        return self.settings.bench

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run.dir)

    @property
    def serving(self) -> ServingSettings:
        return self.settings.serving

    @property
    def taps(self) -> tuple[int, ...]:
        return self.settings.target.layers

    @property
    def spec(self) -> DrafterSpec:
        return self.drafter.spec(self.target, self.taps)

    @property
    def served_layers(self) -> tuple[int, ...]:
        return served_layers(self.taps, self.target.layers)

    @property
    def bytes_per_token(self) -> int:
        """The bytes that a token takes in the file that a server writes."""
        return token_bytes(self.target, self.taps, self.server.dtype, in_fp8=False)

    @property
    def held_bytes_per_token(self) -> int:
        """The bytes that a token takes on the volume while its document is in the window."""
        return token_bytes(self.target, self.taps, self.server.dtype, self.handoff.fp8)

    @property
    def has_long_documents(self) -> bool:
        """Whether a document may be so long that it has an `Excerpt`."""
        return self.data.max_tokens > (self.data.short_tokens or self.data.max_tokens)

    @property
    def gives_excerpts(self) -> bool:
        """Whether the source is known to write only an excerpt's states. vLLM writes the whole document's."""
        is_unknown = self.server.urls and "server.engine" in self.chosen
        return bool(self.handoff.offline) or (self.server.engine == "transformers" and not is_unknown)

    @property
    def pack_rows(self) -> int:
        """The most tokens in a pack."""
        return max(self.train.pack_tokens, self.spec.longest_part(self.data.max_tokens))

    @property
    def ports(self) -> range:
        """One port for each replica."""
        return range(self.server.port, self.server.port + self.server.replicas)

    @property
    def server_urls(self) -> tuple[str, ...]:
        return self.server.urls or tuple(map(self.own_url, self.ports))

    @property
    def waiting_for_server(self) -> str:
        return f"waiting for the server at {', '.join(self.server_urls)} to load {self.target.name}"

    def own_url(self, port: int) -> str:
        return local_url(self.server.host, port)


def token_bytes(target: Target, taps: tuple[int, ...], dtype: str, in_fp8: bool) -> int:
    """Returns the bytes of a token's hidden states and its id. In FP8 each tap has a scale, and the last layer none."""
    layers, width = len(served_layers(taps, target.layers)), target.hidden_size
    if in_fp8:
        return (layers - 1) * (width + 4) + 2 * width + 8
    return layers * width * (4 if dtype == "float32" else 2) + 8
