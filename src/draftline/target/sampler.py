"""Turns the target's logits into the distribution from which vLLM samples. The steps are in vLLM's order."""

import math

import torch
from torch import Tensor

from draftline.target.serving import Sampling


def penalized(logits: Tensor, history: Tensor, is_output: Tensor, sampling: Sampling) -> Tensor:
    """Applies the penalties to [rows, vocabulary] logits.

    `history` has each row's earlier tokens, and `is_output` marks those of the response. To pad a row, repeat a token
    of its prompt, because it only matters whether the prompt has a token.
    """
    logits = logits.float()
    counts = torch.zeros_like(logits).scatter_add_(1, history, is_output.float()).gather(1, history)
    seen = logits.gather(1, history)
    seen = torch.where(seen > 0, seen / sampling.repetition_penalty, seen * sampling.repetition_penalty)
    seen -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    return logits.scatter(1, history, seen)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Divides by the temperature. Each row's largest result is 0, so a low temperature can't overflow."""
    logits = logits.float()
    return (logits - logits.amax(-1, keepdim=True)) / temperature


def limited(logits: Tensor, sampling: Sampling) -> Tensor:
    """Takes `tempered` logits, and gives -inf to the tokens that min-p, top-k and then top-p rule out."""
    if sampling.min_p:
        logits = logits.masked_fill(logits < math.log(sampling.min_p), -math.inf)
    if 0 < sampling.top_k < logits.shape[1]:
        best, tokens = logits.topk(sampling.top_k)
    elif sampling.top_p < 1:
        best, tokens = logits.sort(descending=True)
    else:
        return logits
    if sampling.top_p < 1:
        shares = best.softmax(-1)
        top_p = max(sampling.top_p, torch.finfo(shares.dtype).tiny)  # The best token always stays.
        best = best.masked_fill(shares.cumsum(-1) - shares >= top_p, -math.inf)
    return torch.full_like(logits, -math.inf).scatter_(1, tokens, best)


def choose(logits: Tensor, sampling: Sampling) -> Tensor:
    """Samples [rows, 1] tokens from [rows, vocabulary] logits, which have any penalties already."""
    if not sampling.temperature:
        return logits.argmax(-1, keepdim=True)
    return torch.multinomial(limited(tempered(logits, sampling.temperature), sampling).softmax(-1), 1)
