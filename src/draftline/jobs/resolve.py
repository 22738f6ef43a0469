"""Turns a config into a job.

A key takes its value from the first of these that has one: the config, the run that is being resumed, the starting
drafter, `jobs.defaults`, and the schema.
"""

from pathlib import Path

from draftline.config import Config
from draftline.config.schema import FIXED_DEFAULTS, Source, as_source, template_file
from draftline.errors import BadInput
from draftline.jobs.choices import Choices
from draftline.jobs.defaults import choose_defaults, regenerates
from draftline.jobs.job import Job
from draftline.jobs.layout import fit_to_gpus
from draftline.jobs.placement import Placement
from draftline.jobs.resume import kept_values
from draftline.jobs.warm_start import warm_start
from draftline.runs.checkpoints import Manifest
from draftline.runs.folder import RunFolder
from draftline.runs.settings import Settings
from draftline.system import node
from draftline.target.config import read_target


def resolve(config: Config, placement: Placement) -> Job:
    target = read_target(config.target_name, config.target.trust_remote_code, config.target.revision)
    checkpoint = RunFolder(config.run_dir).latest_checkpoint()
    values = _as_given(config)
    values["target.model"] = config.target_name  # For an adapter, `target.name` is the merged model in the cache.
    for key, value in kept_values(config, values, checkpoint).items():
        values.choose(key, value)
    values.choose("run.device", "cuda" if placement.server or placement.trainer else "cpu")
    values.choose("data.regenerate", regenerates(config))
    start = warm_start(values, target, checkpoint)
    notices = [*start.notices, _read_template(values, checkpoint)]
    fixed = set(values)
    choose_defaults(values, config, target, placement, start.is_upgrade)
    settings, asked = Settings.of(FIXED_DEFAULTS | values), config.asked()
    chosen = tuple(key for key in settings.values() if key not in asked)
    notice = " ".join(filter(None, notices)) or None
    job = Job(settings=settings, target=target, chosen=chosen, defaults=frozenset(chosen) - fixed, notice=notice)
    _check(job)
    return fit_to_gpus(job, fixed, placement)


def _as_given(config: Config) -> Choices:
    """Returns the config's own values, each in one spelling, and with absolute paths."""
    values = Choices(config.given() | {"run.dir": config.run_dir})
    for key in values.keys() & {"data.files", "data.validation_files", "data.replay_files"}:
        values[key] = tuple(map(placed, map(as_source, values[key])))
    for key in values.keys() & {"data.cache_dir", "handoff.dir", "handoff.offline"}:
        values[key] = node.place(values[key]).resolve()
    if config.target.layers:
        values["target.layers"] = tuple(sorted(config.target.layers))
    if file := template_file(config.target.chat_template):
        values["target.chat_template"] = str(node.place(file).resolve())
    thinking = config.target.template_kwargs.get("enable_thinking")
    if thinking is not None and values.choose("data.thinking", thinking) != thinking:
        raise BadInput("data.thinking and enable_thinking in target.template_kwargs disagree. Give only one.")
    return values


def placed(source: Source) -> Source:
    if not source.path or source.path.startswith(node.SAMPLE_PREFIX):
        return source
    return source.model_copy(update={"path": str(node.data_path(source.path))})


def _read_template(values: Choices, checkpoint: Manifest | None) -> str | None:
    """A template's file is read when a run begins, and the run keeps that text. Returns any notice for the user."""
    template, began = values["target.chat_template"], checkpoint.settings.target if checkpoint else None
    kept = began.template_text if began and began.chat_template == template else None
    try:
        text = Path(template).read_text(encoding="utf-8-sig") if template_file(template) else template
    except (OSError, UnicodeError) as error:
        if kept is None:
            raise BadInput(f"Can't read target.chat_template: {error}") from error
        text = None
    values["target.template_text"] = text if kept is None else kept
    return (
        None if kept in (None, text) else f"{template} has changed, and the run keeps the template that it began with."
    )


def _check(job: Job) -> None:
    target, taps, drafter = job.target, job.taps, job.drafter
    if job.train.cuda_graphs and job.train.step != "tuned":
        raise BadInput("train.cuda_graphs is part of the tuned step, which needs a GPU. Set it to false.")
    if len(set(taps)) < len(taps) or taps[-1] >= target.layers:
        raise BadInput(f"target.layers is {list(taps)}; name each once, from 0 to {target.layers - 1}.")
    for key, values in (("windows", drafter.windows), ("causal", drafter.causal)):
        if len(values) != drafter.layers:
            raise BadInput(f"drafter.{key} has {len(values)} entries; give one for each of {drafter.layers} layers.")
    if drafter.heads % drafter.kv_heads:
        raise BadInput(f"drafter.heads ({drafter.heads}) must be a multiple of kv_heads ({drafter.kv_heads}).")
    for key, value, maximum, limit in (
        ("drafter.mask_token_id", drafter.mask_token_id, target.vocab_size - 1, "vocabulary"),
        ("drafter.vocab_size", drafter.vocab_size, target.vocab_size, "vocabulary"),
        ("data.max_tokens", job.data.max_tokens, target.max_positions - 1, "context"),
    ):
        if value > maximum:
            raise BadInput(f"{key} is {value}, but the target's {limit} allows at most {maximum}.")
    job.spec.architecture.check(job.spec)
