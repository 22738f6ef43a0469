"""Builds the drafter that a run starts from, for the workers and for the compare stage."""

import torch
from torch import Tensor

from draftline.drafter.model import Drafter
from draftline.drafter.modules import build_drafter
from draftline.drafter.spec import DrafterSpec
from draftline.drafter.store import load_drafter, open_tensors
from draftline.target.shared import SharedWeights
from draftline.train.plan import DataPlan


def first_drafter(plan: DataPlan, spec: DrafterSpec, shared: SharedWeights, done: int) -> tuple[Drafter, Tensor | None]:
    """Returns the drafter to start from, and the ids of its draft vocabulary if it has one.

    If `done` is not 0, the weights don't matter, because the checkpoint's weights replace them.
    """
    job = plan.job
    torch.manual_seed(job.run.seed)
    if job.drafter.init and not done:
        return load_drafter(job.drafter.init, spec, shared, upgrade=job.train.upgrade_lr is not None)
    with shared.head.device:
        drafter = build_drafter(spec)
    for name, scale in job.train.optimizer_spec.initial_scales.items():
        drafter.get_parameter(name).data *= scale
    if done:
        return drafter, open_tensors(job.folder.checkpoint(done), "draft_tokens").get("draft_tokens")
    return drafter, None if (tokens := plan.draft_tokens()) is None else torch.from_numpy(tokens)
