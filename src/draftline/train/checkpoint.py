"""Checkpoints: whole fp32 tensors in safetensors, so that any number of workers can read them.

With its step, a checkpoint fixes all the rest: learning rate, order of the data, replay window and anchors.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from draftline.drafter.checkpoint_tensors import open_tensors
from draftline.errors import RunFailed
from draftline.run.checkpoints import Manifest, checksum, prune
from draftline.run.folder import RunFolder
from draftline.run.storage import flush, publish
from draftline.train.zero import Learner


def save_checkpoint(folder: RunFolder, learner: Learner, manifest: Manifest, keep: int) -> None:
    """Every worker calls this, and writes its share of the tensors. It succeeds or fails for all of them."""
    team, final = learner.team, folder.checkpoint(manifest.step)
    draft, name = final.with_name(".draft"), f"part-{team.rank}.safetensors"

    @contextmanager
    def writing() -> Iterator[None]:
        with team.together():
            try:
                yield
            except (OSError, SafetensorError) as error:
                raise RunFailed(f"Can't write a checkpoint in {final.parent}: {error}.") from error

    share = {key: tensor.cpu() for i, (key, tensor) in enumerate(learner.gather_state()) if i % team.size == team.rank}
    if team.leads and learner.step.draft_tokens is not None:
        share["draft_tokens"] = learner.step.draft_tokens.cpu()
    try:
        with writing():
            draft.mkdir(parents=True, exist_ok=True)
            save_file(share, draft / name)
            flush(draft / name)  # from this host's memory
        checksums = dict(team.collect((name, checksum(draft / name))))
        with writing():
            if team.leads:
                whole = manifest.model_copy(update={"checksums": checksums})
                (draft / "manifest.json").write_text(whole.model_dump_json(indent=2))
                flush(folder.metrics.path)
                publish(draft, final)
                prune(folder.checkpoints(), keep)
    except RunFailed as error:
        shutil.rmtree(draft, ignore_errors=True)  # a full disk then has room for the status
        raise RunFailed(f"{error} The earlier ones are intact.") from None


def load_checkpoint(path: Path, learner: Learner, step: int) -> None:
    skipped = manifest.skipped_steps if (manifest := Manifest.read(path)) else 0
    try:
        learner.scatter_state(open_tensors(path).__getitem__, step - skipped)
    except (SafetensorError, KeyError) as error:
        raise RunFailed(f"{path} is damaged ({error!r}). Move it away to resume from the one before.") from error
