"""Describes everything about a drafter except its weights: its shape and its architecture."""

from dataclasses import dataclass
from typing import Self

from draftline.config import Config
from draftline.drafter.architectures import architecture_class
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.shape import LayerAttention, Shape
from draftline.target.config import Target

# The head computes this many logits at once. That is 1 GiB in bf16, or 2,000 slots with a vocabulary of 248,000.
CHUNK_LOGITS = 2**29


@dataclass(frozen=True)
class DrafterSpec(Shape):
    architecture: DFlash

    @classmethod
    def of(cls, config: Config, target: Target) -> Self:
        """Returns the shape of the drafter that a resolved config describes."""
        drafter = config.drafter
        return cls(
            hidden_size=target.hidden_size,
            ffn_size=drafter.ffn_size,
            heads=drafter.heads,
            kv_heads=drafter.kv_heads,
            head_dim=drafter.head_dim,
            layers=tuple(map(LayerAttention, drafter.windows, drafter.causal)),
            rope_theta=drafter.rope_theta,
            norm_eps=drafter.norm_eps or target.norm_eps,
            block_size=drafter.block_size,
            taps=config.target.layers,
            mask_token_id=drafter.mask_token_id,
            vocab_size=drafter.vocab_size,
            architecture=architecture_class(drafter.architecture or DFlash.name)(**drafter.options or {}),
            target_vocab_size=target.vocab_size,
        )

    @property
    def speculative_tokens(self) -> int:
        """The most tokens that the drafter proposes at once, and so the largest `num_speculative_tokens` for vLLM."""
        return self.architecture.speculative_tokens(self)

    @property
    def parameters(self) -> int:
        return self.architecture.parameters(self)

    def flops(self, anchors: float, tokens: float) -> float:
        return self.architecture.flops(self, anchors, tokens)
