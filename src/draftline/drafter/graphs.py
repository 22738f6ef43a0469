"""Runs a pack's forward and backward passes, and replays them as a CUDA graph when a pack's shape comes again.

A small drafter's kernels finish sooner than the host can launch them. A graph launches all of them at once.
"""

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
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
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

        pack, graph = pack.map(static), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # A capture can't use cached memory. `torch.cuda.graph` always frees it, and the next steps must map it again.
        if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():
            torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # The loader goes on using the GPU.
            try:
                return _Graph(graph, inputs, forward_backward(step, pack, scale))
            finally:
                graph.capture_end()
