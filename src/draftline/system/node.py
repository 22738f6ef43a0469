"""Reads this node's settings from environment variables, which the Makefile and Compose set from .env.

These settings override the config file, and the command line overrides them.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from draftline.errors import BadInput

SAMPLE_PREFIX = "sample:"
_SAMPLES = Path(__file__).parents[1] / "data" / "sample"
_FOLDER_VARIABLES = {"runs": "DRAFTLINE_RUNS_DIR", "data": "DRAFTLINE_DATA_DIR"}


def without_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Removes draftline's variables, for a child whose config is resolved and must not be overridden by .env again."""
    return {name: value for name, value in environment.items() if not name.startswith("DRAFTLINE_")}


def gpu_list(service: str) -> tuple[int, ...] | None:
    """Returns the GPUs that .env assigns to a service, which is SERVER or TRAINER."""
    text = os.environ.get(f"DRAFTLINE_{service}_GPUS", "").strip()
    try:
        return tuple(map(int, text.split(","))) if text else None
    except ValueError:
        raise BadInput(f"{service}_GPUS is `{text}`. List GPUs by nvidia-smi's numbers, such as 0,1.") from None


def volume() -> Path | None:
    """Returns where the stack's shared volume is mounted, or None outside the stack's containers."""
    return Path(folder) if (folder := os.environ.get("DRAFTLINE_VOLUME")) else None


def api_key() -> str | None:
    """Returns the API key of the servers and their clients.

    vLLM reads the same variable itself, so the key never appears on a command line.
    """
    key = os.environ.get("VLLM_API_KEY")
    if key and not re.fullmatch(r"[!-~]+", key):
        raise BadInput("VLLM_API_KEY has a space, or a character that is not printable ASCII. Choose another key.")
    return key or None


def place(path: str | Path) -> Path:
    """Returns an absolute path, without following links. `runs/` and `data/` map to the folders that .env sets."""
    path = Path(path)
    first, *rest = path.parts or (".",)
    if first in _FOLDER_VARIABLES and (folder := os.environ.get(_FOLDER_VARIABLES[first])):
        return Path(folder, *rest)
    if first == "~" and (home := os.environ.get("DRAFTLINE_HOST_HOME")):  # `~` means the host's home folder.
        return Path(home, *rest)
    return path.expanduser().absolute()


def data_path(name: str) -> Path:
    if name.startswith(SAMPLE_PREFIX):
        return _SAMPLES / f"{name.removeprefix(SAMPLE_PREFIX)}.jsonl"
    return place(name).resolve()


def placed_model(model: str) -> str:
    """Returns an absolute path if the name looks like a path or is a folder here, and otherwise the name itself."""
    is_path = model.startswith(("/", ".", "~")) or model.count("/") > 1 or place(model).is_dir()
    return str(place(model).resolve()) if is_path else model
