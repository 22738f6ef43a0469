"""Checks a start against the run's earlier work, before anything in the run's folder is changed.

So a start that is refused, or that finds nothing to do, leaves the status, the logs and the results as they were.
"""

import shlex
from dataclasses import dataclass, field
from typing import Any

from draftline import migrations
from draftline.data.corpus import MAIN
from draftline.data.inputs import Inputs
from draftline.errors import BadInput
from draftline.evaluation.verdict import Verdict
from draftline.jobs import resume
from draftline.jobs.job import Job
from draftline.launch.finish import best_step
from draftline.launch.prepare import PreparedData, prepare_without_server
from draftline.runs.checkpoints import Manifest
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import by_other_set, estimate_in
from draftline.runs.status import State
from draftline.train.plan import DataPlan


@dataclass(frozen=True)
class Restart:
    """What a start finds. For a run that has no checkpoint, every field has its default."""

    data: PreparedData | None = None  # None if the data still has to be prepared
    progress: dict[str, Any] = field(default_factory=dict)  # the status as of the checkpoint
    is_finished: bool = False

    @classmethod
    def check(cls, inputs: Inputs) -> "Restart":
        job, folder = inputs.job, inputs.job.folder
        folder.check_free()
        checkpoint, damaged = resume.find_whole_checkpoint(folder)
        if not checkpoint:
            return cls()
        resume.check_settings(job, checkpoint)
        if not (data := prepare_without_server(inputs)):
            # Regenerating takes hours, and is only worth it if the cache was lost, and not if the data has changed.
            if _has_other_rows(inputs):
                resume.check_data(job, checkpoint, None)
            limit, step = job.train.max_steps, checkpoint.step
            may_go_further = checkpoint.settings.train.max_steps == step != limit
            is_finished = not (damaged or may_go_further) and _has_its_results(job, step)
            return cls(None, _progress(folder, checkpoint, folder.status.read().steps), is_finished)
        resume.check_data(job, checkpoint, data.fingerprint)
        plan = DataPlan(job, data.corpus)
        if not (is_finished := checkpoint.step == plan.steps and not damaged and _has_its_results(job, plan.steps)):
            plan.check_quota()
        return cls(data, _progress(folder, checkpoint, plan.steps), is_finished)


def _has_other_rows(inputs: Inputs) -> bool:
    if (folder := inputs.job.folder).rows.is_dir():
        return inputs.differ_from(folder.rows)
    sources = [rows for snapshot in ({MAIN: inputs.parts[MAIN]} | inputs.parts).values() for rows in snapshot.sources]
    described = [[s.source.count, s.source.weight, s.source.columns, *(f.digest for f in s.files)] for s in sources]
    return migrations.had_other_sources(folder.path, described)


def finished_notice(job: Job) -> str:
    steps, limit = job.folder.status.read().step, job.train.max_steps
    notice = f"{job.folder.path} has already finished, at step {steps:,}, so nothing was trained or changed."
    more = steps
    if limit and limit > steps:
        notice += f" train.max_steps={limit} is only an upper limit, and the run's data and passes end before it."
        more = limit - steps
    command = f"draftline continue {shlex.quote(str(job.folder.path))} {shlex.quote(f'{job.folder.path}-more')}"
    return (
        f"{notice} To train its drafter further in a new run, with more steps or on new data:\n\n"
        f"  {command} --steps {more}\n  {command} 'data.files=[NEW_DATA]'"
    )


def _has_its_results(job: Job, steps: int) -> bool:
    """Returns whether the run is done, and all that it has produced is whole and up to date."""
    folder, status, best = job.folder, job.folder.status.read(), best_step(job.folder, steps)
    try:
        compared_alike = folder.read_settings().data.comparison_tokens == job.data.comparison_tokens
        has_verdict = not status.verdict or Verdict.read(folder.verdict).step == best
    except (BadInput, FileNotFoundError):
        return False
    drafters = [folder.drafter, folder.best] if status.verdict and best != steps else [folder.drafter]
    is_done = (status.state, status.step) == (State.DONE, steps)
    return is_done and compared_alike and has_verdict and not any(map(folder.drafter_damage, drafters))


def _progress(folder: RunFolder, checkpoint: Manifest, steps: int | None) -> dict[str, Any]:
    step, progress = checkpoint.step, dict[str, Any](agreement=folder.status.read().agreement)
    for line in folder.metrics.read():
        if line["step"] <= step and "acceptance_length" in line:
            progress |= {
                "acceptance_length": line["acceptance_length"],
                "acceptance_interval": estimate_in(line).interval,
                "other_acceptance": by_other_set(line),
                "validated_step": line["step"],
            }
        elif line["step"] <= step:
            progress["loss"] = line.get("loss")
    return progress | {"step": step, "steps": steps, "resumed_after": step, "skipped_steps": checkpoint.skipped_steps}
