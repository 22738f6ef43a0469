"""The frozen head and each slot's loss: the plain form, and its twin that never holds whole logits.

A teacher is either one label a slot (cross-entropy), or the head's input in the target (KL).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from draftline.drafter import fp8
from draftline.drafter.spec import CHUNK_LOGITS


def best_tokens(hidden: Tensor, head: Tensor) -> Tensor:
    """The head's greedy choice for each row."""
    return torch.cat([(part @ head.T).max(-1).indices for part in _chunks(hidden, head)])


def plain_losses(hidden: Tensor, head: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """For each slot, its loss and its greedy choice."""
    logits = (hidden @ head.T).float()
    if teacher.is_floating_point():
        wanted = (teacher @ head.T).float().log_softmax(-1)
        losses = F.kl_div(logits.log_softmax(-1), wanted, reduction="none", log_target=True).sum(-1)
    else:
        losses = F.cross_entropy(logits, teacher, reduction="none")
    return losses, logits.detach().max(-1).indices


def fused_losses(
    hidden: Tensor, head: Tensor, teacher: Tensor, kernel: Callable[..., Any], quantised: fp8.Head | None = None
) -> tuple[Tensor, Tensor]:
    """`plain_losses`, a chunk of slots at a time. The teacher's logits never go through the `quantised` head.

    `kernel` is `loss_and_gradient`, or with that head `loss_and_fp8_gradient`, compiled or not.
    """
    return _FusedLosses.apply(hidden, head, teacher, kernel, quantised, torch.is_grad_enabled())


def loss_and_gradient(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of logits: the loss, the greedy choice, and the loss's gradient in the logits."""
    log_q = logits.float().log_softmax(-1)
    tokens = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32)
    if teacher.is_floating_point():
        log_p = teacher.float().log_softmax(-1)
        p = log_p.exp()
        losses = (p * (log_p - log_q)).sum(-1)
    else:
        p = (tokens == teacher.int()[:, None]).float()
        losses = -log_q.gather(1, teacher[:, None])[:, 0]
    # argmax, as two plain reductions that ride along with the softmax's two passes
    choices = torch.where(logits < logits.amax(-1, keepdim=True), len(tokens), tokens).amin(-1)
    return losses, choices.long(), (log_q.exp() - p).to(logits.dtype)


def loss_and_fp8_gradient(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    losses, choices, gradient = loss_and_gradient(logits, teacher)
    return losses, choices, fp8.quantize(gradient)


class _FusedLosses(torch.autograd.Function):
    """A slot's loss depends on that slot alone, and the head is frozen. So the forward pass can take each
    chunk's gradient back through the head and drop the logits, and the backward pass only scales it."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        teacher: Tensor,
        kernel: Callable[..., Any],
        quantised: fp8.Head | None,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        losses, choices, gradients = [], [], []
        for part, wanted in zip(_chunks(hidden.detach(), head), _chunks(teacher, head), strict=True):
            wanted = wanted @ head.T if wanted.is_floating_point() else wanted.clone()
            loss, choice, gradient = kernel(quantised.logits(part) if quantised else part @ head.T, wanted)
            losses.append(loss)
            choices.append(choice)
            if training:
                gradients.append(quantised.pull_back(gradient) if quantised else gradient @ head)
            del gradient  # or it would outlive the next chunk's logits
        if training:
            ctx.save_for_backward(torch.cat(gradients))
        return torch.cat(losses), torch.cat(choices)

    @staticmethod
    def backward(ctx: Any, weights: Tensor, _choices: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        return (gradients * weights[:, None]).to(gradients.dtype), None, None, None, None, None


def _chunks(rows: Tensor, head: Tensor) -> tuple[Tensor, ...]:
    """Even chunks, so that none is a sliver."""
    return rows.tensor_split(math.ceil(len(rows) * len(head) / CHUNK_LOGITS))
