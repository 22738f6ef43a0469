"""The acceptance length that a server would see, decoding greedily."""

from collections.abc import Iterator, Sequence

import torch

from draftline.data.render import Turn, join_turns
from draftline.drafter.acceptance import Tally, measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.loss import Objective
from draftline.drafter.pack import Example, Packer
from draftline.drafter.spec import DrafterSpec
from draftline.drafter.step import Step
from draftline.drafter.store import load_drafter
from draftline.run import machine
from draftline.target.checkpoint import Target
from draftline.target.model import TargetModel
from draftline.target.shared import load_shared
from draftline.target.taps import served_layers

_PROMPTS_AT_ONCE = 64
_ANCHORS_AT_ONCE = 128


def evaluate_greedy(
    name: str, spec: DrafterSpec, target: Target, prompts: Sequence[list[int]], max_new_tokens: int
) -> Tally:
    cuda = torch.cuda.is_available()
    device, dtype = torch.device("cuda" if cuda else "cpu"), torch.bfloat16 if cuda else torch.float32
    if not cuda:
        machine.reuse_freed_memory()
    drafter, draft_tokens = load_drafter(name, spec)
    step = Step(drafter.to(device, dtype), load_shared(target, device, dtype), Objective(), draft_tokens)
    model = TargetModel(target, device, dtype)

    def examples() -> Iterator[Example]:
        by_length = sorted(prompts, key=len)
        for first in range(0, len(by_length), _PROMPTS_AT_ONCE):
            batch = by_length[first : first + _PROMPTS_AT_ONCE]
            for prompt, response in zip(batch, model.generate(batch, [max_new_tokens] * len(batch)), strict=True):
                (document,) = join_turns([Turn(prompt, response)])
                (states,) = model.states([prompt + response], served_layers(spec.taps, target.layers))
                yield Example(
                    document.input_ids.astype(int), document.loss_mask, states.cpu(), all_anchors(document.loss_mask)
                )

    return measure(step, Packer(spec, target.max_positions, _ANCHORS_AT_ONCE), examples())
