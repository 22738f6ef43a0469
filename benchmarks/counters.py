"""Prints drafters' acceptance lengths by vLLM's own counters, for the whole block.

    python benchmarks/counters.py runs/tuned/config.yaml --held-out --repeats 8
    python benchmarks/counters.py job.yaml 'bench.drafters=[runs/base,runs/tuned]' 'bench.prompts=[a.jsonl,b.jsonl]'
    python benchmarks/counters.py job.yaml 'bench.prompts=[a.jsonl]' --temperatures 0 0.7 --drafts greedy --evaluate

The requests state no sampling, unless `--temperatures` is given. `--held-out` sends the prompts of the run's own
validation, with its serve line's length, and compares with the run's score. With `--evaluate`, `draftline evaluate`
scores the files of prompts too. At a temperature each side samples its own responses, so a close comparison takes a
thousand responses or more.
"""

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, product
from pathlib import Path

import numpy as np

from draftline import api
from draftline.config import Config, load_config
from draftline.data.corpus import MAIN
from draftline.data.inputs import Reader
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.evaluation.verdict import Verdict
from draftline.jobs.job import Job
from draftline.launch.prepare import prepare_without_server
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import estimate_in
from draftline.serving.arms import Setup
from draftline.serving.bench import serving
from draftline.serving.line import as_scored, serve_line
from draftline.serving.trace import Request, Trace
from draftline.train.plan import DataPlan

STREAMS = 40  # Each stream sends the same number of prompts, so a file's last few may be left out.
HELD_OUT = "the held-out prompts"

Case = tuple[str, str, float | None]  # a drafter, a file of prompts and a temperature


def label(drafter: str, file: str, temperature: float | None) -> str:
    return f"{drafter} on {file} " + ("as served" if temperature is None else f"at temperature {temperature:g}")


def plan_of(config: Config) -> DataPlan:
    job = Job.read(RunFolder(config.run_dir).job)
    return DataPlan(job, prepare_without_server(Reader(config).read(job)).corpus)


def held_out_prompts(config: Config) -> list[list[int]]:
    plan = plan_of(config)
    documents = [plan.corpus[index] for index in plan.validation_sets[MAIN]]
    return [document.input_ids[: document.loss_mask.argmax()].tolist() for document in documents]


def scored_tokens(drafter: str) -> int | None:
    """Returns the number of speculative tokens at which a run's verdict scores its drafter."""
    run = RunFolder.containing(drafter)
    return Verdict.read(run.verdict).speculative_tokens if run and run.verdict.exists() else None


def counted(setup: Setup, files: dict[str, list[list[int]]], given: argparse.Namespace) -> dict[Case, float]:
    """Starts a vLLM for each drafter side by side, and returns the acceptance lengths."""
    job, lengths, servers = setup.job, {}, {}
    limit = job.bench.max_new_tokens
    sessions = {file: [[Request(np.array(prompt), limit)] for prompt in prompts] for file, prompts in files.items()}
    with ExitStack() as stack:
        logs, trace = Path(stack.enter_context(tempfile.TemporaryDirectory())), Trace([*chain(*sessions.values())])
        for number, (name, spec) in enumerate(setup.drafters.items()):
            arm = as_scored(job, name, (given.held_out and scored_tokens(name)) or spec.speculative_tokens)
            arm = replace(arm, sample_method=given.drafts or arm.sample_method)
            print(serve_line(job, arm, spec, setup.deployment), flush=True)
            servers[name] = stack.enter_context(serving(setup, arm, trace, logs / str(number)))
        for case in product(servers, files, given.temperatures):
            name, file, temperature = case
            streams = min(STREAMS, count := given.repeats * len(files[file]))
            sampling = None if temperature is None else job.serving.sampling_at(temperature)
            exactly = {"sessions": sessions[file], "requests_per_stream": count // streams, "holds_load": False}
            lengths[case] = servers[name](streams, sampling=sampling, **exactly).acceptance_length
            print(f"{label(*case)}: {lengths[case]:.3f}", flush=True)
    return lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[None])
    parser.add_argument("--drafts", choices=("greedy", "probabilistic"), help="in place of the line's own method")
    parser.add_argument("--repeats", type=int, default=1, help="how often each prompt is sent")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--held-out", action="store_true")
    modes.add_argument("--evaluate", action="store_true")
    given = parser.parse_intermixed_args()
    setup = Setup.of(config := load_config(given.config, [*given.overrides, f"bench.concurrency={STREAMS}"]))
    job = setup.job
    if given.held_out:
        prompts = held_out_prompts(config)
        room = min(job.data.max_new_tokens, job.data.max_tokens - max(map(len, prompts)))
        print(f"{len(prompts):,} prompts are held out, and each gets up to {room:,} new tokens.")
        best = str(job.folder.trained_drafter())  # The run's score says nothing of its starting drafter.
        setup = replace(setup, job=job.with_values({"bench.max_new_tokens": room}), drafters={best: job.spec})
        files = {HELD_OUT: prompts}
    elif not job.bench.prompts:
        parser.error("give --held-out, or bench.prompts")
    else:
        renderer, room = Renderer.of(job.target, job.serving), job.target.max_positions - job.bench.max_new_tokens
        files = {name: [prompt for _, prompt in read_prompts([name], renderer, room)] for name in job.bench.prompts}
    lengths = counted(setup, files, given)
    for case, length in lengths.items() if given.held_out else ():
        verdict = Verdict.read(job.folder.verdict)
        reported = estimate_in(job.folder.metrics.validations()[verdict.step], verdict.speculative_tokens).value
        print(f"{label(*case)}: {reported:.3f} by the run, or {reported / length:.3f} of vLLM's")
    for file, temperature in product(files, given.temperatures) if given.evaluate else ():
        options = api.Options(job.bench.max_new_tokens, temperature=temperature)
        for result in api.evaluate([*setup.drafters], job.target.name, file, options):
            case, length = (result.drafter, file, temperature), result.acceptance_length
            print(f"{label(*case)}: {length:.3f} by evaluate, or {length / lengths[case]:.3f} of vLLM's", flush=True)


if __name__ == "__main__":
    main()
