"""Records what a release stores, for test_released.py. Run it with that release on the PYTHONPATH.

    python tests/released/record.py tests/released/95ea0d6

It writes NAME.tar.xz with a tiny target, its regenerated data, prepared data, offline states and a finished run. It
also writes NAME.txt, which lists every public name of every module.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

import targets

PLACEHOLDER = "/RELEASED"  # This stands for the folder in which the files were written.


def record_files(archive):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 1}
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=targets.VOCAB, eos_token_id=targets.END, **shape))
        model.save_pretrained(folder / "target")
        targets.save_tokenizer(folder / "target")
        (folder / "prompts.jsonl").write_text(
            "".join(json.dumps({"prompt": f"Count to {n}."}) + "\n" for n in range(8))
        )
        config = {
            "run": {"dir": "run", "device": "cpu"},
            "target": {"model": "./target", "layers": [1]},
            "drafter": {"layers": 1, "block_size": 4},
            "data": {"files": ["regenerated.jsonl"], "max_tokens": 64, "max_new_tokens": 12, "cache_dir": "cache"},
            "handoff": {"offline": "offline", "quota": "8MiB"},
            "train": {"passes": 2, "batch_tokens": 80, "checkpoint_every": 4, "anchors_per_token": 0.5},
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(config))
        regenerate = ["regenerate", "job.yaml", "data.files=[prompts.jsonl]", "--out", "regenerated.jsonl"]
        for command in (regenerate, ["extract", "job.yaml"], ["run", "job.yaml"]):
            subprocess.run([sys.executable, "-m", "draftline", *command], cwd=folder, check=True)
        for log in folder.glob("run/logs/*"):
            log.write_text("")
        for path in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
            text = path.read_text().replace(str(folder), PLACEHOLDER)
            path.write_text(json.dumps(json.loads(text) | {"host": "host"}) if "gauges" in path.parts else text)
        with tarfile.open(archive, "w:xz") as file:
            file.add(folder, ".")


if __name__ == "__main__":
    record_files(Path(f"{sys.argv[1]}.tar.xz"))
