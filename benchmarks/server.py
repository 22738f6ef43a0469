"""Times vLLM's hidden states for Qwen3.6-27B's shape, with dummy weights, on one GPU of 80 GB or more.

    python benchmarks/server.py [KEY=VALUE ...] [--requests 32 128] [--flags=--quantization=fp8] [--profile]

The server is the one that a run starts. A document counts when its file is whole on the volume. Each measurement starts
and ends with an idle server, so a short one is a little too low.
"""

import argparse
import gzip
import json
import shlex
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from draftline.config import load_config
from draftline.hidden_states.pool import Pool
from draftline.launch.context import temporary_context
from reference import REFERENCE_CONFIG, TARGET, save_reference_shape, time_by_kind

KINDS_OF_KERNEL = {
    "idle": ("idle",),
    "DeltaNet": ("chunk_", "recompute_w_u", "solve_tril", "merge_16x16", "conv", "l2norm", "gdn"),
    "attention": ("flash",),  # FlashInfer's DeltaNet kernel has this word too, so it must be taken first.
    "products": ("gemm", "nvjet"),
    "norms, activations, casts and the rest": ("",),
}


def rate(pool: Pool, lengths: Sequence[int], requests: int) -> float:
    def request(ids: list[int]) -> None:  # The file is not checked, because that is the trainer's work.
        pool.send(lambda client: pool.volume.await_file(client.request_states(ids)).unlink(), len(ids))

    rng = np.random.default_rng()
    documents = [rng.integers(TARGET.vocab_size, size=length).tolist() for length in lengths]
    with ThreadPoolExecutor(requests) as threads:
        began = time.perf_counter()
        list(threads.map(request, documents))
        return sum(lengths) / (time.perf_counter() - began)


def profile(pool: Pool, traces: Path, requests: int) -> list[tuple[str, float]]:
    """Returns each kernel's name and microseconds. The last entry is the time in which no kernel ran."""
    httpx.post(f"{pool.job.server_urls[0]}/start_profile", timeout=None).raise_for_status()
    rate(pool, [1024] * 32, requests)
    httpx.post(f"{pool.job.server_urls[0]}/stop_profile", timeout=None).raise_for_status()
    events = json.loads(gzip.decompress(max(traces.glob("*.gz")).read_bytes()))["traceEvents"]
    kernels = sorted((e["ts"], e["dur"], e["name"]) for e in events if e.get("cat") == "kernel")
    ends = np.maximum.accumulate([start + duration for start, duration, _ in kernels])
    idle = sum(max(0, start - end) for (start, _, _), end in zip(kernels[1:], ends, strict=False))
    return [*((name, duration) for _, duration, name in kernels), ("idle", idle)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="for the reference config")
    parser.add_argument("--flags", default="", help="further flags for vLLM")
    parser.add_argument("--lengths", type=int, nargs="+", default=[300, 1024, 4096], help="of the documents")
    parser.add_argument("--tokens", type=int, default=131_072, help="in each measurement")
    parser.add_argument("--requests", type=int, nargs="+", default=[32], help="in flight")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--profile", action="store_true", help="also say where the GPU's time goes")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory(dir="/dev/shm") as volume:
        save_reference_shape(Path(model), given.tokenizer)
        settings = [f"target.model={model}", "drafter.init=null", "data.files=[sample:code]", "data.thinking=null"]
        settings += ["server.gpus=null", "handoff.quota=16GiB"]
        config = load_config(REFERENCE_CONFIG, [*settings, *given.overrides])
        flags, traces = ["--load-format=dummy", *shlex.split(given.flags)], Path(model, "traces")
        if given.profile:
            profiler = {"profiler": "torch", "torch_profiler_dir": str(traces), "ignore_frontend": True}
            profiler |= {"torch_profiler_with_stack": False, "torch_profiler_dump_cuda_time_total": False}
            profiler |= {"torch_profiler_activities": ["CUDA"]}
            flags.append(f"--profiler-config={json.dumps(profiler)}")
        with temporary_context(config.with_values({"server.extra_args": tuple(flags)}), states=Path(volume)) as context:
            context.await_server()
            pool = Pool(context.job, context.source.clients, probe=lambda _: None)
            rate(pool, given.lengths * 2, max(given.requests))  # This compiles the kernels.
            for length in given.lengths:
                for requests in given.requests:
                    speed = rate(pool, [length] * (given.tokens // length), requests)
                    print(f"Documents of {length:,} tokens, {requests} in flight: {speed:,.0f} tokens/s", flush=True)
            if given.profile:
                totals = time_by_kind(profile(pool, traces, given.requests[0]), KINDS_OF_KERNEL)
                print(", ".join(f"{kind} {spent / sum(totals.values()):.1%}" for kind, spent in totals.items()))


if __name__ == "__main__":
    main()
