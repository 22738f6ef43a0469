"""What the environment says about this node. The Makefile and Compose set these variables from .env.

They stand between the config and the command line: .env overrides the one, and is overridden by the other.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from draftline.errors import BadInput

SAMPLE_PREFIX = "sample:"
_SAMPLES = Path(__file__).parents[1] / "data" / "sample"
_MOVED = {"runs": "DRAFTLINE_RUNS_DIR", "data": "DRAFTLINE_DATA_DIR"}


def without_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """For a child that gets a resolved config, which .env must not override a second time."""
    return {name: value for name, value in environment.items() if not name.startswith("DRAFTLINE_")}


def gpu_list(service: str) -> tuple[int, ...] | None:
    """The GPUs that .env gives to SERVER or to TRAINER."""
    text = os.environ.get(f"DRAFTLINE_{service}_GPUS", "").strip()
    try:
        return tuple(map(int, text.split(","))) if text else None
    except ValueError:
        raise BadInput(f"{service}_GPUS is `{text}`. List GPUs by nvidia-smi's numbers, such as 0,1.") from None


def volume() -> Path | None:
    """Where the stack's shared volume is mounted, in its containers."""
    return Path(folder) if (folder := os.environ.get("DRAFTLINE_VOLUME")) else None


def api_key() -> str | None:
    """For the servers and their clients. vLLM reads this variable itself, so it is on no command line."""
    key = os.environ.get("VLLM_API_KEY")
    if key and not re.fullmatch(r"[!-~]+", key):
        raise BadInput("VLLM_API_KEY has a space, or a character that is not printable ASCII. Choose another key.")
    return key or None


def place(path: str | Path) -> Path:
    """An absolute path, with its links not yet followed. `runs/` and `data/` are where .env puts them."""
    path = Path(path)
    first, *rest = path.parts or (".",)
    if first in _MOVED and (folder := os.environ.get(_MOVED[first])):
        return Path(folder, *rest)
    if first == "~" and (home := os.environ.get("DRAFTLINE_HOST_HOME")):  # a container's own home is another
        return Path(home, *rest)
    return path.expanduser().absolute()


def data_path(name: str) -> Path:
    if name.startswith(SAMPLE_PREFIX):
        return _SAMPLES / f"{name.removeprefix(SAMPLE_PREFIX)}.jsonl"
    return place(name).resolve()


def placed_model(model: str) -> str:
    """A model's name, as a path if it can only be one or is one here."""
    is_path = model.startswith(("/", ".", "~")) or model.count("/") > 1 or place(model).is_dir()
    return str(place(model).resolve()) if is_path else model
