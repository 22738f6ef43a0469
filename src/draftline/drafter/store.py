"""Saves and loads a drafter's weights. The embedding and the head are the target's, and vLLM takes them from it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftline.drafter.formats import Form, to_config
from draftline.drafter.model import Drafter
from draftline.drafter.modules import build_drafter
from draftline.drafter.spec import DrafterSpec
from draftline.drafter.step import Step
from draftline.errors import BadInput, RunFailed
from draftline.system.storage import atomic, remove_drafts
from draftline.target import files
from draftline.target.config import Target
from draftline.target.serving import ServingSettings
from draftline.target.shared import SharedWeights

_TARGET_TENSORS = (
    "embed_tokens.weight",
    "lm_head.weight",
    "d2t",
    "t2d",
    "verifier_lm_head.weight",
    "verifier_norm.weight",
)


@dataclass(frozen=True)
class Contents:
    spec: DrafterSpec
    weights: dict[str, Tensor]  # by the names of a Drafter's parameters
    draft_tokens: Tensor | None = None
    head: Tensor | None = None  # the rows of the target's head for the draft tokens
    card: str | None = None
    serving: ServingSettings = field(default_factory=ServingSettings)
    trained_steps: int | None = None


def save_drafter(folder: Path, step: Step, target: Target, **more: Any) -> None:
    """Writes the step's drafter to a folder. `more` holds further fields of `Contents`."""
    contents = Contents(step.drafter.spec, step.drafter.state_dict(), step.draft_tokens, step.head, **more)
    write_drafter(folder, contents, target)


def write_drafter(folder: Path, contents: Contents, target: Target, form: Form | None = None) -> None:
    tensors, dtype = dict(contents.weights), contents.weights["fc.weight"].dtype
    if (tokens := contents.draft_tokens) is not None and contents.head is not None:
        tensors["lm_head.weight"] = contents.head.to(dtype)
        tensors["d2t"] = tokens.cpu() - torch.arange(len(tokens))  # offsets, not ids
        tensors["t2d"] = torch.isin(torch.arange(target.vocab_size), tokens.cpu())
    config = to_config(contents.spec, target, str(dtype).removeprefix("torch."), form)
    config["draftline_thinking"] = contents.serving.thinking
    config["draftline_target"] = target.identities()  # A server refuses to swap in a drafter for other weights.
    if settings := contents.serving.model_dump(exclude_defaults=True, exclude={"thinking"}):
        config["draftline_serving"] = settings
    if contents.trained_steps is not None:
        config["draftline_step"] = contents.trained_steps

    # The tensors are copied, because under ZeRO all the weights are views of one buffer.
    copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    remove_drafts(folder)
    with atomic(folder) as draft:
        draft.mkdir(parents=True)
        (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if contents.card:
            (draft / "README.md").write_text(contents.card, encoding="utf-8")
        try:
            save_file(copies, draft / "model.safetensors", metadata={"format": "pt"})
        except SafetensorError as error:
            raise RunFailed(f"Can't write the drafter in {folder}: {error}") from error


def load_drafter(
    name: str, spec: DrafterSpec, shared: SharedWeights | None = None, upgrade: bool = False
) -> tuple[Drafter, Tensor | None]:
    """Returns the drafter on the CPU, and the ids of its draft vocabulary if it has one.

    If `shared` is given, a drafter whose embedding or head differs from the target's is refused. vLLM would use the
    drafter's copy, while draftline uses the target's. With `upgrade`, a DFlash drafter gets the modules that the
    spec's architecture adds, in the state in which they change nothing.
    """
    is_checkpoint = Path(name).is_absolute() and Path(name, "manifest.json").is_file()
    with torch.device("meta"):
        drafter = build_drafter(spec)
    try:
        tensors = _checkpoint_weights(Path(name)) if is_checkpoint else _folder_weights(name)
        embedding, head, offsets, *_ = (tensors.pop(key, None) for key in _TARGET_TENSORS)
        if upgrade and not tensors.keys() & (added := drafter.added_weights()):
            tensors |= {key: weight for key, weight in build_drafter(spec).state_dict().items() if key in added}
        drafter.load_state_dict(tensors, assign=True)
    except (SafetensorError, RuntimeError) as error:
        raise BadInput(f"The weights of {name} are damaged, or don't match its config.json: {error}") from error
    tokens = None if offsets is None else offsets + torch.arange(len(offsets))
    if shared:
        if (proposable := len(shared.head) if tokens is None else len(tokens)) != spec.vocab_size:
            raise BadInput(f"The weights of {name} propose {proposable:,} tokens, and its config {spec.vocab_size:,}.")
        rows = shared.head if tokens is None else shared.head[tokens]
        for part, stored, expected in (("embedding", embedding, shared.embedding), ("head", head, rows)):
            if stored is not None and not torch.equal(stored.to(expected.device).bfloat16(), expected.bfloat16()):
                raise BadInput(f"The {part} of {name} is not the target's. It is for another target, or was trained.")
    return drafter, tokens


def _checkpoint_weights(checkpoint: Path) -> dict[str, Tensor]:
    tensors = {key.removeprefix("weight/"): weight for key, weight in open_tensors(checkpoint, "weight/").items()}
    if (tokens := open_tensors(checkpoint, "draft_tokens").get("draft_tokens")) is not None:
        tensors["d2t"] = tokens - torch.arange(len(tokens))
    return tensors


def _folder_weights(name: str) -> dict[str, Tensor]:
    found = {shard: files.find(name, shard) for shard in files.shard_names(name)}
    if missing := [shard for shard, path in found.items() if not path]:
        raise BadInput(f"{name} has no {missing[0]}. Only safetensors weights are loaded.")
    return {key: tensor for path in found.values() if path for key, tensor in load_file(path).items()}


def open_tensors(checkpoint: Path, prefix: str = "") -> dict[str, Tensor]:
    """Returns a checkpoint's tensors whose names start with `prefix`.

    They are memory-mapped, so they take no memory until they are used.
    """
    tensors: dict[str, Tensor] = {}
    for path in checkpoint.glob("part-*.safetensors"):
        with safe_open(path, "pt") as part:
            tensors |= {key: part.get_tensor(key) for key in part.keys() if key.startswith(prefix)}  # noqa: SIM118
    return tensors
