"""Generates the target's answer to each prompt once, and counts the rounds that each drafter would need for it.

Speculative decoding gives the target's own text whatever is drafted. A greedy draft is accepted exactly when the text
equals it, and `drafter.rejection` decides for a sampled one. So no cache is rolled back, and hybrid targets work too.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from draftline.drafter.acceptance import visit_chain
from draftline.drafter.pack import Example
from draftline.drafter.rejection import thresholds
from draftline.drafter.spec import DrafterSpec
from draftline.errors import RunFailed
from draftline.evaluation.proposer import Proposer
from draftline.evaluation.results import Attempt, Options, Trial
from draftline.evaluation.tree import Candidates, Tree
from draftline.evaluation.tree_decoding import decode_with_trees
from draftline.system import machine
from draftline.target.config import Target
from draftline.target.model import TargetModel
from draftline.target.serving import ServingSettings
from draftline.target.shared import load_shared
from draftline.target.taps import served_layers

_TOKENS_AT_ONCE = 32768


def chain_rounds(response: Sequence[int], drafts: np.ndarray) -> list[int]:
    """Returns the number of drafted tokens accepted in each round.

    `drafts` has a chain of tokens for each token of the response except the last.
    """

    def accepted(anchor: int) -> int:
        correct = [*map(int.__eq__, drafts[anchor].tolist(), response[anchor + 1 :]), False]
        return correct.index(False)

    return visit_chain(range(len(response) - 1), accepted)


def tree_rounds(response: Sequence[int], candidates: Candidates, nodes: int) -> list[int]:
    def accepted(anchor: int) -> int:
        tree, ahead = Tree.grow(response[anchor], candidates.at(anchor), nodes), [*response[anchor + 1 :], -1]
        return len(tree.walk(lambda node: ahead[tree.depths[node]])) - 1

    return visit_chain(range(len(response) - 1), accepted)


def run_trials(
    drafters: dict[str, DrafterSpec],
    target: Target,
    prompts: Sequence[tuple[str, list[int]]],  # each with its source
    options: Options,
    serving: ServingSettings,
    on_progress: Callable[[int], None],
) -> list[Trial]:
    cuda = torch.cuda.is_available()
    device = torch.device("cuda" if cuda else "cpu")
    dtype = getattr(torch, options.dtype or ("bfloat16" if cuda else "float32"))
    # cuDNN's attention builds a new plan for every length, and here nearly every call has a new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if not cuda:
        machine.reuse_freed_memory()
    model = TargetModel(target, device, dtype)  # It comes first, because it chooses a hybrid's kernels.
    shared = load_shared(target, device, dtype)
    proposers = [Proposer(name, spec, shared) for name, spec in drafters.items()]
    layers = served_layers((tap for spec in drafters.values() for tap in spec.taps), target.layers)
    torch.manual_seed(options.seed)

    def attempts(prompt: list[int], response: list[int]) -> Iterator[Attempt]:
        ids = prompt + response
        states, bounds = model.states([ids], layers)[0], None
        anchors, nodes = len(prompt) + np.arange(max(1, len(response) - 1)), options.tree_nodes
        if serving.draft_temperature and len(response) > 1:
            example = Example(np.array(ids), np.arange(len(ids)) >= len(prompt), states, anchors)
            bounds = thresholds(example, shared, serving.sampling)
        for proposer in proposers:
            taps = states[:, [layers.index(tap) for tap in proposer.spec.taps]]
            candidates, chain = proposer.draft(ids, taps, anchors, nodes or 1, bounds, serving.draft_temperature)
            tree, is_exact = None, None
            if nodes and options.decode:
                text, tree = decode_with_trees(model, proposer, prompt, options.max_new_tokens, nodes, serving.sampling)
                is_exact = text == response
            elif nodes:
                tree = tree_rounds(response, candidates, nodes)
            yield Attempt(chain_rounds(response, chain), tree, is_exact)

    trials = []
    try:
        for group in _batches(prompts, options.max_new_tokens, 128 if cuda else 32):
            sources, batch = zip(*group, strict=True)
            responses = model.generate(batch, [options.max_new_tokens] * len(batch), serving.sampling)
            for source, prompt, response in zip(sources, batch, responses, strict=True):
                trials.append(Trial(source, len(response) - 1, tuple(attempts(prompt, response)), len(prompt)))
            on_progress(len(trials))
    except torch.OutOfMemoryError:
        raise RunFailed("The GPU is too small for these drafters and prompts. Give fewer, or shorter ones.") from None
    return trials


def _batches(
    prompts: Sequence[tuple[str, list[int]]], new_tokens: int, max_prompts: int
) -> Iterator[list[tuple[str, list[int]]]]:
    """Yields batches of prompts of similar length. Each is small enough to fit in memory beside a large target."""
    batch: list[tuple[str, list[int]]] = []
    for source, prompt in sorted(prompts, key=lambda entry: len(entry[1])):
        if batch and (len(batch) == max_prompts or (len(batch) + 1) * (len(prompt) + new_tokens) > _TOKENS_AT_ONCE):
            yield batch
            batch = []
        batch.append((source, prompt))
    yield batch
