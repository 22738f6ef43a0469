"""Rotary position embeddings, plain or scaled, as vLLM computes them for a drafter."""

from functools import cache

import torch
from torch import Tensor

from draftline.drafter.shape import Shape


def rotation(positions: Tensor, shape: Shape) -> Tensor:
    """Returns the cosines, followed by the sines: [positions, 1, head_dim].

    They are not kept in a buffer, because DeepSpeed would round a buffer to bf16 along with the weights.
    """
    if shape.rope_scaling:
        frequencies, magnitude = _scaled_frequencies(shape, positions.device)
        return magnitude * _cosines_and_sines(positions[:, None, None] * frequencies)
    exponents = torch.arange(0, shape.head_dim, 2, device=positions.device) / shape.head_dim
    return _cosines_and_sines(positions[:, None, None] / shape.rope_theta**exponents)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.chunk(2, dim=-1), rotation.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def _cosines_and_sines(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


@cache  # A copy to the GPU can't be captured in a CUDA graph, and the first pack never is.
def _scaled_frequencies(shape: Shape, device: torch.device) -> tuple[Tensor, float]:
    from transformers import Qwen3Config
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = shape.rope_scaling
    positions = round(scaling["factor"] * scaling.get("original_max_position_embeddings", 1))
    config = Qwen3Config(
        head_dim=shape.head_dim, rope_parameters=shape.rope_parameters, max_position_embeddings=positions
    )
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)
    return frequencies.to(device), magnitude
