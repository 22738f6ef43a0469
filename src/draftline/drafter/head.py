"""Applies the target's frozen head and computes each slot's loss, either plainly or without holding whole logits.

The `teacher` is one label for each slot. If the loss needs the target's distribution, the `teacher` is instead the
target's own input to the head. Only the teacher's logits get the target's soft cap, because vLLM serves the drafter
without it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.drafter import fp8
from draftline.drafter.losses import Loss, overlap
from draftline.drafter.spec import CHUNK_LOGITS
from draftline.target.output import capped

_SCORED_LOGITS = 2**26  # `log_probabilities` holds this many at once, in 0.6 GiB.

Kernel = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]


class LowRankBias(NamedTuple):
    """A trained term that is added to the logits. It is `inputs @ weight.T`."""

    inputs: Tensor  # [slots, rank]
    weight: Tensor  # [vocabulary, rank]


class HeadScores(NamedTuple):
    losses: Tensor  # [slots]
    candidates: Tensor  # [slots, top_k]: the likeliest rows of the head, best first
    acceptance: Tensor  # [slots]: the overlap of the two distributions. With a label, it is the label's probability.


def best_tokens(hidden: Tensor, head: Tensor) -> Tensor:
    """Returns the head's greedy choice for each row."""
    return torch.cat([(part @ head.T).max(-1).indices for part in _chunks(hidden, head)])


def log_probabilities(
    hidden: Tensor, head: Tensor, bias: LowRankBias | None, rows: Tensor, temperature: float
) -> Tensor:
    """Returns the log-probability of one row of the head in each slot, at a temperature."""
    results, size = [], max(1, _SCORED_LOGITS // len(head))
    for first in range(0, len(hidden), size):
        part = slice(first, first + size)
        logits = hidden[part] @ head.T
        if bias is not None:
            logits += bias.inputs[part] @ bias.weight.T
        results.append(logits.float().div_(temperature).log_softmax(-1).gather(1, rows[part, None])[:, 0])
    return torch.cat(results)


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """Returns the columns of each row's largest logits, best first.

    `topk` would read the logits several times. The winners can only be in the groups of columns with the largest
    maxima, so one pass finds those groups, and `topk` searches only them. A group's columns are far apart, so that
    the pass reads long runs of memory.
    """
    groups = logits.unflatten(1, (math.gcd(logits.shape[1], 64), -1))  # [rows, members, groups]
    best = groups.amax(1).topk(min(count, groups.shape[2]), sorted=False).indices
    members = groups.shape[2] * torch.arange(groups.shape[1], device=logits.device)
    columns = (best[..., None] + members).flatten(1)
    return columns.gather(1, logits.gather(1, columns).topk(count).indices)


@dataclass(frozen=True)
class PlainHead:
    """Computes whole logits and leaves the gradient to autograd. The fused head is tested against this one."""

    weight: Tensor
    loss: Loss
    teacher_cap: float | None = None

    def __call__(self, hidden: Tensor, teacher: Tensor, bias: LowRankBias | None, top_k: int) -> HeadScores:
        logits = hidden @ self.weight.T
        logits = (logits if bias is None else logits + bias.inputs @ bias.weight.T).float()
        log_q = logits.log_softmax(-1)
        if self.loss.needs_distribution:
            teacher = capped(teacher @ self.weight.T, self.teacher_cap).float().log_softmax(-1)
        candidates = logits.max(-1, keepdim=True).indices if top_k == 1 else logits.topk(top_k).indices
        return HeadScores(self.loss.value(log_q, teacher), candidates, _acceptance(log_q.detach(), teacher))


@dataclass(frozen=True)
class FusedHead:
    """Gives the same results as `PlainHead`, and holds the logits of only one chunk of slots at a time."""

    weight: Tensor
    loss: Loss
    kernel: Kernel  # from `loss_kernel`, compiled or not
    quantized: fp8.Head | None = None  # the weight in FP8, which the teacher's logits never go through

    def __call__(self, hidden: Tensor, teacher: Tensor, bias: LowRankBias | None, top_k: int) -> HeadScores:
        factors = bias or (None, None)
        return HeadScores(*_FusedLosses.apply(hidden, *factors, teacher, self, top_k, torch.is_grad_enabled()))


def loss_kernel(loss: Loss, in_fp8: bool = False, teacher_cap: float | None = None) -> Kernel:
    """Returns a function from rows of logits to each row's loss, greedy choice, gradient and acceptance."""

    def kernel(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        log_q = logits.float().log_softmax(-1)
        tokens = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32)
        if loss.needs_distribution:
            teacher = capped(teacher, teacher_cap).float().log_softmax(-1)
            p = teacher.exp()
        else:
            p = (tokens == teacher.int()[:, None]).float()
        # This is argmax, written as two plain reductions that the compiler fuses with the softmax's two passes.
        choices = torch.where(logits < logits.amax(-1, keepdim=True), len(tokens), tokens).amin(-1)
        gradient = loss.gradient(log_q.exp(), p).to(logits.dtype)
        gradient = fp8.quantize(gradient) if in_fp8 else gradient
        return loss.value(log_q, teacher), choices.long(), gradient, _acceptance(log_q, teacher)

    return kernel


def _acceptance(log_q: Tensor, teacher: Tensor) -> Tensor:
    if teacher.is_floating_point():
        return overlap(log_q.exp(), teacher.exp())
    return log_q.gather(1, teacher[:, None])[:, 0].exp()


class _FusedLosses(torch.autograd.Function):
    """Computes the losses and their gradients together, one chunk of slots at a time.

    A slot's loss depends only on that slot, and the head is frozen. So the forward pass can take each chunk's gradient
    back through the head and free the logits. The backward pass only scales that gradient.

    A bias is trained, and its gradient is a sum over slots whose weights are not known yet. So with a bias, the
    gradient of the logits is kept for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        bias_inputs: Tensor | None,
        bias_weight: Tensor | None,
        teacher: Tensor,
        head: FusedHead,
        top_k: int,
        training: bool,
    ) -> tuple[Tensor, ...]:
        weight, quantized = head.weight, head.quantized
        scores, gradients, ctx.logit_gradients = [], [], []
        parts = zip(_chunks(hidden.detach(), weight), _chunks(teacher, weight), strict=True)
        for index, (part, teacher_part) in enumerate(parts):
            teacher_part = teacher_part @ weight.T if head.loss.needs_distribution else teacher_part.clone()
            logits = quantized.logits(part) if quantized else part @ weight.T
            if bias_inputs is not None and bias_weight is not None:
                logits.addmm_(_chunks(bias_inputs, weight)[index], bias_weight.T)
            loss, choice, gradient, acceptance = head.kernel(logits, teacher_part)
            scores.append((loss, choice[:, None] if top_k == 1 else top_tokens(logits, top_k), acceptance))
            if training:
                gradients.append(quantized.pull_back(gradient) if quantized else gradient @ weight)
                ctx.logit_gradients += [gradient] * (bias_weight is not None)
            del logits, gradient  # Otherwise they would still be in memory beside the next chunk's logits.
        if training:
            ctx.save_for_backward(torch.cat(gradients), bias_inputs, bias_weight)
        losses, candidates, acceptance = map(torch.cat, zip(*scores, strict=True))
        ctx.mark_non_differentiable(candidates, acceptance)
        return losses, candidates, acceptance

    @staticmethod
    def backward(ctx: Any, weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, bias_inputs, bias_weight = ctx.saved_tensors
        of_inputs = of_weight = None
        if bias_weight is not None:
            of_inputs, of_weight, start = torch.empty_like(bias_inputs), torch.zeros_like(bias_weight), 0
            while ctx.logit_gradients:
                gradient = ctx.logit_gradients.pop(0)
                rows = slice(start, start := start + len(gradient))
                scale = weights[rows, None] * (fp8.GRADIENT_SCALE if gradient.dtype == fp8.GRADIENTS else 1)
                gradient = gradient.to(bias_weight.dtype)
                of_inputs[rows] = (gradient @ bias_weight) * scale
                of_weight.addmm_(gradient.T, (bias_inputs[rows] * scale).to(gradient.dtype))
        return (gradients * weights[:, None]).to(gradients.dtype), of_inputs, of_weight, None, None, None, None


def _chunks(rows: Tensor, head: Tensor) -> tuple[Tensor, ...]:
    """Splits the rows evenly, so that no chunk is very small."""
    return rows.tensor_split(math.ceil(len(rows) * len(head) / CHUNK_LOGITS))
