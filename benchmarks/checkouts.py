"""Runs one job in several checkouts of draftline, in turn, and compares the speed of their training loops.

    git worktree add ../old 95ea0d6
    python benchmarks/checkouts.py benchmarks/race.yaml data.max_samples=600 train.lr=6e-4 --checkouts ../old .

The first checkout is the peer. With `--wide`, the target gets random weights of Llama-3.2-1B's width and vocabulary,
which decide the drafter's shape. It keeps its tokenizer, and has only a few layers, so that the states are soon ready.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from draftline.config import load_config
from draftline.runs.folder import RunFolder

WARM_UP_STEPS = 30
WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128_256, "num_hidden_layers": 10}
WIDE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "tie_word_embeddings": True}


def save_wide_target(folder: Path, tokenizer: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(LlamaConfig(**WIDE), dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    torch.cuda.empty_cache()


def steps_of(checkout: Path, config: str, settings: list[str], folder: Path) -> list[dict]:
    path = os.pathsep.join([str(checkout.resolve() / "src"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "draftline", "run", config, *settings, f"run.dir={folder}"]
    subprocess.run([*command, f"data.cache_dir={folder}-cache"], env=os.environ | {"PYTHONPATH": path}, check=True)
    return [line for line in RunFolder(folder).metrics.read() if "seconds" in line][WARM_UP_STEPS:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--checkouts", type=Path, nargs="+", required=True)
    parser.add_argument("--wide", action="store_true")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        settings, rates = given.overrides, []
        if given.wide:
            save_wide_target(Path(scratch, "target"), load_config(given.config, settings).target.model)
            settings = [*settings, f"target.model={scratch}/target"]
        for number, checkout in enumerate(given.checkouts):
            steps = steps_of(checkout, given.config, settings, Path(scratch, str(number)))
            rates.append(statistics.median(step["tokens"] / step["seconds"] for step in steps))
            parts = [key for key in ("seconds", "waited", "computing", "updating") if key in steps[0]]
            times = ", ".join(f"{key} {statistics.median(step[key] for step in steps):.4f}" for key in parts)
            print(f"{checkout}: {rates[-1]:,.0f} tokens/s, {rates[-1] / rates[0]:.2f}x. Medians: {times}", flush=True)


if __name__ == "__main__":
    main()
