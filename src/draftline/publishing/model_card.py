"""Gathers what an exported drafter's model card says. The card is meant to be published, so it names nothing local."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub import ModelCard, ModelCardData, metadata_load

from draftline import __version__
from draftline.config.schema import Source
from draftline.drafter.formats import Form
from draftline.errors import BadInput
from draftline.evaluation.verdict import Verdict
from draftline.jobs.job import Job
from draftline.publishing.names import PublicNames, hub_name, target_name
from draftline.runs.drafters import manifest_of
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import by_position, estimate_in
from draftline.runs.settings import DataSettings, Settings
from draftline.serving.advice import Advice
from draftline.serving.adviser import advise, newest_benchmark, stored_deployment
from draftline.serving.line import serve_line
from draftline.target import files
from draftline.target.config import Target

TEMPLATE_FILE = "chat_template.jinja"  # A run's own chat template is exported under this name.
_PLACEHOLDER = "THIS_DRAFTER"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_SHOWN = {
    "target": {"layers"},
    "data": {"max_samples", "max_tokens", "thinking", "temperature", "top_p", "top_k", "regenerate", "replay_share"},
    "train": {
        "epochs",
        "passes",
        "batch_tokens",
        "anchors_per_token",
        "loss",
        "position_weights",
        "optimizer",
        "lr",
        "fp8",
    },
}


class Publication(NamedTuple):
    """What the user has said about the drafter's place on the Hub."""

    repository: str | None = None
    base_model: str | None = None  # the target's name there, if the run had it in a folder
    licence: str | None = None  # None takes the target's.


class _Stage(NamedTuple):
    steps: int | None
    data: DataSettings


def model_card(job: Job, folder: RunFolder, drafter: str, step: int, form: Form, publication: Publication) -> str:
    """`folder` is where the job's run is now, and `drafter` holds the weights of that step."""
    model = publication.base_model or target_name(job.target.name)
    stages, origin = _lineage(job.settings, step)
    trained_on = [source for stage in stages for source in (*stage.data.files, *stage.data.replay_files)]
    names = PublicNames([*trained_on, *job.data.validation_files], origin)
    licence = {"license": publication.licence} if publication.licence else _licence_of(job.target)
    front_matter = ModelCardData(
        **licence,  # type: ignore[arg-type]
        base_model=publication.base_model or hub_name(job.target.name),
        datasets=[source.hub for source in names.listing(job.data.files).public if source.hub] or None,
        tags=[job.drafter.architecture, "speculative-decoding", "draft-model"],
        inference=False,
    )
    here, verdict = job.with_values({"run.dir": folder.path}), None
    advice = advise(here, drafter, stored_deployment(here), is_named=True)  # The card gives the verdict itself.
    report = measured[0] if (measured := newest_benchmark(here, drafter)) else None
    with suppress(BadInput, FileNotFoundError):  # The card then says that there is none.
        verdict = names.verdict(Verdict.read(folder.verdict), job.data.validation_files)
    steps = {line["step"]: line for line in folder.metrics.read() if "loss" in line}
    validated = [line for at, line in sorted(folder.metrics.validations().items()) if at <= step]
    shown = job.settings.model_dump(mode="json", include=_SHOWN)
    shown["drafter"] = job.drafter.model_dump(mode="json", exclude={"init", "init_optional"})
    card = ModelCard.from_template(
        front_matter,
        template_path=str(Path(__file__).with_suffix(".md.jinja")),
        names=names,
        model=model,
        spec=job.spec,
        form=form,
        version=__version__,
        step=step,
        tokens=steps.get(step, {}).get("target_tokens"),
        commands=_commands(job, model, publication.repository, advice) if advice.choice.pays_at else [],
        placeholder=None if publication.repository else _PLACEHOLDER,
        advice=advice,
        report=report,
        prompts=[Source.model_construct(path=name) for name in report.prompt_files] if report else [],
        scores={line["step"]: (estimate_in(line), by_position(line)) for line in validated[:1] + validated[-1:]},
        verdict=verdict,
        is_warm_start=bool(job.drafter.init),
        stages=stages,
        is_from_scratch=not origin,
        licence=licence.get("license_name") or licence.get("license"),
        licence_is_targets=not publication.licence,
        settings=yaml.safe_dump(shown, sort_keys=False, default_flow_style=None),
    )
    return str(card)


def _commands(job: Job, model: str, repository: str | None, advice: Advice) -> list[str]:
    """Gives the run's line with public names, and without bench.extra_args, which are for one machine."""
    arm = replace(advice.choice.drafter.arm, drafter=repository or _PLACEHOLDER)
    commands, template = [], None
    if job.serving.chat_template_file:
        template = TEMPLATE_FILE if repository else f"{_PLACEHOLDER}/{TEMPLATE_FILE}"
        if repository:  # vLLM takes a template only from a local file.
            commands.append(shlex.join(["hf", "download", repository, TEMPLATE_FILE, "--local-dir", "."]))
    line = serve_line(job.with_values({"bench.extra_args": ()}), arm, job.spec, advice.deployment, template=template)
    public = line.model_copy(update={"arguments": (model, *line.arguments[1:])})
    return [f"# This needs vLLM {line.oldest_vllm} or later.", *commands, str(public)]


def _licence_of(target: Target) -> dict[str, str]:
    """Returns the licence that the target's own card states, if it has a card that does."""
    with suppress(BadInput, ValueError, yaml.YAMLError):
        card = files.find(target.locator, "README.md")
        stated = (card and metadata_load(card)) or {}
        return {key: stated[key] for key in _LICENCE_KEYS if isinstance(stated.get(key), str)}
    return {}


def _lineage(settings: Settings, step: int) -> tuple[list[_Stage], str | None]:
    """Follows the starting drafters as long as their runs are here.

    Returns the stages of training, newest first, and the drafter that the oldest began with, if it had one.
    """
    stages, seen = [_Stage(step, settings.data)], set()
    while (init := settings.drafter.init) and init not in seen and (run := RunFolder.containing(init)):
        seen.add(init)
        try:
            settings, manifest = run.read_settings(), manifest_of(init)
            steps = manifest.step if manifest else run.step_in(Path(init))
        except BadInput:
            break
        stages.append(_Stage(steps, settings.data))
    return stages, init
