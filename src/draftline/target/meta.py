"""Builds transformers' own model of a target on the meta device, which needs no weights, and reads facts from it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_EXPERTS_PER_TOKEN = ("top_k", "num_experts_per_tok")


class Unsupported(Exception):
    """transformers can't run the target in the way that is needed. The message gives the reason."""


@contextmanager
def attempt_to(action: str) -> Iterator[None]:
    """Raises Unsupported for any failure. Each family fails in its own way, and so does a model's own code."""
    try:
        yield
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Unsupported(f"transformers can't {action} ({type(error).__name__}: {first_line})") from error


def forgo_fast_kernels() -> None:
    """Keeps this process from using flash-linear-attention, which a hybrid's code looks for as it is imported."""
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]


def build(name: str, revision: str | None, trust_remote_code: bool, **options: Any) -> Any:
    """Returns the unquantised text model, or the whole of a multimodal one whose text part has no head of its own."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    whole = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    text = whole.get_text_config()
    for config in (whole, text):
        vars(config).pop("quantization_config", None)
    if text is whole or type(text) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(text, "auto_map"):
        return AutoModelForCausalLM.from_config(text, trust_remote_code=trust_remote_code, **options).eval()
    return AutoModelForImageTextToText.from_config(whole, trust_remote_code=trust_remote_code, **options).eval()


def meta_model(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    with attempt_to("build it"), torch.device("meta"):
        return build(name, revision, trust_remote_code, dtype=torch.float32)


def decoder_of(model: Any) -> Any:
    """Returns the module that has the layers. Llama 4's `get_decoder` gives the whole model instead."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder)


def final_norm_name(decoder: nn.Module) -> str | None:
    """Most families call it `norm`. In the others, it is the decoder's last norm outside its layers."""
    names = [name for name, child in decoder.named_children() if "Norm" in type(child).__name__]
    return "norm" if "norm" in names else next(reversed(names), None)


def run_from_the_head(model: Any, normed: Tensor, head: Tensor) -> Tensor:
    """Returns the logits of the model's own `forward`, given its decoder's output and its head's weight.

    The model is changed, and is of no use for anything else afterwards.
    """
    with attempt_to("run its head"):
        body = next(child for child in model.children() if decoder_of(model) in child.modules())
        body.forward = lambda *_, **__: _DecoderOutput(normed[None])
        model.get_output_embeddings().weight = nn.Parameter(head, requires_grad=False)
        return model(input_ids=torch.zeros(1, len(normed), dtype=torch.long)).logits[0].float()


@dataclass
class _DecoderOutput:
    """Stands for any family's output of its decoder. Every field but the first is None."""

    last_hidden_state: Tensor

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def count_weights(model: Any, experts: int) -> tuple[int, int] | None:
    """Returns the weights in the layers, and those through which one token passes. Returns None if none is routed."""
    layers = decoder_of(model).layers
    # Each weight of a layer's routed experts is one tensor, with a matrix for each expert.
    routed = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 3 and len(weight) == experts)
    choices = (getattr(module, key, None) for module in layers.modules() for key in _EXPERTS_PER_TOKEN)
    if not (routed and (chosen := next(filter(None, choices), None))):
        return None
    total = sum(weight.numel() for weight in layers.parameters())
    return total, total - routed * (experts - chosen) // experts
