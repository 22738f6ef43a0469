"""`draftline continue` makes the config of a new run that goes on from an earlier run's best drafter."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import PydanticSerializationError, to_jsonable_python

from draftline.config import Config
from draftline.config.load import load_for_node
from draftline.errors import BadInput
from draftline.jobs.job import volume_dir
from draftline.runs.checkpoints import BEHAVIOUR_BEFORE_KEY
from draftline.runs.folder import RunFolder
from draftline.system import node

# The earlier run has resolved these for itself, so the new one starts from their defaults.
_CHOSEN_AGAIN = ("train.lr", "train.upgrade_lr", "data.replay_files", "data.replay_share", "server.host", "server.port")


def continued_config(run_dir: Path, new_dir: Path, steps: int | None, overrides: Sequence[str]) -> Config:
    """The new run has the earlier one's settings, with a warm start's own defaults, and then the overrides.

    It is a new run because the earlier one's learning rate has reached the end of its schedule.
    """
    earlier, new_dir = RunFolder(node.place(run_dir).resolve()), node.place(new_dir).resolve()
    if not earlier.config.is_file():
        raise BadInput(f"{earlier.path} is not a run's folder: it has no config.yaml.")
    if new_dir == earlier.path:
        raise BadInput(f"The new run needs a folder of its own, such as {earlier.path}-more.")
    earlier.check_free()
    old = earlier.read_config()
    values: dict[str, Any] = {"run.dir": new_dir, "drafter": {"init": earlier.path}}
    values |= dict.fromkeys(_CHOSEN_AGAIN)
    values |= {"train.min_steps": steps, "train.max_steps": steps}
    if old.handoff.dir == volume_dir(old.with_values({"handoff.dir": None})):
        values["handoff.dir"] = None
    if not old.data.split and not any(override.startswith("data.files=") for override in overrides):
        values["data.split"] = BEHAVIOUR_BEFORE_KEY["data.split"]  # The same conversations then stay held out.
    is_sampled = old.data.max_samples or any(source.count or source.weight for source in old.data.sources)
    if old.data.split == "content" and not is_sampled:  # The seed then chooses only the order and the anchors.
        values["run.seed"] = old.run.seed + 1
    return load_for_node(earlier.config, [*as_overrides(values), *overrides])


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """Writes values, by dotted key, as the KEY=VALUE overrides that the command line takes."""
    try:
        plain = to_jsonable_python(values)
    except PydanticSerializationError as error:
        raise BadInput(f"An override should be a number, a text, a path, a list or a dict. {error}.") from error
    return [f"{key}={yaml.safe_dump(value, default_flow_style=True)}" for key, value in plain.items()]
