"""Sweeps a warm start's learning rate and its share of replayed data: the gain on new traffic, and the loss on old.

    python benchmarks/warm_start.py runs/gsm8k/drafter --target MODEL --new new.jsonl --old old.jsonl

Both files come from `draftline regenerate`, and the drafter was trained on the old one. Each arm trains with the real
step, schedule and optimizer settings, in one process and with the hidden states in memory. A fifth of the new
conversations is held out, and of the old ones the twentieth that the drafter's own run held out.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from draftline.config import parse_config
from draftline.data.corpus import Corpus
from draftline.data.prepare import prepare_corpus
from draftline.data.schedule import Schedule
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors, sample_anchors
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.target.model import TargetModel
from draftline.target.shared import load_shared
from draftline.train.loop import learning_rate

CUDA = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if CUDA else (torch.device("cpu"), torch.float32)
OLD_HELD_OUT = 200  # documents


class Trial:
    """What one process needs for any number of arms. The step is compiled once."""

    def __init__(self, job: Job, corpus: Corpus) -> None:
        self.job, self.corpus, train = job, corpus, job.train
        self.spec, shared = job.spec, load_shared(job.target, DEVICE, DTYPE)
        drafter, draft_tokens = load_drafter(str(job.drafter.init), self.spec, shared)
        self.start = [weight.detach().float().to(DEVICE, copy=True) for weight in drafter.parameters()]
        self.step = Step(drafter.to(DEVICE, DTYPE), shared, Objective(), draft_tokens, tuned=CUDA, in_fp8=train.fp8)
        self.packer = Packer(self.spec, train.pack_tokens, train.pack_anchors, sparse=CUDA, pinned=CUDA)
        self.step(self.packer.blank(DTYPE, train.pack_tokens, train.pack_anchors).to(DEVICE)).loss.backward()
        new, old = corpus.parts.values()
        new_held, old_held = (corpus.groups[part] < share * 2**64 for part, share in ((new, 0.2), (old, 0.05)))
        self.new, self.old = new[~new_held], np.random.default_rng(0).permutation(old[~old_held])[: 2 * len(new)]
        self.held_out = (new[new_held], old[old_held][:OLD_HELD_OUT])
        model, self.states = TargetModel(job.target, DEVICE, DTYPE), {}
        needed = np.concatenate([self.new, self.old, *self.held_out])
        for batch in np.array_split(needed, len(needed) // 64 + 1):
            states = model.states([corpus[index].input_ids.tolist() for index in batch], job.served_layers)
            self.states |= {index: document.to("cpu", copy=True) for index, document in zip(batch, states, strict=True)}

    def example(self, index: int, anchors_of=all_anchors) -> Example:
        document = self.corpus[index]
        return Example(document.input_ids, document.loss_mask, self.states[index], anchors_of(document.loss_mask))

    def scores(self, lr: float, share: float, seed: int) -> list[float]:
        """Returns the acceptance lengths on the new and the old held-out documents. At a rate of 0, nothing trains."""
        weights, masters = list(self.step.parameters()), [weight.clone() for weight in self.start]
        torch._foreach_copy_([weight.data for weight in weights], masters)
        if lr:
            self.train(weights, masters, lr, share, seed)
        return [measure(self.step, self.packer, map(self.example, part)).acceptance_length for part in self.held_out]

    def train(self, weights: list, masters: list, lr: float, share: float, seed: int) -> None:
        train = self.job.train.model_copy(update={"lr": lr})
        replayed = np.random.default_rng(seed).permutation(self.old)[: round(len(self.new) * share / (1 - share))]
        sizes = {"epochs": 1, "passes": train.passes, "batch_tokens": train.batch_tokens, "window_tokens": 10**9}
        schedule = Schedule(np.concatenate([self.new, replayed]), self.corpus.lengths, seed=seed, **sizes)
        adamw = torch.optim.AdamW(masters, betas=(0.9, 0.95), weight_decay=train.weight_decay, fused=True)
        sample = partial(sample_anchors, per_token=train.anchors_per_token)
        for number in range(1, schedule.steps + 1):
            examples = [
                self.example(visit.document, partial(sample, seed=(seed, visit.arrival), pass_index=visit.pass_index))
                for visit in schedule.visits(number)
            ]
            packs = list(self.packer.packs(examples))
            slots = sum(int(pack.labelled.sum()) for pack in packs)
            self.step.zero_grad()
            for pack in packs:
                (self.step(pack.to(DEVICE)).loss / slots).backward()
            for master, weight in zip(masters, weights, strict=True):
                master.grad = weight.grad.float()
            torch.nn.utils.clip_grad_norm_(masters, train.clip_norm)
            adamw.param_groups[0]["lr"] = learning_rate(train, number, schedule.steps)
            adamw.step()
            torch._foreach_copy_([weight.data for weight in weights], masters)


@cache
def trial_of_this_process(job_json: str, new: str, old: str) -> Trial:
    torch.set_num_threads(1)
    return Trial(TypeAdapter(Job).validate_json(job_json), Corpus(Path(new), {"old": Path(old)}))


def run_arm(setup: tuple[str, str, str], arm: tuple[float, float, int]) -> list[float]:
    print(arm, scores := trial_of_this_process(*setup).scores(*arm), flush=True)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafter")
    for name in ("--target", "--new", "--old"):
        parser.add_argument(name, required=True)
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-5, 1e-4, 3e-4, 6e-4])
    parser.add_argument("--share", type=float, nargs="+", default=[0, 0.25, 0.5])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=1, help="A small drafter leaves most of a GPU idle.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        values = {
            "run": {"dir": scratch, "device": DEVICE.type},
            "target": {"model": given.target},
            "drafter": {"init": given.drafter},
            "data": {"max_tokens": 640, "cache_dir": scratch, "replay_share": 0, "regenerate": False, "temperature": 0},
            "train": {"batch_tokens": 8192, "pack_tokens": 12288, "pack_anchors": 1024},
        }
        job = resolve(parse_config(values), Placement((), ()))
        corpora = [
            prepare_corpus(job.with_values({"data.files": (path,)}), None, print)[0] for path in (given.new, given.old)
        ]
        setup = (TypeAdapter(Job).dump_json(job).decode(), *(str(corpus.folder) for corpus in corpora))
        arms = [(0, 0, 0), *product(given.lr, given.share, range(given.seeds))]
        with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn")) as pool:
            results = dict(zip(arms, pool.map(partial(run_arm, setup), arms), strict=True))
    start = results[0, 0, 0]
    print(f"The start scores {start[0]:.3f} on the new traffic, and {start[1]:.3f} on the old.")
    print("| learning rate | share replayed | new traffic | old traffic |\n|---|---|---|---|")
    for lr, share in product(given.lr, given.share):
        changes = [[results[lr, share, seed][side] / start[side] - 1 for seed in range(given.seeds)] for side in (0, 1)]
        cells = [f"{statistics.mean(side):+.1%} ({min(side):+.1%} to {max(side):+.1%})" for side in changes]
        print(f"| {lr:g} | {share:g} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
