"""Defines what the plugin and its clients have to agree on: its settings, its routes and their JSON."""

import hashlib
import re
from pathlib import Path

from pydantic import BaseModel, ByteSize, Field

from draftline.recorded.weights import shards_in

STATUS_ROUTE = "/v1/draftline"  # vLLM's API key guards the routes under /v1.
SWAP_ROUTE = "/v1/draftline/swap"
SALT_PREFIX = "draftline-bench-"  # `bench` starts its cache salts so, and its requests are not recorded.
COPY_NAME = re.compile(r"drafter-[0-9a-f]{16}")


class Settings(BaseModel, frozen=True):
    """The plugin reads these from the environment."""

    drafters: Path | None = Field(None, alias="DRAFTLINE_DRAFTERS")
    record: Path | None = Field(None, alias="DRAFTLINE_RECORD")
    share: float = Field(1, gt=0, le=1, alias="DRAFTLINE_RECORD_SHARE")
    quota: ByteSize = Field(ByteSize(10**10), ge=10**4, alias="DRAFTLINE_RECORD_QUOTA")


class SwapRequest(BaseModel, frozen=True):
    name: str = Field(max_length=255)  # of a folder in the server's folder of drafters
    source: str | None = Field(None, max_length=4096)  # where that was copied from
    promoted_acceptance_length: float | None = Field(None, ge=1, allow_inf_nan=False)


class Served(BaseModel, frozen=True):
    """Describes a drafter that the server has, or once had."""

    name: str | None  # None for the drafter on vLLM's command line
    path: str
    source: str
    swapped_at: float
    promoted_acceptance_length: float | None = None  # If the swap states none, the first live rounds give it.
    pause_seconds: float | None = None  # for how long the swap held the requests up


class Point(BaseModel, frozen=True):
    """Holds the rounds of verification in the minute before `time`, and the drafted tokens that they accepted."""

    time: float
    rounds: int
    accepted_tokens: int


class Recording(BaseModel, frozen=True):
    folder: str
    share: float
    quota: int
    requests: dict[str, int]  # how many were recorded since the start, and how many were left out for each reason


class ServerStatus(BaseModel, frozen=True):
    target: str
    target_weights: list[str]
    speculative_tokens: int
    started_at: float
    acceptance_length: float | None  # of the most recent traffic, and never from before the last swap
    rounds: int  # since the last swap, or else the start
    accepted_tokens: int
    history: list[Point]
    drafter: Served | None  # None if the server has no drafter that can be swapped
    command_line_drafter: str | None  # A restart loads this one first, so it must not be deleted.
    swaps: list[Served]  # the oldest first, and `drafter` last
    drafters_folder: str | None
    recording: Recording | None


def drafter_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    return [folder / "config.json", *[index] * index.is_file(), *shards_in(folder)]


def copy_name(folder: Path) -> str:
    """Returns the name of a drafter's copy in the server's folder. It is a checksum, which the server verifies."""
    digest = hashlib.sha256()
    for path in drafter_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"drafter-{digest.hexdigest()[:16]}"
