"""A drafter's shape: everything about it but its weights."""

from dataclasses import dataclass
from typing import Self

from draftline.config import Config
from draftline.target.config import Target

CHUNK_LOGITS = 2**29  # that the head makes at once. 1 GiB in bf16: about 2,000 slots of a vocabulary of 248,000.


@dataclass(frozen=True)
class LayerAttention:
    window: int | None  # a slot sees the tokens that are fewer than this many places away; None for all
    causal: bool  # whether a slot is blind to the later slots of its own block


@dataclass(frozen=True)
class DrafterSpec:
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerAttention, ...]
    rope_theta: float
    norm_eps: float
    block_size: int
    taps: tuple[int, ...]
    mask_token_id: int
    vocab_size: int  # how many of the target's tokens it can propose

    @classmethod
    def of(cls, config: Config, target: Target) -> Self:
        """The drafter that a resolved config describes."""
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
        )

    @property
    def parameters(self) -> int:
        attention = 2 * self.hidden_size * self.head_dim * (self.heads + self.kv_heads) + 2 * self.head_dim
        layer = attention + 3 * self.hidden_size * self.ffn_size + 2 * self.hidden_size
        return len(self.layers) * layer + len(self.taps) * self.hidden_size**2 + 2 * self.hidden_size

    def flops(self, anchors: float, tokens: float) -> float:
        """The useful work of training on so many: every product with a weight, forward and backward.

        Attention, padding and the teacher's labels are left out, so a rate from this errs on the low side.
        """
        keys_and_values = 2 * self.hidden_size * self.head_dim * self.kv_heads
        layer = (
            keys_and_values + 2 * self.hidden_size * self.head_dim * self.heads + 3 * self.hidden_size * self.ffn_size
        )
        # A product costs 2 a weight forward, 2 for its input's gradient and 2 for its own. The head is frozen,
        # and the states need no gradient.
        block = (
            6 * self.block_size * len(self.layers) * layer
            + 4 * (self.block_size - 1) * self.hidden_size * self.vocab_size
        )
        context = 6 * len(self.layers) * keys_and_values + 4 * len(self.taps) * self.hidden_size**2
        return anchors * block + tokens * context
