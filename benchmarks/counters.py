"""Prints drafters' acceptance lengths by vLLM's own counters, for each file of prompts and each temperature.

    python benchmarks/counters.py job.yaml 'bench.drafters=[runs/base,runs/tuned]' 'bench.prompts=[a.jsonl,b.jsonl]'
    python benchmarks/counters.py job.yaml --temperatures 0 0.7 --evaluate

Each prompt is sent once. With `--evaluate`, `draftline evaluate` scores the same prompts too. At a temperature each
side samples its own responses, so a close comparison takes a thousand prompts or more.
"""

import argparse
import tempfile
from contextlib import ExitStack
from itertools import chain, product
from pathlib import Path

from draftline import api
from draftline.config import load_config
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.serving.arms import Setup
from draftline.serving.bench import serving
from draftline.serving.line import Arm

STREAMS = 40  # Each stream sends the same number of prompts, so a file's last few may be left out.


def label(drafter: str, file: str, temperature: float) -> str:
    return f"{drafter} on {file} at temperature {temperature:g}"


def counted(setup: Setup, temperatures: list[float], sample_method: str) -> dict[tuple[str, str, float], float]:
    """Starts a vLLM for each drafter side by side. Returns acceptance lengths by drafter, file and temperature."""
    job, bench, lengths = setup.job, setup.job.bench, {}
    renderer, room = Renderer.of(job.target, job.serving), job.target.max_positions - bench.max_new_tokens
    files = {name: [prompt for _, prompt in read_prompts([name], renderer, room)] for name in bench.prompts}
    with ExitStack() as stack:
        logs, prompts = Path(stack.enter_context(tempfile.TemporaryDirectory())), [*chain(*files.values())]
        servers = {
            name: stack.enter_context(
                serving(setup, Arm("dflash", tokens, name, sample_method), prompts, logs / str(i))
            )
            for i, (name, tokens) in enumerate(setup.drafters.items())
        }
        for name, file, temperature in product(servers, files, temperatures):
            streams = min(STREAMS, len(files[file]))
            settings = {"temperature": temperature, "requests_per_stream": len(files[file]) // streams}
            measured = servers[name](streams, files[file], bench.model_copy(update=settings))
            lengths[name, file, temperature] = measured.acceptance_length
            print(f"{label(name, file, temperature)}: {measured.acceptance_length:.3f}", flush=True)
    return lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0])
    parser.add_argument("--drafts", choices=("greedy", "probabilistic"), default="greedy", help="how vLLM drafts")
    parser.add_argument("--evaluate", action="store_true")
    given = parser.parse_intermixed_args()
    setup = Setup.of(load_config(given.config, [*given.overrides, f"bench.concurrency={STREAMS}"]))
    lengths, bench = counted(setup, given.temperatures, given.drafts), setup.job.bench
    for file, temperature in product(bench.prompts, given.temperatures) if given.evaluate else ():
        options = api.Options(bench.max_new_tokens, temperature=temperature)
        for result in api.evaluate([*setup.drafters], setup.job.target.name, file, options):
            case, length = (result.drafter, file, temperature), result.acceptance_length
            print(f"{label(*case)}: {length:.3f} by evaluate, or {length / lengths[case]:.3f} of vLLM's", flush=True)


if __name__ == "__main__":
    main()
