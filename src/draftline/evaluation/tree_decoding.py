"""Decodes greedily with DDTree in transformers. The target verifies a whole tree in one forward pass."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache

from draftline.errors import BadInput
from draftline.evaluation.proposer import Proposer
from draftline.evaluation.tree import Tree
from draftline.target.model import TargetModel
from draftline.target.sampler import penalized
from draftline.target.serving import Sampling


@torch.inference_mode()
def decode_with_trees(
    target: TargetModel, proposer: Proposer, prompt: list[int], limit: int, nodes: int, sampling: Sampling
) -> tuple[list[int], list[int]]:
    """Returns the response, and the number of drafted tokens accepted in each round.

    Every layer of the target must be an attention layer.
    """
    if (window := getattr(target.model.config, "sliding_window", None)) and window < len(prompt) + limit:
        raise BadInput(f"--decode can't go past the target's sliding window of {window:,} tokens.")
    cache, taps = DynamicCache(), proposer.spec.taps

    def forward(tokens: list[int], **options: Any) -> tuple[Tensor, Tensor]:
        input_ids = torch.tensor([tokens], device=target.device)
        with target.tapping(input_ids, taps) as states:
            logits = target.model(input_ids, past_key_values=cache, **options).logits
        return logits[0], states[0].cpu()

    def extend(logits: Tensor, node: int) -> int:
        """Adds the target's choice after a node to the response, and returns it."""
        history = torch.tensor([prompt + response], device=target.device)
        is_output = torch.arange(history.shape[1], device=target.device)[None] >= len(prompt)
        response.append(int(penalized(logits[None, node], history, is_output, sampling).argmax()))
        return response[-1]

    response: list[int] = []
    rounds: list[int] = []
    logits, states = forward(prompt, logits_to_keep=1)
    extend(logits, 0)
    while len(response) < limit and target.stop_tokens.isdisjoint(response):
        cached = len(states)  # This excludes the anchor, which the target has chosen but not yet read.
        candidates, _ = proposer.draft(prompt + response, F.pad(states, (0, 0, 0, 0, 0, 1)), np.array([cached]), nodes)
        tree = Tree.grow(response[-1], candidates.at(0), nodes)
        mask = F.pad(torch.from_numpy(tree.ancestry()), (cached, 0), value=True)[None, None].to(target.device)
        positions = cached + torch.tensor([tree.depths], device=target.device)
        logits, tree_states = forward(tree.tokens, attention_mask=mask, position_ids=positions)

        path = tree.walk(partial(extend, logits))
        kept = [*range(cached), *(cached + node for node in path)]
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        states = torch.cat([states, tree_states[path]])
        rounds.append(len(path) - 1)
    end = next((i + 1 for i, token in enumerate(response) if token in target.stop_tokens), limit)
    return response[: min(end, limit)], rounds
