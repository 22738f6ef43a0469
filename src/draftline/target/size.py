"""Counts the weights in a target's layers from its config. Norms, biases and routers are too small to matter."""

from typing import Any


def count_experts(text: dict[str, Any]) -> int:
    """Returns the number of routed experts in a layer, or 0 for a dense model."""
    return text.get("num_experts") or text.get("num_local_experts") or text.get("n_routed_experts") or 0


def mixer_weights(text: dict[str, Any], attention_layers: int, head_dim: int, kv_heads: int) -> int:
    """Counts the attention and DeltaNet layers."""
    width, linear_layers = text["hidden_size"], text["num_hidden_layers"] - attention_layers
    keys, values = (
        text.get(f"linear_num_{side}_heads", 0) * text.get(f"linear_{side}_head_dim", 0) for side in ("key", "value")
    )
    projections = 3 if keys else 2  # Besides the query and the output, a Qwen hybrid's attention has a gate.
    attention = width * head_dim * (projections * text["num_attention_heads"] + 2 * kv_heads)
    return attention_layers * attention + linear_layers * width * (2 * keys + 3 * values)


def feed_forward_weights(text: dict[str, Any], active_only: bool) -> int:
    """Counts the feed-forward blocks. With `active_only`, it counts only the experts through which one token passes."""
    layers, size = text["num_hidden_layers"], text.get("intermediate_size") or 0
    if not (experts := count_experts(text)):
        return 3 * text["hidden_size"] * layers * size
    routed = (text.get("num_experts_per_tok") or experts) if active_only else experts
    sparse_size = (routed + (text.get("n_shared_experts") or 0)) * (text.get("moe_intermediate_size") or size)
    sparse_size += text.get("shared_expert_intermediate_size") or 0
    dense_layers = text.get("first_k_dense_replace") or len(text.get("mlp_only_layers") or ())
    return 3 * text["hidden_size"] * (dense_layers * size + (layers - dense_layers) * sparse_size)
