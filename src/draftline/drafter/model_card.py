"""Writes an exported drafter's model card. It is meant to be published, so local paths are cut to their last part."""

import re
import shlex
from pathlib import PurePath
from typing import Any

import yaml

from draftline import __version__
from draftline.config import Config
from draftline.drafter.formats import Form, speculative_config
from draftline.drafter.spec import DrafterSpec
from draftline.runs.metrics import by_position
from draftline.target.serving import ServingSettings

_SHOWN = {
    "data": ("max_samples", "max_tokens", "thinking", "temperature", "top_p", "top_k", "regenerate", "replay_share"),
    "train": ("epochs", "passes", "batch_tokens", "anchors_per_token", "loss", "position_weights", "lr", "fp8"),
}


def model_card(config: Config, spec: DrafterSpec, form: Form, step: int, metrics: list[dict[str, Any]]) -> str:
    model, init = _public(config.target.model), config.drafter.init and _public(config.drafter.init)
    front_matter = {"tags": [spec.architecture.name, "speculative-decoding", "draft-model"], "inference": False}
    if model == config.target.model:
        front_matter["base_model"] = model
    if hub_datasets := [source.hub for source in config.data.sources if source.hub]:
        front_matter["datasets"] = hub_datasets
    settings = {
        "target": {"layers": list(spec.taps)},
        "drafter": config.drafter.model_dump(mode="json", exclude={"init_optional"}) | {"init": init},
        **{name: getattr(config, name).model_dump(mode="json", include=set(keys)) for name, keys in _SHOWN.items()},
    }
    serving = ServingSettings.of(config)
    serving = serving.model_copy(update={"chat_template_file": _public(serving.chat_template_file or "")})
    serve = ["vllm", "serve", model, *speculative_config("THIS_DRAFTER", spec), *serving.vllm_flags()]
    tokens = next((line.get("target_tokens") for line in metrics if line["step"] == step and "loss" in line), None)
    return "\n\n".join(
        [
            f"---\n{yaml.safe_dump(front_matter, sort_keys=False)}---",
            f"# A {spec.architecture.title} drafter for {_code(model)}",
            f"It has {spec.parameters / 1e6:,.1f}M parameters, proposes {spec.speculative_tokens} tokens at once, "
            f"and is in the {form} format. draftline {__version__} trained it from "
            f"{_code(init) if init else 'scratch'}, for "
            f"{step:,} steps{f' on {tokens:,} tokens' if tokens else ''}. It works only together with its target.",
            f"```sh\n{shlex.join(serve)}\n```",
            "## Scores",
            _scores(metrics, step),
            "## Data",
            "\n".join(
                f"- {_code(_public(source.name))}" + (f": {source.count:,} rows" if source.count else "")
                for source in config.data.sources
            ),
            "The terms of the target and of the data may apply to this drafter too.",
            "## Settings",
            f"```yaml\n{yaml.safe_dump(settings, sort_keys=False, default_flow_style=None)}```\n",
        ]
    )


def _scores(metrics: list[dict[str, Any]], step: int) -> str:
    lines = {line["step"]: line for line in metrics if "acceptance_length" in line and line["step"] <= step}
    rows = [
        f"| {row_step:,}{' (this drafter)' * (row_step == step)} | {lines[row_step]['acceptance_length']:.3f} | "
        f"{' '.join(f'{share:.0%}' for share in by_position(lines[row_step]))} |"
        for row_step in sorted({min(lines), max(lines)} if lines else ())
    ]
    return "\n".join(
        [
            "These scores are from held-out documents of the training data. The acceptance length is the mean number "
            "of tokens that a round of verification produces, including the target's own."
            + ("" if step in lines else " This drafter's own step was not validated."),
            "",
            "| step | acceptance length | accepted, by position |",
            "|---|---|---|",
            *rows,
        ]
    )


def _public(name: str) -> str:
    return PurePath(name).name if name.startswith("/") else name


def _code(text: str) -> str:
    return "`" + re.sub(r"[`\s]", " ", text) + "`"
