"""Measures the parity check's error for correct bf16 states, and for a tap that is one layer off.

    python benchmarks/noise.py [--model NAME] [--folder /dev/shm]

With no model it makes a Qwen3.6-27B with random weights on the GPU, which needs 65 GiB there and 55 in the folder.
The bf16 side is the transformers engine, and the reference is the parity check's own: fp32, one layer at a time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from draftline.data.forms import read_row
from draftline.data.render import Renderer, join_turns
from draftline.hidden_states.parity import LIMITS, Comparison
from draftline.jobs.job import PROBE_TOKENS
from draftline.system.node import data_path
from draftline.target.config import read_target
from draftline.target.layerwise import reference_states
from draftline.target.shared import load_shared
from draftline.target.taps import default_taps, served_layers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def serve(folder: Path, name: str | None) -> None:
    """Computes the bf16 states. It runs in its own process, like a server, so the reference shares no kernels."""
    from draftline.target.model import TargetModel

    if name:
        model, renderer = TargetModel(read_target(name), DEVICE, torch.bfloat16), Renderer(name)
        documents = (
            join_turns(renderer.turns(read_row(line, "sample")))[0] for line in data_path("sample:code").open()
        )
        ids = max((document.input_ids.tolist() for document in documents), key=len)
    else:
        from engine import random_engine

        model = random_engine(folder, 64).model
        model.model.save_pretrained(folder, max_shard_size="4GB")
        ids = np.random.default_rng(0).integers(model.target.vocab_size, size=PROBE_TOKENS).tolist()
    torch.save((ids, model.states([ids], range(model.target.layers))[0].cpu()), folder / "served.pt")


def compare(folder: Path, name: str | None) -> None:
    target, (ids, served) = read_target(name or str(folder)), torch.load(folder / "served.pt")
    began = time.perf_counter()
    reference = reference_states(target, ids, DEVICE)
    memory = f", in {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB of the GPU" if DEVICE.type == "cuda" else ""
    print(f"The reference for {len(ids):,} tokens took {time.perf_counter() - began:.0f} s{memory}.")
    for layer in served_layers(default_taps(target.layers), target.layers):
        right, wrong = (Comparison(served[:, [given]], reference, [layer]) for given in (layer, layer - 1))
        verdicts = [comparison.diagnosis(LIMITS["bfloat16"]) or "Passes." for comparison in (right, wrong)]
        print(f"layer {layer:2}: {right.error:.3f}. {verdicts[0]} One layer off: {wrong.error:.3f}. {verdicts[1]}")
    shared = load_shared(target, DEVICE, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)
    last_layers = served[:, -1], reference[:, -2]
    actual, expected = (shared.logits(states.to(DEVICE)).float().log_softmax(-1) for states in last_layers)
    print(f"The predictions diverge by {(expected.exp() * (expected - actual)).sum(-1).mean():.4f} nats a token.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a Hub name or a folder")
    parser.add_argument("--folder", default="/dev/shm")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(Path(arguments.folder), arguments.model)
        return
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        subprocess.run([sys.executable, *sys.argv, "--serve", f"--folder={folder}"], check=True)
        compare(Path(folder), arguments.model)


if __name__ == "__main__":
    main()
