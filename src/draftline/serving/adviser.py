"""Decides how a drafter should be served: by its newest benchmark if it has one, and otherwise by the model."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.evaluation.verdict import Verdict
from draftline.jobs.job import Job
from draftline.runs.drafters import manifest_of, read_spec
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import by_length
from draftline.serving.advice import Advice
from draftline.serving.deployment import Deployment
from draftline.serving.line import as_scored, serve_line
from draftline.serving.options import Choice
from draftline.serving.report import Report
from draftline.serving.speed import SpeedModel, assumed_lengths, fewest_gpus
from draftline.system import machine
from draftline.system.cards import find_card
from draftline.target.config import read_target


def deployment_on(job: Job, spec: DrafterSpec, gpus: Sequence[str], known: Deployment | None) -> Deployment:
    """Describes serving on GPUs like these. `known` gives the traffic, and the card too if there is no GPU."""
    deployment = known or Deployment()
    if gpus and (gpu_bytes := machine.gpu_memory(gpus)):
        deployment = deployment.model_copy(update={"gpu_bytes": gpu_bytes, "is_card_assumed": True})
        with suppress(BadInput):
            card = find_card(machine.gpu_name(gpus[0]))
            deployment = deployment.model_copy(update={"card_name": card.name, "is_card_assumed": False})
    if _is_asked(job, "server.tensor_parallel") or job.run.device == "cpu":
        return deployment.model_copy(update={"tensor_parallel": job.server.tensor_parallel})
    return deployment.model_copy(update={"tensor_parallel": fewest_gpus(job, spec, deployment)})


def modelled_choice(
    job: Job, spec: DrafterSpec, deployment: Deployment, drafter: str | None, lengths: Sequence[float]
) -> Choice:
    """`lengths` are the drafter's acceptance lengths, with each number of speculative tokens from 0 up."""
    return Choice.among(SpeedModel(job, spec, deployment).options(as_scored(job, drafter), lengths), is_measured=False)


def advise(job: Job, drafter: str, deployment: Deployment, *, is_named: bool = False) -> Advice:
    """Uses all that is known of a stored drafter. One that the user has named yields only to a measurement."""
    spec, run = read_spec(drafter, job.target), RunFolder.containing(drafter)
    lengths = by_length(run.metrics.validations().get(_step(run, drafter), {})) if run else []
    measured = newest_benchmark(job, drafter)
    if measured:
        choice = measured[1]
    else:
        choice = modelled_choice(job, spec, deployment, drafter, lengths or assumed_lengths(spec.speculative_tokens))
    objection = _objection(run, is_measured=bool(measured)) if run and not is_named else None
    serves = not objection and (choice.is_faster or (is_named and not measured))
    return Advice(
        deployment=deployment,
        basis="measured" if measured else "modelled" if lengths else "assumed",
        choice=choice,
        objection=objection,
        serves_drafter=serves,
        line=serve_line(job, choice.arm(serves), spec, deployment),
    )


def advice_on_run(folder: RunFolder) -> Advice | None:
    """Returns a finished run's advice. It is derived again if the run has moved, or has not stored any."""
    if not (drafter := folder.exported_drafter):
        return None
    if stored := Advice.current(folder):
        return stored
    settings = folder.read_settings().with_values({"run.dir": folder.path})
    target = read_target(settings.target.model, settings.target.trust_remote_code, settings.target.revision)
    job = Job(settings=settings, target=target)
    return advise(job, str(drafter), stored_deployment(job))


def stored_deployment(job: Job) -> Deployment:
    """Returns the deployment that the job's run has stored, or else the one on this machine."""
    if stored := Advice.read(job.folder):
        return stored.deployment
    return deployment_on(job, job.spec, machine.visible_gpus() if job.run.device == "cuda" else (), None)


def newest_benchmark(job: Job, drafter: str) -> tuple[Report, Choice] | None:
    """Returns the newest benchmark of the drafter's weights that covers the load which the user has stated, if any."""
    loads, copies = job.bench.concurrency if _is_asked(job, "bench.concurrency") else None, _copies(drafter)
    for path in sorted(job.folder.bench.glob("*/bench.json"), reverse=True):
        report, measured = Report.read(path.parent), path.stat().st_mtime
        for name in (name for name, written in copies.items() if written <= measured):
            if report and (options := report.options(name, loads, served_as=drafter)):
                return report, Choice.among(options, is_measured=True)
    return None


def _copies(drafter: str) -> dict[str, float]:
    """Returns each name of the drafter's weights, and when that copy was written. A run may have written it anew."""
    if not (run := RunFolder.containing(drafter)):
        return {drafter: 0}
    written = {str(run.checkpoint(step := _step(run, drafter))): 0.0}
    for export in (run.drafter, run.best):
        with suppress(BadInput):
            if export.is_dir() and run.step_in(export) == step:
                written[str(export)] = (export / "config.json").stat().st_mtime
    return written


def _step(run: RunFolder, drafter: str) -> int:
    return manifest.step if (manifest := manifest_of(drafter)) else run.step_in(Path(drafter)) or 0


def _objection(run: RunFolder, is_measured: bool) -> str | None:
    """A benchmark settles what the run could not tell, but it does not overrule `worse`."""
    if not run.verdict.exists():
        return None
    outcome, init = Verdict.read(run.verdict).outcome, run.read_settings().drafter.init
    if outcome == "worse":
        return f"It scored worse than it did before training. Keep {init or 'serving with no drafter'}."
    if outcome != "can't tell" or is_measured:
        return None
    if init:
        return f"It is not shown to beat the starting drafter. Keep {init}."
    return "It is not shown to beat an untrained drafter. Train on more data, or measure it with `draftline bench`."


def _is_asked(job: Job, key: str) -> bool:
    """A job that was put together from stored settings does not know what was asked for."""
    return bool(job.chosen) and key not in job.chosen
