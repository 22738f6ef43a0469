"""DeepSpeed ZeRO-2 around a Step. All that draftline asks of DeepSpeed is in this file."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import deepspeed
import torch
from deepspeed import utils as partitions
from torch import Tensor, distributed

from draftline.config.schema import TrainConfig
from draftline.drafter.pack import Pack
from draftline.drafter.step import Step

_MOMENTS = ("exp_avg", "exp_avg_sq")


def join_workers(device: torch.device, rank: int, workers: int, rendezvous: str, patience_seconds: float) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles C++ on a CPU
    distributed.init_process_group(
        backend, rendezvous, rank=rank, world_size=workers, timeout=timedelta(seconds=patience_seconds)
    )
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)


class Learner:
    """The weights compute in the head's dtype. Their masters and AdamW's moments are fp32, and sharded."""

    def __init__(self, step: Step, config: TrainConfig) -> None:
        self.step, self.device = step, step.head.device
        # torch's own AdamW, so that DeepSpeed compiles nothing.
        self._adamw = torch.optim.AdamW(
            step.parameters(), config.lr, betas=(0.9, 0.95), weight_decay=config.weight_decay, fused=True
        )
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": config.clip_norm,
            "bf16": {"enabled": step.head.dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_optimization": {"stage": 2, "overlap_comm": False},  # overlapping has produced NaNs
        }
        self._engine, *_ = deepspeed.initialize(model=step, optimizer=self._adamw, config=settings)

    def warm_up(self, blank: Pack) -> None:
        """An update that changes nothing, but compiles the step and allocates the optimizer's state."""
        self.update([blank], slots=1, lr=0.0)
        self._set_update_count(0)

    def update(self, packs: Sequence[Pack], slots: int, lr: float) -> tuple[Tensor, Tensor]:
        """One optimizer step, on a mean over the `slots` labelled slots that all workers hold.

        Returns this worker's part of that mean, and its count of accepted slots.
        """
        workers = distributed.get_world_size()  # DeepSpeed averages the workers' gradients, which should add up
        loss, accepted = torch.zeros(2, device=self.device)
        with self._engine.coalesce_grad_reduction():  # one reduction, however many packs a worker has
            for pack in packs:
                scores = self._engine(pack.to(self.device))
                self._engine.backward(scores.loss * (workers / slots), scale_wrt_gas=False)
                loss, accepted = loss + scores.loss.detach() / slots, accepted + scores.accepted.sum()
        self._adamw.param_groups[0]["lr"] = lr
        self._engine.step()
        return loss, accepted

    @property
    def gradient_norm(self) -> float:
        """Of the last update, before clipping. Negative or not finite if a gradient was not finite."""
        return float(self._engine.get_global_grad_norm())

    @property
    def peak_gpu_bytes(self) -> int:
        """The most that torch has held so far; 0 on a CPU."""
        return torch.cuda.max_memory_reserved(self.device) if self.device.type == "cuda" else 0

    def total(self, *values: Tensor | float) -> list[float]:
        """Each value summed over the workers. Nobody returns before everybody has called."""
        sums = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        distributed.all_reduce(sums)
        return sums.tolist()

    def gather_state(self) -> Iterator[tuple[str, Tensor]]:
        """Each master weight and moment, whole, one at a time. Every worker must iterate."""
        for name, parameter in self.step.drafter.named_parameters():
            yield f"weight/{name}", partitions.safe_get_full_fp32_param(parameter)
            for moment in _MOMENTS:
                yield f"{moment}/{name}", partitions.safe_get_full_optimizer_state(parameter, moment)

    def scatter_state(self, read: Callable[[str], Tensor], updates: int) -> None:
        """The inverse of `gather_state`, for any number of workers. Call it after `warm_up`."""
        for name, parameter in self.step.drafter.named_parameters():
            weight = read(f"weight/{name}")
            parameter.data.copy_(weight)
            partitions.safe_set_full_fp32_param(parameter, weight)
            for moment in _MOMENTS:
                partitions.safe_set_full_optimizer_state(parameter, read(f"{moment}/{name}"), moment)
        self._set_update_count(updates)

    def _set_update_count(self, updates: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(updates)
