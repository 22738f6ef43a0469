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

_LK_SHARPNESS = 3.0  # The value is from "LK Losses" by Samarin and others (arXiv:2602.23881).


@dataclass(frozen=True)
class Loss:
    # If this is true, `value` gets log p. Otherwise it gets the target's greedy token for each slot, and p is one-hot.
    needs_distribution: bool
    # Maps log q and the teacher to each slot's loss. The plain step differentiates this with autograd.
    value: Callable[[Tensor, Tensor], Tensor]
    # Maps q and p to the gradient in the drafter's logits, for the tuned step. FP8 needs it to lie within -1 and 1.
    gradient: Callable[[Tensor, Tensor], Tensor]
    # Whether q and p are taken at the temperature at which the target is served, if that is above 0.
    at_serving_temperature: bool = False


def overlap(q: Tensor, p: Tensor) -> Tensor:
    """Returns the chance that speculative sampling accepts a token drawn from q. It is 1 minus the total variation."""
    return q.minimum(p).sum(-1)


def _cross_entropy(log_q: Tensor, labels: Tensor) -> Tensor:
    return -log_q.gather(1, labels[:, None])[:, 0]


def _kl_divergence(log_q: Tensor, log_p: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _q_minus_p(q: Tensor, p: Tensor) -> Tensor:
    return q - p


def _total_variation(log_q: Tensor, log_p: Tensor) -> Tensor:
    return 1 - overlap(log_q.exp(), log_p.exp())


def _total_variation_gradient(q: Tensor, p: Tensor) -> Tensor:
    too_low = q * (q < p)
    return q * too_low.sum(-1, keepdim=True) - too_low


def _share_of_kl(q: Tensor, p: Tensor) -> Tensor:
    """LK begins as KL, whose gradient is strong for a poor drafter, and moves to total variation as a slot improves."""
    return (-_LK_SHARPNESS * overlap(q, p).detach()).exp()


def _lk(log_q: Tensor, log_p: Tensor) -> Tensor:
    share = _share_of_kl(log_q.exp(), log_p.exp())
    return share * _kl_divergence(log_q, log_p) + (1 - share) * _total_variation(log_q, log_p)


def _lk_gradient(q: Tensor, p: Tensor) -> Tensor:
    share = _share_of_kl(q, p)[:, None]
    return share * (q - p) + (1 - share) * _total_variation_gradient(q, p)


# The values of `train.loss`.
LOSSES = {
    "ce": Loss(needs_distribution=False, value=_cross_entropy, gradient=_q_minus_p),
    "kl": Loss(needs_distribution=True, value=_kl_divergence, gradient=_q_minus_p),
    "tv": Loss(True, _total_variation, _total_variation_gradient, at_serving_temperature=True),
    "lk": Loss(True, _lk, _lk_gradient, at_serving_temperature=True),
}
