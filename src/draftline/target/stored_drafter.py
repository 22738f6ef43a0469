"""What a stored drafter's config.json says, in either form, read as vLLM reads it. And whether it suits a target."""

from typing import Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from draftline.errors import BadInput
from draftline.target import files
from draftline.target.checkpoint import Target
from draftline.target.taps import from_state_ids

FORMAT = 1
SLIDING, FULL = "sliding_attention", "full_attention"
# Settings that a server would heed and that our forward pass has no term for, with the one value that it computes.
_FIXED = {
    "architectures": ["DFlashDraftModel"],
    "hidden_act": "silu",
    "rope_type": "default",
    "is_neox_style": True,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "use_aux_hidden_state": True,
    **dict.fromkeys(("partial_rotary_factor", "logit_scale", "input_embedding_scale", "attention_value_scale"), 1),
    **dict.fromkeys(
        ("sample_from_anchor", "attention_bias", "attention_sink_bias", "add_swa_attention_sink_bias"), False
    ),
}


class StoredDrafter(BaseModel, frozen=True):
    """Its names are those of the `drafter` section, where that has one."""

    layers: PositiveInt
    block_size: int = Field(ge=2)
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    ffn_size: PositiveInt
    rope_theta: PositiveFloat
    norm_eps: PositiveFloat
    windows: tuple[PositiveInt | None, ...]
    causal: tuple[bool, ...]
    mask_token_id: NonNegativeInt
    vocab_size: PositiveInt
    width: PositiveInt
    taps: tuple[NonNegativeInt, ...] = Field(min_length=1)
    target_vocab_size: PositiveInt
    target_layers: PositiveInt | None

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        """Raises KeyError for a config that has neither form."""
        if config.get("draftline_format", FORMAT) > FORMAT:
            raise BadInput("This drafter is from a later version of draftline. Upgrade to read it.")
        if "speculators_model_type" in config:
            said = config["transformer_layer_config"] | config
            taps = from_state_ids(config["aux_hidden_state_layer_ids"])
            all_causal = not config.get("sliding_window_non_causal", True)
        else:
            said = config | config["dflash_config"]
            taps = tuple(said["target_layer_ids"])
            all_causal = (
                config["dflash_config"].get("causal") if config.get("is_causal") is None else config["is_causal"]
            )
        said |= (said.get("rope_parameters") or {}) | (said.get("rope_scaling") or {})
        said["rope_type"] = (said.get("rope_scaling") or {}).get("type") or said.get("rope_type")  # its older name
        for key, computed in _FIXED.items():
            if said.get(key) not in (None, computed):
                raise BadInput(f"This drafter's {key} is {said[key]}, and draftline computes only {computed}.")
        if list(taps) != sorted({*taps}):
            raise BadInput(f"This drafter's taps are {list(taps)}, and vLLM gives each once, in ascending order.")
        marked = [kind == SLIDING for kind in said.get("layer_types") or [FULL] * said["num_hidden_layers"]]
        sliding = marked if any(marked) else [bool(said.get("use_swa"))] * len(marked)
        window = said.get("swa_window_size") or said.get("sliding_window") or 0  # 0 is refused if a layer slides
        return cls(
            layers=said["num_hidden_layers"],
            block_size=said["block_size"],
            heads=said["num_attention_heads"],
            kv_heads=said["num_key_value_heads"],
            head_dim=said.get("head_dim") or said["hidden_size"] // said["num_attention_heads"],
            ffn_size=said["intermediate_size"],
            rope_theta=said["rope_theta"],
            norm_eps=said["rms_norm_eps"],
            windows=tuple(window if slides else None for slides in sliding),
            causal=tuple(slides if all_causal is None else all_causal for slides in marked),
            mask_token_id=said["mask_token_id"],
            vocab_size=said.get("draft_vocab_size") or said["vocab_size"],
            width=said["hidden_size"],
            taps=taps,
            target_vocab_size=said["vocab_size"],
            target_layers=said.get("num_target_layers"),
        )

    @classmethod
    def read(cls, name: str, target: Target) -> Self:
        try:
            drafter = cls.parse(files.read_json(files.locate(name), "config.json"))
        except KeyError as error:
            raise BadInput(
                f"{name} is not a DFlash drafter: it has no config.json with {error}. A run's is in its drafter/."
            ) from None
        except (ValidationError, TypeError, AttributeError) as error:
            raise BadInput(f"The config.json of {name} is not valid: {error}") from None
        if files.find(name, "mask_embedding.pt"):
            raise BadInput(f"{name} has a mask_embedding.pt, which is a pickle. Only safetensors are loaded.")
        depth_fits = max(drafter.taps) < target.layers and drafter.target_layers in (None, target.layers)
        if (drafter.width, drafter.target_vocab_size) != (target.width, target.vocab_size) or not depth_fits:
            depth = drafter.target_layers or f"at least {max(drafter.taps) + 1}"
            raise BadInput(
                f"{name} is for a target of width {drafter.width}, vocabulary {drafter.target_vocab_size} and {depth} "
                f"layers. {target.name} has width {target.width}, vocabulary {target.vocab_size} and {target.layers}."
            )
        if drafter.mask_token_id >= target.vocab_size or len(drafter.windows) != drafter.layers:
            raise BadInput(f"The config.json of {name} is not valid: check its mask_token_id and its layer_types.")
        return drafter
