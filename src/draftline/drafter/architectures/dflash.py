"""DFlash predicts a whole block in one forward pass, with each slot's token chosen on its own."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

if TYPE_CHECKING:
    from draftline.drafter.model import Drafter
    from draftline.drafter.spec import DrafterSpec


class DFlash(BaseModel, frozen=True, extra="forbid"):
    """The other architectures extend this one.

    A subclass must set the four names below, and override `build`. If it adds weights, it overrides `parameters` and
    `flops` too, from which memory and time are planned.

    The fields of a subclass are its own settings. A config gives them in `drafter.options`, and a drafter's
    config.json stores them under the same names. DFlash has none beyond the shape that `DrafterSpec` holds.
    """

    name: ClassVar[str] = "dflash"  # its key in ARCHITECTURES, and speculators' `speculators_model_type`
    title: ClassVar[str] = "DFlash"
    model_class: ClassVar[str] = "DFlashDraftModel"  # the entry of `architectures` in config.json
    vllm_method: ClassVar[str] = "dflash"  # the `method` in vLLM's --speculative-config
    upgrade_options: ClassVar[dict[str, Any]] = {}  # the options with which it can propose exactly what DFlash does

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: object) -> None:
        """Refuses inherited names, with which a stored drafter would be read and served as another architecture."""
        if missing := [key for key in ("name", "title", "model_class", "vllm_method") if key not in vars(cls)]:
            raise TypeError(f"The architecture {cls.__name__} must set its own {', '.join(missing)}.")

    @property
    def drafts_from_anchor(self) -> bool:
        """Whether the anchor's own slot drafts a token too. vLLM calls this `sample_from_anchor`."""
        return False

    def check(self, spec: "DrafterSpec", target_vocab_size: int) -> None:
        """Raises BadInput for a shape that this architecture can't have."""

    def build(self, spec: "DrafterSpec") -> "Drafter":
        """Returns the modules, with random weights."""
        from draftline.drafter.model import Drafter  # so that the launcher and `plan` need no torch for DFlash

        return Drafter(spec)

    def speculative_tokens(self, spec: "DrafterSpec") -> int:
        """Returns how many tokens one block drafts. They come from its last slots."""
        return spec.block_size if self.drafts_from_anchor else spec.block_size - 1

    def parameters(self, spec: "DrafterSpec") -> int:
        norms = 2 * spec.head_dim + 2 * spec.hidden_size
        layer = _layer_weights(spec) + norms
        return len(spec.layers) * layer + len(spec.taps) * spec.hidden_size**2 + 2 * spec.hidden_size

    def flops(self, spec: "DrafterSpec", anchors: float, tokens: float) -> float:
        """Returns the FLOPs of every product with a weight, forward and backward, for so many anchors and tokens.

        Attention, padding and the labels are left out, so a rate that is computed from this is a lower bound.
        """
        # A product costs 2 FLOPs a weight in the forward pass, 2 for its input's gradient and 2 for the weight's.
        # The head is frozen, and the hidden states need no gradient.
        layers = 6 * spec.block_size * len(spec.layers) * _layer_weights(spec)
        head = 4 * spec.speculative_tokens * spec.hidden_size * spec.vocab_size
        context = 6 * len(spec.layers) * _key_value_weights(spec) + 4 * len(spec.taps) * spec.hidden_size**2
        return anchors * (layers + head) + tokens * context


def _key_value_weights(spec: "DrafterSpec") -> int:
    return 2 * spec.hidden_size * spec.head_dim * spec.kv_heads


def _layer_weights(spec: "DrafterSpec") -> int:
    query_and_output = 2 * spec.hidden_size * spec.head_dim * spec.heads
    return _key_value_weights(spec) + query_and_output + 3 * spec.hidden_size * spec.ffn_size
