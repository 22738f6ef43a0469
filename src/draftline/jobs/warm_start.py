"""A warm start takes its shape from `drafter.init`, and has its own learning rate and replay of old data."""

import glob
import json
from pathlib import Path
from typing import Any

from draftline.config import Config, load_config
from draftline.config.schema import DataConfig, DrafterConfig, Source, TrainConfig, as_source
from draftline.drafter.architectures import architecture_class
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.formats import StoredDrafter, manifest_of
from draftline.errors import BadInput
from draftline.runs.checkpoints import best_of
from draftline.runs.folder import RunFolder
from draftline.system import node
from draftline.target import files
from draftline.target.config import Target
from draftline.target.files import read_weights

# docs/performance.md has the sweeps from which these defaults come.
FROM_SCRATCH_LR, WARM_START_LR = 6e-4, 1e-4
_MUON_FROM_SCRATCH_LR = 3e-3
_UPGRADE_LR = 2e-3
REPLAY_SHARE = 0.25
_SWEPT_WIDTH = 576  # Adam's best rate falls in proportion to a model's width, so a wider drafter gets a lower one.
_LARGE_STEP_TOKENS = 49_152  # Above this, a warm start's rate grows with the square root of a step's size.

_SHAPE = [key for key in DrafterConfig.model_fields if key in StoredDrafter.model_fields]


def adopt_init(config: Config, target: Target) -> tuple[Config, str | None]:
    """Fills in the starting drafter's shape. Returns the config, and any notice for the user."""
    if not config.drafter.init:
        return config, None
    name, from_scratch = node.placed_model(config.drafter.init), config.with_values({"drafter.init": None})
    if checkpoint := RunFolder(config.run_dir).latest_checkpoint():  # A resumed run needs no starting drafter.
        began = checkpoint.settings
        if began["drafter.init"]:
            shape = {
                key: _as_given(checkpoint.setting(key))
                for key in ("target.layers", *(f"drafter.{key}" for key in _SHAPE))
            }
            name = began["drafter.init"] if Path(began["drafter.init"]).is_relative_to(name) else name
            return _fill(config, name, shape, "its checkpoint"), None
        # A checkpoint without this key is from a version that had no warm start.
        if config.drafter.init_optional or "drafter.init_optional" not in began:
            return from_scratch, f"This run began from scratch, and goes on so: {name} is not used."
    try:
        _check_access(name := drafter_in(files.locate(name)))
    except BadInput as refusal:
        if config.drafter.init_optional:
            return from_scratch, f"Starting from scratch, as drafter.init is not available: {refusal}"
        raise BadInput(
            f"drafter.init is not available: {refusal} Or start from scratch, with drafter.init=null."
        ) from None
    stored = StoredDrafter.read(name, target)
    shape = {"target.layers": stored.taps} | {f"drafter.{key}": getattr(stored, key) for key in _SHAPE}
    if stored.architecture == DFlash.name and config.drafter.architecture not in (None, DFlash.name):
        config = _upgraded(config, target)
        del shape["drafter.architecture"], shape["drafter.options"]
    return _fill(config, name, shape, name), _warning_about(name)


def _warning_about(init: str) -> str | None:
    if (run := RunFolder.containing(init)) and run.status.read().verdict == "worse":
        return f"WARNING: The run in {run.path} scored worse than its own start, which may be a better drafter.init."
    return None


def _upgraded(config: Config, target: Target) -> Config:
    """Keeps the starting drafter's proposals at step 0. The new modules are untrained, so they get a higher rate."""
    architecture, given = architecture_class(config.drafter.architecture), config.drafter.options or {}
    for key, value in architecture.upgrade_options.items():
        if given.get(key, value) != value:
            raise BadInput(f"A DFlash drafter upgrades to {architecture.title} only with {key}: {json.dumps(value)}.")
    upgrade_lr = config.train.upgrade_lr or _for_width(_UPGRADE_LR, target)
    return config.with_values({"drafter.options": architecture.upgrade_options | given, "train.upgrade_lr": upgrade_lr})


def _for_width(lr: float, target: Target, power: float = 1) -> float:
    return float(f"{lr * min(1, _SWEPT_WIDTH / target.hidden_size) ** power:.2g}")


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


def is_local_start(config: Config) -> bool:
    """Whether `drafter.init` is a folder here. Its run's data may then be replayed, so it affects the prepared data."""
    return bool(config.drafter.init and node.place(config.drafter.init).is_dir())


def fill_training_defaults(config: Config, target: Target) -> tuple[Config, str | None]:
    """Chooses the optimizer, its rate and the old data to replay. Returns the config, and any notice for the user."""
    data, init, notice = config.data, config.drafter.init, None
    if data.replay_files is None and data.replay_share != 0 and init and (earlier := RunFolder.containing(init)):
        data, notice = _replay_of(earlier, data)
    data = data.filled(replay_files=()).filled(replay_share=REPLAY_SHARE if data.replay_files else 0.0)
    # A rate that is given with no optimizer is taken to be AdamW's, because the two optimizers need different rates.
    train = config.train.filled(optimizer="adamw" if init or config.train.lr else "muon")
    if train.optimizer == "muon" and not init:
        train = train.filled(schedule="linear", weight_decay=0.1)
    train = train.filled(lr=_default_lr(train, target, is_warm=bool(init)))
    return config.model_copy(update={"data": data, "train": train}), notice


def _default_lr(train: TrainConfig, target: Target, is_warm: bool) -> float:
    if is_warm:
        return _for_width(WARM_START_LR * max(1, (train.batch_tokens or 0) / _LARGE_STEP_TOKENS) ** 0.5, target)
    if train.optimizer == "muon":  # The spectral norm of its update grows with the square root of the width.
        return _for_width(_MUON_FROM_SCRATCH_LR, target, power=0.5)
    return FROM_SCRATCH_LR


def _replay_of(earlier: RunFolder, data: DataConfig) -> tuple[DataConfig, str | None]:
    """Replays the sources of the starting drafter's run that are not among this run's own."""
    old = load_config(earlier.config).data
    if old.regenerate and not data.regenerate:
        return data, f"The data of {earlier.path} is not replayed, because that needs data.regenerate=true."
    own = {_location(source) for source in data.sources}
    entries = {_location(as_source(entry)): entry for entry in (*old.files, *(old.replay_files or ()))}
    others = {location: entry for location, entry in entries.items() if location not in own}
    gone = [str(path) for path in others if isinstance(path, Path) and not (path.exists() or glob.has_magic(str(path)))]
    found = tuple(entry for location, entry in others.items() if str(location) not in gone)
    notice = (
        f"Some data of {earlier.path} is not replayed, because it is not here: {', '.join(gone)}." if gone else None
    )
    return data.filled(replay_files=found), notice


def _location(source: Source) -> Path | str:
    return node.data_path(source.path) if source.path else source.name


def _check_access(name: str) -> None:
    if manifest_of(name):
        return
    files.find(name, "config.json")
    if (weights := read_weights(name)).refusal:
        raise BadInput(f"{weights.refusal} {weights.remedy}")


def _fill(config: Config, name: str, shape: dict[str, Any], source: str) -> Config:
    given = {f"drafter.{key}": getattr(config.drafter, key) for key in config.drafter.model_fields_set}
    if config.drafter.options and "drafter.options" in shape:  # A config may give only some of the options.
        given["drafter.options"] = shape["drafter.options"] | config.drafter.options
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
