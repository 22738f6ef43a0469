"""The sizes that a drafter has in every architecture."""

from dataclasses import dataclass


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
