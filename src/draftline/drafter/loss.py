"""How much each slot of a block counts. A slot is of use only if all those before it are accepted."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Objective:
    loss: Literal["ce", "kl"] = "ce"
    position_weights: Literal["dpace", "decay"] = "dpace"
    decay_gamma: float = 7.0
    dpace_alpha: float = 0.5

    def weights(self, losses: Tensor, labelled: Tensor) -> Tensor:
        """Constants for the gradient. All three are [anchors, block_size - 1]."""
        if self.position_weights == "decay":
            return labelled * torch.exp(-torch.arange(losses.shape[1], device=losses.device) / self.decay_gamma)
        # D-PACE: a slot weighs the expected length that is accepted from it on, by smoothed confidence.
        confidence = self.dpace_alpha + (1 - self.dpace_alpha) * torch.exp(-losses.detach())
        reached = confidence.cumprod(1) * labelled
        return reached.flip(1).cumsum(1).flip(1)
