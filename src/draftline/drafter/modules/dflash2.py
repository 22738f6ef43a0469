"""The modules that DFlash 2 adds: the convolutions within a block, and the selector."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.attention import AttentionMask
from draftline.drafter.model import Compiler, Drafted, Drafter, Layer
from draftline.drafter.pack import Pack
from draftline.drafter.spec import DrafterSpec

_SCORED_SLOTS = 1024  # Scoring is not compiled, so it stores the head's rows for the candidates of so many slots.


class DFlash2Drafter(Drafter):
    options: DFlash2

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__(spec)
        self.top_k = self.options.selector_top_k
        self.candidate_selector = CandidateSelector(spec, self.options.selector_rank)
        self._selector_loss = self.candidate_selector.loss

    def build_layer(self) -> Layer:
        return ConvolvedLayer(self.spec, self.options)

    def compile_with(self, compiled: Compiler) -> None:
        super().compile_with(compiled)
        self._selector_loss = compiled(self._selector_loss)

    def extra_loss(self, pack: Pack, drafted: Drafted, labels: Tensor, acceptance: Tensor) -> Tensor:
        return self._selector_loss(drafted.hidden, drafted.head, drafted.candidates, pack.previous, labels)

    def propose(self, pack: Pack, drafted: Drafted) -> Tensor:
        by_block, chain = (-1, self.spec.speculative_tokens), [pack.tokens[:: self.spec.block_size]]
        hidden, candidates = (x.unflatten(0, by_block).unbind(1) for x in (drafted.hidden, drafted.candidates))
        for slot, choices in zip(hidden, candidates, strict=True):
            scores = self.candidate_selector(slot, drafted.head, choices, chain[-1])
            chain.append(choices.gather(1, scores.argmax(1, keepdim=True))[:, 0])
        return torch.stack(chain[1:], 1).flatten()

    def log_q(self, pack: Pack, drafted: Drafted, rows: Tensor, temperature: float) -> Tensor:
        """vLLM samples among the candidates, by the selector's scores."""
        by_slot = (x.split(_SCORED_SLOTS) for x in (drafted.hidden, drafted.candidates, pack.previous))
        scores = torch.cat([self.candidate_selector(h, drafted.head, c, p) for h, c, p in zip(*by_slot, strict=True)])
        log_q = (scores / temperature).log_softmax(-1)
        return log_q.masked_fill(drafted.candidates != rows[:, None], -torch.inf).amax(-1)


class ConvolvedLayer(Layer):
    def __init__(self, spec: DrafterSpec, options: DFlash2) -> None:
        super().__init__(spec)
        self.attention_conv, self.mlp_conv = BlockConvolution(spec, options), BlockConvolution(spec, options)

    def forward(self, slots: Tensor, context: Tensor, rotation: Tensor, mask: AttentionMask) -> Tensor:
        inputs, deltas = self.attention_conv.before(self.input_layernorm(slots))
        slots = slots + self.attention_conv.after(self.self_attn(inputs, context, rotation, mask), deltas)
        inputs, deltas = self.mlp_conv.before(self.post_attention_layernorm(slots))
        return slots + self.mlp_conv.after(self.mlp(inputs), deltas)


class BlockConvolution(nn.Module):
    """Convolves a sublayer's input and its output, within each block. It starts as the identity.

    A coefficient is a trained base for each channel, plus a delta for each group of channels. The deltas of both
    convolutions are computed from the sublayer's input.
    """

    def __init__(self, spec: DrafterSpec, options: DFlash2) -> None:
        super().__init__()
        self.block_size, self.taps = spec.block_size, options.conv_kernel_size
        self.groups = spec.hidden_size // options.conv_group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, self.taps, spec.hidden_size))
        self.kernel_projection = nn.Linear(spec.hidden_size, 2 * self.taps * self.groups, bias=False)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.zeros_(self.kernel_projection.weight)

    def before(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the convolved input, and the deltas for `after`: [slots, taps, groups]."""
        first, second = self.kernel_projection(slots).unflatten(1, (2, self.taps, self.groups)).unbind(1)
        return self._convolve(slots, self.base_kernel[0], first), second

    def after(self, slots: Tensor, deltas: Tensor) -> Tensor:
        return self._convolve(slots, self.base_kernel[1], deltas)

    def _convolve(self, slots: Tensor, base: Tensor, deltas: Tensor) -> Tensor:
        grouped, base = slots.unflatten(1, (self.groups, -1)), base.unflatten(1, (self.groups, -1))
        position = torch.arange(len(slots), device=slots.device)[:, None, None] % self.block_size
        mixed = (base[0] + deltas[:, 0, :, None]) * grouped
        for tap in range(1, self.taps):
            earlier = F.pad(grouped, (0, 0, 0, 0, tap, -tap)) * (position >= tap)
            mixed = mixed + (base[tap] + deltas[:, tap, :, None]) * earlier
        return mixed.flatten(1)


class CandidateSelector(nn.Module):
    """Adds to each candidate's logit a score for how well it follows the token before. That score starts at zero."""

    def __init__(self, spec: DrafterSpec, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(0.1 * torch.randn(spec.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(spec.vocab_size, rank))
        self.hidden_projection = nn.Linear(spec.hidden_size, rank, bias=False)

    def forward(self, hidden: Tensor, head: Tensor, candidates: Tensor, previous: Tensor) -> Tensor:
        """Returns the scores of the candidates: [slots, top_k]."""
        # These are products and sums, and not matrix products, so that the compiler never stores the gathered rows.
        logits = (F.embedding(candidates, head).float() * hidden[:, None]).sum(-1)
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        return logits + (F.embedding(candidates, self.successor_codebook).float() * query[:, None]).sum(-1)

    def loss(self, hidden: Tensor, head: Tensor, candidates: Tensor, previous: Tensor, labels: Tensor) -> Tensor:
        """Returns the cross-entropy among the candidates. It is zero where the label is not one of them."""
        return -(self(hidden, head, candidates, previous).log_softmax(-1) * (candidates == labels[:, None])).sum(-1)
