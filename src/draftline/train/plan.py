"""Plans everything that a run does with its data. The launcher and every worker compute the same plan."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ByteSize

from draftline.data.corpus import MAIN, Corpus, choose_probe
from draftline.data.render import Document
from draftline.data.schedule import Schedule
from draftline.data.split import split_corpus
from draftline.drafter.anchors import all_anchors, sample_anchors
from draftline.drafter.estimate import FEWEST_CONVERSATIONS
from draftline.drafter.excerpt import Origin
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.hidden_states.volume import StateRequest
from draftline.jobs.job import Job

_FILE_OVERHEAD = 8192 + 256  # the headers of a document's states and labels, and their last, partly filled pages
_LABEL_BYTES = 4
_VOCABULARY_SAMPLE = 2000  # documents


@dataclass(frozen=True)
class Task:
    """Holds a document to draft on, or its excerpt if it is long. `key` names its hidden states on the volume."""

    key: str
    document: Document
    anchors: np.ndarray
    group: int = 0  # the hash of its conversation, for validation
    is_last_visit: bool = False
    origin: Origin | None = None


class DataPlan:
    def __init__(self, job: Job, corpus: Corpus, known_to_start: ArrayLike = ()) -> None:
        """`known_to_start` changes only the verdict's sets, so only the launcher gives it."""
        train = job.train
        self.job, self.known_to_start = job, np.asarray(known_to_start, np.uint64)
        fewest = FEWEST_CONVERSATIONS if "data.comparison_tokens" in job.chosen else 1
        self.split = split_corpus(corpus, job.data, job.run.seed, self.known_to_start, fewest)
        self.corpus = corpus.for_split(self.split)
        self.validation_sets = {MAIN: self.split.validation} | self.split.other_validation
        self.validated = np.concatenate(list(self.validation_sets.values()))
        self.excerpts = corpus.excerpts(job.spec.window, job.data.short_tokens)
        lengths = self.excerpts.lengths[self.split.training]
        short_of_min_steps = (train.min_steps - 1) * max(train.batch_tokens, int(lengths.max()))
        self.passes = max(train.passes, short_of_min_steps // (train.epochs * int(lengths.sum())) + 1)
        documents, conversations = self.excerpts.in_order(self.split.training, corpus.groups)
        self.schedule = Schedule(
            documents,
            self.excerpts.lengths,
            seed=job.run.seed,
            epochs=train.epochs,
            passes=self.passes,
            batch_tokens=train.batch_tokens,
            window_tokens=train.window_tokens,
            max_steps=train.max_steps,
            together=conversations,
        )
        self.steps = self.schedule.steps
        kept, whole = self.excerpts.lengths, corpus.lengths
        self._sizes = kept * (job.held_bytes_per_token + _LABEL_BYTES) + _FILE_OVERHEAD
        to_quantize = (kept * job.bytes_per_token + _FILE_OVERHEAD) * job.handoff.fp8
        to_cut = (whole * job.bytes_per_token + _FILE_OVERHEAD) * ((kept < whole) & (not job.gives_excerpts))
        self._in_transit = to_quantize + to_cut

    @property
    def has_compare_stage(self) -> bool:
        """A run from scratch takes its verdict from validation, unless only this stage can give a set an outcome."""
        judged = {
            name
            for name, indices in self.split.comparison.items()
            if self.corpus.conversations(indices) >= FEWEST_CONVERSATIONS
        }
        if self.corpus.conversations(self.split.validation) >= FEWEST_CONVERSATIONS:
            judged.discard(MAIN)
        return bool(self.job.drafter.init or judged)

    @property
    def probe(self) -> list[int]:
        """The token ids on which the parity check tests each server."""
        return choose_probe(self.corpus, self.split.validation)

    @property
    def validation_checksum(self) -> int:
        """Runs that validate on the same documents have the same value, whatever else their data holds."""
        documents = (self.corpus[index] for index in self.split.validation)
        return zlib.crc32(b"".join(sorted(d.input_ids.tobytes() + d.loss_mask.tobytes() for d in documents)))

    @property
    def prefetch_quota(self) -> int:
        """The quota for prefetching. It leaves room for each server's probe, as far as the run can spare it."""
        quota, probe = self.job.handoff.quota, len(self.probe) * self.job.bytes_per_token + _FILE_OVERHEAD
        return max(sum(self.bytes_needed()), quota - len(self.job.server_urls) * probe)

    @property
    def window_bytes(self) -> int:
        """The most bytes of states that training holds at once."""
        return self.bytes_needed()[0]

    def check_quota(self) -> None:
        quota, (training, validation) = self.job.handoff.quota, self.bytes_needed()
        if training + validation > quota:
            raise BadInput(
                f"handoff.quota is {quota.human_readable()}, and this run must hold {training.human_readable()} of "
                f"states for training and {validation.human_readable()} for validation. Raise the quota, or lower "
                "train.window_tokens, train.batch_tokens or data.validation_tokens."
            )

    def training_tasks(self, step: int) -> list[Task]:
        job = self.job
        tasks = []
        for visit in self.schedule.visits(step):
            document, origin = self.excerpts.cut(visit.document, self.corpus[visit.document])
            seed = (job.run.seed, visit.arrival)
            anchors = sample_anchors(document.loss_mask, job.train.anchors_per_token, seed, visit.pass_index)
            is_last = visit.pass_index == self.passes - 1
            tasks.append(Task(str(visit.arrival), document, anchors, is_last_visit=is_last, origin=origin))
        return tasks

    def validation_tasks(self, name: str | None = None) -> list[Task]:
        """Returns the tasks of the named validation set, or of all the sets if no name is given."""
        tasks = []
        for index in self.validation_sets[name] if name else self.validated:
            (document, origin), group = self.excerpts.cut(index, self.corpus[index]), int(self.corpus.groups[index])
            tasks.append(Task(f"held-out-{index}", document, all_anchors(document.loss_mask), group, origin=origin))
        return tasks

    def state_requests(self, done: int) -> Iterator[StateRequest]:
        """Yields the requests for the states that are needed after step `done`.

        The states for validation are kept until the run ends.
        """
        for task, index in zip(self.validation_tasks(), self.validated, strict=True):
            yield self._request(task.key, index, self.steps + 1)
        for arrival in self.schedule.arrivals_after(done):
            yield self._request(str(arrival), self.schedule.document[arrival], int(self.schedule.last_step[arrival]))

    def bytes_needed(self) -> tuple[ByteSize, ByteSize]:
        """Returns the most bytes that training holds at once, and the bytes that validation holds for the whole run."""
        training = self.schedule.peak(self._sizes[self.schedule.document]) + self._in_transit.max()
        return ByteSize(training), ByteSize(self._sizes[self.validated].sum())

    def _request(self, key: str, index: int, last_step: int) -> StateRequest:
        input_ids = self.corpus[index].input_ids.tolist()
        request = StateRequest(key, input_ids, int(self._sizes[index]), last_step, int(self._in_transit[index]))
        if not (excerpt := self.excerpts.to_request(index)):
            return request
        if not self.job.gives_excerpts:
            return replace(request, excerpt=excerpt, new_tokens=len(input_ids))
        conversation, new_tokens = int(self.corpus.groups[index]), int(self.excerpts.new_tokens[index])
        return replace(request, excerpt=excerpt, conversation=conversation, new_tokens=new_tokens)

    def share_outside(self, draft_tokens: np.ndarray) -> float:
        """Returns the share of the new responses' tokens that a draft vocabulary lacks. Replay would hide it."""
        sample = np.random.default_rng(0).permutation(self.corpus.parts[MAIN])[:_VOCABULARY_SAMPLE]
        counts = self.corpus.supervised_counts(sample, self.job.target.vocab_size)
        return float(1 - counts[draft_tokens].sum() / counts.sum())

    def draft_tokens(self) -> np.ndarray | None:
        """Returns the ids of the draft vocabulary, or None if the drafter uses the target's whole vocabulary."""
        count, vocab_size = self.job.drafter.vocab_size, self.job.target.vocab_size
        return None if count == vocab_size else self.corpus.most_common_tokens(self.split.training, count, vocab_size)


def share_out(tasks: list[Task], workers: int, spec: DrafterSpec | None = None) -> list[list[Task]]:
    """Divides the tasks among the workers.

    The largest task goes first, and each goes to the worker with the least work so far. Some workers may get none.
    """

    def work(task: Task) -> float:
        return spec.flops(len(task.anchors), len(task.document.input_ids)) if spec else len(task.anchors)

    shares: list[list[Task]] = [[] for _ in range(workers)]
    loads = [0.0] * workers
    for task in sorted(tasks, key=work, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(task)
        loads[lightest] += work(task)
    return shares
