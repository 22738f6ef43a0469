"""Loads one worker's packs. A background thread reads, checks, labels and pins them ahead of time."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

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
_PACKS_AHEAD = 2  # of each such step. A step of any size then needs the same pinned memory.


@dataclass(frozen=True)
class Batch:
    step: int
    packs: Iterable[Pack]  # These are this worker's packs, for one iteration. The counts below are over all workers.
    slots: int
    anchors: int
    tokens: int
    skipped: int = 0  # the documents of this step whose states the server could not compute


class BatchLoader:
    def __init__(self, plan: DataPlan, volume: Volume, packer: Packer, rank: int, step: Step) -> None:
        """The packs are copied to the device of `step` ahead of time, and include their labels."""
        job = plan.job
        self.plan, self.volume, self.packer, self.rank = plan, volume, packer, rank
        self.shape = StateShape.of(job)
        self._step, self._device, self._is_quantized = step, step.head.device, job.handoff.fp8
        # On a GPU, copying and labelling run on their own streams, at a higher priority than the training step.
        cuda = self._device.type == "cuda"
        self._copy_stream, self._side_stream = (torch.cuda.Stream(self._device, -1) if cuda else None for _ in range(2))
        self._cache: dict[str, Example] | None = None

    def cache_on_gpu_if_it_fits(self) -> None:
        """Keeps the window's states on the GPU between passes, if they take under half of its free memory.

        With several workers this is not done, because a document goes to a different worker in each pass.
        """
        job = self.plan.job
        if self._copy_stream and job.handoff.gpu_cache and job.train.workers == 1 and self.plan.passes > 1:
            self._cache = {} if self.plan.window_bytes < torch.cuda.mem_get_info(self._device)[0] / 2 else None

    def batches(self, done: int, poll_seconds: float) -> Iterator[Batch | None]:
        """Yields the batches after step `done`, and None whenever `poll_seconds` pass with no batch."""
        steps = range(done + 1, self.plan.steps + 1)
        ready: queue.Queue[Batch | Exception] = queue.Queue(_STEPS_AHEAD)

        def read_ahead() -> None:
            try:
                self._enter_thread()
                for step in steps:
                    ready.put(self._batch(step))
            except Exception as error:
                ready.put(error)

        threading.Thread(target=read_ahead, name="batch-loader", daemon=True).start()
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
        if not (all_arrived := all(self.volume.has_arrived(task.key) for task in self.plan.validation_tasks())):
            time.sleep(wait_seconds)
        return all_arrived

    def validation(self, name: str = MAIN) -> Iterator[Example]:
        """Yields this worker's share of one of the plan's validation sets."""
        if not (tasks := self._available(self.plan.validation_tasks(name))) and name == MAIN:
            raise RunFailed("The server returned states for none of the held-out documents. See logs/faults.log.")
        for task in self._share(tasks):
            example = self._read(task)
            yield replace(example, states=self._dequantized(example.states), group=task.group)

    def upload(self, pack: Pack) -> Pack:
        """Copies a pack to the device. It waits only for the copy, and not for what the device is computing."""
        if self._copy_stream is None:
            return pack._replace(states=self._dequantized(pack.states))
        if pack.tokens.is_cuda:
            return pack
        with torch.cuda.stream(self._copy_stream):
            pack = pack.to(self._device)
            pack = pack._replace(states=self._dequantized(pack.states))
        self._copy_stream.synchronize()
        computing_stream = torch.cuda.default_stream(self._device)
        for tensor in pack.tensors():
            tensor.record_stream(computing_stream)
        return pack

    def quantize(self, path: Path, input_ids: list[int]) -> None:
        """Rewrites a checked file in FP8. The prefetcher's threads call this."""
        with self._on_side_stream():
            quantize_file(path, input_ids, self.shape, self._device)

    def _batch(self, step: int) -> Batch:
        planned, drafted = self.plan.training_tasks(step), self.packer.spec.speculative_tokens
        tasks = self._available(planned)
        if self._cache is None:  # Every file is mapped and checked now, so that none can fail in mid-update.
            rest = self.packer.packs([self._read_labelled(task) for task in self._share(tasks)])
            packs = list(islice(rest, _PACKS_AHEAD))
        else:
            with torch.cuda.stream(self._copy_stream):
                rest = self.packer.packs(self._read_cached(self._cache, self._share(tasks)))
                packs = list(rest)
        # A worker with no documents must still join in the reduction of the gradients.
        first, *others = packs or [self.packer.blank(self.shape.dtype)]
        ready = [self.upload(first), *others]  # Each later pack is uploaded while the one before it runs.
        return Batch(
            step=step,
            packs=self._with_the_rest(ready, rest) if len(packs) == _PACKS_AHEAD else ready,
            slots=sum(int(label_mask(t.document.loss_mask, t.anchors, drafted).sum()) for t in tasks),
            anchors=sum(len(task.anchors) for task in tasks),
            tokens=sum(len(task.document.input_ids) for task in tasks),
            skipped=len(planned) - len(tasks),
        )

    def _with_the_rest(self, ready: list[Pack], rest: Iterator[Pack]) -> Iterator[Pack]:
        """Yields the packs that are ready, and then the rest. Each of those is built while an earlier one runs."""
        with ThreadPoolExecutor(1, "packer", self._enter_thread) as thread:
            upcoming = thread.submit(next, rest, None)
            while ready:
                yield ready.pop(0)
            while pack := upcoming.result():
                upcoming = thread.submit(next, rest, None)
                yield pack

    def _enter_thread(self) -> None:
        if self._copy_stream:
            torch.cuda.set_device(self._device)  # Otherwise pinning would start CUDA on the first GPU too.

    def _available(self, tasks: list[Task]) -> list[Task]:
        """Waits for the tasks' states, and returns the tasks that were not skipped.

        Each worker waits for all the tasks and not only for its share, so that all workers leave out the same ones.
        """

        def arrives(key: str) -> bool:
            self.volume.wait_for(key)
            return not self.volume.is_skipped(key)

        return [task for task in tasks if task.key in (self._cache or ()) or arrives(task.key)]

    def _share(self, tasks: list[Task]) -> list[Task]:
        return share_out(tasks, self.plan.job.train.workers, self.packer.spec)[self.rank]

    def _read(self, task: Task) -> Example:
        path, ids = self.volume.wait_for(task.key), task.document.input_ids
        states = read_rows(path, ids) if self._is_quantized else read_states(path, ids, self.shape, seen_before=True)
        return Example(ids, task.document.loss_mask, states, task.anchors, origin=task.origin)

    def _read_cached(self, cache: dict[str, Example], tasks: list[Task]) -> list[Example]:
        """Labels a step's new documents together, because each wait for the GPU is long while it trains."""
        if new := {task.key: self._on_device(self._read(task)) for task in tasks if task.key not in cache}:
            for (key, example), labels in zip(new.items(), self._labels(*new.values()), strict=True):
                cache[key] = replace(example, labels=labels)
        examples = [replace(cache[task.key], anchors=task.anchors) for task in tasks]
        for key in [task.key for task in tasks if task.is_last_visit]:
            del cache[key]
        return examples

    def _on_device(self, example: Example) -> Example:
        return replace(example, states=example.states.to(self._device))

    def _read_labelled(self, task: Task) -> Example:
        """Reads an example with its labels, which are cached if there are several passes.

        Labels depend only on their document, so it doesn't matter which worker or pass computes them.
        """
        labels = read_labels(self.volume.labels(task.key))
        example = self._read(task)
        if labels is None and self.plan.passes > 1:
            with self._on_side_stream():
                (labels,) = self._labels(example)
            write_labels(self.volume.labels(task.key), labels)
        return replace(example, labels=labels)

    def _labels(self, *examples: Example) -> list[np.ndarray]:
        predicts = np.concatenate([np.append(example.loss_mask[1:], False) for example in examples])
        labels, rows = np.zeros(len(predicts), np.int32), np.flatnonzero(predicts)
        last_layer = torch.cat([last_layer_of(example.states, self.shape.hidden_size) for example in examples])[rows]
        parts = last_layer.to(self._device).split(self.packer.max_tokens)
        labels[rows] = torch.cat(list(map(self._step.labels, parts))).cpu().numpy()
        return np.split(labels, np.cumsum([len(example.input_ids) for example in examples[:-1]], dtype=int))

    def _dequantized(self, states: Tensor) -> Tensor:
        return dequantize(states, self.shape.hidden_size) if states.dtype == torch.uint8 else states

    def _on_side_stream(self) -> AbstractContextManager[None]:
        return torch.cuda.stream(self._side_stream) if self._side_stream else nullcontext()
