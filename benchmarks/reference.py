"""Defines the reference job's shapes, and the workload that the benchmarks share.

The drafter is the 1.73B one for Qwen3.6-27B, with block 16. A step has eight documents of 1,024 tokens with the last
three quarters supervised, under cross-entropy with D-PACE weights. All weights are random.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen3_5Config

from draftline.drafter.anchors import all_anchors
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.pack import Example
from draftline.drafter.shape import LayerAttention
from draftline.drafter.spec import DrafterSpec
from draftline.target.config import Target

DOCUMENTS, TOKENS = 8, 1024
REFERENCE_CONFIG = Path(__file__).parents[1] / "configs/qwen3.6-27b.yaml"
REFERENCE_BYTES = 54 * 10**9
TARGET = Target(
    name="",
    architectures=(),
    layers=64,
    hidden_size=5120,
    ffn_size=17_408,
    heads=24,
    kv_heads=4,
    head_dim=256,
    vocab_size=248_320,
    max_positions=262_144,
    rope_theta=1e7,
    norm_eps=1e-6,
    tied_head=False,
    hybrid=True,
    multimodal=True,
    attention_layers=16,
    linear_heads=(16, 48),
    trust_remote_code=False,
    mtp_layers=1,
    revision=None,
    sliding_layers=0,
    linear_head_dims=(128, 128),
    linear_conv_size=4,
    linear_state_in_fp32=True,
    experts=0,
    layer_parameters=24_326_963_200,
    active_parameters=24_326_963_200,
    quantization=None,
)
SPEC = DrafterSpec(
    hidden_size=TARGET.hidden_size,
    ffn_size=TARGET.ffn_size,
    heads=32,
    kv_heads=8,
    head_dim=128,
    layers=(*[LayerAttention(2048, causal=False)] * 4, LayerAttention(None, causal=False)),
    rope_theta=1e7,
    norm_eps=1e-6,
    block_size=16,
    taps=(1, 16, 31, 46, 61),
    mask_token_id=248_070,
    vocab_size=TARGET.vocab_size,
    target_vocab_size=TARGET.vocab_size,
    architecture=DFlash(),
)


def workload(anchors: int) -> list[Example]:
    rng, mask = np.random.default_rng(0), np.arange(TOKENS) >= TOKENS // 4
    whole_blocks = all_anchors(mask)[: 1 - SPEC.block_size]
    return [
        Example(
            rng.integers(TARGET.vocab_size, size=TOKENS),
            mask,
            torch.randn(TOKENS, len(SPEC.taps) + 1, SPEC.hidden_size, dtype=torch.bfloat16),
            np.sort(rng.choice(whole_blocks, anchors // DOCUMENTS, replace=False)),
        )
        for _ in range(DOCUMENTS)
    ]


def save_tokenizer(folder: Path) -> None:
    """Saves a dummy tokenizer. A server needs one, although the benchmarks send token ids."""
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?"))).save_pretrained(folder)


def save_reference_shape(folder: Path, tokenizer: str) -> Path:
    """Saves Qwen3.6-27B's config with another model's tokenizer, for vLLM's `--load-format=dummy`."""
    text = {
        **{"vocab_size": TARGET.vocab_size, "hidden_size": TARGET.hidden_size, "intermediate_size": TARGET.ffn_size},
        **{"num_hidden_layers": TARGET.layers, "num_attention_heads": TARGET.heads, "head_dim": TARGET.head_dim},
        **{"num_key_value_heads": TARGET.kv_heads, "linear_num_key_heads": 16, "linear_num_value_heads": 48},
        **{"mtp_num_hidden_layers": TARGET.mtp_layers, "mamba_ssm_dtype": "float32"},
        "rope_parameters": {
            **{"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            **{"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        },
    }
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 5120}
    architectures = ["Qwen3_5ForConditionalGeneration"]
    Qwen3_5Config(text_config=text, vision_config=vision, architectures=architectures).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    # draftline reads this file's size, and vLLM reads its header. The rest of it is a hole.
    tensor = {"dtype": "BF16", "shape": [REFERENCE_BYTES // 2], "data_offsets": [0, REFERENCE_BYTES]}
    header = json.dumps({"filler": tensor}).encode()
    with (folder / "model.safetensors").open("wb") as sparse:
        sparse.write(len(header).to_bytes(8, "little") + header)
        sparse.truncate(sparse.tell() + REFERENCE_BYTES)
    return folder


def time_by_kind(kernels: Iterable[tuple[str, float]], kinds: dict[str, tuple[str, ...]]) -> dict[str, float]:
    """Adds each kernel's time to the first kind that has a word of its name."""
    totals = dict.fromkeys(kinds, 0.0)
    for name, spent in kernels:
        totals[next(kind for kind, words in kinds.items() if any(word in name for word in words))] += spent
    return totals


def card() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
