"""Describes everything about a drafter except its weights: its shape and its architecture."""

from dataclasses import dataclass

from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.shape import Shape

# The head computes this many logits at once. That is 1 GiB in bf16, or 2,000 slots with a vocabulary of 248,000.
CHUNK_LOGITS = 2**29
_PART_TOKENS = 8192


@dataclass(frozen=True)
class DrafterSpec(Shape):
    architecture: DFlash

    @property
    def speculative_tokens(self) -> int:
        """The most tokens that the drafter proposes at once, and so the largest `num_speculative_tokens` for vLLM."""
        return self.architecture.speculative_tokens(self)

    @property
    def window(self) -> int | None:
        """The widest window, or None if a layer has full attention."""
        windows = [layer.window for layer in self.layers if layer.window]
        return max(windows) if len(windows) == len(self.layers) else None

    def longest_part(self, tokens: int) -> int:
        """Returns how many of a document's tokens a pack must hold at once. With windows, it can take them in parts."""
        return min(tokens, max(_PART_TOKENS, 2 * (self.window + self.block_size))) if self.window else tokens

    @property
    def parameters(self) -> int:
        return self.architecture.parameters(self)

    def flops(self, anchors: float, tokens: float) -> float:
        return self.architecture.flops(self, anchors, tokens)
