"""`drafter.init`: the starting drafter decides the shape, and the config may only agree with it."""

import json
from typing import Any

from draftline.config import Config
from draftline.config.schema import DrafterConfig
from draftline.drafter.formats import StoredDrafter
from draftline.errors import BadInput
from draftline.runs.folder import RunFolder
from draftline.system import node
from draftline.target import files
from draftline.target.config import Target
from draftline.target.files import read_weights

_SHAPE = [key for key in DrafterConfig.model_fields if key in StoredDrafter.model_fields]


def adopt_init(config: Config, target: Target) -> tuple[Config, str | None]:
    """The config with that shape filled in. Or, with the reason, one that starts from scratch after all."""
    if not config.drafter.init:
        return config, None
    name, from_scratch = node.placed_model(config.drafter.init), config.with_values({"drafter.init": None})
    if checkpoint := RunFolder(config.run_dir).latest_checkpoint():  # it no longer needs the starting drafter
        began = checkpoint.settings
        if began["drafter.init"]:
            shape = {
                key: _as_given(checkpoint.setting(key))
                for key in ("target.layers", *(f"drafter.{key}" for key in _SHAPE))
            }
            return _fill(config, name, shape, "its checkpoint"), None
        if config.drafter.init_optional or "drafter.init_optional" not in began:  # or it began when none could be given
            return from_scratch, f"This run began from scratch, and goes on so: {name} is not used."
    try:
        _check_access(name := files.locate(name))
    except BadInput as refusal:
        if config.drafter.init_optional:
            return from_scratch, f"Starting from scratch, as drafter.init can't be had: {refusal}"
        raise BadInput(f"drafter.init can't be had: {refusal} Or start from scratch, with drafter.init=null.") from None
    stored = StoredDrafter.read(name, target)
    shape = {"target.layers": stored.taps} | {f"drafter.{key}": getattr(stored, key) for key in _SHAPE}
    return _fill(config, name, shape, name), None


def _check_access(name: str) -> None:
    files.find(name, "config.json")
    if (weights := read_weights(name)).refusal:
        raise BadInput(f"{weights.refusal} {weights.remedy}")


def _fill(config: Config, name: str, shape: dict[str, Any], source: str) -> Config:
    given = {f"drafter.{key}": getattr(config.drafter, key) for key in config.drafter.model_fields_set}
    given["target.layers"] = config.target.layers and tuple(sorted(config.target.layers))
    conflicts = [
        f"{key} is {json.dumps(given[key])}, and {source} has {json.dumps(value)}"
        for key, value in shape.items()
        if given.get(key) not in (None, value)
    ]
    if conflicts:
        raise BadInput(f"{'; '.join(conflicts)}. Set that to null, or start from scratch with drafter.init=null.")
    return config.with_values(shape | {"drafter.init": name})


def _as_given(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
