"""Runs the last two stages: it compares the best step with the starting drafter, and exports that step."""

from typing import Any

from draftline.data.authorship import is_known_as_own
from draftline.data.corpus import MAIN
from draftline.drafter.estimate import Estimate, sum_by_conversation
from draftline.errors import BadInput
from draftline.evaluation.verdict import SetComparison, Verdict
from draftline.hidden_states.volume import Volume
from draftline.jobs.job import Job
from draftline.launch.context import StageContext
from draftline.runs.checkpoints import best_of
from draftline.runs.drafters import read_spec
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import by_context, by_length, estimate_in
from draftline.runs.status import Stage, State
from draftline.serving.adviser import deployment_on, modelled_choice
from draftline.serving.deployment import Deployment
from draftline.serving.speed import assumed_lengths
from draftline.train.args import ComparisonArgs
from draftline.train.plan import DataPlan

_COUNTS = ("tokens", "start_rounds", "best_rounds")
_OWN_AGREEMENT = 0.95  # Near ties in bf16 keep even the target's own greedy text a little below 1.


def best_step(folder: RunFolder, last: int) -> int:
    return best.step if (best := best_of(folder.checkpoints())) else last


def planned_deployment(job: Job, plan: DataPlan, gpus: tuple[str, ...]) -> Deployment:
    """Expects the drafter to be served on GPUs like the run's, and on requests like its held-out ones."""
    masks = [plan.corpus[index].loss_mask for index in plan.split.validation]
    response = sum(int(mask.sum()) for mask in masks) / len(masks)
    traffic = Deployment(prompt_tokens=sum(map(len, masks)) / len(masks) - response, response_tokens=response)
    return deployment_on(job, job.spec, gpus, traffic)


def compare_with_start(
    context: StageContext, plan: DataPlan, gpus: tuple[str, ...], deployment: Deployment
) -> Verdict | None:
    """Scores both drafters with the most speculative tokens that the serve line will have."""
    job, step = context.job, best_step(context.job.folder, plan.steps)
    lengths = by_length(job.folder.metrics.validations().get(step, {})) or assumed_lengths(job.spec.speculative_tokens)
    served = modelled_choice(job, job.spec, deployment, None, lengths).drafter.arm.tokens
    verdict = _compare(context, plan, gpus, step, served)
    # Greedy text shows by itself who wrote it, so a log of the target's own traffic is recognised too.
    agrees = not job.serving.sampling.temperature and (job.folder.status.read().agreement or 0) >= _OWN_AGREEMENT
    is_own_text = agrees or is_known_as_own(job, plan.corpus.folder)
    return verdict and verdict.model_copy(update={"speculative_tokens": served, "is_own_text": is_own_text})


def _compare(context: StageContext, plan: DataPlan, gpus: tuple[str, ...], step: int, served: int) -> Verdict | None:
    """Scores both drafters on the same held-out documents. Each document's result is saved, so this stage resumes."""
    job, folder, init = context.job, context.job.folder, context.job.drafter.init
    if not plan.has_compare_stage:
        return _from_validations(context, step, served)
    context.enter_stage(Stage.COMPARE)
    documents = {name: indices.tolist() for name, indices in plan.split.comparison.items()}
    wanted = [index for indices in documents.values() for index in indices]
    folder.comparison.rewind(step)  # This drops a line that a kill has cut short.
    if missing := sorted({*wanted} - _compared(folder, step).keys()):
        try:
            if init:
                read_spec(init, job.target)
        except BadInput as error:
            context.display.say(f"WARNING: The starting drafter can't be read, so the verdict is less exact. {error}")
            return _from_validations(context, step, served)
        context.await_server(or_some=True)
        Volume(job.handoff.dir, job.handoff.timeout_seconds).sweep()
        context.report("comparing the best step with the starting drafter", state=State.TRAINING)
        arguments = ComparisonArgs(
            run_dir=folder.path,
            corpus=plan.corpus.folder,
            more_corpora=plan.corpus.more,
            step=step,
            speculative_tokens=served,
            documents=missing,
            total=len(wanted),
        )
        arguments.write(args_file := folder.path / ".comparison-args.json")
        command = ["draftline.train.comparison", str(args_file)]
        context.run_child("compare", command, gpus)
    lines = _compared(folder, step)
    scored = {name: {i: lines[i] for i in indices if i in lines} for name, indices in documents.items()}
    if failed := [name for name in scored if not scored[name]]:
        context.display.say(f"WARNING: There is no verdict, because every document of `{failed[0]}` has failed.")
        return None
    sets = {name: _paired(plan, of_set) for name, of_set in scored.items()}
    bands: dict[int, dict[int, dict[str, Any]]] = {}
    for index, line in scored[MAIN].items():
        for band, counts in by_context(line).items():
            bands.setdefault(band, {})[index] = counts
    verdict = Verdict.of(step, is_paired=True, held_out=sets.pop(MAIN), others=sets)
    by_band = {band: _paired(plan, bands[band]) for band in sorted(bands)}
    return verdict.model_copy(update={"by_context": by_band, "skipped": len({*wanted} - lines.keys())})


def _paired(plan: DataPlan, lines: dict[int, dict[str, Any]]) -> SetComparison:
    """Takes the counts of each document."""
    columns = ([line[key] for line in lines.values()] for key in _COUNTS)
    tokens, start, trained = sum_by_conversation(plan.corpus.groups[list(lines)].tolist(), *columns)
    return SetComparison(
        conversations=len(tokens),
        start=Estimate.ratio(tokens, start),
        best=Estimate.ratio(tokens, trained),
        ratio=Estimate.ratio(start, trained),
    )


def _compared(folder: RunFolder, step: int) -> dict[int, dict[str, Any]]:
    """Returns the lines by document. A document whose line is damaged is scored again."""
    lines = (line for line in folder.comparison.read() if None not in map(line.get, ("document", *_COUNTS)))
    return {line["document"]: line for line in lines if line["step"] == step}


def export_best(context: StageContext, step: int) -> None:
    """The workers have already written the last step to drafter/, so only an earlier step needs an export."""
    folder = context.job.folder
    if step != folder.status.read().steps and not folder.best.exists():
        context.report(f"exporting step {step:,}, which scored best")
        context.run_child("export", ["draftline", "export", str(folder.checkpoint(step)), str(folder.best)])


def _from_validations(context: StageContext, step: int, served: int) -> Verdict | None:
    """Returns a verdict from the validation scores, for a run that has no compare stage."""
    lines = context.job.folder.metrics.validations()
    if not ((first := lines.get(0)) and (line := lines.get(step))):
        context.display.say(
            f"WARNING: There is no verdict, because {context.job.folder.metrics.path} has lost its scores."
        )
        return None
    before, after = by_context(first), by_context(line)
    bands = {band: _unpaired(before[band], after[band], served) for band in sorted(after.keys() & before.keys())}
    verdict = Verdict.of(step, is_paired=False, held_out=_unpaired(first, line, served), others={})
    return verdict.model_copy(update={"by_context": bands})


def _unpaired(first: dict[str, Any], line: dict[str, Any], served: int) -> SetComparison:
    start, best = estimate_in(first, served), estimate_in(line, served)
    return SetComparison.unpaired(start, best, line.get("validated_conversations", 0))
