"""Reads and writes state files, in the format of vLLM's connector.

A file holds `token_ids` [tokens] and `hidden_states` [tokens, layers, hidden_size]. A long document's file holds
only the tokens of its excerpt.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftline.drafter.excerpt import Excerpt
from draftline.errors import RetryableError
from draftline.hidden_states.fp8 import quantize
from draftline.jobs.job import Job


@dataclass(frozen=True)
class StateShape:
    layers: int
    hidden_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(len(job.served_layers), job.target.hidden_size, getattr(torch, job.server.dtype))


def write_states(path: Path, input_ids: list[int], states: Tensor) -> None:
    save_file({"token_ids": torch.tensor(input_ids), "hidden_states": states.contiguous()}, path)


def read_states(path: Path, input_ids: np.ndarray, shape: StateShape, seen_before: bool = False) -> Tensor:
    """Returns the states, memory-mapped from the file.

    It first checks that they belong to this document, and that they are complete, finite and not all zeros.
    """
    states = read_rows(path, input_ids)
    if states.shape != (expected := (len(input_ids), shape.layers, shape.hidden_size)):
        raise RetryableError(
            f"{path} holds states of shape {tuple(states.shape)}, not {expected}. "
            "The server needs the same target and target.layers, and no prefix caching."
        )
    if states.dtype != shape.dtype:
        raise RetryableError(f"{path} holds {states.dtype}, not {shape.dtype}. Give both services one server.dtype.")
    if not seen_before:
        sums = states.sum(-1)  # This takes one pass and no copy. Correct states are far too small to overflow.
        if not sums.isfinite().all():
            raise RetryableError(f"{path} holds NaN or infinite states. See the server's log.")
        if blank := int((~states[sums == 0].any(-1)).sum()):
            raise RetryableError(f"{path} holds states that are all zeros: {blank:,} of its {sums.numel():,}.")
    return states


def cut_file(path: Path, input_ids: np.ndarray, excerpt: Excerpt) -> None:
    """If a file holds the states of the whole document, this rewrites it with only those of the excerpt."""
    token_ids, states = read_unchecked(path)
    if len(states) == len(input_ids) > excerpt.tokens and np.array_equal(token_ids.numpy(), input_ids):
        _rewrite(path, input_ids[excerpt.positions].tolist(), states[excerpt.positions])


def quantize_file(path: Path, input_ids: list[int], shape: StateShape, device: torch.device) -> None:
    """Rewrites a file with its states in FP8. The file must already have passed `read_states`."""
    states = read_states(path, np.array(input_ids), shape, seen_before=True)
    _rewrite(path, input_ids, quantize(states.to(device)).cpu())


def _rewrite(path: Path, input_ids: list[int], rows: Tensor) -> None:
    try:
        write_states(path, input_ids, rows)
    except SafetensorError as error:
        raise RetryableError(f"Can't write {path}: {error}") from error


def write_labels(path: Path, labels: np.ndarray) -> None:
    """Two workers may write the same file at once, because safetensors writes a temporary file and renames it."""
    with suppress(SafetensorError):  # If the volume is full, the next pass computes the labels again.
        save_file({"labels": torch.from_numpy(labels)}, path)


def read_labels(path: Path) -> np.ndarray | None:
    return load_file(path)["labels"].numpy().copy() if path.exists() else None


def read_unchecked(path: Path) -> tuple[Tensor, Tensor]:
    """Returns the file's token ids and its states."""
    try:
        with safe_open(path, "pt") as file:
            return file.get_tensor("token_ids"), file.get_tensor("hidden_states")
    except (OSError, SafetensorError) as error:
        raise RetryableError(f"Can't read the state file {path}: {error}. Is the volume full?") from error


def take_states(path: Path) -> Tensor:
    """Returns a checked file's states, and deletes the file. Its space is free once the states are dropped."""
    _, states = read_unchecked(path)
    path.unlink()
    return states


def read_rows(path: Path, input_ids: np.ndarray) -> Tensor:
    """Returns one row for each of these tokens. The rows may be quantized."""
    token_ids, states = read_unchecked(path)
    if not np.array_equal(token_ids.numpy(), input_ids):
        raise RetryableError(f"{path} holds the states of other tokens than the requested ones.")
    return states
