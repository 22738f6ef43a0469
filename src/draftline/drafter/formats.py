"""A drafter's config.json, in the two forms that vLLM loads.

speculators' form has one flag for causality, and trains its full layers in both directions whatever
the flag says. z-lab's flat form is used only for what that can't say.
"""

from typing import Any, Literal

from draftline.drafter.spec import DrafterSpec, LayerAttention
from draftline.errors import BadInput
from draftline.target import files
from draftline.target.checkpoint import Target
from draftline.target.taps import from_state_ids, to_state_ids

FORMAT = 1
_SPECULATORS_VERSION = "0.9.0"  # whose reading of these files the tests check
_SLIDING, _FULL = "sliding_attention", "full_attention"


def format_for(spec: DrafterSpec, target: Target) -> Literal["speculators", "z-lab"]:
    """The form from which vLLM attends as this drafter does. Refuses a drafter that it can't serve."""
    if len({layer.window for layer in spec.layers} - {None}) > 1:
        raise BadInput("drafter.windows has several sizes, and vLLM serves one. Make them equal, or null.")
    causal = [layer.causal for layer in spec.layers]
    sliding = [layer.window is not None for layer in spec.layers]
    if not any(causal) or all(causal + sliding):
        return "speculators"
    if causal != sliding and not all(causal):
        raise BadInput(
            "vLLM can't serve this drafter.causal. Make it true in no layer, in all, or in the sliding ones."
        )
    if spec.vocab_size != target.vocab_size:
        raise BadInput("This drafter.causal needs z-lab's format, which has no drafter.vocab_size. Drop one of them.")
    return "z-lab"


def to_config(spec: DrafterSpec, target: Target, dtype: str) -> dict[str, Any]:
    window = max(layer.window or 0 for layer in spec.layers) or None
    causal = [layer.causal for layer in spec.layers]
    layers = {
        "model_type": "qwen3",
        "vocab_size": target.vocab_size,
        "hidden_size": spec.width,
        "intermediate_size": spec.ffn_size,
        "hidden_act": "silu",
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "attention_bias": False,
        "rms_norm_eps": spec.norm_eps,
        "max_position_embeddings": target.max_positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_theta},
        "layer_types": [_SLIDING if layer.window else _FULL for layer in spec.layers],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "tie_word_embeddings": False,
    }
    common = {
        "architectures": ["DFlashDraftModel"],
        "block_size": spec.block_size,
        "dtype": dtype,
        "draftline_format": FORMAT,
    }
    if format_for(spec, target) == "z-lab":
        dflash: dict[str, Any] = {"mask_token_id": spec.mask_token_id, "target_layer_ids": list(spec.taps)}
        if all(causal):
            dflash["causal"] = True
        return common | layers | {"num_target_layers": target.layers, "dflash_config": dflash}
    return common | {
        "speculators_model_type": "dflash",
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": "dflash",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": spec.block_size - 1}],
            "verifier": {"name_or_path": target.name, "architectures": list(target.architectures)},
        },
        "aux_hidden_state_layer_ids": to_state_ids(spec.taps),
        "draft_vocab_size": spec.vocab_size,
        "mask_token_id": spec.mask_token_id,
        "sample_from_anchor": False,
        "sliding_window_non_causal": not any(causal),
        "transformer_layer_config": layers,
    }


def from_config(config: dict[str, Any]) -> DrafterSpec:
    """Reads either form as vLLM does. Raises KeyError for a config that is neither."""
    if config.get("draftline_format", FORMAT) > FORMAT:
        raise BadInput("This drafter is from a later version of draftline. Upgrade to read it.")
    if config.get("sample_from_anchor"):
        raise BadInput("This drafter samples from its anchor, which draftline doesn't support.")
    if config.get("speculators_model_type") == "dflash":
        layers, own = config["transformer_layer_config"], config
        taps = from_state_ids(config["aux_hidden_state_layer_ids"])
        all_causal = not config.get("sliding_window_non_causal", True)
    else:
        layers, own = config, config["dflash_config"]
        taps, all_causal = tuple(own["target_layer_ids"]), config.get("is_causal", own.get("causal"))
    sliding = [kind == _SLIDING for kind in layers.get("layer_types") or [_FULL] * layers["num_hidden_layers"]]
    return DrafterSpec(
        width=layers["hidden_size"],
        ffn_size=layers["intermediate_size"],
        heads=layers["num_attention_heads"],
        kv_heads=layers["num_key_value_heads"],
        head_dim=layers["head_dim"],
        layers=tuple(
            LayerAttention(layers["sliding_window"] if slides else None, slides if all_causal is None else all_causal)
            for slides in sliding
        ),
        rope_theta=(layers.get("rope_parameters") or layers)["rope_theta"],
        norm_eps=layers["rms_norm_eps"],
        block_size=config["block_size"],
        taps=taps,
        mask_token_id=own["mask_token_id"],
        vocab_size=config.get("draft_vocab_size") or layers["vocab_size"],
    )


def read_spec(name: str, target: Target) -> DrafterSpec:
    """The shape of a stored drafter, checked against the target that it is to draft for."""
    config = files.read_json(name, "config.json")
    try:
        spec = from_config(config)
    except KeyError as error:
        raise BadInput(
            f"{name} is not a DFlash drafter: it has no config.json with {error}. A run's is in its drafter/."
        ) from None
    vocab_size = config.get("transformer_layer_config", config)["vocab_size"]
    if (spec.width, vocab_size) != (target.width, target.vocab_size) or max(spec.taps) >= target.layers:
        raise BadInput(
            f"{name} is for a target of width {spec.width} and vocabulary {vocab_size}, with a layer {max(spec.taps)}. "
            f"{target.name} has width {target.width}, vocabulary {target.vocab_size} and {target.layers} layers."
        )
    return spec
