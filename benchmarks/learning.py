"""Measures how FP8 and replay change the acceptance length, on a small target that has really been trained.

    python benchmarks/learning.py replay|precision [--folder /dev/shm] [--steps 3000] [--seeds 3]

Every arm trains the same two-layer drafter, with block 8, for the same number of steps of 24 documents. It uses a
run's schedule, anchors, packs, tuned step and learning rate, with fp32 master weights. A seed fixes the first weights
and the sampling. All arms are scored on the same held-out documents. It needs a GPU, and up to 30 GB in the folder.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import small_target
from draftline.config.schema import TrainConfig
from draftline.data.schedule import Schedule
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors, sample_anchors
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.model import Drafter
from draftline.drafter.pack import Example, Packer
from draftline.drafter.shape import LayerAttention
from draftline.drafter.spec import DrafterSpec
from draftline.drafter.step import Objective, Step
from draftline.hidden_states.fp8 import dequantize, quantize
from draftline.runs.settings import TrainSettings
from draftline.system import machine
from draftline.target.config import read_target
from draftline.target.shared import SharedWeights, load_shared
from draftline.train.loop import learning_rate
from small_target import HIDDEN_SIZE, LENGTH, PROMPT, TAPS, VOCAB, Documents

CUDA = torch.cuda.is_available()  # Without a GPU the plain step runs, which is enough to try this script.
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if CUDA else (torch.device("cpu"), torch.float32)
BATCH, HELD_OUT = 24, 1024 if CUDA else 2  # documents
MASK = np.arange(LENGTH) >= PROMPT
TRAIN = TrainSettings.model_construct(**dict(TrainConfig(lr=2e-3)))
SPEC = DrafterSpec(
    hidden_size=HIDDEN_SIZE,
    ffn_size=1024,
    heads=6,
    kv_heads=2,
    head_dim=64,
    layers=(LayerAttention(None, causal=False),) * 2,
    rope_theta=1e4,
    norm_eps=1e-6,
    block_size=8,
    taps=TAPS,
    mask_token_id=0,
    vocab_size=VOCAB,
    target_vocab_size=VOCAB,
    architecture=DFlash(),
)
PACKER = Packer(SPEC, BATCH * LENGTH, 1024, sparse=CUDA, pinned=CUDA)


@dataclass(frozen=True)
class Arm:
    epochs: int = 1
    passes: int = 6
    window: float = 1 / 30  # as a share of the data, and so of the steps
    fp8: bool = False
    fp8_states: bool = False

    def documents(self, steps: int) -> int:
        return steps * BATCH // (self.epochs * self.passes)


STUDIES = {  # The first arm of each study is its baseline.
    "replay": {
        "6 true epochs": Arm(epochs=6, passes=1),
        "1 pass over six times the data": Arm(passes=1),
        "6 passes, window of 0.3%": Arm(window=1 / 300),
        "6 passes, window of 1%": Arm(window=1 / 100),
        "6 passes, window of 3.3%": Arm(),
        "6 passes, window of 10%": Arm(window=1 / 10),
    },
    "precision": {"bf16": Arm(), "FP8": Arm(fp8=True), "FP8, on FP8 states": Arm(fp8=True, fp8_states=True)},
}


def new_step(shared: SharedWeights, fp8: bool) -> Step:
    drafter = Drafter(SPEC).to(DEVICE, shared.head.dtype)
    return Step(drafter, shared, Objective(), tuned=CUDA, in_fp8=fp8 and CUDA)


def compile_ahead(fp8: bool) -> None:
    """Fills the compiler's cache on disk while the target trains."""
    head = torch.randn(VOCAB, HIDDEN_SIZE, device=DEVICE, dtype=torch.bfloat16)
    step = new_step(SharedWeights(head, head, torch.ones(HIDDEN_SIZE, device=DEVICE), SPEC.norm_eps), fp8)
    blank = PACKER.blank(torch.bfloat16, BATCH * LENGTH, BATCH * 14).to(DEVICE)
    step(blank).loss.backward()
    with torch.no_grad():
        step.eval()(blank)


def acceptance_length(documents: Documents, arm: Arm, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    input_ids, states = documents.input_ids, documents.states
    step = new_step(load_shared(read_target(str(documents.folder)), DEVICE, DTYPE), arm.fp8)
    weights = list(step.parameters())
    masters = [weight.detach().float().clone() for weight in weights]
    for master in masters:
        master.grad = torch.zeros_like(master)
    adamw = torch.optim.AdamW(masters, betas=(0.9, 0.95), weight_decay=TRAIN.weight_decay, fused=True)
    count = arm.documents(steps)
    schedule = Schedule(
        HELD_OUT + np.arange(count),
        np.full(documents.count, LENGTH),
        seed=seed,
        epochs=arm.epochs,
        passes=arm.passes,
        batch_tokens=BATCH * LENGTH,
        window_tokens=max(1, round(arm.window * count * LENGTH)),
    )
    for number in range(1, steps + 1):
        examples = []
        for visit in schedule.visits(number):
            anchors = sample_anchors(MASK, TRAIN.anchors_per_token, (seed, visit.arrival), visit.pass_index)
            examples.append(Example(input_ids[visit.document], MASK, states[visit.document], anchors))
        pack = PACKER.pack(examples)
        slots, pack = int(pack.labelled.sum()), pack.to(DEVICE)
        if arm.fp8_states:
            pack = pack._replace(states=dequantize(quantize(pack.states), HIDDEN_SIZE))
        torch._foreach_copy_([m.grad for m in masters], torch.autograd.grad(step(pack).loss / slots, weights))
        torch.nn.utils.clip_grad_norm_(masters, TRAIN.clip_norm)
        adamw.param_groups[0]["lr"] = learning_rate(TRAIN, number, steps)
        adamw.step()
        torch._foreach_copy_([weight.data for weight in weights], masters)
    held_out = (Example(input_ids[i], MASK, states[i], all_anchors(MASK)) for i in range(HELD_OUT))
    return measure(step, PACKER, held_out).acceptance_length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--folder", default="/dev/shm")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--target-steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=min(12, machine.cores()), help="they share the GPU")
    arguments, began = parser.parse_args(), time.monotonic()
    arms, spawn = STUDIES[arguments.study], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        ProcessPoolExecutor(arguments.processes, spawn, torch.set_num_threads, (1,)) as pool,
    ):
        compiling = pool.map(compile_ahead, {arm.fp8 for arm in arms.values() if CUDA})
        most = max(arm.documents(arguments.steps) for arm in arms.values())
        documents = Documents(Path(folder), HELD_OUT + most)
        small_target.make(documents, arguments.target_steps, DEVICE)
        torch.cuda.empty_cache()
        list(compiling)
        print(f"[{time.monotonic() - began:4.0f} s] {documents.count:,} documents are ready.", flush=True)
        runs = {
            (name, seed): pool.submit(acceptance_length, documents, arm, arguments.steps, seed)
            for seed in range(arguments.seeds)
            for name, arm in arms.items()
        }
        for (name, seed), run in runs.items():
            length = run.result()
            print(f"[{time.monotonic() - began:4.0f} s] {name}, seed {seed}: {length:.4f}", flush=True)
    lengths = {name: [runs[name, seed].result() for seed in range(arguments.seeds)] for name in arms}
    baseline = statistics.mean(next(iter(lengths.values())))
    for name, by_seed in lengths.items():
        mean = statistics.mean(by_seed)
        print(f"{name:32}{mean:.3f} ({min(by_seed):.3f} to {max(by_seed):.3f}) {mean / baseline - 1:+7.2%}")


if __name__ == "__main__":
    main()
