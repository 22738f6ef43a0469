"""Compiles the parts of a transformers model that make many passes over memory and do little arithmetic."""

import sys
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN


def fuse_small_kernels(decoder: nn.Module) -> None:
    """Compiles the norms, the feed-forward blocks and a hybrid's convolutions.

    They are found by name, so a module with a different name is not changed.
    """
    for module in decoder.modules():
        if type(module).__name__.endswith(("RMSNorm", "RMSNormGated", "MLP")):
            module.compile(dynamic=True)
    source: Any = sys.modules[type(decoder).__module__]
    if source.__name__.endswith("qwen3_5"):  # Its own fast kernel needs a package that has no wheels.
        compiled = torch.compile(causal_convolution, dynamic=True)

        @wraps(source.causal_conv1d_fn)
        def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **_: Any) -> Tensor:
            return compiled(inputs.mT, weight, bias, activation).mT

        source.causal_conv1d_fn = convolve


def causal_convolution(
    inputs: Tensor,  # [documents, tokens, channels]
    weight: Tensor,  # [channels, span]
    bias: Tensor | None,
    activation: str,
) -> Tensor:  # like inputs
    tokens, span = inputs.shape[1], weight.shape[1]
    padded = F.pad(inputs.float(), (0, 0, span - 1, 0))
    terms = [padded[:, lag : lag + tokens] * weight[:, lag] for lag in range(span)]
    return ACT2FN[activation](sum(terms, 0 if bias is None else bias)).to(inputs.dtype)
