"""An exported drafter's model card. It is meant to be published, so local paths lose their folders."""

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
    about = {"tags": [spec.architecture.name, "speculative-decoding", "draft-model"], "inference": False}
    about |= {} if model != config.target.model else {"base_model": model}
    about |= {"datasets": hubs} if (hubs := [source.hub for source in config.data.sources if source.hub]) else {}
    settings = {
        "target": {"layers": list(spec.taps)},
        "drafter": config.drafter.model_dump(mode="json", exclude={"init_optional"}) | {"init": init},
        **{name: getattr(config, name).model_dump(mode="json", include=set(keys)) for name, keys in _SHOWN.items()},
    }
    serving = ServingSettings.of(config)
    serving = serving.model_copy(update={"chat_template_file": _public(serving.chat_template_file or "")})
    serve = ["vllm", "serve", model, *speculative_config("THIS_DRAFTER", spec), *serving.vllm_flags()]
    tokens = next((line["target_tokens"] for line in metrics if line["step"] == step and "loss" in line), None)
    return "\n\n".join(
        [
            f"---\n{yaml.safe_dump(about, sort_keys=False)}---",
            f"# A {spec.architecture.title} drafter for {_code(model)}",
            f"It has {spec.parameters / 1e6:,.1f}M parameters, proposes {spec.speculative_tokens} tokens at once, "
            f"and is in the {form} format. draftline {__version__} trained it from "
            f"{_code(init) if init else 'scratch'}, for "
            f"{step:,} steps{f' on {tokens:,} tokens' if tokens else ''}. It is of use only beside its target.",
            f"```sh\n{shlex.join(serve)}\n```",
            "## Scores",
            _scores(metrics, step),
            "## Data",
            "\n".join(
                f"- {_code(_public(its.name))}" + (f": {its.count:,} rows" if its.count else "")
                for its in config.data.sources
            ),
            "The terms of the target and of the data may apply to this drafter too.",
            "## Settings",
            f"```yaml\n{yaml.safe_dump(settings, sort_keys=False, default_flow_style=None)}```\n",
        ]
    )


def _scores(metrics: list[dict[str, Any]], step: int) -> str:
    lines = {line["step"]: line for line in metrics if "acceptance_length" in line and line["step"] <= step}
    rows = [
        f"| {at:,}{' (this drafter)' * (at == step)} | {lines[at]['acceptance_length']:.3f} | "
        f"{' '.join(f'{share:.0%}' for share in by_position(lines[at]))} |"
        for at in sorted({min(lines), max(lines)} if lines else ())
    ]
    return "\n".join(
        [
            "On held-out documents of the training data. The acceptance length is the tokens produced in a round of "
            "verification, the target's own included."
            + ("" if step in lines else " This very step was not validated."),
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
