"""Reads a checkpoint's tensors, whichever part holds them."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor


def open_tensors(checkpoint: Path, prefix: str = "") -> dict[str, Tensor]:
    """Those whose names start so. They are mapped, and take no memory until they are used."""
    tensors: dict[str, Tensor] = {}
    for path in checkpoint.glob("part-*.safetensors"):
        with safe_open(path, "pt") as part:
            tensors |= {key: part.get_tensor(key) for key in part.keys() if key.startswith(prefix)}  # noqa: SIM118
    return tensors
