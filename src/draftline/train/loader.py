"""One worker's packs: read, checked, labelled and pinned ahead of time, on a thread of their own."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from draftline.data.corpus import MAIN
from draftline.drafter.anchors import label_mask
from draftline.drafter.pack import Example, Pack, Packer
from draftline.drafter.step import Step
from draftline.errors import RunFailed
from draftline.hidden_states.files import StateShape, quantize_file, read_labels, read_rows, read_states, write_labels
from draftline.hidden_states.fp8 import dequantize, last_layer_of
from draftline.hidden_states.volume import Volume
from draftline.train.plan import DataPlan, Task, share_out

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class Batch:
    step: int
    packs: list[Pack]  # this worker's. The counts below are over all workers.
    slots: int
    anchors: int
    tokens: int
    skipped: int = 0  # documents that the schedule has here, and the server could not give


class BatchLoader:
    def __init__(self, plan: DataPlan, volume: Volume, packer: Packer, rank: int, step: Step | None = None) -> None:
        """With the `step`, packs go to its device ahead of time, and bring their labels."""
        job = plan.job
        self.plan, self.volume, self.packer, self.rank = plan, volume, packer, rank
        self.shape = StateShape.of(job)
        self._step, self._is_quantized = step, job.config.handoff.fp8
        self._device = step.head.device if step else torch.device("cpu")
        # On a GPU, copies and labels run beside the training step, and ahead of it in priority.
        cuda = self._device.type == "cuda"
        self._copying, self._labelling = (torch.cuda.Stream(self._device, -1) if cuda else None for _ in range(2))

    def batches(self, done: int, poll_seconds: float | None = None) -> Iterator[Batch | None]:
        """With `poll_seconds`, yields None whenever that time passes with no batch."""
        steps = range(done + 1, self.plan.steps + 1)
        ready: queue.Queue[Batch | Exception] = queue.Queue(_STEPS_AHEAD)

        def read_ahead() -> None:
            try:
                if self._copying:
                    torch.cuda.set_device(self._device)  # or pinning would start CUDA on the first GPU as well
                for step in steps:
                    ready.put(self._batch(step))
            except Exception as error:
                ready.put(error)

        threading.Thread(target=read_ahead, name="feed", daemon=True).start()
        while done < self.plan.steps:
            try:
                batch = ready.get(timeout=poll_seconds)
            except queue.Empty:
                yield None
                continue
            if isinstance(batch, Exception):
                raise batch
            done = batch.step
            yield batch

    def holds_validation(self, wait_seconds: float) -> bool:
        if not (held := all(self.volume.has_come(task.key) for task in self.plan.validation_tasks())):
            time.sleep(wait_seconds)
        return held

    def validation(self, name: str = MAIN) -> Iterator[Example]:
        """Yields this worker's share of one of the plan's validation sets."""
        if not (tasks := self._given(self.plan.validation_tasks(name))) and name == MAIN:
            raise RunFailed("The server could give none of the held-out documents. See logs/faults.log.")
        is_sampled = bool(self.plan.job.config.data.temperature)
        for task in self._share(tasks):
            example = self._read(task)
            yield replace(example, states=self._dequantized(example.states), is_sampled=is_sampled, group=task.group)

    def upload(self, pack: Pack) -> Pack:
        """Waits for the copy alone, and not for whatever the device is computing."""
        if self._copying is None:
            return pack._replace(states=self._dequantized(pack.states))
        if pack.states.is_cuda:
            return pack
        with torch.cuda.stream(self._copying):
            pack = pack.to(self._device)
            pack = pack._replace(states=self._dequantized(pack.states))
        self._copying.synchronize()
        tree_map_only(Tensor, lambda tensor: tensor.record_stream(torch.cuda.default_stream(self._device)), pack)
        return pack

    def admit(self, path: Path, input_ids: list[int]) -> None:
        """For the fetcher's threads: checks a new file in full, before any worker sees it."""
        read_states(path, np.array(input_ids), self.shape)
        if self._is_quantized:
            self.quantize(path, input_ids)

    def quantize(self, path: Path, input_ids: list[int]) -> None:
        with self._beside_the_step():
            quantize_file(path, input_ids, self.shape, self._device)

    def _batch(self, step: int) -> Batch:
        planned, drafted = self.plan.training_tasks(step), self.packer.spec.speculative_tokens
        tasks = self._given(planned)
        packs = list(self.packer.packs(map(self._read_labelled, self._share(tasks))))
        # A worker with no documents must still join in the reduction of the gradients.
        first, *others = packs or [self.packer.blank(self.shape.dtype)]
        return Batch(
            step=step,
            packs=[self.upload(first), *others],  # each of the others goes up while the one before it is computed
            slots=sum(int(label_mask(t.document.loss_mask, t.anchors, drafted).sum()) for t in tasks),
            anchors=sum(len(task.anchors) for task in tasks),
            tokens=sum(len(task.document.input_ids) for task in tasks),
            skipped=len(planned) - len(tasks),
        )

    def _given(self, tasks: list[Task]) -> list[Task]:
        """Each worker waits for them all, and not just for its share, and so all leave out the same ones."""
        for task in tasks:
            self.volume.wait_for(task.key)
        return [task for task in tasks if not self.volume.is_skipped(task.key)]

    def _share(self, tasks: list[Task]) -> list[Task]:
        return share_out(tasks, self.plan.job.config.train.workers, self.packer.spec)[self.rank]

    def _read(self, task: Task) -> Example:
        path, ids = self.volume.wait_for(task.key), task.document.input_ids
        states = read_rows(path, ids) if self._is_quantized else read_states(path, ids, self.shape, seen_before=True)
        return Example(ids, task.document.loss_mask, states, task.anchors)

    def _read_labelled(self, task: Task) -> Example:
        """Labels depend on their document alone, so it doesn't matter which worker or pass works them out."""
        labels = read_labels(self.volume.labels(task.key))
        example = self._read(task)
        if labels is None and self._step and self.plan.passes > 1:
            labels, rows = np.zeros(len(example.input_ids), np.int32), np.flatnonzero(example.loss_mask[1:])
            last_layer = last_layer_of(example.states, self.shape.hidden_size)[rows]
            with self._beside_the_step():
                labels[rows] = self._step.labels(last_layer.to(self._device)).cpu().numpy()
            write_labels(self.volume.labels(task.key), labels)
        return replace(example, labels=labels)

    def _dequantized(self, states: Tensor) -> Tensor:
        return dequantize(states, self.shape.hidden_size) if states.dtype == torch.uint8 else states

    def _beside_the_step(self) -> AbstractContextManager[None]:
        return torch.cuda.stream(self._labelling) if self._labelling else nullcontext()
