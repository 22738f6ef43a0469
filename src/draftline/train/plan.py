"""All that a run will do with its data, worked out alike by the launcher and by every worker."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import ByteSize

from draftline.data.corpus import Corpus
from draftline.data.render import Document
from draftline.data.schedule import Schedule
from draftline.drafter.anchors import all_anchors, sample_anchors
from draftline.errors import BadInput
from draftline.handoff.fetcher import Order
from draftline.run.job import Job

_FILE_OVERHEAD = 8192  # a state file's header, and its last, partly filled page


@dataclass(frozen=True)
class Task:
    """A document to draft on. `key` names its states on the volume."""

    key: str
    document: Document
    anchors: np.ndarray


class Plan:
    def __init__(self, job: Job, corpus: Corpus) -> None:
        config, train = job.config, job.config.train
        self.job, self.corpus = job, corpus
        self.split = corpus.split(config.data.validation_share, config.data.validation_tokens, config.run.seed)
        self.schedule = Schedule(
            self.split.training,
            corpus.lengths,
            seed=config.run.seed,
            epochs=train.epochs,
            passes=train.passes,
            batch_tokens=train.batch_tokens,
            window_tokens=train.window_tokens,
            max_steps=train.max_steps,
        )
        self.steps = self.schedule.steps
        self._sizes = corpus.lengths * job.bytes_per_token + _FILE_OVERHEAD

    def check_quota(self) -> None:
        quota = self.job.config.handoff.quota
        training = ByteSize(self.schedule.peak(self._sizes[self.schedule.document]))
        validation = ByteSize(self._sizes[self.split.validation].sum())
        if training + validation > quota:
            raise BadInput(
                f"handoff.quota is {quota.human_readable()}, and this run must hold {training.human_readable()} of "
                f"states for training and {validation.human_readable()} for validation. Raise the quota, or lower "
                "train.window_tokens, train.batch_tokens or data.validation_tokens."
            )

    def training_tasks(self, step: int) -> list[Task]:
        config = self.job.config
        tasks = []
        for visit in self.schedule.visits(step):
            document, seed = self.corpus[visit.document], (config.run.seed, visit.arrival)
            anchors = sample_anchors(document.loss_mask, config.train.anchors_per_token, seed, visit.pass_index)
            tasks.append(Task(str(visit.arrival), document, anchors))
        return tasks

    def validation_tasks(self) -> list[Task]:
        documents = {index: self.corpus[index] for index in self.split.validation}
        return [Task(f"held-out-{i}", document, all_anchors(document.loss_mask)) for i, document in documents.items()]

    def orders(self, done: int) -> Iterator[Order]:
        """What to ask the server for once `done` steps are done. Validation's states stay to the end."""
        for task, index in zip(self.validation_tasks(), self.split.validation, strict=True):
            yield Order(task.key, task.document.input_ids.tolist(), int(self._sizes[index]), self.steps + 1)
        for arrival in self.schedule.arrivals_after(done):
            index, last_step = self.schedule.document[arrival], int(self.schedule.last_step[arrival])
            yield Order(str(arrival), self.corpus[index].input_ids.tolist(), int(self._sizes[index]), last_step)

    def draft_tokens(self) -> np.ndarray | None:
        """The ids of a smaller draft vocabulary, if there is one."""
        count, vocab_size = self.job.config.drafter.vocab_size, self.job.target.vocab_size
        return None if count == vocab_size else self.corpus.commonest_tokens(self.split.training, count, vocab_size)


def share_out(tasks: list[Task], workers: int) -> list[list[Task]]:
    """Largest first, each to the worker with the fewest anchors so far. Some workers may get none."""
    shares: list[list[Task]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for task in sorted(tasks, key=lambda task: -len(task.anchors)):
        lightest = loads.index(min(loads))
        shares[lightest].append(task)
        loads[lightest] += len(task.anchors)
    return shares
