"""Reads a drafter by any of its names: a folder, a name on the Hub, a run's folder or one of its checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open

from draftline.drafter.formats import StoredDrafter, stored_serving_settings, to_config
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.runs.checkpoints import Manifest, best_of, damage
from draftline.runs.folder import RunFolder
from draftline.target import files
from draftline.target.config import Target
from draftline.target.serving import ServingSettings


def drafter_in(name: str) -> str:
    """If this names a run's folder, returns the run's best drafter, or its best checkpoint so far."""
    folder = RunFolder(Path(name))
    if not (folder.path.is_absolute() and folder.config.is_file()):
        return name
    if trained := folder.trained_drafter():
        return str(trained)
    if not (checkpoint := best_of(folder.checkpoints()) or folder.latest_checkpoint()):
        raise BadInput(f"The run in {name} has neither a drafter nor a checkpoint yet.")
    return str(folder.checkpoint(checkpoint.step))


def manifest_of(name: str) -> Manifest | None:
    """Returns the manifest if `name` is a run's checkpoint, which can be used in place of a drafter's folder."""
    return Manifest.read(Path(name)) if Path(name).is_absolute() else None


def read_drafter(name: str, target: Target) -> StoredDrafter:
    RunFolder.check_if_recorded(name)
    config = _checkpoint_config(name, target) or files.read_json(files.locate(name), "config.json")
    return StoredDrafter.read(name, config, target)


def read_spec(name: str, target: Target) -> DrafterSpec:
    """Returns the shape of a stored drafter, after checking that it suits this target."""
    spec = read_drafter(name, target).spec
    spec.architecture.check(spec)
    return spec


def read_serving_settings(name: str) -> ServingSettings:
    """Returns how the target was set up when this drafter was trained. Other trainers don't record that."""
    return manifest.settings.serving if (manifest := manifest_of(name)) else stored_serving_settings(name)


def first_serving_settings(names: Sequence[str]) -> ServingSettings:
    """Returns the settings of the first drafter that has any, so that a published drafter may be named first."""
    defaults = ServingSettings()
    return next((serving for serving in map(read_serving_settings, names) if serving != defaults), defaults)


def _checkpoint_config(name: str, target: Target) -> dict[str, Any] | None:
    """Returns the config.json that an export of this checkpoint would have, or None if it is not a checkpoint."""
    if not (manifest := manifest_of(name)):
        return None
    if found := damage(Path(name)):
        raise BadInput(f"{name} is damaged: {found}.")
    spec = manifest.settings.drafter.spec(target, manifest.settings.target.layers)
    for path in Path(name).glob("part-*.safetensors"):
        with safe_open(path, "numpy") as part:
            if "weight/norm.weight" in part.keys():  # noqa: SIM118
                spec = replace(spec, hidden_size=part.get_slice("weight/norm.weight").get_shape()[0])
    return to_config(spec, target, "float32")
