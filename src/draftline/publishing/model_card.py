"""Writes an exported drafter's model card. It is meant to be published, so it names no local path."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import yaml

from draftline import __version__
from draftline.config.schema import Source
from draftline.drafter.formats import Form, speculative_config
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.runs.drafters import manifest_of
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import by_position
from draftline.runs.scores import Verdict, estimate_in
from draftline.runs.settings import Settings
from draftline.target.files import read_json

TEMPLATE_FILE = "chat_template.jinja"  # A run's own chat template is exported under this name.
_SHOWN = {
    "data": ("max_samples", "max_tokens", "thinking", "temperature", "top_p", "top_k", "regenerate", "replay_share"),
    "train": (
        *("epochs", "passes", "batch_tokens", "anchors_per_token"),
        *("loss", "position_weights", "optimizer", "lr", "fp8"),
    ),
}


class SpeedUp(NamedTuple):
    concurrency: int
    speculative_tokens: int
    tokens_per_second: float
    speed_up: float


@dataclass(frozen=True)
class Benchmark:
    setting: str  # in words: the machine, the prompts and the decoding
    speed_ups: Sequence[SpeedUp]
    tokens: int  # num_speculative_tokens, for the serve line
    options: dict[str, Any]  # further entries of its speculative config


@dataclass(frozen=True)
class CardFacts:
    """What the card says that is not in the run's config or its metrics."""

    repository: str | None = None  # the drafter's own name on the Hub
    target: str | None = None  # the target's name on the Hub, if the run had it in a folder
    licence: dict[str, str] = field(default_factory=dict)  # the Hub's keys: license, license_name and license_link
    licence_is_targets: bool = False
    verdict: Verdict | None = None
    benchmark: Benchmark | None = None
    serving_flags: Sequence[str] = ()


def model_card(
    settings: Settings,
    spec: DrafterSpec,
    form: Form,
    step: int,
    metrics: list[dict[str, Any]],
    facts: CardFacts | None = None,
) -> str:
    facts = facts or CardFacts()
    model = facts.target or public_name(settings.target.model)
    front_matter = {"tags": [spec.architecture.name, "speculative-decoding", "draft-model"], "inference": False}
    if facts.target or hub_name(settings.target.model):
        front_matter["base_model"] = model
    if hub_datasets := [source.hub for source in settings.data.files if source.hub and hub_name(source.hub)]:
        front_matter["datasets"] = hub_datasets
    shown = {
        "target": {"layers": list(spec.taps)},
        "drafter": settings.drafter.model_dump(mode="json", exclude={"init", "init_optional"}),
        **{name: getattr(settings, name).model_dump(mode="json", include=set(keys)) for name, keys in _SHOWN.items()},
    }
    tokens = next((line.get("target_tokens") for line in metrics if line["step"] == step and "loss" in line), None)
    return "\n\n".join(
        [
            f"---\n{yaml.safe_dump(facts.licence | front_matter, sort_keys=False)}---",
            f"# A {spec.architecture.title} drafter for {_code(model)}",
            f"It has {spec.parameters / 1e6:,.1f}M parameters, proposes {spec.speculative_tokens} tokens at once, "
            f"and is in the {form} format. draftline {__version__} trained it for "
            f"{step:,} steps{f' on {tokens:,} tokens' if tokens else ''}. It works only together with its target.",
            _serving(settings, spec, model, facts),
            "## Speed-up",
            _speed_ups(facts.benchmark),
            "## Scores",
            _scores(metrics, step),
            _verdict(facts.verdict, step, is_warm_start=bool(settings.drafter.init)),
            "## Lineage",
            "\n".join(f"{number}. {stage}" for number, stage in enumerate(reversed([*_lineage(settings, step)]), 1)),
            "## Licence",
            _licence(facts),
            "## Settings",
            f"```yaml\n{yaml.safe_dump(shown, sort_keys=False, default_flow_style=None)}```\n",
        ]
    )


def hub_name(name: str) -> str | None:
    """Returns the name under which the Hub has this model. For a folder, only one in the Hub's cache tells that."""
    if cached := re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$", name):
        return f"{cached[1]}/{cached[2]}"
    return None if name.startswith(("/", ".", "~")) else name


def public_name(name: str) -> str:
    """Returns the Hub's name, or else the last part of the path."""
    return hub_name(name) or PurePath(name).name


def _serving(settings: Settings, spec: DrafterSpec, model: str, facts: CardFacts) -> str:
    serving, name = settings.serving, facts.repository or "THIS_DRAFTER"
    commands = []
    if serving.chat_template_file:
        serving = serving.model_copy(update={"chat_template_file": f"{name}/{TEMPLATE_FILE}"})
        if facts.repository:  # vLLM takes a template only from a local file.
            commands.append(["hf", "download", name, TEMPLATE_FILE, "--local-dir", "."])
            serving = serving.model_copy(update={"chat_template_file": TEMPLATE_FILE})
    tokens, options = (facts.benchmark.tokens, facts.benchmark.options) if facts.benchmark else (None, {})
    speculation = speculative_config(name, spec, tokens, **options)
    commands.append(["vllm", "serve", model, *speculation, *serving.vllm_flags(), *facts.serving_flags])
    block = "\n".join(["```sh", *map(shlex.join, commands), "```"])
    return block if facts.repository else f"{block}\n\nReplace `{name}` with this folder, or with its name on the Hub."


def _speed_ups(benchmark: Benchmark | None) -> str:
    if not benchmark:
        return "Its speed-up has not been measured. `draftline bench` measures it in vLLM."
    rows = [
        f"| {row.concurrency} | {row.speculative_tokens} | {row.tokens_per_second:,.1f} | {row.speed_up:.2f} |"
        for row in benchmark.speed_ups
    ]
    return "\n".join(
        [
            f"The speed-up is over the same server with no speculation. {benchmark.setting}",
            "",
            "| requests at a time | num_speculative_tokens | tokens/s | speed-up |",
            "|---|---|---|---|",
            *rows,
        ]
    )


def _scores(metrics: list[dict[str, Any]], step: int) -> str:
    lines = {line["step"]: line for line in metrics if "acceptance_length" in line and line["step"] <= step}
    rows = [
        f"| {row_step:,}{' (this drafter)' * (row_step == step)} | {estimate_in(lines[row_step])} | "
        f"{' '.join(f'{share:.0%}' for share in by_position(lines[row_step]))} |"
        for row_step in sorted({min(lines), max(lines)} if lines else ())
    ]
    if not rows:
        return "The run's metrics hold no score for this drafter."
    return "\n".join(
        [
            "These scores are from held-out documents of the training data. The acceptance length is the mean number "
            "of tokens that a round of verification produces, including the target's own. Intervals are at 95%."
            + ("" if step in lines else " This drafter's own step was not validated."),
            "",
            "| step | acceptance length | accepted, by position |",
            "|---|---|---|",
            *rows,
        ]
    )


def _verdict(verdict: Verdict | None, step: int, is_warm_start: bool) -> str:
    if not verdict:
        return "The run has no verdict on this drafter."
    start = "the starting drafter" if is_warm_start else "the untrained drafter"
    other_step = (
        "" if verdict.step == step else f" That is the run's best step, and this drafter is from step {step:,}."
    )
    others = (
        f"On {_code(public_name(name))}: {other.outcome}, with {other.ratio} times the start's acceptance length."
        for name, other in verdict.others.items()
    )
    return " ".join([f"Verdict against {start}: {verdict}{other_step}", *others])


def _lineage(settings: Settings, step: int) -> Iterator[str]:
    """Yields the stages of training, newest first. It follows the starting drafters as long as their runs are here."""
    yield f"This drafter: {step:,} steps {_data(settings)}."
    seen = set()
    while (init := settings.drafter.init) and init not in seen:
        seen.add(init)
        if not (earlier := _earlier_stage(init)):
            path = PurePath(init)
            in_a_run = re.search(r"[^/]+/(drafter|best|checkpoints/step-\d+)$", init) if path.is_absolute() else None
            yield f"The drafter {_code(in_a_run[0] if in_a_run else public_name(init))}."
            return
        settings, stage = earlier
        yield stage
    if not init:
        yield "Random weights."


def _earlier_stage(drafter: str) -> tuple[Settings, str] | None:
    with suppress(BadInput):
        if run := RunFolder.containing(drafter):
            settings, manifest = run.read_settings(), manifest_of(drafter)
            step = manifest.step if manifest else read_json(drafter, "config.json").get("draftline_step")
            steps = f"{step:,} steps" if step else "trained"
            return settings, f"The run {_code(run.path.name)}: {steps} {_data(settings)}."
    return None


def _data(settings: Settings) -> str:
    def names(sources: Sequence[Source]) -> str:
        return ", ".join(_code(public_name(s.name)) + (f" ({s.count:,} rows)" if s.count else "") for s in sources)

    data, replayed = settings.data, settings.data.replay_files
    return (
        f"on {names(data.files)}"
        + (f", with a replay of {names(replayed)}" if replayed and data.replay_share else "")
        + ". The target itself wrote the responses" * data.regenerate
    )


def _licence(facts: CardFacts) -> str:
    terms = "The terms of the target, of any starting drafter and of the data may apply too."
    if not (name := facts.licence.get("license_name") or facts.licence.get("license")):
        return f"No licence has been stated for this drafter. {terms}"
    return f"This drafter is under the licence {_code(name)}{', as its target is' * facts.licence_is_targets}. {terms}"


def _code(text: str) -> str:
    return "`" + re.sub(r"[`\s]", " ", text) + "`"
