"""The table of optimizers. To add one, write the function that builds it and give it an entry in `OPTIMIZERS`.

The config and the memory model read this table, so torch is imported only when an optimizer is built.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from draftline.optimizers.muon_settings import MuonSettings

if TYPE_CHECKING:
    import torch

_FP32_BYTES = 4


class Hyperparameters(NamedTuple):
    lr: float
    weight_decay: float
    muon: MuonSettings


@dataclass(frozen=True)
class OptimizerSpec:
    # It takes torch's parameter groups, each marked with `is_matrix` and `reads_taps`, and with the `lr_factor` on its
    # rate. A checkpoint stores the tensors in the optimizer's state under their own names. They must have their
    # weight's shape, and exist after one step. A subclass of a fused optimizer must itself honour `grad_scale` and
    # `found_inf`, as Muon does. Any other gets a gradient that is already clipped and finite.
    build: Callable[[list[dict[str, Any]], Hyperparameters], torch.optim.Optimizer]
    state_bytes: float  # the most that its state takes for each element of a weight
    needs_whole_weights: bool = False  # If this is false, a weight may be split between two workers.
    initial_scales: Mapping[str, float] = field(default_factory=dict)  # factors on a new drafter's weights, by name
    # A default rate holds up to this width of the target, and then falls with this power of it. These are AdamW's.
    rate_width: int = 576
    rate_power: float = 1

    def rate_for(self, hidden_size: int, lr: float) -> float:
        return float(f"{lr * min(1, self.rate_width / hidden_size) ** self.rate_power:.2g}")

    @property
    def checkpoint_bytes(self) -> float:
        """The bytes that a checkpoint takes for each parameter: the fp32 master weight and the optimizer's state."""
        return _FP32_BYTES + self.state_bytes


def _adamw(groups: list[dict[str, Any]], given: Hyperparameters) -> torch.optim.Optimizer:
    import torch

    # This is torch's own AdamW, because DeepSpeed would compile an extension for its version.
    return torch.optim.AdamW(groups, given.lr, betas=(0.9, 0.95), weight_decay=given.weight_decay, fused=True)


def _muon(groups: list[dict[str, Any]], given: Hyperparameters) -> torch.optim.Optimizer:
    from draftline.optimizers.muon import Muon

    for group in groups:
        group["lr_factor"] *= 1 if group["is_matrix"] else given.muon.adamw_factor
    return Muon(groups, given.muon, lr=given.lr, betas=(0.9, 0.95), weight_decay=given.weight_decay, fused=True)


# The values of `train.optimizer`.
OPTIMIZERS = {
    "adamw": OptimizerSpec(_adamw, state_bytes=2 * _FP32_BYTES),
    "muon": OptimizerSpec(
        _muon,
        state_bytes=2 * _FP32_BYTES,  # A matrix has half this, but a worker may own mostly tables, which AdamW updates.
        needs_whole_weights=True,
        # Muon makes only small changes for the taps' largest channels, so `fc` starts with little noise to unlearn.
        # A small last gain keeps the first logits close together.
        initial_scales={"fc.weight": 0.02, "norm.weight": 0.3},
        rate_width=2048,
        rate_power=0.5,
    ),
}
