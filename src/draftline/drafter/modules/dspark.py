"""The modules that DSpark adds: the Markov head and the confidence head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.head import LowRankBias
from draftline.drafter.model import Drafted, Drafter
from draftline.drafter.pack import Pack
from draftline.drafter.spec import DrafterSpec


class DSparkDrafter(Drafter):
    options: DSpark

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__(spec)
        self.markov_head = MarkovHead(spec, self.options.markov_rank)
        if self.options.enable_confidence_head:
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(self.options.confidence_inputs(spec), 1)})

    def logit_bias(self, pack: Pack) -> LowRankBias:
        return self.markov_head(pack.previous)

    def extra_loss(self, pack: Pack, drafted: Drafted, labels: Tensor, acceptance: Tensor) -> Tensor | None:
        """Trains the confidence head alone. Its inputs are detached, so that it costs the drafted tokens nothing."""
        if not self.options.enable_confidence_head:
            return None
        inputs = [drafted.hidden] + [self.logit_bias(pack).inputs] * self.options.confidence_head_with_markov
        confidence = self.confidence_head["proj"](torch.cat(inputs, 1).detach())[:, 0]
        return F.binary_cross_entropy_with_logits(confidence.float(), acceptance, reduction="none")

    def propose(self, pack: Pack, drafted: Drafted) -> Tensor:
        previous, chain = pack.tokens[:: self.spec.block_size], []
        for slot in drafted.hidden.unflatten(0, (-1, self.spec.speculative_tokens)).unbind(1):
            bias = self.markov_head(previous)
            chain.append((slot @ drafted.head.T + bias.inputs @ bias.weight.T).max(-1).indices)
            previous = chain[-1] if drafted.tokens is None else drafted.tokens[chain[-1]]
        return torch.stack(chain, 1).flatten()


class MarkovHead(nn.Module):
    """A low-rank table of the bias on each token after each other token. The bias starts at zero."""

    def __init__(self, spec: DrafterSpec, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(spec.target_vocab_size, rank)
        self.markov_w2 = nn.Embedding(spec.vocab_size, rank)
        nn.init.normal_(self.markov_w1.weight, std=0.1)
        nn.init.zeros_(self.markov_w2.weight)

    def forward(self, previous: Tensor) -> LowRankBias:
        return LowRankBias(self.markov_w1(previous), self.markov_w2.weight)
