"""Decides whether a drafter can take the place of the one that the server started with, before any weight changes."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from draftline.recorded.weights import shards_in
from draftline.serving.plugin.protocol import COPY_NAME, copy_name, drafter_files

# These tensors belong to the target, or say which of its tokens are drafted. A drafter need not have them.
NEVER_SWAPPED = ("embed_tokens", "lm_head", "verifier_", "d2t", "t2d")
# These settings don't change what vLLM computes, or `_settings` has them in another form.
_IGNORED = (
    *("draftline_", "speculators_", "_", "dtype", "torch_dtype", "transformers_version", "architectures", "auto_map"),
    *("transformer_layer_config", "dflash_config", "rope_parameters", "rope_scaling", "max_position_embeddings"),
    *("layer_types", "sliding_window", "use_sliding_window", "is_causal", "causal", "max_window_layers"),
    *("aux_hidden_state_layer_ids", "initializer_range", "use_cache", "tie_word_embeddings"),
)
_SAMPLED_ROWS = 256
_RESTART = "Only a restart of the server can change that."


class Refused(Exception):
    """The swap was not made. The message says why."""


@dataclass(frozen=True)
class Outline:
    """Holds all that stays fixed in a running server."""

    settings: dict[str, Any]
    shapes: dict[str, list[int]]
    samples: dict[str, torch.Tensor]  # of the tensors that are never swapped
    target: list[str]  # the identities of the weights that it was trained for, if it says so

    @classmethod
    def read(cls, folder: Path) -> Self:
        config, shapes, samples = json.loads((folder / "config.json").read_bytes()), {}, {}
        for name, tensor in _tensors(folder):
            if not name.startswith(NEVER_SWAPPED):
                shapes[name] = list(tensor.shape)
            elif tensor.ndim == 2:
                samples[name] = tensor[:: max(1, len(tensor) // _SAMPLED_ROWS)].to(torch.bfloat16, copy=True)
            elif name == "d2t":
                samples[name] = tensor.clone()
        return cls(_settings(config), shapes, samples, list(config.get("draftline_target", ())))


def checked_drafter(drafters: Path, name: str, served: Outline, target: Collection[str]) -> Path:
    """Returns the folder of the named drafter, or raises Refused."""
    folder = drafters / name
    try:
        if not name.isprintable() or "/" in name or folder.resolve().parent != drafters or not folder.is_dir():
            raise Refused(f"{drafters} has no folder named {name!r}, and the server reads drafters only from there.")
        if not all(path.resolve().is_relative_to(drafters) for path in drafter_files(folder)):
            raise Refused(f"{name} has a link that leads out of {drafters}. Copy the files themselves.")
        if COPY_NAME.fullmatch(name) and copy_name(folder) != name:
            raise Refused(f"{name} is damaged: its files have changed since they were copied.")
        if (folder / "mask_embedding.pt").exists():
            raise Refused(f"{name} has a mask_embedding.pt, which is a pickle. Only safetensors are loaded.")
        _compare(Outline.read(folder), served, target)
        if broken := next((key for key, tensor in _tensors(folder) if not tensor.isfinite().all()), None):
            raise Refused(f"The drafter is damaged: its {broken} has values that are not finite.")
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise Refused(f"{name} is damaged, or is not a drafter: {type(error).__name__}: {error}") from error
    return folder


def _compare(new: Outline, served: Outline, target: Collection[str]) -> None:
    # A server may run a quantised copy of the target for which its first drafter was trained.
    if new.target and {*new.target}.isdisjoint([*target, *served.target]):
        raise Refused("The drafter was trained for another target: the server's model has other weights.")
    for key in sorted(new.settings.keys() & served.settings.keys()):
        if new.settings[key] != served.settings[key]:
            raise Refused(
                f"The drafter has another shape: its {key} is {new.settings[key]}, and the served one's is "
                f"{served.settings[key]}. {_RESTART}"
            )
    for name in sorted(new.shapes | served.shapes):
        if new.shapes.get(name) != served.shapes.get(name):
            raise Refused(
                f"The drafter has another shape: its {name} is {new.shapes.get(name, 'missing')}, and the served "
                f"one's is {served.shapes.get(name, 'missing')}. {_RESTART}"
            )
    differing = [name for name in new.samples.keys() & served.samples.keys() if _differ(new, served, name)]
    if "d2t" in differing or ("d2t" in new.samples) != ("d2t" in served.samples):
        raise Refused(f"The drafter proposes other tokens of the vocabulary than the served one. {_RESTART}")
    if differing:
        raise Refused(f"The drafter is for another target: its {min(differing)} is not the served one's.")


def _differ(new: Outline, served: Outline, name: str) -> bool:
    return not torch.equal(new.samples[name], served.samples[name])


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the same for a drafter in speculators' format and in z-lab's."""
    flat = config.get("transformer_layer_config", {}) | config | config.get("dflash_config", {})
    flat |= (flat.get("rope_parameters") or {}) | (flat.get("rope_scaling") or {})
    flat["rope_type"] = flat.pop("type", None) or flat.get("rope_type") or "default"  # `type` is the older name.
    sliding = [kind == "sliding_attention" for kind in flat.get("layer_types") or [""] * flat["num_hidden_layers"]]
    if "speculators_model_type" in config:
        flat["target_layer_ids"] = [layer - 1 for layer in flat["aux_hidden_state_layer_ids"]]
        all_causal = not flat.get("sliding_window_non_causal", True)
    else:
        all_causal = flat.get("causal") if flat.get("is_causal") is None else flat["is_causal"]
    return {key: value for key, value in flat.items() if value is not None and not key.startswith(_IGNORED)} | {
        "list of windows": [flat.get("sliding_window") if slides else None for slides in sliding],
        "causality": [slides if all_causal is None else all_causal for slides in sliding],
    }


def _tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors are memory-mapped. Once they have been read, the workers find them in the page cache."""
    for shard in shards_in(folder):
        with safe_open(shard, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
