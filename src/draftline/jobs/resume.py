"""Chooses the checkpoint to resume from, keeps the values that its run began with, and refuses any that differ."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from draftline.config import Config
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.runs.checkpoints import Manifest, damage, set_aside
from draftline.runs.folder import RunFolder

# Keys with these prefixes belong to one start, so each start chooses them anew.
_OF_ONE_START = (
    "run.dir", "run.device", "run.skip_checks", "server.", "handoff.", "bench.", "monitor.",
    "target.trust_remote_code", "drafter.init_optional", "data.files", "data.cache_dir",
    "train.gpus", "train.workers", "train.max_steps", "train.step", "train.fp8", "train.pack_", "train.cuda_graphs",
)  # fmt: skip
# Keys with these prefixes change neither the drafter nor its training data. The data is compared by its
# fingerprint instead, so that its files may move.
HARMLESS_KEYS = (
    *_OF_ONE_START, "target.chat_template", "target.template_text", "data.validation_files", "data.replay_files",
    "data.max_bad_share", "data.comparison_tokens", "train.validate_every", "train.checkpoint_",
    "train.keep_checkpoints", "train.max_skipped", "train.stall_seconds",
)  # fmt: skip
# A later start need not repeat these, even if an earlier one asked for them.
_RECIPE = (
    "data.deduplicate", "data.replay_files", "data.replay_share", "train.batch_tokens", "train.window_tokens",
    "train.optimizer", "train.lr", "train.upgrade_lr", "train.schedule", "train.weight_decay", "drafter.block_size",
)  # fmt: skip


def kept_values(config: Config, given: Mapping[str, Any], checkpoint: Manifest | None) -> dict[str, Any]:
    """Returns the values that a run keeps in place of the defaults, whatever this release or this machine has.

    A value that the user once asked for, and no longer does, is not kept. That is a change, and it is refused.
    """
    kept = config.recorded.settings
    if checkpoint and checkpoint.settings.target.model == given["target.model"]:
        began = checkpoint.settings.values()
        kept = {key: value for key, value in began.items() if key in checkpoint.chosen or key in _RECIPE}
        if any(given.get(key, began[key]) != began[key] for key in ("drafter.architecture", "drafter.layers")):
            kept = {key: value for key, value in kept.items() if not key.startswith("drafter.")}  # They can't fit.
    return {key: value for key, value in kept.items() if not key.startswith(_OF_ONE_START)}


def find_whole_checkpoint(folder: RunFolder) -> tuple[Manifest | None, dict[Path, str]]:
    """Returns the last undamaged checkpoint, and what is wrong with each one after it."""
    damaged: dict[Path, str] = {}
    for checkpoint in reversed(folder.checkpoints()):
        if not (problem := damage(checkpoint)):
            return Manifest.read(checkpoint), damaged
        damaged[checkpoint] = f"{checkpoint} is damaged: {problem}."
    if damaged:
        advice = "No checkpoint is whole. Restore one, or choose another run.dir to start afresh."
        raise BadInput(" ".join([*damaged.values(), advice]))
    return None, damaged


def last_whole_checkpoint(folder: RunFolder, say: Callable[[str], None]) -> Manifest | None:
    """Returns the last undamaged checkpoint. Damaged checkpoints after it are renamed, and not deleted."""
    whole, damaged = find_whole_checkpoint(folder)
    for checkpoint, problem in damaged.items():
        aside = set_aside(checkpoint, "damaged")
        say(f"WARNING: {problem} It is now {aside.name}, and the run falls back to an earlier one.")
    return whole


def check_settings(job: Job, checkpoint: Manifest) -> None:
    before = {key: value for key, value in checkpoint.settings.flat().items() if not key.startswith(HARMLESS_KEYS)}
    now = job.settings.flat()
    if job.folder.diverged.exists() and now["train.lr"] < before["train.lr"]:
        del before["train.lr"]
    changes = [f"{key} was {value} and is {now[key]}" for key, value in before.items() if value != now[key]]
    if (limit := job.train.max_steps) and limit < checkpoint.step:
        changes.append(f"train.max_steps is only {limit}")
    if changes:
        raise _refusal(job, checkpoint, "; ".join(changes))
    if len({checkpoint.target_weights, job.target.weights} - {None}) > 1:
        raise BadInput(
            f"{job.folder.path} has a checkpoint at step {checkpoint.step}, but the weights of {job.target.name} have "
            "changed since then. Put the earlier weights back to resume. To train its drafter for the new weights, "
            f"run `draftline continue {shlex.quote(str(job.folder.path))} NEW_RUN_DIR`."
        )


def check_data(job: Job, checkpoint: Manifest, fingerprint: str | None) -> None:
    if fingerprint != checkpoint.data_fingerprint:
        raise _refusal(job, checkpoint, "the prepared data is not the same")


def _refusal(job: Job, checkpoint: Manifest, change: str) -> BadInput:
    config = shlex.quote(str(job.folder.config))
    return BadInput(
        f"{job.folder.path} has a checkpoint at step {checkpoint.step}, but {change}. "
        "Undo that to resume, or choose another run.dir to start afresh. To resume with the settings that it began "
        f"with, run `draftline run {config}`, or `make train CONFIG={config}`. To train its drafter further with other "
        f"settings or data, run `draftline continue {shlex.quote(str(job.folder.path))} NEW_RUN_DIR KEY=VALUE ...`."
    )
