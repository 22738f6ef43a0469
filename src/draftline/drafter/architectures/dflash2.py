"""DFlash 2 adds two things to DFlash, so that a block's tokens fit together.

Short convolutions mix each slot with the slots before it. A selector then walks through the block, and chooses among
each slot's likeliest tokens in view of the token that it chose just before.
"""

from pydantic import PositiveInt

from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.shape import Shape
from draftline.errors import BadInput


class DFlash2(DFlash, frozen=True):
    name = "dflash2"
    title = "DFlash 2"
    model_class = "DFlash2DraftModel"
    vllm_method = "dflash"

    conv_kernel_size: PositiveInt = 2  # how many slots a convolution mixes
    conv_group_size: PositiveInt = 16  # how many channels share a computed coefficient
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16

    def check(self, shape: Shape) -> None:
        if shape.vocab_size != shape.target_vocab_size:
            raise BadInput(
                f"DFlash 2 needs the target's whole vocabulary of {shape.target_vocab_size:,} tokens, and this drafter "
                f"has {shape.vocab_size:,}. Set drafter.vocab_size to null, or use the architecture dspark."
            )
        if shape.hidden_size % self.conv_group_size:
            raise BadInput(
                f"conv_group_size is {self.conv_group_size}, and must divide the width, {shape.hidden_size}."
            )
        for key, maximum in (("conv_kernel_size", shape.block_size), ("selector_top_k", shape.vocab_size)):
            if getattr(self, key) > maximum:
                raise BadInput(f"{key} is {getattr(self, key)}, and can be at most {maximum} for this drafter.")

    def parameters(self, shape: Shape) -> int:
        base_kernels = 4 * len(shape.layers) * self.conv_kernel_size * shape.hidden_size
        selector = self.selector_rank * (2 * shape.vocab_size + shape.hidden_size)
        return super().parameters(shape) + base_kernels + self._projection_weights(shape) + selector

    def flops(self, shape: Shape, anchors: float, tokens: float) -> float:
        selector = self.speculative_tokens(shape) * shape.hidden_size * self.selector_rank
        added = 6 * (shape.block_size * self._projection_weights(shape) + selector)
        return super().flops(shape, anchors, tokens) + anchors * added

    def _projection_weights(self, shape: Shape) -> int:
        return 4 * len(shape.layers) * self.conv_kernel_size * shape.hidden_size**2 // self.conv_group_size
