"""Wraps a Step in DeepSpeed ZeRO-2. Every call that draftline makes to DeepSpeed is in this file."""

import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial
from itertools import product
from typing import Any
from urllib.parse import urlsplit

import deepspeed
import torch
from torch import Tensor, distributed, nn

from draftline.drafter.graphs import GraphedStep, forward_backward
from draftline.drafter.model import Drafter
from draftline.drafter.pack import Pack
from draftline.drafter.step import Step
from draftline.errors import RunFailed
from draftline.optimizers import Hyperparameters
from draftline.runs.settings import TrainSettings
from draftline.train.distributed import ControlGroup
from draftline.train.partition import Layout, PartitionOptimizer


def join_workers(device: torch.device, rank: int, workers: int, rendezvous: str, patience_seconds: float) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # We use none of DeepSpeed's own kernels. By default it probes for each, and compiles one of them on a CPU.
    deepspeed.ops.__compatible_ops__ = {}
    # DeepSpeed warns of any optimizer that is not on its own list. Our tests hold ours to a plain training loop.
    deepspeed.utils.logger.addFilter(lambda record: "untested optimizer" not in record.getMessage())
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

    def __init__(self, step: Step, train: TrainSettings) -> None:
        self.step, self.device, self.group = step, step.head.device, ControlGroup()
        self._began, self._computed, self._updated = (_Timestamp(self.device) for _ in range(3))
        self._forward_backward = GraphedStep() if train.cuda_graphs else forward_backward
        self._loss_scale = torch.ones((), device=self.device)
        self._weights = dict(step.drafter.named_parameters())
        shapes = {name: weight.shape for name, weight in self._weights.items()}
        self._layout = layout = Layout.of(shapes, self.group.size, train.optimizer_spec.needs_whole_weights)

        flat = step.head.new_zeros(layout.size)
        for name, weight in self._weights.items():
            weight.data = layout.view(flat, name).copy_(weight.data)
        self._chunks = nn.ParameterList(layout.chunks(flat))
        build = partial(_build_optimizer, step.drafter, train)
        self._optimizer = PartitionOptimizer(list(self._chunks), layout, self.group.rank, build, train.clip_norm)
        self._engine, *_ = deepspeed.initialize(
            model=self._chunks, optimizer=self._optimizer, config=_settings(flat.dtype)
        )
        self._optimizer.attach()

        # DeepSpeed has moved the chunks into its own buffer, and the weights must follow them there.
        flat = self._chunks[0].data.as_strided([layout.size], [1])
        if [chunk.data_ptr() for chunk in self._chunks] != [chunk.data_ptr() for chunk in layout.chunks(flat)]:
            raise RunFailed(
                f"DeepSpeed {deepspeed.__version__} reorders the weights. Install the version in constraints.txt."
            )
        for name, weight in self._weights.items():
            weight.data = layout.view(flat, name)
        self._gradients = torch.zeros_like(flat)
        for name, weight in self._weights.items():
            weight.grad = layout.view(self._gradients, name)

    def warm_up(self, blank: Pack) -> None:
        """Runs an update that changes no weight, in order to compile the step and allocate the optimizer's state."""
        self.update([blank], slots=1, lr=0.0)
        self._optimizer.set_update_count(0)

    def update(self, packs: Iterable[Pack], slots: int, lr: float) -> tuple[Tensor, Tensor]:
        """Takes one optimizer step. The loss is a mean over the `slots` labelled slots of all workers together.

        Returns this worker's part of that mean, and its count of accepted slots.
        """
        sums = torch.zeros(2, device=self.device)
        self._began.record()
        self._gradients.zero_()
        self._loss_scale.fill_(self.group.size / slots)  # DeepSpeed averages the workers' gradients; we need their sum.
        for pack in packs:
            sums += self._forward_backward(self.step, pack.to(self.device), self._loss_scale)
        self._computed.record()
        with self._engine.coalesce_grad_reduction():  # It reduces the gradients when the block ends.
            for chunk, gradient in zip(self._chunks, self._layout.chunks(self._gradients), strict=True):
                chunk.grad = gradient
        for group in self._optimizer.inner.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self._engine.step()
        self._updated.record()
        return sums[0] / slots, sums[1]

    def close(self) -> None:
        """Removes DeepSpeed's hooks, which would keep the optimizer's state alive for as long as the process."""
        self._engine.destroy()

    @property
    def computing_seconds(self) -> float:
        """The time of the last update's forward and backward passes, without the reduction and the optimizer."""
        return self._computed.since(self._began)

    @property
    def updating_seconds(self) -> float:
        """The rest of the last update: reducing the gradients, the optimizer, and gathering the weights."""
        return self._updated.since(self._computed)

    @property
    def gradient_norm(self) -> float:
        """The last update's gradient norm, before clipping. If it is not finite, every worker skipped that update."""
        return self._optimizer.gradient_norm.item()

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
        own = self._optimizer.stored()
        for key in sorted({key for keys in self.group.collect(list(own)) for key in keys}):
            whole = torch.zeros(self._layout.shapes[key.partition("/")[2]], device=self.device)
            if key in own:
                piece, place = own[key]
                whole.view(-1)[place] = piece.flatten()
            distributed.all_reduce(whole)
            yield key, whole

    def scatter_state(self, read: Callable[[str], Tensor], updates: int) -> None:
        """Loads what `gather_state` yielded, for any number of workers. Call it after `warm_up`."""
        for name, weight in self._weights.items():
            weight.data.copy_(read(f"weight/{name}"))
        for key, (piece, place) in self._optimizer.stored().items():
            piece.copy_(read(key).flatten()[place].view_as(piece))
        self._optimizer.set_update_count(updates)


def _settings(dtype: torch.dtype) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,  # PartitionOptimizer clips and skips, without making the host wait for the GPU.
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": False},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,  # DeepSpeed would refuse any that is not on its own list.
        "zero_optimization": {
            "stage": 2,
            "compute_grad_norm": False,
            "overlap_comm": False,  # Overlapping has produced NaNs.
            # Each chunk is reduced to its owner alone. The default is an all-reduce, which moves twice the bytes.
            "use_multi_rank_bucket_allreduce": False,
            "reduce_bucket_size": 1,  # A chunk that is larger than the bucket is reduced in place, with no copy.
        },
    }


def _build_optimizer(drafter: Drafter, train: TrainSettings, pieces: dict[str, Tensor]) -> torch.optim.Optimizer:
    matrices, added = drafter.hidden_matrices(), drafter.added_weights()
    kinds = {name: (name in matrices, name in added, name == "fc.weight") for name in pieces}
    groups = [
        {
            "params": [piece for name, piece in pieces.items() if kinds[name] == (is_matrix, is_added, reads_taps)],
            "is_matrix": is_matrix,
            "reads_taps": reads_taps,
            "lr_factor": train.upgrade_lr / train.lr if is_added and train.upgrade_lr else 1.0,
        }
        for is_matrix, is_added, reads_taps in product((False, True), repeat=3)
    ]
    return train.optimizer_spec.build(groups, Hyperparameters(train.lr, train.weight_decay, train.muon))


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
