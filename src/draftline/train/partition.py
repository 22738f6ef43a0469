"""Lays the weights out in the flat buffer that ZeRO divides among the workers, and updates one worker's part of it.

DeepSpeed launches about a dozen kernels for each parameter in each step, which takes longer than a small drafter's
backward pass. So it is given a few flat chunks instead. Choosing the layout also lets each matrix stay whole on one
worker, so that Muon adds no traffic between the workers.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, distributed
from torch.nn.utils import get_total_norm

_ALIGNMENT = 64  # elements. Fast kernels need every weight's address to be aligned.
_CHUNK_SIZE = 2**26  # DeepSpeed makes a copy of each chunk's gradient in fp32.
_SUMMED_AT_ONCE = 2**22  # On a CPU, the norm of a longer tensor is not accurate.


@dataclass(frozen=True)
class Layout:
    """Worker `r` owns the elements from `r * partition_size` up to the next worker's."""

    shapes: Mapping[str, torch.Size]
    offsets: Mapping[str, int]
    partition_size: int
    workers: int

    @classmethod
    def of(cls, shapes: Mapping[str, torch.Size], workers: int, whole: bool) -> Self:
        """With `whole`, no weight is split between two workers, and the smaller partitions are padded."""
        sizes = {name: _aligned(shape.numel()) for name, shape in shapes.items()}
        filled, places = [0] * (workers if whole else 1), {}
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            emptiest = filled.index(min(filled))
            places[name] = emptiest, filled[emptiest]
            filled[emptiest] += sizes[name]
        size = max(filled) if whole else _aligned(-(-filled[0] // workers))
        return cls(shapes, {name: rank * size + offset for name, (rank, offset) in places.items()}, size, workers)

    @property
    def size(self) -> int:
        return self.partition_size * self.workers

    def chunks(self, flat: Tensor) -> list[Tensor]:
        """Splits the buffer into chunks that each belong to one worker."""
        return [chunk for part in flat.split(self.partition_size) for chunk in part.split(_CHUNK_SIZE)]

    def view(self, flat: Tensor, name: str) -> Tensor:
        return flat.narrow(0, self.offsets[name], self.shapes[name].numel()).view(self.shapes[name])

    def pieces(self, rank: int) -> Iterator[tuple[str, slice, slice]]:
        """Yields each weight of which the worker owns a piece, with its place in the partition and in the weight."""
        for name, shape in self.shapes.items():
            offset = self.offsets[name] - rank * self.partition_size
            start, stop = max(0, offset), min(self.partition_size, offset + shape.numel())
            if start < stop:
                yield name, slice(start, stop), slice(start - offset, stop - offset)


class PartitionOptimizer(torch.optim.Optimizer):
    """Takes the flat fp32 partition that ZeRO gives it, and has an ordinary optimizer update the weights within it.

    It first clips the whole gradient's norm. If that is not finite, every worker skips the update.
    """

    def __init__(
        self,
        chunks: list[Tensor],
        layout: Layout,
        rank: int,
        build: Callable[[dict[str, Tensor]], torch.optim.Optimizer],
        clip_norm: float,
    ) -> None:
        super().__init__(chunks, {"lr": 0.0})
        self._layout, self._build, self._places = layout, build, list(layout.pieces(rank))
        self._clip_norm, self.gradient_norm = clip_norm, torch.zeros(())

    def attach(self) -> None:
        """Builds the real optimizer. Call it once DeepSpeed has replaced the chunks with this worker's partition."""
        (self._partition,) = self.param_groups[0]["params"]
        self.pieces: dict[str, Tensor] = {}  # A whole weight has its own shape, and a part of one is flat.
        for name, place, _ in self._places:
            piece, shape = self._partition.detach()[place], self._layout.shapes[name]
            self.pieces[name] = piece.view(shape) if len(piece) == shape.numel() else piece
        self.inner = self._build(self.pieces)

    def step(self, closure: Any = None) -> Any:
        gradient = self._partition.grad
        distributed.all_reduce(squares := get_total_norm(gradient.split(_SUMMED_AT_ONCE)).square())
        self.gradient_norm = norm = squares.sqrt()
        excess, is_bad = (norm / self._clip_norm).clamp(min=1), ~norm.isfinite()
        if getattr(self.inner, "_step_supports_amp_scaling", False):  # torch's protocol, which never waits for the GPU
            vars(self.inner).update(grad_scale=excess, found_inf=is_bad.float())
        elif is_bad:
            return
        else:
            gradient /= excess
        for (_, place, _), piece in zip(self._places, self.pieces.values(), strict=True):
            piece.grad = gradient[place].view_as(piece)
        self.inner.step()
        self.inner.zero_grad()

    def stored(self) -> dict[str, tuple[Tensor, slice]]:
        """Returns this worker's pieces of a checkpoint's tensors by key, with their places in the flat tensors."""
        return {
            f"{kind}/{name}": (tensor, within)
            for (name, _, within), piece in zip(self._places, self.pieces.values(), strict=True)
            for kind, tensor in {"weight": piece, **self.inner.state[piece]}.items()
            if kind != "step"
        }

    def set_update_count(self, updates: int) -> None:
        for state in self.inner.state.values():
            if "step" in state:
                state["step"].fill_(updates)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
