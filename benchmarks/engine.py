"""Times the transformers engine, including its writes, against plain transformers on one document at a time.

    python benchmarks/engine.py [--folder /dev/shm]

The target is a Qwen3.6-27B with random weights, made on the GPU, which needs about 65 GiB. Plain transformers has no
flash-linear-attention and no compiled kernel, and writes nothing. The engine has 32 requests in flight, as in training.
"""

import argparse
import inspect
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from draftline.config import parse_config
from draftline.extraction.transformers_engine import Engine
from draftline.hidden_states.files import StateShape, read_states
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.target.decoding import ATTENTION
from draftline.target.model import TargetModel
from reference import SPEC, TARGET, TOKENS, card, save_tokenizer

# transformers replaces these functions with faster kernels if it finds any.
SWAPPED = ("torch_chunk_gated_delta_rule", "causal_conv1d_fn")


def random_engine(folder: Path, layers: int) -> Engine:
    config = Qwen3_5TextConfig(
        vocab_size=TARGET.vocab_size,
        hidden_size=TARGET.hidden_size,
        intermediate_size=TARGET.ffn_size,
        num_hidden_layers=layers,
        num_attention_heads=TARGET.heads,
        num_key_value_heads=TARGET.kv_heads,
        head_dim=TARGET.head_dim,
        linear_num_key_heads=TARGET.linear_heads[0],
        linear_num_value_heads=TARGET.linear_heads[1],
        architectures=["Qwen3_5ForCausalLM"],
    )
    config.save_pretrained(folder)
    save_tokenizer(folder)
    settings = {
        "target": {"model": str(folder)},
        "drafter": {"mask_token_id": SPEC.mask_token_id},
        "server": {"engine": "transformers"},
        "handoff": {"dir": str(folder)},
    }
    job = resolve(parse_config(settings), Placement(("0",), ()))
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=ATTENTION).eval()
    return Engine(job, TargetModel(job.target, torch.device("cuda"), torch.bfloat16, model))


def plain(engine: Engine, ids: list[int]) -> tuple[torch.Tensor, ...]:
    in_torch = {name: inspect.unwrap(getattr(modeling, name)) for name in SWAPPED}
    with (
        torch.inference_mode(),
        torch.compiler.set_stance("force_eager"),
        patch.multiple(modeling, **in_torch),
    ):
        return engine.model.decoder(
            torch.tensor([ids]).cuda(), use_cache=False, output_hidden_states=True
        ).hidden_states


def rate(serve: Callable[[list[int]], object], documents: list[list[int]], in_flight: int) -> float:
    with ThreadPoolExecutor(in_flight) as threads:
        list(threads.map(serve, documents))  # This warms up every shape.
        torch.cuda.synchronize()
        began = time.perf_counter()
        list(threads.map(serve, documents))
        torch.cuda.synchronize()
    return sum(map(len, documents)) / (time.perf_counter() - began)


def distance(engine: Engine, ids: list[int]) -> float:
    """Returns the largest relative error of any tap, between the engine's file and plain transformers."""
    job, expected = engine.job, plain(engine, ids)
    shape = StateShape.of(job)
    states = read_states(engine.submit(ids, 1).result().states_path, np.array(ids), shape).cuda().float()
    pairs = [(states[:, i], expected[tap + 1][0].float()) for i, tap in enumerate(job.taps)]
    return max(((actual - reference).norm() / reference.norm()).item() for actual, reference in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default="/dev/shm", help="where the states go")
    parser.add_argument("--layers", type=int, default=TARGET.layers)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    workloads = {"1,024 tokens each": [TOKENS] * 64, "128 to 2,048 tokens": rng.integers(128, 2049, 64)}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        engine = random_engine(Path(folder), arguments.layers)
        print(card())
        for name, lengths in workloads.items():
            documents = [rng.integers(TARGET.vocab_size, size=length).tolist() for length in lengths]
            plain_rate = rate(lambda ids: plain(engine, ids), documents[:6], in_flight=1)
            engine_rate = rate(lambda ids: engine.submit(ids, 1).result().states_path.unlink(), documents, in_flight=32)
            print(
                f"{name:20} plain {plain_rate:7,.0f} tokens/s   engine {engine_rate:7,.0f}   "
                f"{engine_rate / plain_rate:.2f}x   states within {distance(engine, documents[0]):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
