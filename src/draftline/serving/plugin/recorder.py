"""Watches the engine client's `generate`, through which every API's requests pass with their exact tokens."""

import logging
import random
import time
from array import array
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import wraps
from typing import Any

import numpy as np

from draftline.recorded.rows import About, Response
from draftline.serving.plugin.protocol import SALT_PREFIX

logger = logging.getLogger("vllm.draftline")

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")

Generate = Callable[..., AsyncGenerator[Any, None]]


class Recorder:
    def __init__(
        self, target: Sequence[str], share: float, keep: Callable[[Response], None], count: Callable[[str], None]
    ) -> None:
        """`count` is told why a response is left out. Neither function may block."""
        self._target, self._share, self._keep, self._count = tuple(target), share, keep, count
        self._random = random.Random()  # vLLM seeds the global generator.
        self._has_failed = False

    def around(self, generate: Generate) -> Generate:
        @wraps(generate)
        def recorded(*arguments: Any, **options: Any) -> AsyncGenerator[Any, None]:
            outputs = generate(*arguments, **options)
            try:
                request = dict(zip(("prompt", "sampling_params"), arguments, strict=False)) | options
                if not (reason := self._reason_to_leave_out(request)):
                    return self._watched(outputs, request["sampling_params"])
                self._count(reason)
            except Exception:
                self._on_fault()
            return outputs

        return recorded

    def _reason_to_leave_out(self, request: dict[str, Any]) -> str | None:
        if request.get("lora_request"):
            return "adapter"
        if not _is_only_tokens(request["prompt"]):
            return "multimodal"
        if (_field(request["prompt"], "cache_salt") or "").startswith(SALT_PREFIX):
            return "benchmark"
        return "not_sampled" if self._random.random() >= self._share else None

    async def _watched(self, outputs: AsyncGenerator[Any, None], parameters: Any) -> AsyncGenerator[Any, None]:
        written: defaultdict[int, list[int]] = defaultdict(list)  # A request may ask for several responses.
        is_open = True
        try:
            async with aclosing(outputs):  # Closing vLLM's generator is what aborts its request.
                async for output in outputs:
                    if is_open:
                        is_open = self._note(output, parameters, written)
                    yield output
        finally:
            if is_open:
                self._count("aborted")

    def _note(self, output: Any, parameters: Any, written: defaultdict[int, list[int]]) -> bool:
        """Returns whether more of the request is to be recorded."""
        try:
            is_delta = parameters.output_kind.name == "DELTA"
            for choice in output.outputs:
                if is_delta:
                    written[choice.index] += choice.token_ids
                if choice.finish_reason:
                    tokens = written.pop(choice.index) if is_delta else choice.token_ids
                    self._finish(output.prompt_token_ids, tokens, choice.finish_reason, parameters)
            return not output.finished
        except Exception:
            self._on_fault()
            return False

    def _finish(self, prompt: Sequence[int], response: Sequence[int], reason: str, parameters: Any) -> None:
        if reason not in ("stop", "length"):
            self._count("aborted")
        elif len(response) < 2:  # Nothing in it can be drafted. Beam search and scoring make many such requests.
            self._count("too_short")
        else:
            sampling = {key: getattr(parameters, key) for key in _SAMPLING}
            about = About(time=round(time.time(), 3), target=self._target, sampling=sampling, finish_reason=reason)
            self._keep(Response(np.asarray(array("i", prompt) + array("i", response)), len(prompt), about))

    def _on_fault(self) -> None:
        self._count("fault")
        if not self._has_failed:
            self._has_failed = True
            logger.exception("A response was served but not recorded. Further faults of this kind are only counted.")


def _is_only_tokens(prompt: Any) -> bool:
    """The tokens of a prompt with an image, a sound or embeddings don't say what the target has seen."""
    if isinstance(prompt, AsyncGenerator):  # Its parts are still arriving.
        return False
    fields = ("mm_placeholders", "mm_features", "multi_modal_data", "prompt_embeds", "encoder_prompt")
    return all((value := _field(prompt, name)) is None or len(value) == 0 for name in fields)


def _field(prompt: Any, name: str) -> Any:
    return prompt.get(name) if isinstance(prompt, dict) else getattr(prompt, name, None)
