"""Records what a release stores, for test_released.py. Run it with that release on the PYTHONPATH.

    python tests/released/record.py tests/released/95ea0d6

It writes NAME.tar.xz with a tiny target, its regenerated data, prepared data, offline states and a finished run. It
also writes NAME.txt, which lists every public name of every module.
"""

import ast
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

import draftline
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


def record_names(listing):
    package, lines = Path(draftline.__file__).parent, []
    for path in sorted(package.rglob("*.py")):
        names = []
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.append(node.name)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                assigned = node.targets if isinstance(node, ast.Assign) else [node.target]
                names += [name.id for target in assigned for name in ast.walk(target) if isinstance(name, ast.Name)]
            elif isinstance(node, ast.ImportFrom):
                names += [alias.name for alias in node.names if alias.asname == alias.name]
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                names += [f"{node.name}.{item.name}" for item in node.body if isinstance(item, ast.FunctionDef)]
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        if path.stem != "__main__":
            lines.append(" ".join([module, *(name for name in names if "._" not in f".{name}")]))
    listing.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    record_names(Path(f"{sys.argv[1]}.txt"))
    record_files(Path(f"{sys.argv[1]}.tar.xz"))
