"""Measures how a target turns its last layer's output into logits, by running that part of transformers' own model.

Families differ there, and their configs don't say how: one divides its logits by `logits_scaling`, and another
multiplies them by it. The measurement needs no weights, so a target is refused before any of them is downloaded.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftline.errors import BadInput
from draftline.target import files
from draftline.target.config import Target
from draftline.target.meta import (
    Unsupported,
    decoder_of,
    final_norm_name,
    forgo_fast_kernels,
    meta_model,
    run_from_the_head,
)

_TINY, _HUGE = 2.0**-20, 2.0**20  # Powers of two are not rounded, so a plain target gives exactly 1.
_LOGIT_KEY = re.compile(r"(final_)?logits?_(scal|softcap)")


@dataclass(frozen=True)
class Output:
    """The logits are `capped(scale * head(norm(states) * (gain_offset + weight)), cap)`."""

    norm_name: str = "norm"  # within the decoder
    centres: bool = False  # whether the norm first subtracts the mean, as LayerNorm does and RMSNorm does not
    gain_offset: float = 0.0
    scale: float = 1.0
    cap: float | None = None


def normalized(states: Tensor, gain: Tensor, eps: float, centres: bool) -> Tensor:
    if centres:
        return F.layer_norm(states.float(), gain.shape, gain, eps=eps)
    return F.rms_norm(states.float(), gain.shape, gain, eps)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Applies a soft cap, which keeps the logits' order."""
    return logits if cap is None else cap * (logits.float() / cap).tanh()


@torch.no_grad()
def measure_output(target: Target) -> Output:
    """Refuses a target whose logits the result would not describe."""
    forgo_fast_kernels()
    try:
        model = meta_model(target.name, target.revision, target.trust_remote_code)
        scale, cap = _measure_logits(target, model)
    except Unsupported as reason:
        return _assume_plain(target, reason)
    if (name := final_norm_name(decoder := decoder_of(model))) is None:
        raise _refusal(target, "it has no final norm")
    return Output(name, *_measure_norm(target, decoder.get_submodule(name)), scale, cap)


def _measure_norm(target: Target, norm: nn.Module) -> tuple[bool, float]:
    """Returns whether the norm centres its input, and what it adds to its weight."""
    width, random = target.hidden_size, torch.Generator().manual_seed(0)
    if (shapes := {name: tuple(weight.shape) for name, weight in norm.named_parameters()}) != {"weight": (width,)}:
        raise _refusal(target, f"its final norm has the weights {shapes}, and not one gain for each channel")

    def run(weight: Tensor, states: Tensor) -> Tensor:
        return torch.func.functional_call(norm, {"weight": weight}, states[None, None])[0, 0]

    weight = torch.rand(width, generator=random)
    states = (torch.randn(width, generator=random) + 1) * target.norm_eps**0.5  # At this size, a wrong epsilon shows.
    theirs = run(weight, states)
    for centres, offset in ((False, 0.0), (False, 1.0), (True, 0.0), (True, 1.0)):
        if torch.allclose(normalized(states, offset + weight, target.norm_eps, centres), theirs, atol=1e-4):
            return centres, offset
    raise _refusal(target, f"its final norm, {type(norm).__name__}, is neither an RMSNorm nor a LayerNorm")


def _measure_logits(target: Target, model: Any) -> tuple[float, float | None]:
    """Returns the scale and the cap. A head of one weight, which is 1, shows what the model does around its head."""
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        raise _refusal(target, "its head has a bias")
    inputs = torch.tensor([_TINY, _HUGE, -300, -30, -3, 3, 30, 300])[:, None]
    logits = run_from_the_head(model, inputs, torch.ones(1, 1))
    scale, largest = logits[0].item() / _TINY, logits[1].item()
    cap = largest if largest < scale * _HUGE / 2 else None
    if not (scale > 0 and torch.allclose(capped(scale * inputs, cap), logits, rtol=1e-4)):
        raise _refusal(target, "it changes its logits by more than a scale and a soft cap")
    return scale, cap


def _assume_plain(target: Target, reason: Unsupported) -> Output:
    """vLLM runs some models that transformers can't build. Unless its config says otherwise, such a one is as Llama."""
    config = files.read_json(target.locator, "config.json")
    for key, value in (config | (config.get("text_config") or {})).items():
        if _LOGIT_KEY.match(key) and value not in (None, 0, 1):
            raise _refusal(target, f"its config has {key}, whose effect is not known, because {reason}")
    return Output()


def _refusal(target: Target, cause: str) -> BadInput:
    return BadInput(f"{target.name} is not a supported target: {cause}. draftline can't compute its predictions.")
