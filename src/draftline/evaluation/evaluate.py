"""`draftline evaluate` checks its input before it imports torch, and then measures acceptance lengths."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from draftline.data.grouping import is_known
from draftline.data.prompts import read_signed_prompts
from draftline.data.render import Renderer
from draftline.data.rows import check_files
from draftline.data.trained_prompts import trained_prompts
from draftline.errors import BadInput
from draftline.evaluation.results import Evaluation, Options
from draftline.jobs import preflight
from draftline.jobs.defaults import default_sampling
from draftline.runs.drafters import drafter_in, first_serving_settings, read_spec
from draftline.system import machine, node
from draftline.target.config import Target, read_target
from draftline.target.serving import ServingSettings

Names = str | Path | Sequence[str | Path]


def evaluate(drafters: Names, model: str | Path, prompt_files: Names, options: Options) -> list[Evaluation]:
    """Scores each drafter on the same responses. The target follows the serving settings that the drafters record."""
    drafters, prompt_files = _listed(drafters, "drafter"), _listed(prompt_files, "file of prompts")
    check_files(list(map(node.data_path, prompt_files)))
    preflight.require("train", "torch", "accelerate")
    names = [drafter_in(node.placed_model(name)) for name in drafters]
    serving = first_serving_settings(names)
    target = read_target(node.placed_model(str(model)), options.trust_remote_code, serving.revision)
    serving = _with_sampling(serving, options, target)
    _check(options, serving, target)
    specs = {name: read_spec(name, target) for name in names}
    max_length = target.max_positions - options.max_new_tokens
    chosen, bad_rows = read_signed_prompts(
        prompt_files, Renderer.of(target, serving), max_length, options.max_samples, options.seed, target
    )
    prompts, signatures = [(source, ids) for source, ids, _ in chosen], [signature for *_, signature in chosen]
    seen = {name: int(is_known(signatures, trained_prompts(name)).sum()) for name in specs}
    for name in filter(seen.get, specs):
        print(
            f"WARNING: {name} was trained on {seen[name]:,} of these {len(prompts):,} prompts. "
            "Its score may be too high.",
            file=sys.stderr,
        )

    from draftline.evaluation.trials import run_trials

    trials = run_trials(
        specs, target, prompts, options, serving, lambda n: print(f"{n:,} of {len(prompts):,} prompts", file=sys.stderr)
    )
    if not any(trial.tokens for trial in trials):
        raise BadInput("The target ended every response at its first token, so nothing was drafted. Use other prompts.")
    return [
        Evaluation.of(trials, i, name, spec.speculative_tokens, options, serving, seen[name], bad_rows)
        for i, (name, spec) in enumerate(specs.items())
    ]


def _listed(names: Names, what: str) -> list[str]:
    if not (listed := [str(names)] if isinstance(names, str | Path) else list(map(str, names))):
        raise BadInput(f"Name at least one {what}.")
    return listed


def _with_sampling(serving: ServingSettings, options: Options, target: Target) -> ServingSettings:
    """The options come first, then what the drafters record, and then what a run on this machine would choose."""
    keys = ("temperature", "top_p", "top_k")
    values = default_sampling(target, bool(machine.visible_gpus())) if serving.temperature is None else {}
    values |= {"temperature": 0} if options.decode else {}
    return serving.model_copy(
        update=values | {key: value for key in keys if (value := getattr(options, key)) is not None}
    )


def _check(options: Options, serving: ServingSettings, target: Target) -> None:
    for name, minimum in (("max_new_tokens", 2), ("max_samples", 1), ("tree_nodes", 1), ("seed", 0)):
        if (value := getattr(options, name)) is not None and value < minimum:
            raise BadInput(f"{name} is {value}, and must be {minimum} at least.")
    if not 0 <= (options.temperature or 0) < math.inf:
        raise BadInput(f"--temperature is {options.temperature}. Give a number, or 0 for greedy decoding.")
    if options.top_p is not None and not 0 < options.top_p <= 1:
        raise BadInput(f"--top-p is {options.top_p}. Give a number above 0 and at most 1.")
    if options.decode and (serving.sampling.temperature or not options.tree_nodes):
        raise BadInput("--decode is greedy decoding with trees. Give --tree-nodes, and --temperature 0.")
    if options.decode and target.hybrid:
        raise BadInput(
            f"{target.name} has recurrent layers, which can't verify a tree in one pass. "
            "Without --decode, the tree's acceptance length is still measured."
        )
