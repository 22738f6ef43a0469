"""DeepSpeed ZeRO-2 around a Step. All that draftline asks of DeepSpeed is in this file."""

import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from urllib.parse import urlsplit

import deepspeed
import torch
from deepspeed import utils as partitions
from torch import Tensor, distributed

from draftline.config.schema import TrainConfig
from draftline.drafter.pack import Pack
from draftline.drafter.step import Step
from draftline.train.distributed import ControlGroup

_MOMENTS = ("exp_avg", "exp_avg_sq")


def join_workers(device: torch.device, rank: int, workers: int, rendezvous: str, patience_seconds: float) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles C++ on a CPU
    timeout = timedelta(seconds=patience_seconds)
    if (address := urlsplit(rendezvous)).scheme == "tcp":  # of a store that torchrun or the launcher holds
        store = distributed.TCPStore(str(address.hostname), int(address.port or 0), timeout=timeout)
        own = distributed.PrefixStore(address.path, store)
        distributed.init_process_group(backend, store=own, rank=rank, world_size=workers, timeout=timeout)
    else:
        distributed.init_process_group(backend, rendezvous, rank=rank, world_size=workers, timeout=timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)


class ZeroEngine:
    """The weights compute in the head's dtype. Their masters and AdamW's moments are fp32, and sharded."""

    def __init__(self, step: Step, config: TrainConfig) -> None:
        self.step, self.device, self.group = step, step.head.device, ControlGroup()
        self._began, self._computed = (_Moment(self.device) for _ in range(2))
        # torch's own AdamW, so that DeepSpeed compiles nothing.
        self._adamw = torch.optim.AdamW(
            step.parameters(), config.lr, betas=(0.9, 0.95), weight_decay=config.weight_decay, fused=True
        )
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": config.clip_norm,
            # A gradient that is not finite then changes nothing, as it does by itself in fp32.
            "bf16": {"enabled": step.head.dtype == torch.bfloat16, "check_grad_overflow": True},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_optimization": {"stage": 2, "overlap_comm": False},  # overlapping has produced NaNs
        }
        self._engine, *_ = deepspeed.initialize(model=step, optimizer=self._adamw, config=settings)

    def warm_up(self, blank: Pack) -> None:
        """An update that changes nothing, but compiles the step and allocates the optimizer's state."""
        self.update([blank], slots=1, lr=0.0)
        self._set_update_count(0)

    def update(self, packs: Iterable[Pack], slots: int, lr: float) -> tuple[Tensor, Tensor]:
        """One optimizer step, on a mean over the `slots` labelled slots that all workers hold.

        Returns this worker's part of that mean, and its count of accepted slots.
        """
        workers = distributed.get_world_size()  # DeepSpeed averages the workers' gradients, which should add up
        loss, accepted = torch.zeros(2, device=self.device)
        self._began.record()
        with self._engine.coalesce_grad_reduction():  # one reduction, however many packs a worker has
            for pack in packs:
                scores = self._engine(pack.to(self.device))
                self._engine.backward(scores.loss * (workers / slots), scale_wrt_gas=False)
                loss, accepted = loss + scores.loss.detach() / slots, accepted + scores.accepted.sum()
            self._computed.record()
        self._adamw.param_groups[0]["lr"] = lr
        self._engine.step()
        return loss, accepted

    @property
    def computing_seconds(self) -> float:
        """The last update's forward and backward passes, without the reduction and the optimizer."""
        return self._computed.since(self._began)

    @property
    def gradient_norm(self) -> float:
        """Of the last update, before clipping. If it is not finite, no worker made that update."""
        return float(self._engine.get_global_grad_norm())

    @property
    def peak_gpu_bytes(self) -> int:
        """The most that torch has held so far; 0 on a CPU."""
        return torch.cuda.max_memory_reserved(self.device) if self.device.type == "cuda" else 0

    def gather(self, *values: Tensor | float) -> Tensor:
        """Every worker's values, on the CPU: [values, workers]. Nobody returns before everybody has called."""
        table = torch.zeros(len(values), distributed.get_world_size(), dtype=torch.float64, device=self.device)
        for row, value in zip(table, values, strict=True):
            row[distributed.get_rank()].fill_(value)
        distributed.all_reduce(table)
        return table.cpu()

    def total(self, *values: Tensor | float) -> list[float]:
        return self.gather(*values).sum(1).tolist()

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


class _Moment:
    """A point in a device's work. On a GPU, marking one doesn't wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._event, self._time = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None, 0.0

    def record(self) -> None:
        self._time = time.monotonic()
        if self._event:
            self._event.record()

    def since(self, earlier: "_Moment") -> float:
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000
