"""A state file, as vLLM's connector writes it: `token_ids` [tokens], `hidden_states` [tokens, layers, width]."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftline.errors import RunFailed


@dataclass(frozen=True)
class StateShape:
    layers: int
    width: int
    dtype: torch.dtype


def write_states(path: Path, input_ids: list[int], states: Tensor) -> None:
    save_file({"token_ids": torch.tensor(input_ids), "hidden_states": states.contiguous()}, path)


def read_states(path: Path, input_ids: np.ndarray, shape: StateShape) -> Tensor:
    """The states, mapped from the file, once they are known to be this document's, whole and finite."""
    try:
        with safe_open(path, "pt") as file:
            token_ids, states = file.get_tensor("token_ids"), file.get_tensor("hidden_states")
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"Can't read the state file {path}: {error}. Is the volume full?") from error
    if not np.array_equal(token_ids.numpy(), input_ids):
        raise RunFailed(f"{path} holds the states of other tokens than were asked for.")
    if states.shape != (expected := (len(input_ids), shape.layers, shape.width)):
        raise RunFailed(
            f"{path} holds states of shape {tuple(states.shape)}, not {expected}. "
            "The server needs the same target and target.layers, and no prefix caching."
        )
    if states.dtype != shape.dtype:
        raise RunFailed(f"{path} holds {states.dtype}, not {shape.dtype}. Give both services one server.dtype.")
    if not states.sum().isfinite():  # one pass and no copy; true states come nowhere near an overflow
        raise RunFailed(f"{path} holds NaN or infinite states. See the server's log.")
    return states
