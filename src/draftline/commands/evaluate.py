"""`draftline evaluate`: checks its input, which needs no torch, and then measures."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.data.rows import check_files
from draftline.drafter.formats import read_spec
from draftline.errors import BadInput
from draftline.evaluation.results import Evaluation, Options
from draftline.jobs import preflight
from draftline.system import node
from draftline.target import files
from draftline.target.config import Target, read_target

Names = str | Path | Sequence[str | Path]
_DEFAULTS = Options()


def compare(drafters: Names, model: str | Path, prompt_files: Names, options: Options = _DEFAULTS) -> list[Evaluation]:
    """Each drafter on the same responses. The prompts are rendered in the first one's thinking mode."""
    drafters, prompt_files = _listed(drafters, "drafter"), _listed(prompt_files, "file of prompts")
    check_files(list(map(node.data_path, prompt_files)))
    preflight.require("train", "torch", "accelerate")
    target = read_target(node.placed_model(str(model)), options.trust_remote_code)
    _check(options, target)
    specs = {name: read_spec(name, target) for name in map(node.placed_model, drafters)}
    thinking = files.read_json(next(iter(specs)), "config.json").get("draftline_thinking")
    renderer, room = (
        Renderer(target.name, thinking, target.trust_remote_code),
        target.max_positions - options.max_new_tokens,
    )
    prompts = read_prompts(prompt_files, renderer, room, options.max_samples, options.seed)

    from draftline.evaluation.trials import run_trials

    trials = run_trials(
        specs, target, prompts, options, lambda n: print(f"{n:,} of {len(prompts):,} prompts", file=sys.stderr)
    )
    if not any(trial.tokens for trial in trials):
        raise BadInput("The target ended every response at its first token, so nothing was drafted. Use other prompts.")
    return [
        Evaluation.of(trials, i, name, spec.speculative_tokens, options) for i, (name, spec) in enumerate(specs.items())
    ]


def _listed(names: Names, what: str) -> list[str]:
    if not (listed := [str(names)] if isinstance(names, str | Path) else list(map(str, names))):
        raise BadInput(f"Name at least one {what}.")
    return listed


def _check(options: Options, target: Target) -> None:
    for name, least in (("max_new_tokens", 2), ("max_samples", 1), ("tree_nodes", 1), ("seed", 0)):
        if (value := getattr(options, name)) is not None and value < least:
            raise BadInput(f"{name} is {value}, and must be {least} at least.")
    if not 0 <= options.temperature < math.inf:
        raise BadInput(f"--temperature is {options.temperature}. Give a number, or 0 for greedy decoding.")
    if options.decode and (options.temperature or not options.tree_nodes):
        raise BadInput("--decode is greedy decoding with trees. Give --tree-nodes, and no --temperature.")
    if options.decode and target.hybrid:
        raise BadInput(
            f"{target.name} has recurrent layers, which can't verify a tree in one pass. "
            "Without --decode, the tree's acceptance length is counted all the same."
        )
