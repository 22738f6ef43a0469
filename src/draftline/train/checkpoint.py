"""Checkpoints: whole fp32 tensors in safetensors, so that any number of workers can read them.

With its step, a checkpoint fixes all the rest: learning rate, order of the data and anchors.
"""

import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import distributed

from draftline.errors import RunFailed
from draftline.run.folder import Manifest, RunFolder
from draftline.run.storage import publish
from draftline.train.zero import Learner


def save_checkpoint(folder: RunFolder, learner: Learner, manifest: Manifest, keep: int) -> None:
    """Every worker calls this, and writes its share of the tensors."""
    rank, workers = distributed.get_rank(), distributed.get_world_size()
    final = folder.checkpoint(manifest.step)
    draft = final.with_name(".draft")
    if rank == 0:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        (draft / "manifest.json").write_text(manifest.model_dump_json(indent=2))
    share = {key: tensor.cpu() for i, (key, tensor) in enumerate(learner.gather_state()) if i % workers == rank}
    if rank == 0 and learner.step.draft_tokens is not None:
        share["draft_tokens"] = learner.step.draft_tokens.cpu()
    try:
        save_file(share, draft / f"part-{rank}.safetensors")
    except SafetensorError as error:
        raise RunFailed(f"Can't write a checkpoint in {final.parent}: {error}. The earlier ones are intact.") from error
    learner.total(0)  # every part is written
    if rank == 0:
        publish(draft, final)
        for old in folder.checkpoints()[:-keep]:
            shutil.rmtree(old.rename(draft))


def load_checkpoint(path: Path, learner: Learner, step: int) -> None:
    try:
        parts = [safe_open(part, "pt") for part in path.glob("part-*.safetensors")]
        part_of = {key: part for part in parts for key in part.keys()}  # noqa: SIM118 (not a dict)
        learner.scatter_state(lambda key: part_of[key].get_tensor(key), step)
    except (SafetensorError, KeyError) as error:
        raise RunFailed(f"{path} is damaged ({error!r}). Move it away to resume from the one before.") from error
