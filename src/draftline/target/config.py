"""Reads a target's description from its small files, without loading weights. It needs no torch."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftline.errors import BadInput
from draftline.system.machine import installed
from draftline.target import files
from draftline.target.adapter import merged_if_adapter
from draftline.target.identity import sampled_identity, weights_identity
from draftline.target.quantization import Quantization
from draftline.target.size import count_experts, dense_size, feed_forward_weights, mixer_weights

# A config.json may leave these to the defaults of its model's class, as Gemma's do.
_NEEDED_KEYS = {"num_attention_heads", "vocab_size", "max_position_embeddings", "rms_norm_eps"}
_NORM_EPS = re.compile(r"(rms_|layer_?)?norm_eps(ilon)?")


@dataclass(frozen=True)
class Target:
    name: str  # a Hub name, or a folder's absolute path
    architectures: tuple[str, ...]
    layers: int
    hidden_size: int
    ffn_size: int  # 0 in a mixture of experts that does not set it
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    rope_theta: float  # of the layers that attend furthest
    norm_eps: float
    tied_head: bool
    hybrid: bool
    multimodal: bool
    attention_layers: int  # the number of layers that have a KV cache
    linear_heads: tuple[int, ...]  # DeltaNet's key and value heads; empty in a dense model
    trust_remote_code: bool  # whether the model's own Python code may run
    mtp_layers: int  # the number of layers in the model's own multi-token prediction head
    revision: str | None
    sliding_layers: int  # how many of the attention layers have a sliding window
    linear_head_dims: tuple[int, int]  # the sizes of DeltaNet's key and value heads
    linear_conv_size: int
    linear_state_in_fp32: bool  # If not, DeltaNet's recurrent state has the model's own dtype.
    experts: int  # in each layer; 0 in a dense model
    layer_parameters: int  # all but the embedding and the head
    active_parameters: int  # those of `layer_parameters` through which one token passes
    quantization: Quantization | None
    latent_attention: bool = False  # whether the heads share one compressed key and value, as in DeepSeek
    weights: str | None = None  # their identity, if they can be read

    @property
    def kind(self) -> str:
        """Describes the target in a few words, such as `hybrid, 256 experts, FP8`."""
        words = ["hybrid"] * self.hybrid + [f"{self.experts} experts"] * bool(self.experts) or ["dense"]
        return ", ".join(words + [str(self.quantization)] * bool(self.quantization))

    def splits_over(self, gpus: int) -> bool:
        """Returns whether tensor parallelism can divide the heads among so many GPUs."""
        kv_heads = self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0  # vLLM can replicate KV heads.
        return kv_heads and all(heads % gpus == 0 for heads in (self.heads, *self.linear_heads))

    @property
    def locator(self) -> str:
        """The name with any revision, in the form that the functions of `target.files` take."""
        return files.at_revision(self.name, self.revision)

    def identities(self) -> list[str]:
        """Returns `weights`, and for a Hub name also the identity that a copy of the model in a folder has."""
        in_a_folder = sampled_identity(self.locator) if self.weights and not Path(self.name).is_absolute() else None
        return list(dict.fromkeys(filter(None, (self.weights, in_a_folder))))


def read_target(model: str, trust_remote_code: bool = False, revision: str | None = None) -> Target:
    name = merged_if_adapter(files.locate(model), trust_remote_code)
    outer = files.read_json(files.at_revision(name, revision), "config.json")
    if not outer:
        raise BadInput(f"{name} has no config.json, so it is not a transformers checkpoint.")
    if "speculators_config" in outer or "dflash_config" in outer:
        raise BadInput(f"{name} is a drafter. The target is the large model that it drafts for.")
    given = outer.get("text_config") or outer
    text = _class_defaults(files.at_revision(name, revision), outer, given) | given
    kinds = text.get("layer_types") or ()
    try:
        hidden_size, heads = text["hidden_size"], text["num_attention_heads"]
        kv_heads, head_dim = text.get("num_key_value_heads") or heads, text.get("head_dim") or hidden_size // heads
        attention_layers = sum(kind != "linear_attention" for kind in kinds)
        attention_layers = attention_layers or text["num_hidden_layers"] // text.get("full_attention_interval", 1)
        mixers = mixer_weights(text, attention_layers, head_dim, kv_heads)
        target = Target(
            name=name,
            architectures=tuple(outer.get("architectures") or ()),
            layers=text["num_hidden_layers"],
            hidden_size=hidden_size,
            ffn_size=dense_size(text),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocab_size=text["vocab_size"],
            max_positions=text["max_position_embeddings"],
            rope_theta=_rope_theta(text),
            norm_eps=_norm_eps(text),
            tied_head=bool(outer.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
            hybrid="linear_attention" in kinds or "linear_key_head_dim" in text,
            multimodal="vision_config" in outer,
            attention_layers=attention_layers,
            linear_heads=tuple(text[key] for key in ("linear_num_key_heads", "linear_num_value_heads") if key in text),
            trust_remote_code=trust_remote_code,
            revision=revision,
            mtp_layers=given.get("mtp_num_hidden_layers") or given.get("num_nextn_predict_layers") or 0,
            sliding_layers=kinds.count("sliding_attention"),
            linear_head_dims=(text.get("linear_key_head_dim", 128), text.get("linear_value_head_dim", 128)),
            linear_conv_size=text.get("linear_conv_kernel_dim", 4),
            linear_state_in_fp32=text.get("mamba_ssm_dtype") == "float32",
            experts=count_experts(text),
            layer_parameters=mixers + feed_forward_weights(text, active_only=False),
            active_parameters=mixers + feed_forward_weights(text, active_only=True),
            quantization=_quantization(files.at_revision(name, revision), outer, text),
            latent_attention=bool(text.get("kv_lora_rank")),
            weights=weights_identity(files.at_revision(name, revision)),
        )
    except KeyError as error:
        raise BadInput(
            f"{name} is not a supported target: its config.json has no {error}. "
            "Targets are decoders such as Llama, Qwen3, Gemma and the Qwen3.5 and 3.6 hybrids."
        ) from None
    # A DeltaNet's code chooses its kernels for good as it is imported, and that is for the process that runs it to do.
    is_countable = target.experts and "linear_conv_kernel_dim" not in text and installed("torch")
    return _with_exact_size(target) if is_countable else target


def _class_defaults(model: str, outer: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's settings as the class of its config completes them."""
    is_complete = given.keys() >= _NEEDED_KEYS and "tie_word_embeddings" in given | outer
    if is_complete and not count_experts(given):
        return {}
    from transformers import CONFIG_MAPPING  # The import takes seconds, so a complete, dense config avoids it.

    if outer.get("model_type") not in CONFIG_MAPPING:
        return {}
    try:
        config = CONFIG_MAPPING[outer["model_type"]].from_json_file(files.find(model, "config.json"))
        return config.get_text_config().to_dict()
    except Exception as error:  # Each class validates its settings in its own way.
        if is_complete:  # vLLM has classes of its own for some families.
            return {}
        raise BadInput(f"transformers refuses the target's config.json: {error}") from error


def _with_exact_size(target: Target) -> Target:
    """Families lay out their experts in many ways, so transformers' own model is counted if it can be built."""
    from draftline.target.meta import Unsupported, count_weights, meta_model

    with suppress(Unsupported):
        if counts := count_weights(meta_model(target.name, target.revision, target.trust_remote_code), target.experts):
            return replace(target, layer_parameters=counts[0], active_parameters=counts[1])
    return target


def _rope_theta(text: dict[str, Any]) -> float:
    rope = text.get("rope_parameters") or {}
    by_kind = [settings for settings in rope.values() if isinstance(settings, dict)] or [rope]
    return float(max(settings.get("rope_theta") or text.get("rope_theta") or 10_000 for settings in by_kind))


def _norm_eps(text: dict[str, Any]) -> float:
    others = (value for key, value in text.items() if value and _NORM_EPS.fullmatch(key))
    return text.get("rms_norm_eps") or next(others, None) or text["rms_norm_eps"]


def _quantization(model: str, outer: dict[str, Any], text: dict[str, Any]) -> Quantization | None:
    settings = outer.get("quantization_config") or text.get("quantization_config")
    # Older checkpoints from NVIDIA's ModelOpt keep the settings in a file of their own.
    if not settings and (beside := files.read_json(model, "hf_quant_config.json").get("quantization")):
        settings = beside | {"quant_method": "modelopt"}
    return Quantization.parse(settings) if settings else None


def default_mask_token(target: Target) -> int:
    """Returns the last special token that no conversation uses, or else the last row of the embedding."""
    settings = files.read_json(target.locator, "tokenizer_config.json")
    template = files.find(target.locator, "chat_template.jinja")
    in_use = str([settings.get(key) for key in ("chat_template", "bos_token", "eos_token", "pad_token")])
    in_use += template.read_text(encoding="utf-8") if template else ""
    added = files.read_json(target.locator, "tokenizer.json").get("added_tokens", [])
    spare = [token["id"] for token in added if token["special"] and token["content"] not in in_use]
    return max((token for token in spare if token < target.vocab_size), default=target.vocab_size - 1)
