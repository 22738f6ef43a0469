"""One worker's packs, read, checked and pinned ahead of time on a thread of their own."""

import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from draftline.drafter.anchors import labelled_slots
from draftline.drafter.pack import Example, Pack, Packer
from draftline.handoff.states import StateShape, read_states
from draftline.handoff.volume import Volume
from draftline.train.plan import Plan, Task, share_out

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class Batch:
    step: int
    packs: list[Pack]  # this worker's. The counts below are over all workers.
    slots: int
    anchors: int
    tokens: int


class Feed:
    def __init__(self, plan: Plan, volume: Volume, packer: Packer, rank: int) -> None:
        job = plan.job
        self.plan, self.volume, self.packer, self.rank = plan, volume, packer, rank
        self.shape = StateShape(len(job.served_layers), job.target.width, getattr(torch, job.config.server.dtype))

    def batches(self, done: int) -> Iterator[Batch]:
        steps = range(done + 1, self.plan.steps + 1)
        ready: queue.Queue[Batch | Exception] = queue.Queue(_STEPS_AHEAD)

        def read_ahead() -> None:
            try:
                if self.packer.pinned:
                    torch.cuda.set_device(self.rank)  # or pinning would start CUDA on the first GPU as well
                for step in steps:
                    ready.put(self._batch(step))
            except Exception as error:
                ready.put(error)

        threading.Thread(target=read_ahead, name="feed", daemon=True).start()
        for _ in steps:
            batch = ready.get()
            if isinstance(batch, Exception):
                raise batch
            yield batch

    def validation(self) -> Iterator[Example]:
        return self._read_share(self.plan.validation_tasks())

    def _batch(self, step: int) -> Batch:
        tasks, block_size = self.plan.training_tasks(step), self.packer.spec.block_size
        return Batch(
            step=step,
            # A worker with no documents must still join in the reduction of the gradients.
            packs=list(self.packer.packs(self._read_share(tasks))) or [self.packer.blank(self.shape.dtype)],
            slots=sum(int(labelled_slots(t.document.loss_mask, t.anchors, block_size).sum()) for t in tasks),
            anchors=sum(len(task.anchors) for task in tasks),
            tokens=sum(len(task.document.input_ids) for task in tasks),
        )

    def _read_share(self, tasks: list[Task]) -> Iterator[Example]:
        for task in share_out(tasks, self.plan.job.config.train.workers)[self.rank]:
            document = task.document
            states = read_states(self.volume.wait_for(task.key), document.input_ids, self.shape)
            yield Example(document.input_ids, document.loss_mask, states, task.anchors)
