"""A warm start takes its shape from `drafter.init`, and replays the data on which that drafter was trained."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from draftline.config import Config
from draftline.config.load import as_argument
from draftline.config.schema import Source
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.formats import StoredDrafter
from draftline.errors import BadInput
from draftline.jobs.choices import Choices
from draftline.jobs.defaults import DEFAULT_WINDOW, best_architecture, served_block
from draftline.runs.checkpoints import Manifest
from draftline.runs.drafters import drafter_in, manifest_of, read_drafter
from draftline.runs.folder import RunFolder
from draftline.runs.settings import DrafterSettings, Settings
from draftline.system import node
from draftline.target import files
from draftline.target.config import Target

_SHAPE = [key for key in DrafterSettings.model_fields if key in StoredDrafter.model_fields]
_NO_REPLAY = "drafter.init is not in a run's folder, so no old data is replayed. To replay some, set data.replay_files."


class Start(NamedTuple):
    notices: tuple[str | None, ...] = ()
    is_upgrade: bool = False  # whether a DFlash drafter gets the modules of another architecture


def warm_start(values: Choices, target: Target, checkpoint: Manifest | None) -> Start:
    """Chooses the values that follow from the starting drafter."""
    if not values["drafter.init"]:
        return Start()
    name = node.placed_model(values["drafter.init"])
    if checkpoint and (init := checkpoint.settings.drafter.init):  # A resumed run needs no starting drafter.
        values["drafter.init"] = init if Path(init).is_relative_to(name) else name
        _adopt_shape(values, checkpoint.settings.drafter, checkpoint.settings.target.layers, "its checkpoint")
        return Start()
    if checkpoint and values["drafter.init_optional"]:
        values["drafter.init"] = None
        return Start((f"This run began from scratch, and goes on so: {name} is not used.",))
    if checkpoint:  # The run began with no such drafter, and `jobs.resume` refuses that change.
        return Start()
    try:
        _check_access(name := drafter_in(files.locate(name)))
    except BadInput as refusal:
        if not values["drafter.init_optional"]:
            raise BadInput(
                f"drafter.init is not available: {refusal} Or start from scratch, with drafter.init=null."
            ) from None
        values["drafter.init"] = None
        return Start((f"Starting from scratch, as drafter.init is not available: {refusal}",))
    values["drafter.init"], stored = name, read_drafter(name, target)
    if stored.architecture == DFlash.name:
        values.choose("drafter.architecture", best_architecture(values, target, stored.vocab_size))
    if is_upgrade := stored.architecture == DFlash.name != values["drafter.architecture"]:
        stored = _upgraded(stored, values["drafter.architecture"], values["drafter.options"] or {})
    windowed = _with_windows(stored, values)
    # No weight depends on the block's size, and vLLM drafts as many slots as the line says.
    block_size = values.choose("drafter.block_size", served_block(values, target, stored.block_size))
    _adopt_shape(values, windowed.model_copy(update={"block_size": block_size}), stored.taps, name)
    changes = _attention_notice(stored, windowed), _block_notice(stored, block_size)
    if not (earlier := RunFolder.containing(name)):
        return Start((*changes, _follow_data(values, None)), is_upgrade)
    warning = f"WARNING: The run in {earlier.path} scored worse than its own start, which may be a better drafter.init."
    is_worse = earlier.status.read().verdict == "worse"
    return Start((warning if is_worse else None, *changes, _follow_data(values, earlier)), is_upgrade)


def is_local_start(config: Config) -> bool:
    """Whether `drafter.init` is a folder here. Its run's data may then be replayed, so it affects the prepared data."""
    return bool(config.drafter.init and node.place(config.drafter.init).is_dir())


def _check_access(name: str) -> None:
    if manifest_of(name):
        return
    files.find(name, "config.json")
    if (weights := files.read_weights(name)).refusal:
        raise BadInput(f"{weights.refusal} {weights.remedy}")


def _upgraded(stored: StoredDrafter, name: str, options: dict[str, Any]) -> StoredDrafter:
    """An upgrade keeps the starting drafter's proposals at step 0."""
    architecture = ARCHITECTURES[name]
    for key, value in architecture.upgrade_options.items():
        if options.get(key, value) != value:
            raise BadInput(f"A DFlash drafter upgrades to {architecture.title} only with {key}: {json.dumps(value)}.")
    return stored.model_copy(update={"architecture": name, "options": architecture.upgrade_options | options})


def _with_windows(stored: StoredDrafter, values: Choices) -> StoredDrafter:
    """No weight depends on a layer's attention, so a config may change it. By default, a full layer gets a window.

    vLLM serves one size of window, and the sliding layers all have one causality. So a full layer takes both from them.
    """
    sliding = [(window, causal) for window, causal in zip(stored.windows, stored.causal, strict=True) if window]
    window, is_causal = sliding[0] if sliding else (DEFAULT_WINDOW, stored.causal[0])
    needs_full_layers = len(set(values["drafter.causal"] or ())) > 1
    windows = values["drafter.windows"] or (stored.windows if needs_full_layers else (window,) * stored.layers)
    causal = values["drafter.causal"] or (stored.causal if windows == stored.windows else (is_causal,) * stored.layers)
    return stored.model_copy(update={"windows": windows, "causal": causal})


def _attention_notice(stored: StoredDrafter, windowed: StoredDrafter) -> str | None:
    if None not in stored.windows or None in windowed.windows:
        return None
    return (
        f"The starting drafter's full layers get a window of {windowed.windows[0]:,} tokens, so that it holds on long "
        f"contexts. The verdict compares with it as it was. To keep those layers, set "
        f"{as_argument('drafter.windows', stored.windows)}."
    )


def _block_notice(stored: StoredDrafter, block_size: int) -> str | None:
    if block_size >= stored.block_size:
        return None
    keeping = as_argument("drafter.block_size", stored.block_size)
    return f"Only the first {block_size} slots of the starting drafter's block are trained. For all, set {keeping}."


def _adopt_shape(values: Choices, drafter: StoredDrafter | DrafterSettings, taps: tuple[int, ...], source: str) -> None:
    shape = {"target.layers": taps} | {f"drafter.{key}": getattr(drafter, key) for key in _SHAPE}
    values["drafter.options"] = drafter.options | (values["drafter.options"] or {})  # A config may give only some.
    conflicts = [
        f"{key} is {json.dumps(values[key])}, and {source} has {json.dumps(value)}"
        for key, value in shape.items()
        if values.choose(key, value) != value
    ]
    if conflicts:
        raise BadInput(f"{'; '.join(conflicts)}. Set that to null, or start from scratch with drafter.init=null.")


def _follow_data(values: Choices, earlier: RunFolder | None) -> str | None:
    """Chooses what depends on the data of the starting drafter's run. Returns any notice for the user."""
    wants_replay = "data.replay_files" not in values and values["data.replay_share"] != 0
    if not earlier:
        return _NO_REPLAY if wants_replay else None
    if not wants_replay and "data.split" in values:
        return None
    old: Settings = earlier.read_settings()
    if old.data.files == values["data.files"] and (old.data.split != "seeded" or old.run.seed == values["run.seed"]):
        values.choose("data.split", old.data.split)  # The same conversations then stay held out.
    if not wants_replay:
        return None
    sources = (*old.data.files, *(old.data.replay_files if old.data.replay_share else ()))
    if earlier.rows.is_dir():  # The rows that the new data has too are left out when the old ones are read.
        values.choose("data.replay_files", sources)
        return None
    others = {_location(source): source for source in (_moved(one, old.run.dir, earlier.path) for one in sources)}
    own = set(map(_location, values["data.files"]))
    values.choose("data.replay_files", tuple(source for location, source in others.items() if location not in own))
    began = earlier.config.stat().st_mtime
    if changed := [str(p) for p in others if isinstance(p, Path) and p.is_file() and p.stat().st_mtime > began]:
        return (
            f"WARNING: {earlier.path} kept no copy of its rows, so those that are no longer in {', '.join(changed)} "
            "are not replayed. If you still have them, name them in data.replay_files."
        )
    return None


def _moved(source: Source, old_dir: Path, new_dir: Path) -> Source:
    """Files in a run's folder, such as its prompts, move with it."""
    if not (source.path and Path(source.path).is_relative_to(old_dir)):
        return source
    return source.model_copy(update={"path": str(new_dir / Path(source.path).relative_to(old_dir))})


def _location(source: Source) -> Path | str:
    return node.data_path(source.path) if source.path else source.name
