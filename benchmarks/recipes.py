"""Trains one drafter for each recipe, and prints its held-out acceptance lengths as a line of JSON.

    echo 'spark drafter.architecture=dspark seconds=15' | python benchmarks/recipes.py job.yaml --temperature 0.7

Each line of the input is a recipe: a name, and then KEY=VALUE overrides of the config. The config's data must be the
target's own text, from `draftline regenerate`. A recipe uses the real data plan, step and optimizer. transformers
computes the hidden states once for all recipes, and they stay on the GPU. With a data.temperature, which must be that
of the text, each set is scored twice: with greedy drafts, and with sampled drafts.

A recipe with `seconds=N` gets that much time in its steps, and makes as many passes as fit. Otherwise it takes the
steps that its config gives it. `documents=N` trains on only so many, and keeps the held-out ones.

A score has the acceptance length for each number of speculative tokens, from 1 up.
"""

import argparse
import gc
import json
import os
import shlex
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from draftline.config import load_config
from draftline.data.conversation import Document
from draftline.data.corpus import MAIN, Corpus
from draftline.data.inputs import Reader
from draftline.data.prepare import prepare_corpus
from draftline.data.schedule import Schedule
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.pack import Example, Pack, Packer
from draftline.drafter.step import Step
from draftline.drafter.store import save_drafter
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling
from draftline.target.shared import load_shared
from draftline.train.loop import learning_rate
from draftline.train.plan import DataPlan
from draftline.train.start import first_drafter
from draftline.train.worker import objective_of
from draftline.train.zero import ZeroEngine, join_workers

CUDA = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda", 0), torch.bfloat16) if CUDA else (torch.device("cpu"), torch.float32)
MAX_PASSES, WHOLE_WINDOW, DOCUMENTS_AT_ONCE = 200, 10**9, 64
OWN_KEYS = ("seconds=", "documents=")


class States:
    """Holds the target, and the states and labels of every document that a recipe has asked for."""

    def __init__(self) -> None:
        self.model = cache(lambda target: TargetModel(target, DEVICE, DTYPE))
        self.known: dict[tuple, dict[bytes, tuple]] = defaultdict(dict)

    def examples(self, job: Job, documents: list[Document]) -> list[Example]:
        model, known = self.model(job.target), self.known[job.target, job.served_layers]
        missing = sorted((d.input_ids for d in documents if d.input_ids.tobytes() not in known), key=len)
        for first in range(0, len(missing), DOCUMENTS_AT_ONCE):
            batch = missing[first : first + DOCUMENTS_AT_ONCE]
            for ids, states in zip(
                batch, model.states([ids.tolist() for ids in batch], job.served_layers), strict=True
            ):
                known[ids.tobytes()] = states, model.next_tokens(states[:, -1]).cpu().numpy()
        has_labels = job.spec.vocab_size == job.target.vocab_size  # The kept ones are from the whole vocabulary.
        return [
            Example(d.input_ids, d.loss_mask, states, all_anchors(d.loss_mask), labels if has_labels else None)
            for d in documents
            for states, labels in [known[d.input_ids.tobytes()]]
        ]

    def sampled_again(self, job: Job, examples: list[Example], sampling: Sampling) -> list[Example]:
        prompts = [example.input_ids[: example.loss_mask.argmax()].tolist() for example in examples]
        torch.manual_seed(0)
        responses = self.model(job.target).generate(prompts, [job.data.max_new_tokens] * len(prompts), sampling)
        pairs = [(p, p + r) for p, r in zip(prompts, responses, strict=True) if len(r) > 1]
        return self.examples(job, [Document(np.array(ids), np.arange(len(ids)) >= len(p)) for p, ids in pairs])


def plan_of(config: str, settings: list[str]) -> DataPlan:
    request = load_config(config, settings)
    inputs = Reader(request, resumes=False).read(resolve(request, Placement((), ())))
    folders = {
        part: prepare_corpus(inputs.job_for(part), None, lambda _: None, rows)[0].folder
        for part, rows in inputs.parts.items()
    }
    return DataPlan(inputs.job, Corpus(folders.pop(MAIN), folders))


class Recipe:
    def __init__(self, config: str, overrides: list[str], states: States, temperature: float | None = None) -> None:
        own = dict(word.split("=") for word in overrides if word.startswith(OWN_KEYS))
        self.seconds = float(own.get("seconds", 0))
        fixed = [f"run.device={DEVICE.type}", f"train.window_tokens={WHOLE_WINDOW}", "data.regenerate=false"]
        fixed += [f"train.passes={MAX_PASSES}"] * bool(self.seconds)
        self.plan = plan = plan_of(config, [*fixed, *(word for word in overrides if not word.startswith(OWN_KEYS))])
        job, train = plan.job, plan.job.train
        self.documents = np.random.default_rng(0).permutation(plan.split.training)[: int(own.get("documents", 10**9))]
        if "documents" in own:
            sizes = {"passes": plan.passes, "batch_tokens": train.batch_tokens, "window_tokens": WHOLE_WINDOW}
            plan.schedule = Schedule(self.documents, plan.excerpts.lengths, seed=job.run.seed, epochs=1, **sizes)

        shared = load_shared(job.target, DEVICE, DTYPE)
        drafter, draft_tokens = first_drafter(plan, job.spec, shared, done=0)
        self.step = Step(drafter.to(DEVICE, DTYPE), shared, objective_of(job), draft_tokens, CUDA, train.fp8)
        self.packer = Packer(job.spec, train.pack_tokens, train.pack_anchors, CUDA, CUDA, train.cuda_graphs)
        self.engine = ZeroEngine(self.step, train)
        self.engine.warm_up(self.packer.blank(DTYPE, *(train.pack_tokens, train.pack_anchors) * CUDA))

        self.examples = states.examples(job, [plan.corpus[index] for index in range(len(plan.corpus))])
        self.sets = {
            part: ([self.examples[index] for index in indices], job.serving)
            for part, indices in plan.validation_sets.items()
        }
        if temperature:
            serving = job.serving.model_copy(update={"temperature": temperature})
            self.sets["sampled"] = states.sampled_again(job, self.sets[MAIN][0], serving.sampling), serving

    def scores(self) -> dict[str, dict]:
        scores = {}
        for part, (held, serving) in self.sets.items():
            for method in ("greedy", "probabilistic") if serving.temperature else ("greedy",):
                stats = measure(
                    self.step, self.packer, held, serving.model_copy(update={"draft_sample_method": method})
                )
                score = {"lengths": np.round(stats.by_length, 3).tolist(), "loss": round(stats.loss / stats.slots, 4)}
                scores[part + ", sampled drafts" * (method != "greedy")] = score
        return scores

    def packs(self, number: int) -> tuple[list[Pack], int]:
        """Returns a step's packs, and their labelled slots."""
        pairs = zip(self.plan.schedule.visits(number), self.plan.training_tasks(number), strict=True)
        packs = list(self.packer.packs(replace(self.examples[v.document], anchors=task.anchors) for v, task in pairs))
        return [pack.to(DEVICE) for pack in packs], sum(int(pack.labelled.sum()) for pack in packs)

    def train(self) -> dict[str, float]:
        engine, schedule = self.engine, self.plan.schedule
        steps, upcoming, times, losses = schedule.steps, self.packs(1), [], []
        while (number := len(losses) + 1) <= steps:
            loss, _ = engine.update(*upcoming, learning_rate(self.plan.job.train, number, steps))
            upcoming = self.packs(min(number + 1, schedule.steps))  # The GPU is still updating the weights.
            losses.append(loss.item())
            times.append((engine.computing_seconds + engine.updating_seconds, engine.updating_seconds))
            if self.seconds and number % 20 == 0:
                steps = min(schedule.steps, round(self.seconds / np.median(times, 0)[0]))
        visits = sum(len(schedule.visits(number + 1)) for number in range(len(losses)))
        ms, update_ms = np.round(1000 * np.median(times, 0), 1)
        sizes = {"steps": len(losses), "passes": round(visits / len(self.documents), 1)}
        return sizes | {"ms": ms, "update_ms": update_ms, "last_loss": round(np.mean(losses[-len(losses) // 20 :]), 4)}

    def run(self, out: Path | None) -> dict:
        job = self.plan.job
        result = ({"start": self.scores()} if job.drafter.init else {}) | self.train() | {"scores": self.scores()}
        if out:
            save_drafter(out, self.step, job.target, serving=job.serving)
        self.engine.close()
        return result


def set_up(scratch: str) -> States:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    join_workers(DEVICE, 0, 1, f"file://{scratch}/meet", 600)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would build a new plan for each length.
    torch._dynamo.config.recompile_limit = 64  # Each shape of drafter adds two.
    return States()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--temperature", type=float, help="also score responses that are sampled at this temperature")
    parser.add_argument("--out", type=Path, help="a folder for the drafters")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        states = set_up(scratch)
        for name, *overrides in map(shlex.split, filter(str.strip, sys.stdin)):
            recipe = Recipe(given.config, [f"run.dir={scratch}/run", *overrides], states, given.temperature)
            result = recipe.run(given.out and given.out / name)
            print(json.dumps({"name": name, "overrides": shlex.join(overrides)} | result), flush=True)
            del recipe
            gc.collect()  # DeepSpeed's engine refers to itself.


if __name__ == "__main__":
    main()
