"""Builds a target's modules with no weights, and fills them from the checkpoint, one part at a time.

transformers' own loader needs the whole model at once, and fails on several forms of FP8.
"""

import re
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from draftline.target.config import Target
from draftline.target.meta import build
from draftline.target.shared import Tensors

# transformers keeps a layer's experts in two tensors. Most checkpoints have two or three tensors for each expert.
_EXPERT_LAYOUTS = (
    ("mlp", {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}),
    ("block_sparse_moe", {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}),
)


def empty_model(target: Target, dtype: torch.dtype, **options: Any) -> Any:
    """Returns the unquantised text model, with its parameters on the meta device."""
    with init_empty_weights(include_buffers=False):
        return build(target.name, target.revision, target.trust_remote_code, dtype=dtype, **options)


def missing_weights(decoder: nn.Module, tensors: Tensors) -> list[str]:
    """Returns the names of the decoder's weights that the checkpoint does not have in a form that is known here."""
    return [name for name, weight in decoder.state_dict().items() if not _sources(name, weight.shape, tensors)]


def fill(part: nn.Module, prefix: str, tensors: Tensors, device: torch.device) -> None:
    """Loads the weights of a part of the decoder, whose names in the decoder begin with `prefix`."""
    weights: dict[str, Tensor] = {}
    for key, empty in part.state_dict().items():
        sources = _sources(prefix + key, empty.shape, tensors)
        pieces = [tensors.read_weight(name, device, empty.dtype) for name in sources]
        weights[key] = pieces[0] if len(pieces) == 1 else torch.cat(pieces).view(empty.shape)
    part.load_state_dict(weights, assign=True)


def _sources(name: str, shape: torch.Size, tensors: Tensors) -> list[str]:
    """Returns the stored tensors that make up a weight when they are joined by rows, or none if any is missing."""
    candidates = []
    for block, projections in _EXPERT_LAYOUTS:
        stored = name.replace(".mlp.", f".{block}.")
        candidates.append([stored])
        if fused := re.fullmatch(r"(.*\.experts)\.(gate_up_proj|down_proj)", stored):
            parts = projections[fused[2]]
            candidates.append([f"{fused[1]}.{expert}.{part}.weight" for expert in range(shape[0]) for part in parts])
    return next((names for names in candidates if all(each in tensors for each in names)), [])
