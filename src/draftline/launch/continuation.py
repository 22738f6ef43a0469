"""`draftline continue` makes the config of a new run that goes on from an earlier run's best drafter."""

from collections.abc import Sequence
from pathlib import Path

from draftline.config import Config, load_config
from draftline.config.load import parse_for_node
from draftline.config.schema import by_section
from draftline.errors import BadInput
from draftline.runs.folder import RunFolder
from draftline.system import node

# A warm start chooses these for itself, or takes them from its drafter. The stack sets the server's address.
_NOT_INHERITED = (
    "drafter.", "train.lr", "train.upgrade_lr", "train.min_steps", "train.max_steps", "data.replay_", "server.host",
    "server.port",
)  # fmt: skip


def continued_config(run_dir: Path, new_dir: Path, steps: int | None, overrides: Sequence[str]) -> Config:
    """The new run asks for what the earlier one asked for, and then for the overrides. All else is chosen anew.

    It is a new run because the earlier one's learning rate has reached the end of its schedule.
    """
    earlier, new_dir = RunFolder(node.place(run_dir).resolve()), node.place(new_dir).resolve()
    if not earlier.config.is_file():
        raise BadInput(f"{earlier.path} is not a run's folder: it has no config.yaml.")
    if new_dir == earlier.path:
        raise BadInput(f"The new run needs a folder of its own, such as {earlier.path}-more.")
    earlier.check_free()
    old = earlier.read_settings()
    asked = load_config(earlier.config).asked()
    values = {key: value for key, value in asked.items() if not key.startswith(_NOT_INHERITED)}
    values["drafter.architecture"] = asked.get("drafter.architecture")  # Otherwise a DFlash drafter may be upgraded.
    values |= {
        "run.dir": new_dir,
        "drafter.init": str(earlier.path),
        "drafter.block_size": old.drafter.block_size,  # A running server takes only a drafter of the same shape.
        "train.min_steps": steps,
        "train.max_steps": steps,
    }
    is_sampled = old.data.max_samples or any(source.count or source.weight for source in old.data.files)
    if old.data.split != "seeded" and not is_sampled:  # The seed then chooses only the order and the anchors.
        values["run.seed"] = old.run.seed + 1
    return parse_for_node(by_section(values), overrides)
