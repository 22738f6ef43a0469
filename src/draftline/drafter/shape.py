"""The sizes that a drafter has in every architecture, and those that suit a target."""

from dataclasses import dataclass, field
from typing import Any

from draftline.target.config import Target


@dataclass(frozen=True)
class LayerAttention:
    window: int | None  # A slot attends to the tokens that are fewer than this many positions away. None means all.
    causal: bool  # whether the later slots of a slot's own block are masked


@dataclass(frozen=True)
class Shape:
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
    target_vocab_size: int  # how many tokens it can read
    # This is empty for plain RoPE. Otherwise it has the `rope_type` and that type's settings, as a config.json does.
    rope_scaling: dict[str, Any] = field(default_factory=dict, kw_only=True, hash=False)

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return {"rope_type": "default", "rope_theta": self.rope_theta} | self.rope_scaling


def default_sizes(target: Target) -> dict[str, int]:
    """Returns the target's own sizes where they suit a drafter, by the keys of the `drafter` section.

    Every attention backend of vLLM takes heads of 64 and 128. FlexAttention has failed on Blackwell with wider ones.
    """
    heads, kv_heads, head_dim = target.heads, target.kv_heads, 64 if target.head_dim <= 64 else 128
    if target.latent_attention:  # With a key and a value for each head, the drafter's cache would dwarf the target's.
        kv_heads, head_dim = 8 if target.hidden_size >= 4096 else 4, 128
        heads = kv_heads * max(1, target.hidden_size // (kv_heads * head_dim))
    elif (splits := target.head_dim // head_dim) > 1:  # A page of the cache then has the size of the target's.
        kv_heads *= splits
        heads = min(4 * kv_heads, splits * heads)
    # Beside experts, the dense block may be narrow or absent. FP8 needs a multiple of 16.
    ffn_size = target.ffn_size if target.ffn_size > target.hidden_size else 3 * target.hidden_size
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "ffn_size": ffn_size + -ffn_size % 16}
