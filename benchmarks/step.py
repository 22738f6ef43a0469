"""Times the training step beside speculators', forward and backward, on one GPU.

    python benchmarks/step.py [--anchors 512 2048] [--repeats 10]

The workload is the 1.73B drafter for Qwen3.6-27B, with random weights: block 16, eight documents of
1,024 tokens with the last three quarters supervised, cross-entropy with D-PACE weights. Both sides get the
same anchors, compute the teacher's labels in every step, and start with their input on the GPU.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from draftline.drafter.anchors import all_anchors
from draftline.drafter.formats import to_config
from draftline.drafter.loss import Objective
from draftline.drafter.model import Drafter
from draftline.drafter.pack import Example, Packer
from draftline.drafter.spec import DrafterSpec, LayerAttention
from draftline.drafter.step import Step
from draftline.target.checkpoint import Target
from draftline.target.shared import SharedWeights

DOCUMENTS, TOKENS = 8, 1024
TARGET = Target(
    name="",
    architectures=(),
    layers=64,
    width=5120,
    ffn_size=17_408,
    heads=24,
    kv_heads=4,
    head_dim=256,
    vocab_size=248_320,
    max_positions=262_144,
    rope_theta=1e7,
    norm_eps=1e-6,
    zero_centred_norm=True,
    tied_head=False,
    hybrid=True,
    multimodal=True,
    attention_layers=16,
    linear_heads=(16, 48),
)
SPEC = DrafterSpec(
    width=TARGET.width,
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
)

Contender = tuple[torch.nn.Module, Callable[[], None]]


def workload(anchors: int) -> list[Example]:
    rng, mask = np.random.default_rng(0), np.arange(TOKENS) >= TOKENS // 4
    whole_blocks = all_anchors(mask)[: 1 - SPEC.block_size]
    return [
        Example(
            rng.integers(TARGET.vocab_size, size=TOKENS),
            mask,
            torch.randn(TOKENS, len(SPEC.taps) + 1, SPEC.width, dtype=torch.bfloat16),
            np.sort(rng.choice(whole_blocks, anchors // DOCUMENTS, replace=False)),
        )
        for _ in range(DOCUMENTS)
    ]


def draftline(examples: list[Example], in_fp8: bool = False) -> Contender:
    with torch.device("cuda"):
        embedding, head = (torch.randn(TARGET.vocab_size, SPEC.width, dtype=torch.bfloat16) * 0.02 for _ in range(2))
        shared = SharedWeights(embedding, head, torch.ones(SPEC.width), SPEC.norm_eps)
        step = Step(Drafter(SPEC).to(torch.bfloat16), shared, Objective(), tuned=True, in_fp8=in_fp8)
    packs = [pack.to(head.device) for pack in Packer(SPEC, 8192, 512, sparse=True).packs(examples)]
    slots = sum(int(pack.labelled.sum()) for pack in packs)

    def run() -> None:
        for pack in packs:
            (step(pack).loss / slots).backward()

    return step, run


def speculators(examples: list[Example]) -> Contender:
    """At its best: compiled, with its fused loss, and charged nothing for choosing anchors or building masks."""
    from speculators import DFlashDraftModel, DFlashSpeculatorConfig
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import core

    with torch.device("cuda"):
        model = DFlashDraftModel(DFlashSpeculatorConfig(**to_config(SPEC, TARGET, "bfloat16"))).to(torch.bfloat16)
    for frozen in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        frozen.weight.data.normal_(std=0.02)

    def joined(parts: list) -> torch.Tensor:
        return torch.cat([torch.as_tensor(part) for part in parts])[None].cuda()

    states = joined([example.states for example in examples])
    anchors = joined([example.anchors + i * TOKENS for i, example in enumerate(examples)])[0]
    inputs = {
        "hidden_states": states[:, :, :-1].flatten(2).contiguous(),
        "verifier_last_hidden_states": states[:, :, -1].contiguous(),
        "input_ids": joined([example.input_ids for example in examples]),
        "loss_mask": joined([example.loss_mask for example in examples]),
        "document_ids": joined([np.full(TOKENS, i) for i in range(DOCUMENTS)]),
        "position_ids": joined([np.arange(TOKENS)] * DOCUMENTS),
    }
    model._create_mask_fn = core.create_block_mask  # compiling this takes minutes, and it is called only here
    masks = [
        model._create_attention_mask(inputs["document_ids"], DOCUMENTS * TOKENS, anchors, anchors.device, window, True)
        for window in (None, 2048)
    ]
    planned = (*masks, anchors, torch.ones_like(anchors, dtype=torch.bool))
    model._build_attention_mask = torch.compiler.disable(lambda *_: planned)
    loss = {"ce": (torch.compiler.disable(resolve_loss_config("ce", "fused")["ce"][0]), 1.0)}

    def run() -> None:
        model(**inputs, loss_config=loss, max_anchors=len(anchors), per_position_loss_weight="dpace")[1].backward()

    return model, run


def measure(build: Callable[[list[Example]], Contender], anchors: int, repeats: int) -> tuple[list[float], float]:
    """Milliseconds for each step after three to warm up, and the peak of allocated GiB in those steps."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    model, run = build(workload(anchors))
    times = []
    for index in range(3 + repeats):
        model.zero_grad()
        if index == 3:
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        began = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    return times[3:], torch.cuda.max_memory_allocated() / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--anchors", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for anchors in arguments.anchors:
        results = {}
        for name, build in (
            ("speculators", speculators),
            ("bf16", draftline),
            ("fp8", partial(draftline, in_fp8=True)),
        ):
            times, memory = measure(build, anchors, arguments.repeats)
            results[name] = (median := statistics.median(times), memory)
            peer_time, peer_memory = results["speculators"]
            spread = f"{min(times):.0f} to {max(times):.0f}"
            print(
                f"{anchors:5} anchors  {name:12}{median:7.1f} ms ({spread}){memory:7.1f} GiB"
                f"{peer_time / median:7.2f}x the speed{memory / peer_memory:6.2f}x the memory",
                flush=True,
            )


if __name__ == "__main__":
    main()
