"""Times `draftline regenerate` beside `vllm bench throughput`, on one GPU and the same prompts and response lengths.

    python benchmarks/regenerate.py HuggingFaceTB/SmolLM2-135M-Instruct prompts.jsonl
    python benchmarks/regenerate.py reference prompts.jsonl --rows 400 --peer='--max-num-seqs=128'

`reference` is Qwen3.6-27B's shape with dummy weights and a small model's tokenizer. The peer is vLLM's offline engine,
with no HTTP, no chat template and no file to write, and it runs once for each `--peer`. It always samples at
temperature 1, so draftline does too. Neither side's time includes the start of vLLM.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from draftline.data.generated import RECORD
from reference import save_reference_shape


def rate_of(command: list[str], pattern: str) -> float:
    done = subprocess.run([sys.executable, "-m", *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not (found := re.search(pattern, done.stdout)):
        sys.exit(done.stdout[-6000:])
    return float(found[1].replace(",", ""))


def as_sharegpt(regenerated: Path, model: str, path: Path) -> int:
    """Writes the same prompts for the peer, each with a filler as long as our response. Returns their number."""
    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    for line in regenerated.open():
        document = json.loads(line)[RECORD]["documents"][0]
        start, end = document["responses"][0]
        turns = (tokenizer.decode(document["input_ids"][:start]), " the" * max(4, end - start))
        rows.append({"conversations": [{"value": text} for text in turns]})
    path.write_text(json.dumps(rows))
    return len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model, or `reference`")
    parser.add_argument("prompts")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for `reference`")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--flags", default="", help="for vLLM on both sides")
    parser.add_argument("--ours", action="append", help="further KEY=VALUE overrides, for one run of draftline each")
    parser.add_argument("--peer", action="append", help="further flags, for one run of the peer each")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, model, flags = Path(scratch), given.model, shlex.split(given.flags)
        if model == "reference":
            model = str(save_reference_shape(Path(tempfile.gettempdir(), "reference-shape"), given.tokenizer))
            flags += ["--load-format=dummy", "--language-model-only"]
        data = {"files": [given.prompts], "max_samples": given.rows, "max_new_tokens": given.new_tokens}
        data |= {"max_tokens": given.new_tokens + 767, "temperature": 1}
        config = {"target": {"model": model}, "data": data, "server": {"engine": "vllm", "extra_args": flags}}
        (folder / "job.yaml").write_text(json.dumps(config))
        rates = {}
        for number, overrides in enumerate(given.ours or [""]):
            out = folder / f"{number}.jsonl"
            command = ["draftline", "regenerate", str(folder / "job.yaml"), *shlex.split(overrides), f"--out={out}"]
            rates[overrides] = rate_of(command, r"Regenerated at ([\d,]+) tokens/s")
            print(f"draftline {overrides}: {rates[overrides]:,.0f} tokens/s", flush=True)
        rows = as_sharegpt(folder / "0.jsonl", model, folder / "peer.json")
        command = ["vllm.entrypoints.cli.main", "bench", "throughput", f"--model={model}", f"--num-prompts={rows}"]
        command += [f"--dataset-path={folder}/peer.json", f"--max-model-len={given.new_tokens + 768}", *flags]
        best = 0.0
        for peer in given.peer or [""]:
            rate = rate_of(command + shlex.split(peer), r"([\d.]+) output tokens/s")
            print(f"vllm bench throughput {peer}: {rate:,.0f} tokens/s", flush=True)
            best = max(best, rate)
    for overrides, rate in rates.items():
        print(f"draftline {overrides}: {rate / best:.2f} of the peer's best")


if __name__ == "__main__":
    main()
