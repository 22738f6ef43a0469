"""Describes everything about a drafter except its weights: its shape and its architecture."""

from dataclasses import dataclass

from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.shape import Shape

# The head computes this many logits at once. That is 1 GiB in bf16, or 2,000 slots with a vocabulary of 248,000.
CHUNK_LOGITS = 2**29


@dataclass(frozen=True)
class DrafterSpec(Shape):
    architecture: DFlash

    @property
    def speculative_tokens(self) -> int:
        """The most tokens that the drafter proposes at once, and so the largest `num_speculative_tokens` for vLLM."""
        return self.architecture.speculative_tokens(self)

    @property
    def parameters(self) -> int:
        return self.architecture.parameters(self)

    def flops(self, anchors: float, tokens: float) -> float:
        return self.architecture.flops(self, anchors, tokens)
