"""Wraps a Step in DeepSpeed ZeRO-2. Every call that draftline makes to DeepSpeed is in this file."""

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
from draftline.train.optimizers import OPTIMIZERS


def join_workers(device: torch.device, rank: int, workers: int, rendezvous: str, patience_seconds: float) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # We use none of DeepSpeed's own kernels. By default it probes for each, and compiles one of them on a CPU.
    deepspeed.ops.__compatible_ops__ = {}
    timeout = timedelta(seconds=patience_seconds)
    if (address := urlsplit(rendezvous)).scheme == "tcp":  # torchrun or the launcher hosts this store.
        store = distributed.TCPStore(str(address.hostname), int(address.port or 0), timeout=timeout)
        prefixed = distributed.PrefixStore(address.path, store)
        distributed.init_process_group(backend, store=prefixed, rank=rank, world_size=workers, timeout=timeout)
    else:
        distributed.init_process_group(backend, rendezvous, rank=rank, world_size=workers, timeout=timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)


class ZeroEngine:
    """Trains a Step.

    The weights compute in the head's dtype. The master weights and the optimizer's state are in fp32, and are sharded
    over the workers.
    """

    def __init__(self, step: Step, config: TrainConfig) -> None:
        self.step, self.device, self.group = step, step.head.device, ControlGroup()
        self._began, self._computed = (_Timestamp(self.device) for _ in range(2))
        optimizer = OPTIMIZERS[config.optimizer]
        groups = [{"params": params, "lr_factor": factor} for factor, params in step.drafter.parameter_groups().items()]
        self._optimizer, self._state_names = optimizer.build(groups, config), optimizer.state_names
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": config.clip_norm,
            # With this check, an update whose gradient is not finite is skipped. In fp32 that is the default.
            "bf16": {"enabled": step.head.dtype == torch.bfloat16, "check_grad_overflow": True},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_allow_untested_optimizer": True,  # DeepSpeed would refuse any that is not on its own list.
            "zero_optimization": {"stage": 2, "overlap_comm": False},  # Overlapping has produced NaNs.
        }
        self._engine, *_ = deepspeed.initialize(model=step, optimizer=self._optimizer, config=settings)

    def warm_up(self, blank: Pack) -> None:
        """Runs an update that changes no weight, in order to compile the step and allocate the optimizer's state."""
        self.update([blank], slots=1, lr=0.0)
        # DeepSpeed links the optimizer's state to the parameters after the first group's step, and so misses the rest.
        self._engine.optimizer._relink_hp_params_optimizer_state()
        self._set_update_count(0)

    def update(self, packs: Iterable[Pack], slots: int, lr: float) -> tuple[Tensor, Tensor]:
        """Takes one optimizer step. The loss is a mean over the `slots` labelled slots of all workers together.

        Returns this worker's part of that mean, and its count of accepted slots.
        """
        workers = distributed.get_world_size()  # DeepSpeed averages the workers' gradients, but we need their sum.
        loss, accepted = torch.zeros(2, device=self.device)
        self._began.record()
        with self._engine.coalesce_grad_reduction():  # This reduces once, however many packs a worker has.
            for pack in packs:
                scores = self._engine(pack.to(self.device))
                self._engine.backward(scores.loss * (workers / slots), scale_wrt_gas=False)
                loss, accepted = loss + scores.loss.detach() / slots, accepted + scores.accepted.sum()
            self._computed.record()
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self._engine.step()
        return loss, accepted

    @property
    def computing_seconds(self) -> float:
        """The time of the last update's forward and backward passes, without the reduction and the optimizer."""
        return self._computed.since(self._began)

    @property
    def gradient_norm(self) -> float:
        """The last update's gradient norm, before clipping. If it is not finite, every worker skipped that update."""
        return float(self._engine.get_global_grad_norm())

    @property
    def peak_gpu_bytes(self) -> int:
        """The most GPU memory that torch has reserved so far, or 0 on a CPU."""
        return torch.cuda.max_memory_reserved(self.device) if self.device.type == "cuda" else 0

    def gather(self, *values: Tensor | float) -> Tensor:
        """Returns every worker's values on the CPU: [values, workers]. It blocks until every worker has called it."""
        table = torch.zeros(len(values), distributed.get_world_size(), dtype=torch.float64, device=self.device)
        for row, value in zip(table, values, strict=True):
            row[distributed.get_rank()].fill_(value)
        distributed.all_reduce(table)
        return table.cpu()

    def total(self, *values: Tensor | float) -> list[float]:
        return self.gather(*values).sum(1).tolist()

    def gather_state(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each master weight and optimizer state as a whole tensor. Every worker must iterate over them."""
        for name, parameter in self.step.drafter.named_parameters():
            yield f"weight/{name}", partitions.safe_get_full_fp32_param(parameter)
            for state in self._state_names:
                yield f"{state}/{name}", partitions.safe_get_full_optimizer_state(parameter, state)

    def scatter_state(self, read: Callable[[str], Tensor], updates: int) -> None:
        """Loads what `gather_state` yielded, for any number of workers. Call it after `warm_up`."""
        for name, parameter in self.step.drafter.named_parameters():
            weight = read(f"weight/{name}")
            parameter.data.copy_(weight)
            partitions.safe_set_full_fp32_param(parameter, weight)
            for state in self._state_names:
                partitions.safe_set_full_optimizer_state(parameter, read(f"{state}/{name}"), state)
        self._set_update_count(updates)

    def _set_update_count(self, updates: int) -> None:
        for state in self._optimizer.state.values():
            if "step" in state:
                state["step"].fill_(updates)


class _Timestamp:
    """Marks a point in a device's work. On a GPU, recording it does not wait for the work to finish."""

    def __init__(self, device: torch.device) -> None:
        self._event, self._time = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None, 0.0

    def record(self) -> None:
        self._time = time.monotonic()
        if self._event:
            self._event.record()

    def since(self, earlier: "_Timestamp") -> float:
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000
