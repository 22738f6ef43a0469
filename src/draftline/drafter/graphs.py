"""Runs a pack's forward and backward passes, and replays them as a CUDA graph when a pack's shape comes again.

A small drafter's kernels finish sooner than the host can launch them. A graph launches all of them at once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.drafter.pack import Pack
from draftline.drafter.step import Step

_MAX_GRAPHS = 32  # Packs of any further shape are run without a graph.


def forward_backward(step: Step, pack: Pack, scale: Tensor) -> Tensor:
    """Accumulates the gradient of `scale` times the loss. Returns the loss and the number of accepted slots."""
    scores = step(pack)
    (scores.loss * scale).backward()
    return torch.stack([scores.loss.detach(), scores.accepted.sum()])


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor

    @classmethod
    def capture(cls, inputs: list[Tensor], run: Callable[[], Tensor], pool: Any) -> "_Graph":
        # The loader's thread goes on using the GPU during the capture.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, capture_error_mode="thread_local"):
            result = run()
        return cls(graph, inputs, result)

    def replay(self, tensors: list[Tensor]) -> Tensor:
        for static, tensor in zip(self.inputs, tensors, strict=True):
            static.copy_(tensor)
        self.graph.replay()
        return self.result


class GraphedStep:
    """Does the same as `forward_backward`. The weights, their gradients and `scale` must stay where they are."""

    def __init__(self) -> None:
        self._seen: set[Any] = set()
        self._graphs: dict[Any, _Graph] = {}
        # Only one graph runs at a time, so all of them share their working memory, and inputs of the same shape.
        self._pool = torch.cuda.graph_pool_handle()
        self._inputs: dict[Any, Tensor] = {}

    def __call__(self, step: Step, pack: Pack, scale: Tensor) -> Tensor:
        """The result is valid only until the next call."""
        tensors = pack.tensors()
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._graphs:
            # A new shape may compile or tune a kernel, which can't be done during a capture.
            if shapes not in self._seen or len(self._graphs) == _MAX_GRAPHS:
                self._seen.add(shapes)
                return forward_backward(step, pack, scale)
            self._graphs[shapes] = self._capture(step, pack, scale)
        return self._graphs[shapes].replay(tensors)

    def _capture(self, step: Step, pack: Pack, scale: Tensor) -> _Graph:
        inputs: list[Tensor] = []

        def static(tensor: Tensor) -> Tensor:
            inputs.append(self._inputs.setdefault((len(inputs), tensor.shape, tensor.dtype), tensor.clone()))
            return inputs[-1]

        return _Graph.capture(inputs, partial(forward_backward, step, pack.map(static), scale), self._pool)
