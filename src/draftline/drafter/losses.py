"""The table of training losses. To add one, write its functions here and give it an entry in `LOSSES`.

In these functions `q` is the drafter's distribution over its vocabulary and `p` is the target's. Both have the shape
[slots, vocabulary]. The module uses only tensors' own methods, so that the config can read the table without torch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Loss:
    # If this is true, `value` gets log p. Otherwise it gets the target's greedy token for each slot, and p is one-hot.
    needs_distribution: bool
    # Maps log q and the teacher to each slot's loss. The plain step differentiates this with autograd.
    value: Callable[[Tensor, Tensor], Tensor]
    # Maps q and p to the gradient in the drafter's logits, for the tuned step. FP8 needs it to lie within -1 and 1.
    gradient: Callable[[Tensor, Tensor], Tensor]
    # Maps a slot's loss to an estimate of its chance of acceptance, from which D-PACE computes its weights.
    # It must approach 1 for a perfect drafter, so exp(-loss) is wrong for a loss whose minimum is above 0.
    confidence: Callable[[Tensor], Tensor]


def _cross_entropy(log_q: Tensor, labels: Tensor) -> Tensor:
    return -log_q.gather(1, labels[:, None])[:, 0]


def _kl_divergence(log_q: Tensor, log_p: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _q_minus_p(q: Tensor, p: Tensor) -> Tensor:
    return q - p


def _exp_of_negative(losses: Tensor) -> Tensor:
    return (-losses).exp()


# The values of `train.loss`.
LOSSES = {
    "ce": Loss(needs_distribution=False, value=_cross_entropy, gradient=_q_minus_p, confidence=_exp_of_negative),
    "kl": Loss(needs_distribution=True, value=_kl_divergence, gradient=_q_minus_p, confidence=_exp_of_negative),
}
