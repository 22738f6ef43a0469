"""Times the training step's forward and backward passes against speculators' and SpecForge's, on one GPU.

    pip install --no-deps specforge==0.2.0 torchao==0.18.0
    python benchmarks/step.py [--anchors 512] [--only speculators fp8] [--architecture dspark] [--profile] [--update]

reference.py has the workload. Every contender starts with its input on the GPU. draftline's steps get the same anchors
as speculators, and quantize their weights in each step. They compute the labels too, unless their name says "cached".

With --update, each side also clips the gradient and takes a step of its own Muon. speculators' weights stay in bf16,
which is its cheapest update, and draftline's go through DeepSpeed, with the settings of a warm start.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from triton.testing import do_bench

from draftline.config.schema import TrainConfig
from draftline.drafter import fp8
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.modules import build_drafter
from draftline.drafter.pack import Example, Packer
from draftline.drafter.spec import DrafterSpec
from draftline.drafter.step import Objective, Step
from draftline.optimizers.muon_settings import FOR_A_WARM_START
from draftline.runs.settings import TrainSettings
from draftline.target.shared import SharedWeights
from draftline.train.zero import ZeroEngine, join_workers
from peers import RATE, Contender, specforge, speculators
from reference import DOCUMENTS, SPEC, TARGET, TOKENS, card, time_by_kind, workload

KINDS_OF_KERNEL = {
    "attention": ("flex_attention", "triton_tem"),
    "products": ("gemm", "nvjet", "cutlass"),
    "casts to FP8": ("cast_tile",),
    "loss": ("softmax",),
    "norms, activations, scales and the rest": ("",),
}


def draftline(
    spec: DrafterSpec,
    examples: list[Example],
    update: bool,
    in_fp8: bool = False,
    cached: bool = False,
    torchao: bool = False,
    vocabulary: int = 0,
) -> Contender:
    with torch.device("cuda"):
        embedding, head = (
            torch.randn(TARGET.vocab_size, SPEC.hidden_size, dtype=torch.bfloat16) * 0.02 for _ in range(2)
        )
        shared = SharedWeights(embedding, head, torch.ones(SPEC.hidden_size), SPEC.norm_eps)
        tokens = torch.arange(vocabulary) if vocabulary else None
        step = Step(build_drafter(spec).to(torch.bfloat16), shared, Objective(), tokens, tuned=True, in_fp8=in_fp8)
    if torchao:  # torchao converts only the layers. It has nothing for a frozen head, so the head stays ours.
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(step.drafter.layers)
    if cached:
        examples = [replace(e, labels=step.labels(e.states[:, -1].cuda()).cpu().numpy()) for e in examples]
    packs = [pack.to(head.device) for pack in Packer(spec, 8192, 512, sparse=True).packs(examples)]
    slots = sum(int(pack.labelled.sum()) for pack in packs)

    def run() -> None:
        for pack in packs:
            (step(pack).loss / slots).backward()

    if update:
        train = TrainConfig(optimizer="muon", lr=RATE, weight_decay=0.1, cuda_graphs=False)
        engine = ZeroEngine(step, TrainSettings.model_construct(**dict(train), muon=FOR_A_WARM_START))
        return Contender(partial(engine.update, packs, slots, RATE), clear=lambda: None)
    return Contender(run, step.zero_grad)


CONTENDERS: dict[str, Callable[[DrafterSpec, list[Example], bool], Contender]] = {
    "speculators": speculators,
    "specforge": specforge,
    "bf16": draftline,
    "fp8-torchao": partial(draftline, in_fp8=True, torchao=True),
    "fp8": partial(draftline, in_fp8=True),
    "fp8-cached": partial(draftline, in_fp8=True, cached=True),
    "fp8-cached-32k": partial(draftline, in_fp8=True, cached=True, vocabulary=32_000),
}


def card_limits() -> dict[str, float]:
    """Returns the FLOP/s that the GPU sustains for a second on one of the drafter's largest products.

    The inputs are random numbers.
    """
    x, w = (torch.randn(rows, SPEC.hidden_size, device="cuda", dtype=torch.bfloat16) for rows in (8192, SPEC.ffn_size))
    x8, w8 = fp8.Scaled.of(x, fp8.VALUES), fp8.Scaled.of(w, fp8.VALUES)
    products = {"bf16": lambda: x @ w.T, "fp8": lambda: x8.dot(w8, torch.bfloat16, fast=True)}
    work = 2 * len(x) * w.numel()
    return {name: 1000 * work / do_bench(run, 500, 1000, return_mode="median") for name, run in products.items()}


def measure(name: str, spec: DrafterSpec, anchors: int, given: argparse.Namespace) -> tuple[list[float], float]:
    """Returns the milliseconds of each step after three warm-up steps, and the peak GiB allocated in those steps."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    left_over = torch.cuda.memory_allocated()  # An earlier contender's caches may still hold memory.
    run, clear = CONTENDERS[name](spec, workload(anchors), given.update)
    times = []
    for index in range(3 + given.repeats):
        clear()
        if index == 3:
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        began = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    if given.profile:
        clear()
        print_profile(run)
    return times[3:], (torch.cuda.max_memory_allocated() - left_over) / 2**30


def print_profile(run: Callable[[], None]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    totals = time_by_kind(((k.key, k.device_time_total / 1000) for k in profiler.key_averages()), KINDS_OF_KERNEL)
    print("  next, in ms:", ", ".join(f"{kind} {ms:.1f}" for kind, ms in totals.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--anchors", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="the first is the peer")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="dflash")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--update", action="store_true")
    arguments = parser.parse_args()
    if arguments.update:
        if len(arguments.only) * len(arguments.anchors) > 2 or "specforge" in arguments.only:
            parser.error("--update takes speculators and one of draftline's steps, and one number of anchors.")
        os.environ["LOCAL_RANK"] = "0"
        join_workers(torch.device("cuda", 0), 0, 1, f"file://{tempfile.mkdtemp()}/meet", 600)
    if arguments.architecture != "dflash" and (unable := {"specforge", "fp8-cached-32k"} & {*arguments.only}):
        parser.error(f"Only DFlash is set up for {' and '.join(sorted(unable))}. Name the other steps in --only.")
    spec, limits = replace(SPEC, architecture=ARCHITECTURES[arguments.architecture]()), card_limits()
    print(f"{card()}: {limits['bf16'] / 1e12:,.0f} TFLOP/s in bf16 and {limits['fp8'] / 1e12:,.0f} in FP8")
    for anchors in arguments.anchors:
        results = []
        for name in arguments.only:
            times, memory = measure(name, spec, anchors, arguments)
            results.append((median := statistics.median(times), memory))
            peer_time, peer_memory = results[0]
            counted = replace(spec, vocab_size=32_000) if name.endswith("32k") else spec
            share = (
                1000 * counted.flops(anchors, DOCUMENTS * TOKENS) / median / limits["fp8" if "fp8" in name else "bf16"]
            )
            print(
                f"{anchors:5} anchors  {name:15}{median:7.1f} ms ({min(times):.0f} to {max(times):.0f})"
                f"{memory:7.1f} GiB{peer_time / median:7.2f}x the speed{memory / peer_memory:6.2f}x the memory"
                f"{share:5.0%} of the limit",
                flush=True,
            )


if __name__ == "__main__":
    main()
