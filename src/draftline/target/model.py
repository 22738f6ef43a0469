"""Runs the whole target in transformers, to compute hidden states and to generate text."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from draftline.errors import BadInput
from draftline.target import files
from draftline.target.config import Target
from draftline.target.decoding import ATTENTION, OnToken, decode
from draftline.target.loading import empty_model, fill, missing_weights
from draftline.target.meta import decoder_of, final_norm_name, forgo_fast_kernels
from draftline.target.serving import Sampling
from draftline.target.shared import Tensors


class TargetModel:
    def __init__(self, target: Target, device: torch.device, dtype: torch.dtype, model: Any = None) -> None:
        """Loads the target. If `model` is given, it is used instead of the checkpoint's weights."""
        self.target, self.device = target, device
        if device.type == "cpu":  # transformers calls flash-linear-attention if it is installed, even on a CPU.
            forgo_fast_kernels()
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(
                target.name, revision=target.revision, trust_remote_code=target.trust_remote_code
            )
            self.model = _load(target, device, dtype) if model is None else model
        except (OSError, ValueError) as error:
            raise BadInput(f"transformers can't load {target.name}: {error}") from error
        self.decoder = decoder_of(self.model)
        configured = self.model.generation_config.eos_token_id
        self.stop_tokens = {*(configured if isinstance(configured, list) else [configured])}
        self.stop_tokens = (self.stop_tokens | {self.tokenizer.eos_token_id}) - {None}

    @torch.inference_mode()
    def states(self, documents: Sequence[Sequence[int]], layers: Sequence[int]) -> list[Tensor]:
        """Returns these layers' outputs for each document, as [tokens, layers, hidden_size], before any final norm."""
        # Padding on the right needs no mask, in attention or in a recurrence, because no token sees later ones.
        input_ids = pad_sequence([torch.tensor(ids) for ids in documents], batch_first=True).to(self.device)
        with self.tapping(input_ids, layers) as states:
            self.decoder(input_ids=input_ids, use_cache=False)
        return [padded[: len(ids)] for padded, ids in zip(states, documents, strict=True)]

    @contextmanager
    def tapping(self, input_ids: Tensor, layers: Sequence[int]) -> Iterator[Tensor]:
        """Yields a [documents, tokens, layers, hidden_size] tensor, which a forward pass inside the block fills."""
        shape = (*input_ids.shape, len(layers), self.target.hidden_size)
        states = torch.empty(shape, device=self.device, dtype=self.model.dtype)

        def keep(column: int, _layer: Any, _inputs: Any, output: Any) -> None:
            states[:, :, column] = output[0] if isinstance(output, tuple) else output

        with ExitStack() as hooks:
            for column, layer in enumerate(layers):
                hooks.enter_context(self.decoder.layers[layer].register_forward_hook(partial(keep, column)))
            yield states

    @torch.inference_mode()
    def next_tokens(self, last_states: Tensor) -> Tensor:
        """Returns the greedy next token at each position, given the last layer's output at that position."""
        norm = self.decoder.get_submodule(final_norm_name(self.decoder))
        return self.model.get_output_embeddings()(norm.forward(last_states)).argmax(-1)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        sampling: Sampling,
        on_token: OnToken = lambda *_: None,
    ) -> list[list[int]]:
        """Returns a continuation of each prompt, which ends with a stop token or at its limit of new tokens."""
        return decode(self.model, prompts, limits, self.stop_tokens, sampling, on_token)


def _load(target: Target, device: torch.device, dtype: torch.dtype) -> Any:
    if target.quantization:
        target.quantization.check_engine(target.name, "transformers")
        return _load_dequantized(target, device, dtype)
    model, report = AutoModelForCausalLM.from_pretrained(
        target.name,
        revision=target.revision,
        dtype=dtype,
        device_map=device,
        attn_implementation=ATTENTION,
        use_safetensors=True,
        trust_remote_code=target.trust_remote_code,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random values.
        raise BadInput(f"The weights of {target.name} lack {len(missing)} tensors, such as {missing[0]}.")
    return model


def _load_dequantized(target: Target, device: torch.device, dtype: torch.dtype) -> Any:
    """Loads an FP8 checkpoint in `dtype`. It then takes as much memory as the 16-bit model does."""
    model, tensors = empty_model(target, dtype, attn_implementation=ATTENTION), Tensors(target)
    if missing := missing_weights(decoder_of(model), tensors):
        raise BadInput(f"The weights of {target.name} lack {len(missing)} tensors, such as {missing[0]}.")
    fill(decoder_of(model), "", tensors, device)
    if target.tied_head:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    else:
        fill(model.get_output_embeddings(), "lm_head.", tensors, device)
    if settings := files.read_json(target.locator, "generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(settings)
    return model.to(device)
