"""Reads and writes a drafter's config.json, in the two formats that vLLM loads.

speculators' format has one flag for causality, and trains its full layers in both directions whatever the flag says.
A run uses z-lab's flat format only for a drafter that speculators' can't describe.
"""

from dataclasses import fields
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.shape import LayerAttention
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.target import files
from draftline.target.config import Target
from draftline.target.serving import ServingSettings
from draftline.target.taps import from_state_ids, to_state_ids

FORMAT = 1
SLIDING, FULL = "sliding_attention", "full_attention"
# A server would apply these settings, but our forward pass supports only the one value that is given here for each.
_FIXED = {
    "hidden_act": "silu",
    "is_neox_style": True,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "use_aux_hidden_state": True,
    "markov_head_type": "vanilla",
    **dict.fromkeys(("partial_rotary_factor", "logit_scale", "input_embedding_scale", "attention_value_scale"), 1),
    **dict.fromkeys(("attention_bias", "attention_sink_bias", "add_swa_attention_sink_bias"), False),
}
# For each kind of scaled RoPE, these are the settings that it needs beside its `factor`, and those that it may have.
_ROPE_SCALINGS = {
    "linear": ((), ()),
    "llama3": (("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        ("original_max_position_embeddings",),
        ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate"),
    ),
}
_FROM_SCRATCH = "Choose another drafter, or train one from scratch with drafter.init=null."


class _Uncomputable(Exception):
    """A server would compute this drafter in a way that our forward pass does not."""


class StoredDrafter(BaseModel, frozen=True):
    """Holds what a drafter's config.json says. Fields that the `drafter` section also has are named as there."""

    architecture: str
    options: dict[str, Any]
    layers: PositiveInt
    block_size: int = Field(ge=2)
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    ffn_size: PositiveInt
    rope_theta: PositiveFloat
    rope_scaling: dict[str, Any]
    norm_eps: PositiveFloat
    windows: tuple[PositiveInt | None, ...]
    causal: tuple[bool, ...]
    mask_token_id: NonNegativeInt
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    taps: tuple[NonNegativeInt, ...] = Field(min_length=1)
    target_vocab_size: PositiveInt
    target_layers: PositiveInt | None

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        """Parses a config.json in either format. Raises KeyError if it is in neither."""
        if "speculators_model_type" in config:
            settings = {"sample_from_anchor": False} | config["transformer_layer_config"] | config
            taps = from_state_ids(config["aux_hidden_state_layer_ids"])
            all_causal = not config.get("sliding_window_non_causal", True)
        else:
            # DSpark's own format has these settings at the top level.
            nested = config.get("dflash_config", {}) if "target_layer_ids" in config else config["dflash_config"]
            settings = config | nested
            taps = tuple(settings["target_layer_ids"])
            all_causal = nested.get("causal") if config.get("is_causal") is None else config["is_causal"]
        settings |= (settings.get("rope_parameters") or {}) | (settings.get("rope_scaling") or {})
        architecture = _stored_architecture(settings)
        given = architecture.absent_options | settings
        options = architecture(**{key: given[key] for key in architecture.model_fields if key in given})
        for key, supported in (_FIXED | {"sample_from_anchor": options.drafts_from_anchor}).items():
            if settings.get(key) not in (None, supported):
                raise _Uncomputable(f"its {key} is {settings[key]}, and draftline computes only {supported}")
        if list(taps) != sorted({*taps}):
            raise _Uncomputable(f"its taps are {list(taps)}, and vLLM gives each once, in ascending order")
        layer_types = settings.get("layer_types") or [FULL] * settings["num_hidden_layers"]
        marked_sliding = [kind == SLIDING for kind in layer_types]
        sliding = marked_sliding if any(marked_sliding) else [bool(settings.get("use_swa"))] * len(marked_sliding)
        # A window of 0 is refused below if any layer slides.
        window = settings.get("swa_window_size") or settings.get("sliding_window") or 0
        return cls(
            architecture=architecture.name,
            options=options.model_dump(mode="json"),
            layers=settings["num_hidden_layers"],
            block_size=settings["block_size"],
            heads=settings["num_attention_heads"],
            kv_heads=settings["num_key_value_heads"],
            head_dim=settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"],
            ffn_size=settings["intermediate_size"],
            rope_theta=settings["rope_theta"],
            rope_scaling=_rope_scaling(settings),
            norm_eps=settings["rms_norm_eps"],
            windows=tuple(window if slides else None for slides in sliding),
            causal=tuple(slides if all_causal is None else all_causal for slides in marked_sliding),
            mask_token_id=settings["mask_token_id"],
            vocab_size=settings.get("draft_vocab_size") or settings["vocab_size"],
            hidden_size=settings["hidden_size"],
            taps=taps,
            target_vocab_size=settings["vocab_size"],
            target_layers=settings.get("num_target_layers"),
        )

    @classmethod
    def read(cls, name: str, config: dict[str, Any], target: Target) -> Self:
        """Parses the named drafter's config.json, and checks that the drafter suits this target."""
        if config.get("draftline_format", FORMAT) not in range(FORMAT + 1):
            raise BadInput(f"{name} is from a later version of draftline. Upgrade to read it.")
        try:
            drafter = cls.parse(config)
        except _Uncomputable as cause:
            raise BadInput(f"The drafter {name} can't be used: {cause}. {_FROM_SCRATCH}") from None
        except KeyError as error:
            raise BadInput(
                f"{name} is not a DFlash drafter: it has no config.json with {error}. "
                "A run keeps its drafter in its drafter/ folder."
            ) from None
        except (ValidationError, TypeError, AttributeError) as error:
            raise BadInput(f"The config.json of {name} is not valid: {error}") from None
        if files.find(name, "mask_embedding.pt"):
            raise BadInput(f"{name} has a mask_embedding.pt, which is a pickle. Only safetensors are loaded.")
        depth_fits = max(drafter.taps) < target.layers and drafter.target_layers in (None, target.layers)
        sizes_fit = drafter.hidden_size == target.hidden_size and drafter.target_vocab_size == target.vocab_size
        if not (sizes_fit and depth_fits):
            depth = drafter.target_layers or f"at least {max(drafter.taps) + 1}"
            raise BadInput(
                f"{name} is for a target of width {drafter.hidden_size}, vocabulary {drafter.target_vocab_size} and "
                f"{depth} layers. {target.name} has width {target.hidden_size}, vocabulary {target.vocab_size} and "
                f"{target.layers} layers."
            )
        if drafter.mask_token_id >= target.vocab_size or len(drafter.windows) != drafter.layers:
            raise BadInput(f"The config.json of {name} is not valid: check its mask_token_id and its layer_types.")
        return drafter

    @property
    def spec(self) -> DrafterSpec:
        common_names = {field.name for field in fields(DrafterSpec)} - {"layers", "architecture"}
        layers = tuple(map(LayerAttention, self.windows, self.causal))
        architecture = ARCHITECTURES[self.architecture](**self.options)
        return DrafterSpec(layers=layers, architecture=architecture, **self.model_dump(include=common_names))


def _stored_architecture(settings: dict[str, Any]) -> type[DFlash]:
    # speculators names the architecture in the first key, and SpecForge in the second, whatever the class's name.
    for key in ("speculators_model_type", "projector_type"):
        if (name := settings.get(key)) not in (None, *ARCHITECTURES):
            raise _Uncomputable(f"its {key} is {name}, and draftline computes only {list(ARCHITECTURES)}")
        if name not in (None, DFlash.name):
            return ARCHITECTURES[name]
    classes = settings.get("architectures") or [DFlash.model_class]
    if classes == ["DSparkDraftModel"] and settings.get("model_type") == "qwen3":  # Otherwise it is DeepSeek's own.
        return DSpark
    known = {architecture.model_class: architecture for architecture in ARCHITECTURES.values()}
    if classes[0] not in known:
        raise _Uncomputable(f"its architectures is {classes}, and draftline computes only {list(known)}")
    return known[classes[0]]


def _rope_scaling(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings by which vLLM would scale RoPE, or none if it is plain."""
    kind = settings.get("type") or settings.get("rope_type") or "default"  # `type` is the older name.
    # By itself, `dynamic` changes only the positions beyond max_position_embeddings, which vLLM never reaches.
    if kind == "default" or (kind == "dynamic" and not settings.keys() & {"alpha", "max_trained_positions"}):
        return {}
    if kind not in _ROPE_SCALINGS:
        raise _Uncomputable(f"its rope_type is {kind}, and draftline computes only {['default', *_ROPE_SCALINGS]}")
    needed, optional = _ROPE_SCALINGS[kind]
    given = {"original_max_position_embeddings": settings.get("max_position_embeddings")} | settings
    scaling = {key: given.get(key) for key in ("factor", *needed)}
    scaling |= {key: given[key] for key in optional if given.get(key) is not None}
    for key, value in scaling.items():
        if not isinstance(value, int | float) or (value <= 0 and key not in optional):
            raise _Uncomputable(f"its RoPE of the type {kind} needs a positive {key}, and has {value!r}")
    return {"rope_type": kind} | scaling


Form = Literal["speculators", "z-lab"]
_SPECULATORS_VERSION = "0.9.0"  # The tests check that this version reads these files.


def format_for(spec: DrafterSpec, target: Target) -> Form:
    """Returns the format in which vLLM attends as this drafter does. Refuses a drafter that vLLM can't serve."""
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
    """Refuses a format whose readers would compute something different from this drafter."""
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
    architecture, options = spec.architecture, spec.architecture.model_dump(mode="json")
    window = max(layer.window or 0 for layer in spec.layers) or None
    causal, is_dflash_method = [layer.causal for layer in spec.layers], architecture.vllm_method == DFlash.vllm_method
    layers = {
        "model_type": "qwen3",
        "vocab_size": target.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.ffn_size,
        "hidden_act": "silu",
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "attention_bias": False,
        "rms_norm_eps": spec.norm_eps,
        "max_position_embeddings": _max_positions(spec, target),
        "rope_parameters": spec.rope_parameters,
        "layer_types": [SLIDING if layer.window else FULL for layer in spec.layers],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "tie_word_embeddings": False,
    }
    common: dict[str, Any] = {
        "architectures": [architecture.model_class],
        "block_size": spec.block_size,
        "dtype": dtype,
        "draftline_format": FORMAT,
    }
    if (form or format_for(spec, target)) == "z-lab":
        dflash = {"mask_token_id": spec.mask_token_id, "target_layer_ids": list(spec.taps)} | options
        if architecture.drafts_from_anchor:
            dflash["sample_from_anchor"] = True
        if not is_dflash_method:  # vLLM's other methods read their settings from the top level.
            common |= dflash
        # Without `is_causal`, only the sliding layers are causal. vLLM, SGLang and z-lab's own code all read it.
        causality = {"is_causal": causal[0]} if causal != [layer.window is not None for layer in spec.layers] else {}
        return common | layers | causality | {"num_target_layers": target.layers, "dflash_config": dflash}
    if window and not any(causal) and not is_dflash_method:  # Only for DFlash does vLLM read speculators' own flag.
        layers["is_causal"] = False
    return common | {
        **options,
        "speculators_model_type": architecture.name,
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": architecture.name,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": spec.speculative_tokens}],
            "verifier": {"name_or_path": target.name, "architectures": list(target.architectures)},
        },
        "aux_hidden_state_layer_ids": to_state_ids(spec.taps),
        "draft_vocab_size": spec.vocab_size,
        "mask_token_id": spec.mask_token_id,
        "sample_from_anchor": architecture.drafts_from_anchor,
        "sliding_window_non_causal": not any(causal),
        "transformer_layer_config": layers,
    }


def _max_positions(spec: DrafterSpec, target: Target) -> int:
    """Under YaRN, vLLM has rotations for only so many positions, whatever the target's context is."""
    if (scaling := spec.rope_scaling).get("rope_type") != "yarn":
        return target.max_positions
    return int(scaling["factor"] * scaling["original_max_position_embeddings"])


def stored_serving_settings(name: str) -> ServingSettings:
    config = files.read_json(files.locate(name), "config.json")
    try:
        return ServingSettings(**{"thinking": config.get("draftline_thinking")} | config.get("draftline_serving", {}))
    except (ValidationError, TypeError) as error:
        raise BadInput(f"The config.json of {name} is not valid: {error}") from None
