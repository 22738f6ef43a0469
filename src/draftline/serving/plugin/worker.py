"""Changes the drafter's weights on one rank. vLLM calls these functions as a worker's methods, between two steps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from draftline.recorded.weights import shards_in
from draftline.serving.plugin.checks import NEVER_SWAPPED

# vLLM derives these tensors from the layers' weights, and its CUDA graphs hold their addresses.
_DERIVED = ("_fused_kv_weight", "_fused_kv_bias", "_k_norm_weights")


def draftline_remember(worker: Any, note: str) -> None:
    """A server may have several API processes, so the workers keep what all of those must know."""
    worker.draftline_note = note


def draftline_recall(worker: Any) -> str | None:
    return getattr(worker, "draftline_note", None)


def draftline_obstacle(worker: Any, folder: str) -> str | None:
    """Says why this rank could not load a drafter, if it could not."""
    if not (drafter := worker.get_draft_model()):  # Only the last stage of a pipeline has one.
        return None
    if drafter.model.quant_config:
        return "The server has quantised its drafter, so only a restart can replace it."
    if getattr(worker.speculative_config, "prefill_context_kv_only", False):
        return "Under prefill_context_kv_only, the server has freed most of its drafter's weights."
    if not all(path.is_file() for path in shards_in(Path(folder))):
        return f"Rank {worker.rank} can't see {folder}. Every node needs that folder at the same path."
    return None


@torch.inference_mode()
def draftline_load(worker: Any, folder: str) -> None:
    """Overwrites the weights in place, so that the CUDA graphs stay valid. vLLM's loaders take this rank's shards."""
    if not (drafter := worker.get_draft_model()):
        return
    model = drafter.model
    repacked = [layer for name, layer in model.named_modules() if hasattr(layer, "cpu_linear") and _is_own(name)]
    for layer in repacked:
        _unpack(layer)
    model.load_weights(_weights(Path(folder), model))
    _refill_derived(model)
    for layer in repacked:
        layer.quant_method.process_weights_after_loading(layer)


METHODS = (draftline_remember, draftline_recall, draftline_obstacle, draftline_load)


def _is_own(name: str) -> bool:
    """The embedding and the head may be the target's very tensors."""
    return not name.startswith(NEVER_SWAPPED)


def _weights(folder: Path, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    unused = () if getattr(model, "confidence_head", None) else ("confidence_head",)
    for shard in shards_in(folder):
        with safe_open(shard, "pt") as file:
            names = filter(_is_own, file.keys())
            yield from ((name, file.get_tensor(name)) for name in names if not name.startswith(unused))


def _unpack(layer: nn.Module) -> None:
    """vLLM's CPU build packs a matrix for its kernels and drops the parameter. This gives the layer a blank one."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import materialize_layer, restore_layer_on_meta

    info = get_layerwise_info(layer)
    restore_layer_on_meta(layer, info)
    materialize_layer(layer, info)


def _refill_derived(model: Any) -> None:
    held = {name: tensor for name in _DERIVED if (tensor := getattr(model, name)) is not None}
    model._build_context_kv_buffers([layer.self_attn for layer in model.layers], "_fused_kv_bias" in held)
    for name, tensor in held.items():
        setattr(model, name, tensor.copy_(getattr(model, name)))
