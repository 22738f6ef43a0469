"""A whole architecture, with its description and its modules, as a contributor would write it.

It drafts from the anchor's slot too, and corrects each slot by a low-rank bias that depends on the anchor's token.
"""

from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import nn
from torch.nn import functional as F

from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.model import Drafter


class Toy(DFlash, frozen=True):
    name, title, model_class, vllm_method = "toy", "Toy", "ToyDraftModel", "toy_method"
    drafts_from_anchor: ClassVar[bool] = True

    rank: PositiveInt = 8

    def parameters(self, shape):
        return super().parameters(shape) + 2 * self.rank * shape.vocab_size


class ToyDrafter(Drafter):
    def __init__(self, spec):
        super().__init__(spec)
        rank = self.options.rank
        self.bias = nn.Sequential(nn.Embedding(spec.vocab_size, rank), nn.Linear(rank, spec.vocab_size, bias=False))

    def corrected_logits(self, pack, drafted):
        bias = self.bias(pack.tokens[:: self.spec.block_size])
        return drafted.hidden.detach() @ drafted.head.T + bias.repeat_interleave(self.spec.speculative_tokens, 0)

    def extra_loss(self, pack, drafted, labels, acceptance):
        return F.cross_entropy(self.corrected_logits(pack, drafted), labels, reduction="none")

    @torch.no_grad()
    def propose(self, pack, drafted):
        return self.corrected_logits(pack, drafted).argmax(-1)
