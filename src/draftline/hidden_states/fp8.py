"""Stores hidden states in FP8, for `handoff.fp8`. The same window then takes less memory, and is faster to read.

Each token has one row of bytes, which holds the tapped layers in e4m3. Each of those has its own scale, because a few
tokens and layers have far larger values than the rest. The last layer stays in bf16, because the labels are computed
from it. Packing does not look inside the rows, and they are dequantized on the device.
"""

import torch
from torch import Tensor

_FP8 = torch.float8_e4m3fn


def quantize(states: Tensor) -> Tensor:
    """Converts states of shape [tokens, layers, hidden_size] to rows of shape [tokens, bytes]."""
    taps = states[:, :-1].float()
    scales = taps.abs().amax(-1, keepdim=True).clamp(min=1e-20) / torch.finfo(_FP8).max
    parts = (states[:, -1].bfloat16(), scales, (taps / scales).to(_FP8))
    return torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in parts], dim=1)


def dequantize(rows: Tensor, hidden_size: int) -> Tensor:
    """Reverses `quantize`, and returns the states in bf16."""
    taps = (rows.shape[1] - 2 * hidden_size) // (hidden_size + 4)
    _, scales, data = rows.split([2 * hidden_size, 4 * taps, taps * hidden_size], dim=1)
    states = rows.new_empty(len(rows), taps + 1, hidden_size, dtype=torch.bfloat16)
    states[:, :-1] = data.view(_FP8).unflatten(1, (taps, hidden_size))
    states[:, :-1] *= scales.clone(memory_format=torch.contiguous_format).view(torch.float32)[:, :, None]
    states[:, -1] = last_layer_of(rows, hidden_size)
    return states


def last_layer_of(states: Tensor, hidden_size: int) -> Tensor:
    """Returns the last layer, of shape [tokens, hidden_size]. The states may be quantized."""
    return states[:, : 2 * hidden_size].view(torch.bfloat16) if states.dtype == torch.uint8 else states[:, -1]
