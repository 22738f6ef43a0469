"""Estimates the weights in a target's layers from its config. Norms, biases and routers are too small to matter.

This needs no torch, so `plan` works without it. With torch, `target.meta` counts a mixture of experts exactly, and
the tests hold this estimate to that count.
"""

from typing import Any


def count_experts(text: dict[str, Any]) -> int:
    """Returns the number of routed experts in a layer, or 0 for a dense model."""
    return _first(text, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def dense_size(text: dict[str, Any]) -> int:
    """Returns the inner size of a feed-forward block that has no experts, or 0 if the config gives none."""
    return _first(text, "intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")


def mixer_weights(text: dict[str, Any], attention_layers: int, head_dim: int, kv_heads: int) -> int:
    """Counts the attention and DeltaNet layers."""
    width, linear_layers = text["hidden_size"], text["num_hidden_layers"] - attention_layers
    keys, values = (
        text.get(f"linear_num_{side}_heads", 0) * text.get(f"linear_{side}_head_dim", 0) for side in ("key", "value")
    )
    projections = 3 if keys else 2  # Besides the query and the output, a Qwen hybrid's attention has a gate.
    attention = width * head_dim * (projections * text["num_attention_heads"] + 2 * kv_heads)
    if text.get("kv_lora_rank"):
        attention = _latent_attention_weights(text)
    return attention_layers * attention + linear_layers * width * (2 * keys + 3 * values)


def _latent_attention_weights(text: dict[str, Any]) -> int:
    width, heads, rank = text["hidden_size"], text["num_attention_heads"], text["kv_lora_rank"]
    plain, rotated, value = (_first(text, f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
    queries, query_rank = heads * (plain + rotated), text.get("q_lora_rank")
    query = query_rank * (width + queries) if query_rank else width * queries
    return query + width * (rank + rotated) + rank * heads * (plain + value) + heads * value * width


def feed_forward_weights(text: dict[str, Any], active_only: bool) -> int:
    """Counts the feed-forward blocks. With `active_only`, it counts only the experts through which one token passes."""
    layers, size = text["num_hidden_layers"], dense_size(text)
    if not (experts := count_experts(text)):
        return 3 * text["hidden_size"] * layers * size
    chosen = _first(text, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or experts
    expert_size = _first(text, "moe_intermediate_size", "intermediate_size")
    sparse_size = (chosen if active_only else experts) * expert_size + _shared_size(text, expert_size)
    sparse_layers = _sparse_layers(text)
    return 3 * text["hidden_size"] * ((layers - sparse_layers) * size + sparse_layers * sparse_size)


def _shared_size(text: dict[str, Any], expert_size: int) -> int:
    """Returns the inner size of what every token passes through, beside its routed experts."""
    if "top_k_experts" in text:  # Gemma 4 keeps its dense block.
        return dense_size(text)
    if "interleave_moe_layer_step" in text:  # Llama 4 always has one shared expert.
        return expert_size
    experts = _first(text, "n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    return _first(text, "shared_expert_intermediate_size", "shared_intermediate_size") or experts * expert_size


def _sparse_layers(text: dict[str, Any]) -> int:
    """Returns how many layers have experts."""
    if kinds := text.get("mlp_layer_types"):
        return len(kinds) - kinds.count("dense")
    if listed := text.get("moe_layers"):
        return len(listed)
    step = _first(text, "interleave_moe_layer_step", "decoder_sparse_step", "expert_layer_period") or 1
    dense = _first(text, "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    return (text["num_hidden_layers"] - (dense or len(text.get("mlp_only_layers") or ()))) // step


def _first(text: dict[str, Any], *keys: str) -> int:
    """Returns the first of these settings that is given, or 0. Of a value for each layer, it returns the largest."""
    value = next(filter(None, map(text.get, keys)), 0)
    return max(value) if isinstance(value, list) else value
