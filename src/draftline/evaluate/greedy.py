"""One drafter's greedy tally, for callers that have token ids and want no report."""

from collections.abc import Sequence

from draftline.drafter.acceptance import Tally
from draftline.drafter.spec import DrafterSpec
from draftline.evaluate.results import Options
from draftline.evaluate.trials import run_trials
from draftline.target.checkpoint import Target


def evaluate_greedy(
    name: str, spec: DrafterSpec, target: Target, prompts: Sequence[list[int]], max_new_tokens: int
) -> Tally:
    trials = run_trials({name: spec}, target, [("", prompt) for prompt in prompts], Options(max_new_tokens))
    return Tally(sum(trial.tokens for trial in trials), sum(len(trial.attempts[0].chain) for trial in trials))
