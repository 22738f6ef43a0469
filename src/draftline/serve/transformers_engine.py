"""The target in transformers, on one thread that takes waiting requests in batches."""

import threading
import uuid
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import torch

from draftline.handoff.states import write_states
from draftline.run.job import Job
from draftline.target.model import TargetModel

_GENERATION_TOKENS = 32768  # in the KV cache at once
_GENERATION_ROWS = 128
_GATHER_SECONDS = 0.2  # a batch decodes for long, and can't be joined: wait while requests keep coming


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    states_path: Path | None


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # 1 asks for the prompt's states, and more for text
    reply: Future[Completion] = field(default_factory=Future)

    @property
    def generates(self) -> bool:
        return self.max_tokens > 1


def take_batch(waiting: deque[Request], max_tokens: int, max_rows: int) -> list[Request]:
    """The oldest request, and those after it that are of its kind and fit, padding included."""
    batch = [waiting.popleft()]
    while waiting and len(batch) < max_rows and waiting[0].generates == batch[0].generates:
        grown = [*batch, waiting[0]]
        width = max(len(request.prompt) for request in grown) + max(request.max_tokens for request in grown) - 1
        if len(grown) * width > max_tokens:
            break
        batch.append(waiting.popleft())
    return batch


class Engine:
    def __init__(self, job: Job) -> None:
        config = job.config
        self.job = job
        self.model = TargetModel(job.target, torch.device(config.run.device), getattr(torch, config.server.dtype))
        self._waiting: deque[Request] = deque()
        self._arrival = threading.Condition()
        threading.Thread(target=self._work, name="engine", daemon=True).start()

    def submit(self, prompt: list[int], max_tokens: int) -> Future[Completion]:
        request = Request(prompt, max_tokens)
        request.reply.set_running_or_notify_cancel()
        with self._arrival:
            self._waiting.append(request)
            self._arrival.notify()
        return request.reply

    def _work(self) -> None:
        while True:
            batch = self._next_batch()
            try:
                completions = self._generate(batch) if batch[0].generates else self._extract(batch)
            except Exception as error:
                for request in batch:
                    request.reply.set_exception(error)
            else:
                for request, completion in zip(batch, completions, strict=True):
                    request.reply.set_result(completion)

    def _next_batch(self) -> list[Request]:
        config = self.job.config
        with self._arrival:
            self._arrival.wait_for(lambda: self._waiting)
            if self._waiting[0].generates:
                while len(self._waiting) < _GENERATION_ROWS and self._arrival.wait(_GATHER_SECONDS):
                    pass
                return take_batch(self._waiting, _GENERATION_TOKENS, _GENERATION_ROWS)
            # Batching changes the last bits of the states and gains little on a CPU, where runs repeat exactly.
            rows = 1 if config.run.device == "cpu" else len(self._waiting)
            return take_batch(self._waiting, config.server.batch_tokens, rows)

    def _generate(self, batch: list[Request]) -> list[Completion]:
        texts = self.model.generate([r.prompt for r in batch], [r.max_tokens for r in batch])
        return [Completion(token_ids, None) for token_ids in texts]

    def _extract(self, batch: list[Request]) -> list[Completion]:
        completions = []
        for request, states in zip(
            batch, self.model.states([r.prompt for r in batch], self.job.served_layers), strict=True
        ):
            path = self.job.config.handoff.dir / f"cmpl-{uuid.uuid4().hex}.safetensors"
            write_states(path, request.prompt, states.cpu())
            path.with_name(f"{path.name}.lock").touch()  # clients written for vLLM open it first
            completions.append(Completion([self.model.next_token(states[-1, -1])], path))
        return completions
