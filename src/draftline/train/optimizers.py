"""The table of optimizers. To add one, write the function that builds it and give it an entry in `OPTIMIZERS`.

The config and the memory model read this table, so torch is imported only when an optimizer is built.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from draftline.config.schema import TrainConfig

_FP32_BYTES = 4


@dataclass(frozen=True)
class OptimizerSpec:
    build: Callable[[list[dict[str, Any]], TrainConfig], torch.optim.Optimizer]  # takes torch's parameter groups
    state_names: tuple[str, ...]  # its tensors for each parameter, which a checkpoint stores under these names
    state_bytes: float  # their size for each element of a parameter

    @property
    def checkpoint_bytes(self) -> float:
        """The bytes that a checkpoint takes for each parameter: the fp32 master weight and the optimizer's state."""
        return _FP32_BYTES + self.state_bytes


def _adamw(groups: list[dict[str, Any]], config: TrainConfig) -> torch.optim.Optimizer:
    import torch

    # This is torch's own AdamW, because DeepSpeed would compile an extension for its version.
    return torch.optim.AdamW(groups, config.lr, betas=(0.9, 0.95), weight_decay=config.weight_decay, fused=True)


# The values of `train.optimizer`.
OPTIMIZERS = {
    "adamw": OptimizerSpec(_adamw, state_names=("exp_avg", "exp_avg_sq"), state_bytes=2 * _FP32_BYTES),
}
