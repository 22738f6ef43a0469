"""Reads a target's tensors, including the three that a drafter needs: the embedding, the final norm and the head."""

from dataclasses import dataclass
from functools import cache, partial

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline.errors import BadInput
from draftline.target import files
from draftline.target.config import Target
from draftline.target.output import capped, measure_output, normalized

_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Despite its name, the first is a factor too.


@dataclass(frozen=True)
class SharedWeights:
    """These weights are frozen and belong to no module, so neither the optimizer nor a checkpoint includes them."""

    embedding: Tensor  # [vocabulary, hidden_size]
    head: Tensor  # [vocabulary, hidden_size]
    norm_gain: Tensor  # [hidden_size], fp32, with any 1 + w already added, and times any scale of the logits
    norm_eps: float
    norm_centres: bool = False
    logit_cap: float | None = None

    def final_norm(self, states: Tensor) -> Tensor:
        """Turns the last layer's output into the head's input."""
        return normalized(states, self.norm_gain, self.norm_eps, self.norm_centres).to(self.head.dtype)

    def logits(self, states: Tensor) -> Tensor:
        """Turns the last layer's output into the target's logits."""
        return capped(self.final_norm(states) @ self.head.T, self.logit_cap)


class Tensors:
    """Reads a target's tensors by their names within its decoder. Only the shards that are read are downloaded."""

    def __init__(self, target: Target) -> None:
        self._model, self._quantization = target.locator, target.quantization
        self._find = cache(partial(files.find, self._model))  # Each search is a request to the Hub.
        self._shards = self._shard_of_each_tensor()

    def __contains__(self, name: str) -> bool:
        return any(prefix + name in self._shards for prefix in _PREFIXES)

    def read(self, name: str) -> Tensor:
        key = next((prefix + name for prefix in _PREFIXES if prefix + name in self._shards), None)
        if key is None:
            raise BadInput(f"The weights of {self._model} have no {name}.")
        with self._open(self._shards[key]) as shard:
            return shard.get_tensor(key)

    def read_weight(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Returns a tensor's real values. An FP8 tensor is multiplied by its scales."""
        tensor = self.read(name).to(device)
        if not dtype.is_floating_point or (tensor.is_floating_point() and tensor.itemsize > 1):
            return tensor.to(dtype)
        scale_name = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in self), None)
        if not (scale_name and tensor.is_floating_point() and self._quantization and self._quantization.is_fp8):
            raise BadInput(f"{name} of {self._model} is quantised, and not as FP8. Use a 16-bit or an FP8 checkpoint.")
        return _dequantize(tensor, self.read(scale_name).to(device), self._quantization.block).to(dtype)

    def _shard_of_each_tensor(self) -> dict[str, str]:
        if index := files.read_json(self._model, "model.safetensors.index.json"):
            return index["weight_map"]
        with self._open("model.safetensors") as shard:
            return dict.fromkeys(shard.keys(), "model.safetensors")

    def _open(self, name: str) -> safe_open:
        if (path := self._find(name)) is None:
            raise BadInput(f"{self._model} has no {name}. Only safetensors weights are loaded.")
        try:
            return safe_open(path, "pt")
        except SafetensorError as error:
            raise BadInput(f"{path} is damaged or incomplete ({error}). Download it again.") from error


def _dequantize(weight: Tensor, scale: Tensor, block: tuple[int, int] | None) -> Tensor:
    """Applies one scale for the whole weight, one for each row, or one for each block. Leading sizes are experts."""
    scale = scale.float().view(*scale.shape, *[1] * (weight.ndim - scale.ndim))
    for dim, size in zip((-2, -1), block or (1, 1), strict=True):
        if scale.shape[dim] not in (1, weight.shape[dim]):  # The last block may be smaller than the others.
            scale = scale.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
    return weight.float() * scale


def load_shared(target: Target, device: torch.device, dtype: torch.dtype) -> SharedWeights:
    tensors, output = Tensors(target), measure_output(target)
    embedding = tensors.read_weight("embed_tokens.weight", device, dtype)
    head = embedding if target.tied_head else tensors.read_weight("lm_head.weight", device, dtype)
    gain = tensors.read_weight(f"{output.norm_name}.weight", device, torch.float32) + output.gain_offset
    return SharedWeights(embedding, head, gain * output.scale, target.norm_eps, output.centres, output.cap)
