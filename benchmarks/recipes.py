"""Trains one drafter for each recipe, and prints its held-out acceptance lengths as a line of JSON.

    echo 'spark drafter.architecture=dspark seconds=15' | python benchmarks/recipes.py job.yaml --temperature 0.7

Each line of the input is a recipe: a name, and then KEY=VALUE overrides of the config. The config's data must be the
target's own text, from `draftline regenerate`. A recipe uses the real data plan, step and optimizer, on hidden states
that transformers computes once for all recipes. With a data.temperature, which must be that of the text, each set is
scored twice: with greedy drafts, and with sampled drafts.

Several processes compile and load side by side, but they take turns on the GPU, so each step is timed alone. A
recipe with `seconds=N` gets that much time in its steps, and makes as many passes as fit. Otherwise it takes the steps
that its config gives it. `documents=N` trains on only so many, and keeps the held-out ones.

A score has the acceptance length for each number of speculative tokens, from 1 up.
"""

import argparse
import fcntl
import json
import multiprocessing
import os
import shlex
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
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
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Step
from draftline.drafter.store import save_drafter
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling, ServingSettings
from draftline.target.shared import load_shared
from draftline.train.loop import learning_rate
from draftline.train.plan import DataPlan
from draftline.train.worker import objective_of

CUDA = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda", 0), torch.bfloat16) if CUDA else (torch.device("cpu"), torch.float32)
MAX_PASSES = 200
OWN_KEYS = ("seconds=", "documents=")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def examples_of(job: Job, path: Path, write: Callable[[TargetModel], list[Document]]) -> list[Example]:
    """Returns the documents that `write` gives, with their states and labels. The first process to ask saves them."""
    with locked(path):
        if not path.exists():
            torch.backends.cuda.enable_cudnn_sdp(False)
            model, rows = TargetModel(job.target, DEVICE, DTYPE), []
            documents = write(model)
            for first in range(0, len(documents), 128):
                batch = documents[first : first + 128]
                states = model.states([document.input_ids.tolist() for document in batch], job.served_layers)
                rows.append((torch.cat(states).cpu(), torch.cat([model.next_tokens(s[:, -1]) for s in states]).cpu()))
            torch.save((documents, rows), path)
    documents, rows = torch.load(path, mmap=True, weights_only=False)
    lengths = [[len(d.input_ids) for d in documents[first : first + 128]] for first in range(0, len(documents), 128)]
    parts = (pair for row, sizes in zip(rows, lengths) for pair in zip(*(tensor.split(sizes) for tensor in row)))  # noqa: B905
    return [
        Example(document.input_ids, document.loss_mask, states, all_anchors(document.loss_mask), labels.numpy())
        for document, (states, labels) in zip(documents, parts, strict=True)
    ]


def all_documents(corpus: Corpus, _model: TargetModel) -> list[Document]:
    return [corpus[index] for index in range(len(corpus))]


def sampled_again(job: Job, examples: list[Example], sampling: Sampling, model: TargetModel) -> list[Document]:
    prompts = [example.input_ids[: example.loss_mask.argmax()].tolist() for example in examples]
    torch.manual_seed(0)
    responses = model.generate(prompts, [job.data.max_new_tokens] * len(prompts), sampling)
    pairs = zip(prompts, responses, strict=True)
    return [Document(np.array(p + r), np.arange(len(p + r)) >= len(p)) for p, r in pairs if len(r) > 1]


def train(given: argparse.Namespace, scratch: Path, name: str, overrides: list[str]) -> dict:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR=DEVICE.type)
    from draftline.train.start import first_drafter  # These import DeepSpeed, which reads the variables above.
    from draftline.train.zero import ZeroEngine, join_workers

    own = dict(word.split("=") for word in overrides if word.startswith(OWN_KEYS))
    seconds, settings = float(own.get("seconds", 0)), [word for word in overrides if not word.startswith(OWN_KEYS)]
    fixed = [f"run.dir={scratch}/run", f"run.device={DEVICE.type}", f"train.window_tokens={10**9}"]
    fixed += [f"train.passes={MAX_PASSES}"] * bool(seconds)
    request = load_config(given.config, [*fixed, "data.regenerate=false", *settings])
    job = resolve(request, Placement((), ()))
    config, spec = job.train, job.spec
    seeded = job.with_values({"run.seed": 0})  # Every seed replays the same rows, so their states are computed once.
    inputs = Reader(request, resumes=False).read(seeded)
    parts = {
        part: prepare_corpus(inputs.job_for(part), None, lambda _: None, rows)[0] for part, rows in inputs.parts.items()
    }
    plan = DataPlan(job, Corpus(parts[MAIN].folder, {part: parts[part].folder for part in parts if part != MAIN}))
    documents = np.random.default_rng(0).permutation(plan.split.training)[: int(own.get("documents", 10**9))]
    if "documents" in own:
        sizes = {"epochs": 1, "passes": plan.passes, "batch_tokens": config.batch_tokens, "window_tokens": 10**9}
        plan.schedule = Schedule(documents, plan.excerpts.lengths, seed=job.run.seed, **sizes)

    join_workers(DEVICE, 0, 1, f"file://{scratch}/meet-{os.getpid()}", 600)
    shared = load_shared(job.target, DEVICE, DTYPE)
    drafter, draft_tokens = first_drafter(plan, spec, shared, done=0)
    step = Step(drafter.to(DEVICE, DTYPE), shared, objective_of(job), draft_tokens, CUDA, config.fp8)
    packer = Packer(spec, config.pack_tokens, config.pack_anchors, CUDA, CUDA, config.cuda_graphs)
    engine = ZeroEngine(step, config)
    engine.warm_up(packer.blank(DTYPE, config.pack_tokens, config.pack_anchors))

    corpora = [parts[part] for part in plan.corpus.parts]
    examples = [e for c in corpora for e in examples_of(job, scratch / c.folder.name, partial(all_documents, c))]
    if draft_tokens is not None:  # The saved labels are from the whole vocabulary.
        examples = [replace(example, labels=None) for example in examples]
    sets: dict[str, tuple[list[Example], ServingSettings]] = {
        part: ([examples[index] for index in indices], job.serving) for part, indices in plan.validation_sets.items()
    }
    if given.temperature:
        serving = job.serving.model_copy(update={"temperature": given.temperature})
        write = partial(sampled_again, job, sets[MAIN][0], serving.sampling)
        sets["sampled"] = examples_of(job, scratch / f"{parts[MAIN].folder.name}-sampled", write), serving

    def scores() -> dict[str, dict]:
        lengths = {}
        for part, (held, serving) in sets.items():
            for method in ("greedy", "probabilistic") if serving.temperature else ("greedy",):
                stats = measure(step, packer, held, serving.model_copy(update={"draft_sample_method": method}))
                score = {"lengths": np.round(stats.by_length, 3).tolist(), "loss": round(stats.loss / stats.slots, 4)}
                lengths[part + ", sampled drafts" * (method != "greedy")] = score
        return lengths

    result = {"name": name, "overrides": shlex.join(overrides)} | ({"start": scores()} if job.drafter.init else {})
    number, steps, visits, times, updates, losses = 0, plan.schedule.steps, 0, [], [], []
    while (number := number + 1) <= steps:
        pairs = zip(plan.schedule.visits(number), tasks := plan.training_tasks(number), strict=True)
        packs = list(packer.packs(replace(examples[visit.document], anchors=task.anchors) for visit, task in pairs))
        slots, packs = sum(int(pack.labelled.sum()) for pack in packs), [pack.to(DEVICE) for pack in packs]
        with locked(scratch / "gpu"):
            began = time.perf_counter()
            losses.append(engine.update(packs, slots, learning_rate(config, number, steps))[0].item())
            times.append(time.perf_counter() - began)
        updates.append(engine.updating_seconds)
        visits += len(tasks)
        if seconds and number % 20 == 0:  # The quicker steps are those that no other process disturbed.
            steps = min(plan.schedule.steps, round(seconds / np.quantile(times, 0.25)))
    if given.out:
        save_drafter(given.out / name, step, job.target, serving=job.serving)
    result |= {"steps": len(times), "passes": round(visits / len(documents), 1)}
    result |= {key: round(1000 * np.quantile(of, 0.25), 1) for key, of in (("ms", times), ("update_ms", updates))}
    return result | {"last_loss": round(np.mean(losses[-len(losses) // 20 :]), 4), "scores": scores()}


def run(given: argparse.Namespace, scratch: Path, line: str) -> None:
    name, *overrides = shlex.split(line)
    try:
        print(json.dumps(train(given, scratch, name, overrides)), flush=True)
    except Exception:
        print(f"{name} failed: {traceback.format_exc()}", file=sys.stderr, flush=True)


def in_new_process(*arguments: object) -> None:
    (process := multiprocessing.get_context("spawn").Process(target=run, args=arguments)).start()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--temperature", type=float, help="also score responses that are sampled at this temperature")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a folder for the drafters")
    parser.add_argument("--folder", default="/dev/shm", help="in memory, with room for all the states")
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=given.folder) as scratch,
        ThreadPoolExecutor(given.processes) as pool,
    ):
        list(pool.map(partial(in_new_process, given, Path(scratch)), filter(str.strip, sys.stdin)))


if __name__ == "__main__":
    main()
