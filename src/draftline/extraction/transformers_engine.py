"""Runs the target in transformers. One thread takes the waiting requests in batches, and others write the files."""

import threading
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from draftline.drafter.excerpt import Excerpt
from draftline.extraction.chunked import ChunkedTarget
from draftline.hidden_states.files import write_states
from draftline.jobs.job import Job
from draftline.target.fusing import fuse_small_kernels
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling

_GENERATION_TOKENS = 32768  # the most tokens in the KV cache at once
_GENERATION_ROWS = 128
# A batch decodes for a long time, and no request can join it later. So the engine waits while requests keep arriving
# within this time.
_GATHER_SECONDS = 0.2
_WRITERS = 4
_GREEDY = Sampling()


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    states_path: Path | None


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # A value of 1 asks for the prompt's hidden states, and a larger value asks for text.
    reply: Future[Completion] = field(default_factory=Future)
    sampling: Sampling = _GREEDY
    excerpt: Excerpt | None = None  # A request that has one is computed alone, in chunks.

    @property
    def generates(self) -> bool:
        return self.max_tokens > 1

    @property
    def kind(self) -> Sampling | None:
        """Only requests of one kind share a batch."""
        return self.sampling if self.generates else None


def take_batch(waiting: deque[Request], max_tokens: int, max_rows: int) -> list[Request]:
    """Removes and returns the oldest request, and the next ones of the same kind that fit with their padding."""
    batch = [waiting.popleft()]
    while waiting and len(batch) < max_rows and waiting[0].kind == batch[0].kind:
        grown = [*batch, waiting[0]]
        padded_length = max(len(request.prompt) for request in grown) + max(request.max_tokens for request in grown) - 1
        if len(grown) * padded_length > max_tokens:
            break
        batch.append(waiting.popleft())
    return batch


def take_alike(waiting: deque[Request], max_tokens: int) -> list[Request]:
    """Removes and returns the oldest request for states, and as many as fit of those nearest to it in length."""
    oldest = waiting[0]
    short = (request for request in waiting if not (request.generates or request.excerpt))
    nearest = sorted(short, key=lambda request: abs(len(request.prompt) - len(oldest.prompt)))
    batch = take_batch(deque(nearest), max_tokens, len(nearest))
    for request in batch:
        waiting.remove(request)
    return batch


class Engine:
    def __init__(self, job: Job, model: TargetModel | None = None) -> None:
        self.job, self._cuda = job, job.run.device == "cuda"
        dtype = getattr(torch, job.server.dtype)
        self.model = model or TargetModel(job.target, torch.device(job.run.device), dtype)
        if self._cuda:
            fuse_small_kernels(self.model.decoder)
            for rows in (2, 1):  # This compiles the kernels before /health reports that the server is ready.
                self.model.states(
                    [[0] * min(job.data.max_tokens, job.server.batch_tokens // 2 + 1)] * rows, job.served_layers
                )
        self.generated_tokens = 0
        self.chunked = ChunkedTarget(job, self.model)
        self._writers = ThreadPoolExecutor(_WRITERS, "writer")
        self._waiting: deque[Request] = deque()
        self._arrival = threading.Condition()
        threading.Thread(target=self._work, name="engine", daemon=True).start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(
        self, prompt: list[int], max_tokens: int, sampling: Sampling = _GREEDY, excerpt: Excerpt | None = None
    ) -> Future[Completion]:
        if len(prompt) > self.job.server.batch_tokens:
            excerpt = excerpt or Excerpt(((0, len(prompt)),))
        request = Request(prompt, max_tokens, sampling=sampling, excerpt=excerpt)
        request.reply.set_running_or_notify_cancel()
        with self._arrival:
            self._waiting.append(request)
            self._arrival.notify()
        return request.reply

    def _work(self) -> None:
        while True:
            batch = self._next_batch()
            try:
                extract = self._extract_in_chunks if batch[0].excerpt else self._extract
                (self._generate if batch[0].generates else extract)(batch)
            except Exception as error:
                for request in batch:
                    if not request.reply.done():
                        request.reply.set_exception(error)

    def _next_batch(self) -> list[Request]:
        with self._arrival:
            self._arrival.wait_for(lambda: self._waiting)
            if self._waiting[0].generates:
                while len(self._waiting) < _GENERATION_ROWS and self._arrival.wait(_GATHER_SECONDS):
                    pass
                return take_batch(self._waiting, _GENERATION_TOKENS, _GENERATION_ROWS)
            if self._waiting[0].excerpt:
                return [self._waiting.popleft()]
            # Batching changes the last bits of the states and gains little on a CPU, where runs repeat exactly.
            return take_alike(self._waiting, self.job.server.batch_tokens if self._cuda else 0)

    def _generate(self, batch: list[Request]) -> None:
        prompts, limits = [r.prompt for r in batch], [r.max_tokens for r in batch]

        def note_token(index: int, finished: list[int] | None) -> None:
            self.generated_tokens += 1
            if finished:
                batch[index].reply.set_result(Completion(finished, None))

        # Generation runs one token at a time, so it is not compiled.
        with torch.compiler.set_stance("force_eager") if self._cuda else nullcontext():
            self.model.generate(prompts, limits, batch[0].sampling, note_token)

    def _extract(self, batch: list[Request]) -> None:
        """Computes the states.

        On a GPU this only queues the work, so the next batch is computed while this one is written.
        """
        states = self.model.states([r.prompt for r in batch], self.job.served_layers)
        tokens = self.model.next_tokens(torch.stack([document[-1, -1] for document in states]))
        tokens, *states = (tensor.to("cpu", non_blocking=True) for tensor in (tokens, *states))
        copied = torch.cuda.Event(blocking=True) if self._cuda else None
        if copied:
            copied.record()
        for request, request_states, token in zip(batch, states, tokens, strict=True):
            self._writers.submit(self._write, request, request_states, token, copied)

    def _extract_in_chunks(self, batch: list[Request]) -> None:
        (request,) = batch
        assert request.excerpt
        states, last = self.chunked.states(np.array(request.prompt), request.excerpt)
        self._writers.submit(
            self._write, request, states, self.model.next_tokens(last.to(self.model.device)).cpu(), None
        )

    def _write(self, request: Request, states: Tensor, token: Tensor, copied: torch.cuda.Event | None) -> None:
        try:
            if copied:
                copied.synchronize()
            path = self.job.handoff.dir / f"cmpl-{uuid.uuid4().hex}.safetensors"
            ids = [request.prompt[at] for at in request.excerpt.positions] if request.excerpt else request.prompt
            write_states(path, ids, states)
            path.with_name(f"{path.name}.lock").touch()  # Clients that were written for vLLM open this file first.
            request.reply.set_result(Completion([int(token)], path))
        except Exception as error:
            request.reply.set_exception(error)
