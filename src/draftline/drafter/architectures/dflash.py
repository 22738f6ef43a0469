"""DFlash predicts a whole block in one forward pass, with each slot's token chosen on its own."""

from typing import Any, ClassVar

from pydantic import BaseModel

from draftline.drafter.shape import Shape


class DFlash(BaseModel, frozen=True, extra="forbid"):
    """The other architectures extend this one.

    A subclass must set the four names below. If it adds weights, it overrides `parameters` and `flops`, from which
    memory and time are planned.

    The fields of a subclass are its own settings. A config gives them in `drafter.options`, and a drafter's
    config.json stores them under the same names. DFlash has none beyond its `Shape`.
    """

    name: ClassVar[str] = "dflash"  # its key in ARCHITECTURES, and speculators' `speculators_model_type`
    title: ClassVar[str] = "DFlash"
    model_class: ClassVar[str] = "DFlashDraftModel"  # the entry of `architectures` in config.json
    vllm_method: ClassVar[str] = "dflash"  # the `method` in vLLM's --speculative-config
    upgrade_options: ClassVar[dict[str, Any]] = {}  # the options with which it can propose exactly what DFlash does
    absent_options: ClassVar[dict[str, Any]] = {}  # what vLLM assumes if config.json lacks them, if not the default

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: object) -> None:
        """Refuses inherited names, with which a stored drafter would be read and served as another architecture."""
        if missing := [key for key in ("name", "title", "model_class", "vllm_method") if key not in vars(cls)]:
            raise TypeError(f"The architecture {cls.__name__} must set its own {', '.join(missing)}.")

    @property
    def drafts_from_anchor(self) -> bool:
        """Whether the anchor's own slot drafts a token too. vLLM calls this `sample_from_anchor`."""
        return False

    def check(self, shape: Shape) -> None:
        """Raises BadInput for a shape that this architecture can't have."""

    def speculative_tokens(self, shape: Shape) -> int:
        """Returns how many tokens one block drafts. They come from its last slots."""
        return shape.block_size if self.drafts_from_anchor else shape.block_size - 1

    def parameters(self, shape: Shape) -> int:
        norms = 2 * shape.head_dim + 2 * shape.hidden_size
        layer = _layer_weights(shape) + norms
        return len(shape.layers) * layer + len(shape.taps) * shape.hidden_size**2 + 2 * shape.hidden_size

    def flops(self, shape: Shape, anchors: float, tokens: float) -> float:
        """Returns the FLOPs of every product with a weight, forward and backward, for so many anchors and tokens.

        Attention, padding and the labels are left out, so a rate that is computed from this is a lower bound.
        """
        # A product costs 2 FLOPs a weight in the forward pass, 2 for its input's gradient and 2 for the weight's.
        # The head is frozen, and the hidden states need no gradient.
        layers = 6 * shape.block_size * len(shape.layers) * _layer_weights(shape)
        head = 4 * self.speculative_tokens(shape) * shape.hidden_size * shape.vocab_size
        context = 6 * len(shape.layers) * _key_value_weights(shape) + 4 * len(shape.taps) * shape.hidden_size**2
        return anchors * (layers + head) + tokens * context


def _key_value_weights(shape: Shape) -> int:
    return 2 * shape.hidden_size * shape.head_dim * shape.kv_heads


def _layer_weights(shape: Shape) -> int:
    query_and_output = 2 * shape.hidden_size * shape.head_dim * shape.heads
    return _key_value_weights(shape) + query_and_output + 3 * shape.hidden_size * shape.ffn_size
