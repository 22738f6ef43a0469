"""Runs the target in plain transformers and fp32, with only one layer's weights in memory at a time."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from draftline.target.config import Target
from draftline.target.loading import empty_model, fill, missing_weights
from draftline.target.shared import Tensors


class Unsupported(Exception):
    """The target can't be run one layer at a time. The message gives the reason."""


@torch.no_grad()
def reference_states(
    target: Target, input_ids: Sequence[int], device: torch.device, on_layer: Callable[[int], None] = lambda _: None
) -> Tensor:
    """Returns the embedding, each layer's output, and the final norm's output.

    The result is on the CPU, with the shape [tokens, layers + 2, hidden_size].
    """
    decoder, tensors = _meta_decoder(target), Tensors(target)
    parts = {f"layers.{n}": layer for n, layer in enumerate(decoder.layers)}
    parts = {"embed_tokens": decoder.embed_tokens, **parts, "norm": decoder.norm}
    if absent := missing_weights(decoder, tensors):
        raise Unsupported(f"its checkpoint stores {absent[0]} in another form")
    states: list[Tensor] = []

    def load_weights(name: str, part: nn.Module, _inputs: Any) -> None:
        on_layer(len(states))
        fill(part, f"{name}.", tensors, device)

    def record_and_unload(part: nn.Module, _inputs: Any, output: Any) -> None:
        states.append((output[0] if isinstance(output, tuple) else output)[0].cpu())
        part.to("meta")

    for name, part in parts.items():
        part.register_forward_pre_hook(partial(load_weights, name))
        part.register_forward_hook(record_and_unload)
    for buffer in decoder.buffers():
        buffer.data = buffer.to(device)
    decoder(input_ids=torch.tensor([input_ids], device=device), use_cache=False)
    return torch.stack(states, dim=1)


def _meta_decoder(target: Target) -> Any:
    if target.quantization and not target.quantization.is_fp8:
        raise Unsupported(f"it is quantised with {target.quantization}, and only FP8 can be read here")
    # A reference must not share a fast kernel with the code that it checks.
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
    try:
        return empty_model(target, torch.float32, experts_implementation="eager").get_decoder()
    except (OSError, ValueError, ImportError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Unsupported(f"transformers can't build it ({type(error).__name__}: {first_line})") from error
