"""A drafter's config.json, in the two forms that vLLM loads.

speculators' form has one flag for causality, and trains its full layers in both directions whatever
the flag says. A run uses z-lab's flat form only for what that can't say.
"""

import json
from dataclasses import fields
from typing import Any, Literal, get_args

from draftline.drafter.spec import DrafterSpec, LayerAttention
from draftline.errors import BadInput
from draftline.target.checkpoint import Target
from draftline.target.stored_drafter import FORMAT, FULL, SLIDING, StoredDrafter
from draftline.target.taps import to_state_ids

Form = Literal["speculators", "z-lab"]
_SPECULATORS_VERSION = "0.9.0"  # whose reading of these files the tests check


def format_for(spec: DrafterSpec, target: Target) -> Form:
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


def check_form(form: Form, spec: DrafterSpec, target: Target) -> None:
    """Refuses a form whose readers would compute something else than this drafter does."""
    if form not in get_args(Form):
        raise BadInput(f"The format is {form!r}. Give {' or '.join(get_args(Form))}.")
    if form == "speculators" and format_for(spec, target) != form:
        raise BadInput(
            f"speculators' format can't say that the layers' causality is {[layer.causal for layer in spec.layers]}: "
            "it has one flag, and runs full layers in both directions. Use --format z-lab."
        )
    if form == "z-lab" and spec.vocab_size != target.vocab_size:
        raise BadInput(
            f"This drafter proposes {spec.vocab_size:,} of the target's {target.vocab_size:,} tokens, which z-lab's "
            "format can't say. Use --format speculators."
        )
    if form == "z-lab" and target.layers - 1 in spec.taps and format_for(spec, target) == "speculators":
        raise BadInput(
            "This drafter taps the target's last layer, which z-lab's code reads after the final norm, and vLLM "
            "before it. Use --format speculators."
        )


def to_config(spec: DrafterSpec, target: Target, dtype: str, form: Form | None = None) -> dict[str, Any]:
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
        "layer_types": [SLIDING if layer.window else FULL for layer in spec.layers],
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
    if (form or format_for(spec, target)) == "z-lab":
        dflash = {"mask_token_id": spec.mask_token_id, "target_layer_ids": list(spec.taps)}
        # Left unsaid, the sliding layers are causal. vLLM, SGLang and z-lab's own code all read this key.
        alike = {"is_causal": causal[0]} if causal != [layer.window is not None for layer in spec.layers] else {}
        return common | layers | alike | {"num_target_layers": target.layers, "dflash_config": dflash}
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
    return _spec_of(StoredDrafter.parse(config))


def read_spec(name: str, target: Target) -> DrafterSpec:
    """The shape of a stored drafter, checked against the target that it is to draft for."""
    return _spec_of(StoredDrafter.read(name, target))


def _spec_of(stored: StoredDrafter) -> DrafterSpec:
    alike = stored.model_dump(include={field.name for field in fields(DrafterSpec)} - {"layers"})
    return DrafterSpec(layers=tuple(map(LayerAttention, stored.windows, stored.causal)), **alike)


def speculation_flags(drafter: str, tokens: int, thinking: bool | None = None) -> list[str]:
    """What `vllm serve` needs to use a drafter as it was trained."""
    flags = [
        "--speculative-config",
        json.dumps({"method": "dflash", "model": drafter, "num_speculative_tokens": tokens}),
    ]
    if thinking is not None:
        flags += ["--default-chat-template-kwargs", json.dumps({"enable_thinking": thinking})]
    return flags


def serving_flags(target: Target) -> list[str]:
    """A hybrid needs a cache block for each sequence, and vLLM won't start if its default of up to 1,024 don't fit."""
    return ["--max-num-seqs=64"] * target.hybrid + ["--trust-remote-code"] * target.trust_remote_code
