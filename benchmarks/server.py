"""Times vLLM's hidden states for Qwen3.6-27B's shape, with dummy weights, on one GPU of 80 GB or more.

    python benchmarks/server.py [KEY=VALUE ...] [--requests 32 128] [--flags=--quantization=fp8]

The server is the one that a run starts. A document counts when its file is whole on the volume.
"""

import argparse
import shlex
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from draftline.config import load_config
from draftline.launch.context import StageContext, temporary_context
from reference import REFERENCE_CONFIG, TARGET, save_reference_shape


def rate(context: StageContext, lengths: Sequence[int], requests: int) -> float:
    rng = np.random.default_rng()
    documents = [rng.integers(TARGET.vocab_size, size=length).tolist() for length in lengths]
    with ThreadPoolExecutor(requests) as threads:
        began = time.perf_counter()
        list(threads.map(lambda ids: context.fetch_states(ids).unlink(), documents))
        return sum(lengths) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="for the reference config")
    parser.add_argument("--flags", default="", help="further flags for vLLM")
    parser.add_argument("--lengths", type=int, nargs="+", default=[300, 1024, 4096], help="of the documents")
    parser.add_argument("--tokens", type=int, default=65536, help="in each measurement")
    parser.add_argument("--requests", type=int, nargs="+", default=[32], help="in flight")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory(dir="/dev/shm") as volume:
        save_reference_shape(Path(model), given.tokenizer)
        settings = [f"target.model={model}", "drafter.init=null", "data.files=[sample:code]", "data.thinking=null"]
        settings += ["server.gpus=null", "handoff.quota=16GiB"]
        config = load_config(REFERENCE_CONFIG, [*settings, *given.overrides])
        config = config.with_values({"server.extra_args": ("--load-format=dummy", *shlex.split(given.flags))})
        with temporary_context(config, states=Path(volume)) as context:
            context.await_server()
            rate(context, given.lengths * 2, max(given.requests))  # This compiles the kernels.
            for length in given.lengths:
                for requests in given.requests:
                    speed = rate(context, [length] * (given.tokens // length), requests)
                    print(f"Documents of {length:,} tokens, {requests} in flight: {speed:,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
