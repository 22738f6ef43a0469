"""Reads how a target's weights are quantised, and refuses the forms that an engine can't run."""

from dataclasses import dataclass
from typing import Any, Self

from draftline.errors import BadInput

# These are the values of `quant_method` in a checkpoint that vLLM 0.36 loads with no plugin.
VLLM_METHODS = (
    "awq", "auto-round", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "humming", "inc", "modelopt",
    "mxfp4", "mxfp8", "quark", "torchao", "w4afp8",
)  # fmt: skip


@dataclass(frozen=True)
class Quantization:
    method: str  # the checkpoint's `quant_method`
    is_fp8: bool  # whether each weight is a plain FP8 tensor with scales, which draftline can read itself
    block: tuple[int, int] | None  # the rows and columns that share a scale, if the scales are by block

    @classmethod
    def parse(cls, settings: dict[str, Any]) -> Self:
        """Reads a config's `quantization_config`."""
        method = str(settings.get("quant_method") or "an unnamed method").lower()
        is_fp8, block = method in ("fp8", "fbgemm_fp8"), settings.get("weight_block_size")
        if method == "modelopt":
            is_fp8 = settings.get("quant_algo") == "FP8"
        elif method == "compressed-tensors":
            groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
            forms = {(group.get("type"), group.get("num_bits"), group.get("group_size")) for group in groups}
            is_fp8 = forms == {("float", 8, None)} and not settings.get("transform_config")
            block = next(filter(None, (group.get("block_structure") for group in groups)), None)
        return cls(method, is_fp8, (block[0], block[1]) if block else None)

    def __str__(self) -> str:
        return "FP8" if self.is_fp8 else self.method

    def check_engine(self, model: str, engine: str) -> None:
        if self.method not in VLLM_METHODS:
            raise BadInput(
                f"{model} is quantised with {self}, which neither vLLM nor draftline loads. Use the model's 16-bit or "
                f"FP8 checkpoint, or one of these forms: {', '.join(VLLM_METHODS)}."
            )
        if engine != "vllm" and not self.is_fp8:
            raise BadInput(
                f"{model} is quantised with {self}, and draftline runs only 16-bit and FP8 weights in transformers. "
                "To train, set server.engine=vllm. To evaluate, give the model's 16-bit or FP8 checkpoint."
            )
