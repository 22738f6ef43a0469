"""Measures the plugin in stock vLLM: the cost of recording, the pause of a swap, and the cost of stale prefixes.

    python benchmarks/plugin.py HuggingFaceTB/SmolLM2-1.7B-Instruct --drafters OLD NEW --prompts chat.jsonl
    python benchmarks/plugin.py reference --only pause -- --gdn-prefill-backend=triton

`reference` is Qwen3.6-27B's shape with dummy weights. Without `--drafters`, two random ones of the default shape are
made, and without `--prompts` the prompts are random too. Flags after `--` go to `vllm serve`.

Recording is timed in one server, in alternating rounds, because the plugin leaves out the requests that have `bench`'s
cache salt. A stale prefix was cached under the OLD drafter, and is continued by the NEW one. That needs real drafters.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import torch

from draftline.config import parse_config
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.drafter.modules import build_drafter
from draftline.drafter.store import Contents, write_drafter
from draftline.extraction import vllm_engine
from draftline.hidden_states.client import Client
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.runs.drafters import drafter_in, read_spec
from draftline.serving import load
from draftline.serving.swap import plugin_environment, server_status, swap
from draftline.serving.trace import Request
from draftline.system import node
from draftline.system.machine import free_port
from draftline.target.serving import Sampling
from reference import save_reference_shape

PARTS = ("recording", "pause", "prefixes")
DUMMY_FLAGS = ["--load-format=dummy", "--quantization=fp8", "--language-model-only", "--max-num-seqs=64"]


def random_drafter(job: Job, folder: Path) -> str:
    write_drafter(folder, Contents(job.spec, build_drafter(job.spec).bfloat16().state_dict()), job.target)
    return str(folder)


@contextmanager
def serving(job: Job, drafter: str, folder: Path, given: argparse.Namespace) -> Iterator[Client]:
    spec, port = read_spec(drafter, job.target), free_port()
    tokens = min(given.speculative_tokens, spec.speculative_tokens)
    speculation = {"method": spec.architecture.vllm_method, "model": drafter, "num_speculative_tokens": tokens}
    arguments = [job.target.name, "--speculative-config", json.dumps(speculation), *vllm_engine.device_flags(job)]
    arguments += ["--host=127.0.0.1", f"--port={port}", f"--dtype={job.server.dtype}", "--disable-uvicorn-access-log"]
    environment = vllm_engine.environment(job, os.environ) | plugin_environment(folder / "served", folder / "traffic")
    server = vllm_engine.start_vllm([*arguments, *given.flags], environment, log := folder / "vllm.log")
    try:
        client = Client(f"http://127.0.0.1:{port}", 600)
        while not client.is_ready():
            if server.exit_status is not None:
                sys.exit(log.read_text()[-6000:])
            time.sleep(1)
        yield client
    finally:
        server.stop(grace_seconds=20)


def connection(client: Client) -> httpx.Client:
    return httpx.Client(base_url=client.url, headers=client.headers, timeout=600, trust_env=False)


def time_recording(client: Client, prompts: list[list[int]], given: argparse.Namespace) -> None:
    sessions = [[Request(np.array(prompt), given.new_tokens)] for prompt in prompts]

    def rate(salt: str) -> float:
        with patch.object(load, "SALT_PREFIX", salt):
            return load.measure(client, sessions, given.concurrency, given.requests, Sampling()).tokens_per_second

    salts, costs = {"off": load.SALT_PREFIX, "on": "recorded-"}, []
    rate(salts["off"])
    for number in range(given.rounds):
        rates = {name: rate(salts[name]) for name in sorted(salts, reverse=number % 2)}
        costs.append(1 - rates["on"] / rates["off"])
        print(f"  {rates['off']:,.0f} tokens/s without recording, and {rates['on']:,.0f} with it", flush=True)
    error = statistics.stdev(costs) / len(costs) ** 0.5
    print(f"Recording costs {statistics.mean(costs):.1%} (standard error {error:.1%}) at {given.concurrency} requests.")
    print(f"  {server_status(client.url).recording.requests}")


def time_swaps(client: Client, prompts: list[list[int]], drafters: list[str], given: argparse.Namespace) -> None:
    """Each stream notes when its tokens arrive. A request that fails or ends early ends the benchmark."""
    is_done, numbers, arrivals = threading.Event(), count(), [[] for _ in range(given.concurrency)]

    def stream(times: list[float]) -> None:
        with connection(client) as http:
            while not is_done.is_set():
                body = {"prompt": prompts[next(numbers) % len(prompts)], "max_tokens": given.new_tokens, "stream": True}
                body |= {"temperature": 0, "ignore_eos": True}
                with http.stream("POST", "/v1/completions", json=body) as reply:
                    last = None
                    for line in filter(lambda line: line.startswith("data: {"), reply.raise_for_status().iter_lines()):
                        times.append(time.perf_counter())
                        last = line
                assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length", last

    def longest_silence(began: float) -> float:
        time.sleep(1)
        moments = sorted(moment for times in arrivals for moment in [*times] if moment > began)
        return max(later - earlier for earlier, later in pairwise([began, *moments, time.perf_counter()]))

    with ThreadPoolExecutor(given.concurrency) as threads:
        streams = [threads.submit(stream, times) for times in arrivals]
        try:
            time.sleep(5)
            began = time.perf_counter()
            time.sleep(3)
            print(f"With no swap, the server sends no token for at most {longest_silence(began):.2f} s.")
            for number in range(1, given.rounds + 1):
                began = time.perf_counter()
                pause = swap(drafters[number % 2], client.url).drafter.pause_seconds
                whole = time.perf_counter() - began
                silence = longest_silence(began)
                print(f"  A swap: no token for {silence:.2f} s, {pause:.2f} s by the server, {whole:.1f} s in all")
        finally:
            is_done.set()
    for finished in streams:
        finished.result()
    print(f"All {next(numbers):,} requests were answered in full.")


def compare_prefixes(client: Client, prompts: list[list[int]], drafters: list[str], given: argparse.Namespace) -> None:
    def ask(salt: str, limit: int) -> str:
        before, body = client.counters(), {"max_tokens": limit, "temperature": 0, "cache_salt": salt}
        with connection(client) as http, ThreadPoolExecutor(given.concurrency) as threads:
            for reply in threads.map(lambda p: http.post("/v1/completions", json=body | {"prompt": p}), prompts):
                reply.raise_for_status()
        counted = client.counters() - before
        rounds, accepted = (counted[f"vllm:spec_decode_num_{name}_total"] for name in ("drafts", "accepted_tokens"))
        queries, hits = (counted[f"vllm:prefix_cache_{name}_total"] for name in ("queries", "hits"))
        return f"{1 + accepted / max(1, rounds):.3f}, with {hits / max(1, queries):.0%} of the prompts' tokens cached"

    stale, fresh = uuid.uuid4().hex, uuid.uuid4().hex
    swap(drafters[0], client.url)
    print(f"The old drafter's acceptance length is {ask(stale, given.new_tokens)}.")
    swap(drafters[1], client.url)
    print(f"The new one's, on the old one's prefixes, is {ask(stale, given.new_tokens)}.")
    ask(fresh, 1)
    print(f"The new one's, on its own prefixes, is {ask(fresh, given.new_tokens)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model, or `reference`")
    parser.add_argument("--drafters", nargs=2, metavar=("OLD", "NEW"), help="folders, or runs")
    parser.add_argument("--prompts")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--requests", type=int, default=6, help="for each stream in a round")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--speculative-tokens", type=int, default=7)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for `reference`")
    ours = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    given = parser.parse_args(ours)
    given.flags = ["--max-model-len=2048", *sys.argv[len(ours) + 2 :]]
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = Path(scratch), given.model
        if model == "reference":
            model = str(save_reference_shape(folder / "target", given.tokenizer))
            given.flags[:0] = DUMMY_FLAGS
        device = "cuda" if torch.cuda.is_available() else "cpu"
        config = parse_config({"run": {"dir": scratch, "device": device}, "target": {"model": model}})
        job = resolve(config, Placement.of(config, together=False))
        drafters = [drafter_in(node.placed_model(name)) for name in given.drafters or ()]
        drafters = drafters or [random_drafter(job, folder / name) for name in ("old", "new")]
        if given.prompts:
            renderer, room = Renderer.of(job.target, job.serving), 2047 - given.new_tokens
            prompts = [prompt for _, prompt in read_prompts([given.prompts], renderer, room, limit=256)]
        else:
            prompts = np.random.default_rng(0).integers(min(job.target.vocab_size, 32_000), size=(256, 256)).tolist()
        with serving(job, drafters[0], folder, given) as client:
            if "recording" in given.only:
                time_recording(client, prompts, given)
            if "pause" in given.only:
                time_swaps(client, prompts, drafters, given)
            if "prefixes" in given.only and given.drafters:
                compare_prefixes(client, prompts, drafters, given)


if __name__ == "__main__":
    main()
