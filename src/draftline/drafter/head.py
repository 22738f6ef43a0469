"""Applies the target's frozen head and computes each slot's loss, either plainly or without holding whole logits.

The `teacher` is one label for each slot. If the loss needs the target's distribution, the `teacher` is instead the
target's own input to the head.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftline.drafter import fp8
from draftline.drafter.losses import Loss
from draftline.drafter.spec import CHUNK_LOGITS

Kernel = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def best_tokens(hidden: Tensor, head: Tensor) -> Tensor:
    """Returns the head's greedy choice for each row."""
    return torch.cat([(part @ head.T).max(-1).indices for part in _chunks(hidden, head)])


@dataclass(frozen=True)
class PlainHead:
    """Computes whole logits and leaves the gradient to autograd. The fused head is tested against this one."""

    weight: Tensor
    loss: Loss

    def __call__(self, hidden: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each slot's loss and its greedy choice."""
        logits = (hidden @ self.weight.T).float()
        if self.loss.needs_distribution:
            teacher = (teacher @ self.weight.T).float().log_softmax(-1)
        return self.loss.value(logits.log_softmax(-1), teacher), logits.detach().max(-1).indices


@dataclass(frozen=True)
class FusedHead:
    """Gives the same results as `PlainHead`, and holds the logits of only one chunk of slots at a time."""

    weight: Tensor
    loss: Loss
    kernel: Kernel  # from `loss_kernel`, compiled or not
    quantized: fp8.Head | None = None  # the weight in FP8, which the teacher's logits never go through

    def __call__(self, hidden: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        return _FusedLosses.apply(hidden, teacher, self, torch.is_grad_enabled())


def loss_kernel(loss: Loss, in_fp8: bool = False) -> Kernel:
    """Returns a function from rows of logits to each row's loss, its greedy choice, and the gradient in the logits."""

    def kernel(logits: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_q = logits.float().log_softmax(-1)
        tokens = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32)
        if loss.needs_distribution:
            teacher = teacher.float().log_softmax(-1)
            p = teacher.exp()
        else:
            p = (tokens == teacher.int()[:, None]).float()
        # This is argmax, written as two plain reductions that the compiler fuses with the softmax's two passes.
        choices = torch.where(logits < logits.amax(-1, keepdim=True), len(tokens), tokens).amin(-1)
        gradient = loss.gradient(log_q.exp(), p).to(logits.dtype)
        return loss.value(log_q, teacher), choices.long(), fp8.quantize(gradient) if in_fp8 else gradient

    return kernel


class _FusedLosses(torch.autograd.Function):
    """Computes the losses and their gradients together, one chunk of slots at a time.

    A slot's loss depends only on that slot, and the head is frozen. So the forward pass can take each chunk's gradient
    back through the head and free the logits. The backward pass only scales that gradient.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, teacher: Tensor, head: FusedHead, training: bool) -> tuple[Tensor, Tensor]:
        weight, quantized = head.weight, head.quantized
        losses, choices, gradients = [], [], []
        for part, teacher_part in zip(_chunks(hidden.detach(), weight), _chunks(teacher, weight), strict=True):
            teacher_part = teacher_part @ weight.T if head.loss.needs_distribution else teacher_part.clone()
            loss, choice, gradient = head.kernel(quantized.logits(part) if quantized else part @ weight.T, teacher_part)
            losses.append(loss)
            choices.append(choice)
            if training:
                gradients.append(quantized.pull_back(gradient) if quantized else gradient @ weight)
            del gradient  # Otherwise it would still be in memory beside the next chunk's logits.
        if training:
            ctx.save_for_backward(torch.cat(gradients))
        return torch.cat(losses), torch.cat(choices)

    @staticmethod
    def backward(ctx: Any, weights: Tensor, _choices: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        return (gradients * weights[:, None]).to(gradients.dtype), None, None, None


def _chunks(rows: Tensor, head: Tensor) -> tuple[Tensor, ...]:
    """Splits the rows evenly, so that no chunk is very small."""
    return rows.tensor_split(math.ceil(len(rows) * len(head) / CHUNK_LOGITS))
