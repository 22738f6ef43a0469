"""DSpark adds a Markov head to DFlash. It corrects each slot's logits by the token that was drafted just before.

A confidence head predicts each slot's chance of acceptance, with which vLLM can verify fewer tokens under load.
"""

from typing import Any, ClassVar

from pydantic import PositiveInt

from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.shape import Shape


class DSpark(DFlash, frozen=True):
    name = "dspark"
    title = "DSpark"
    model_class = "Qwen3DSparkModel"
    vllm_method = "dspark"
    upgrade_options: ClassVar[dict[str, Any]] = {"sample_from_anchor": False}
    absent_options: ClassVar[dict[str, Any]] = {"enable_confidence_head": False, "confidence_head_with_markov": False}

    sample_from_anchor: bool = True
    markov_rank: PositiveInt = 256
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True

    @property
    def drafts_from_anchor(self) -> bool:
        return self.sample_from_anchor

    def parameters(self, shape: Shape) -> int:
        markov = self.markov_rank * (shape.target_vocab_size + shape.vocab_size)
        return super().parameters(shape) + markov + self.enable_confidence_head * (self.confidence_inputs(shape) + 1)

    def flops(self, shape: Shape, anchors: float, tokens: float) -> float:
        markov = 6 * self.speculative_tokens(shape) * self.markov_rank * shape.vocab_size
        return super().flops(shape, anchors, tokens) + anchors * markov

    def confidence_inputs(self, shape: Shape) -> int:
        return shape.hidden_size + self.markov_rank * self.confidence_head_with_markov
