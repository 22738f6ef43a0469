"""Runs the target in plain transformers and fp32, with only one layer's weights in memory at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from draftline.target.config import Target
from draftline.target.loading import empty_model, fill, missing_weights
from draftline.target.meta import (
    Unsupported,
    attempt_to,
    decoder_of,
    forgo_fast_kernels,
    run_from_the_head,
)
from draftline.target.output import measure_output
from draftline.target.shared import Tensors


@torch.no_grad()
def reference_states(
    target: Target, input_ids: Sequence[int], device: torch.device, on_layer: Callable[[int], None] = lambda _: None
) -> Tensor:
    """Returns the embedding, each layer's output, and the final norm's output.

    The result is on the CPU, with the shape [tokens, layers + 2, hidden_size].
    """
    decoder, tensors = decoder_of(_empty_model(target)), Tensors(target)
    if absent := missing_weights(decoder, tensors):
        raise Unsupported(f"its checkpoint stores {absent[0]} in another form")
    recorded = ["embed_tokens", *(f"layers.{n}" for n in range(target.layers)), measure_output(target).norm_name]
    parts = {name: decoder.get_submodule(name) for name in recorded}
    for name, child in decoder.named_children():  # Some families have more, such as an embedding for each layer.
        if name not in parts and child is not decoder.layers and child.state_dict():
            fill(child, f"{name}.", tensors, device)
    states: list[Tensor] = []

    def load_weights(name: str, part: nn.Module, *_inputs: Any) -> None:
        on_layer(len(states))
        fill(part, f"{name}.", tensors, device)

    def record_and_unload(part: nn.Module, _inputs: Any, output: Any) -> None:
        states.append((output[0] if isinstance(output, tuple) else output)[0].cpu())
        part.to("meta")

    for name, part in parts.items():
        if part is decoder.embed_tokens:  # A decoder may first move its input to this weight's device.
            load_weights(name, part)
        else:
            part.register_forward_pre_hook(partial(load_weights, name))
        part.register_forward_hook(record_and_unload)
    for buffer in decoder.buffers():
        buffer.data = buffer.to(device)
    decoder(input_ids=torch.tensor([input_ids], device=device), use_cache=False)
    return torch.stack(states, dim=1)


@torch.no_grad()
def reference_logits(target: Target, normed: Tensor, head: Tensor) -> Tensor:
    """Returns the logits that transformers' model makes of the final norm's output, with this weight in its head."""
    return run_from_the_head(_empty_model(target), normed, head)


def _empty_model(target: Target) -> Any:
    if target.quantization and not target.quantization.is_fp8:
        raise Unsupported(f"it is quantised with {target.quantization}, and only FP8 can be read here")
    forgo_fast_kernels()  # A reference must not share a fast kernel with the code that it checks.
    with attempt_to("build it"):
        return empty_model(target, torch.float32, experts_implementation="eager")
