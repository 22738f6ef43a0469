"""Has the target answer each prompt once, and tries every drafter on that same text."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from draftline.drafter.spec import DrafterSpec
from draftline.evaluate.proposer import Proposer
from draftline.evaluate.results import Attempt, Options, Trial
from draftline.evaluate.rounds import chain_rounds, tree_rounds
from draftline.evaluate.tree_decoding import decode_with_trees
from draftline.run import machine
from draftline.target.checkpoint import Target
from draftline.target.model import TargetModel
from draftline.target.shared import load_shared

_PROMPTS_AT_ONCE = 64


def run_trials(
    drafters: dict[str, DrafterSpec],
    target: Target,
    prompts: Sequence[tuple[str, list[int]]],  # each with its source
    options: Options,
    on_progress: Callable[[int], None] = lambda _: None,
) -> list[Trial]:
    cuda = torch.cuda.is_available()
    device = torch.device("cuda" if cuda else "cpu")
    dtype = getattr(torch, options.dtype or ("bfloat16" if cuda else "float32"))
    if not cuda:
        machine.reuse_freed_memory()
    shared = load_shared(target, device, dtype)
    proposers = [Proposer(name, spec, shared) for name, spec in drafters.items()]
    model = TargetModel(target, device, dtype)
    layers = sorted({tap for spec in drafters.values() for tap in spec.taps})
    torch.manual_seed(options.seed)

    def attempts(prompt: list[int], response: list[int]) -> Iterator[Attempt]:
        states = model.states([prompt + response], layers)[0].cpu()
        anchors, nodes = len(prompt) + np.arange(max(1, len(response) - 1)), options.tree_nodes
        for proposer in proposers:
            taps = states[:, [layers.index(tap) for tap in proposer.spec.taps]]
            candidates = proposer.propose(prompt + response, taps, anchors, nodes or 1)
            tree, is_exact = tree_rounds(response, candidates, nodes) if nodes else None, None
            if nodes and options.decode:
                text, tree = decode_with_trees(model, proposer, prompt, options.max_new_tokens, nodes)
                is_exact = text == response
            yield Attempt(chain_rounds(response, candidates), tree, is_exact)

    trials, by_length = [], sorted(prompts, key=lambda prompt: len(prompt[1]))
    for first in range(0, len(by_length), _PROMPTS_AT_ONCE):
        sources, batch = zip(*by_length[first : first + _PROMPTS_AT_ONCE], strict=True)
        responses = model.generate(batch, [options.max_new_tokens] * len(batch), options.temperature)
        for source, prompt, response in zip(sources, batch, responses, strict=True):
            trials.append(Trial(source, len(response) - 1, tuple(attempts(prompt, response))))
        on_progress(len(trials))
    return trials
