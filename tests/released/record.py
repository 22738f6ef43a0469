"""Runs a release, and archives everything that it stores, for the tests of released formats. It needs vLLM's CPU build.

    git worktree add /tmp/release COMMIT
    PYTHONPATH=/tmp/release/src:/tmp/release/tests python tests/released/record.py tests/released/COMMIT.tar.xz

| in the archive | what made it |
|---|---|
| `regenerated.jsonl`, `offline/` | `regenerate` and `extract`, with adamw.yaml |
| `runs/adamw` | `run adamw.yaml`, which gives train.lr and no optimizer. `.draftline/last` names this run. |
| `runs/base` | `run base.yaml`, which regenerates, and has a template's file and a validation file; then `bench` |
| `runs/tuned` | `continue`, from runs/base, on new data with replay. It upgrades to DFlash 2, and has a `best/`. |
| `runs/api` | `api.run`, with api.yaml and `prompts=` |
| `exports/` | `export`, in each format |
| `printed/` | What `status`, `compare` and `evaluate` printed with `--json` |
"""

import getpass
import json
import lzma
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
import yaml
from relocation import HASHED_TEXTS, PLACEHOLDER, relocate
from transformers import LlamaConfig, LlamaForCausalLM

import targets
from commands import draftline, write_rows
from draftline import api
from preloaded import SMALL_VLLM

# Every process of the release runs this first, so that `relocate` can later tell which names depend on the path.
_NOTE_HASHED_TEXTS = """
import hashlib, json

def noting(data=b"", sha256=hashlib.sha256, **options):
    if isinstance(data, bytes) and {folder!r}.encode() in data:
        with open({notes!r}, "a") as file:
            file.write(json.dumps(data.decode()) + "\\n")
    return sha256(data, **options)

hashlib.sha256 = noting
"""

_COMMON = {
    "run": {"device": "cpu"},
    "target": {"model": "./target", "layers": [1]},
    "drafter": {"layers": 1, "block_size": 4, "head_dim": 8},
    "data": {"max_tokens": 64, "max_new_tokens": 12, "validation_share": 0.25, "cache_dir": "cache"},
    "handoff": {"quota": "8MiB"},
    "train": {"passes": 3, "batch_tokens": 120, "checkpoint_every": 4, "validate_every": 4, "anchors_per_token": 0.5},
    "bench": {"prompts": ["validation.jsonl"], "concurrency": [1, 2], "requests_per_stream": 2, "max_new_tokens": 48},
}
_JOBS = {
    "adamw": {"data": {"files": ["regenerated.jsonl"]}, "train": {"lr": 0.01}},
    "base": {
        "target": {"chat_template": "template.jinja"},
        "drafter": {"head_dim": 32},  # vLLM's CPU build has no narrower heads.
        "data": {"files": ["prompts.jsonl"], "validation_files": ["validation.jsonl"], "regenerate": True},
        "train": {"passes": 16, "checkpoint_every": 36, "validate_every": 36},
    },
    "api": {"data": {"files": ["prompts.jsonl"], "regenerate": True}},
}
_TUNING = [
    *("data.files=[traffic.jsonl]", "drafter.architecture=dflash2", "drafter.options={selector_rank: 2}"),
    *("train.lr=0.3", "train.checkpoint_every=4", "train.validate_every=4", "--steps=8"),
]


def write_inputs():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=targets.VOCAB, eos_token_id=targets.END, head_dim=32, **shape)
    model = LlamaForCausalLM(config).bfloat16()
    model.lm_head.weight.data *= 32  # With so confident a head, a drafter learns something in a few steps.
    model.save_pretrained("target")
    targets.save_tokenizer(Path("target"))
    for path in Path("target").iterdir():
        os.utime(path, (10**9, 10**9))  # Cache keys hash these times, and an archive keeps only whole seconds.
    Path("template.jinja").write_text("Be brief.\n" + targets.PLAIN_TEMPLATE)
    for name, words, rows in (("prompts", "Count to", 12), ("validation", "Spell", 4), ("traffic", "Double", 12)):
        write_rows(Path(f"{name}.jsonl"), [{"prompt": f"{words} {n}."} for n in range(rows)])
    for name, own in _JOBS.items():
        job = {section: keys | own.get(section, {}) for section, keys in _COMMON.items()}
        job["run"]["dir"] = f"runs/{name}"
        Path(f"{name}.yaml").write_text(yaml.safe_dump(job))


def record_data():
    """The second `regenerate` lacks a row of the first, and has one that is too long. That fills the sidecar files."""
    for name, row in (("earlier", {"prompt": "Say hello."}), ("long", {"prompt": "Go on. " * 64})):
        write_rows(Path(f"{name}.jsonl"), [row])
        draftline("regenerate", "adamw.yaml", f"data.files=[prompts.jsonl,{name}.jsonl]", "--out=regenerated.jsonl")
    draftline("extract", "adamw.yaml", "handoff.offline=offline")


def record_last_start():
    """These are the two steps with which `make train DOCKER=0` starts a run."""
    Path(".draftline").mkdir()
    steps = [sys.executable, "-c", "from draftline.stack.steps import main; main()"]
    variables = os.environ | {"CONFIG": "adamw.yaml", "SET": "", "DRAFTLINE": "draftline"}
    subprocess.run([*steps, "resolve", "train", "now", "--record", "local", "cpu"], env=variables, check=True)
    draftline("run", "adamw.yaml")


def record_runs():
    record_last_start()
    draftline("run", "base.yaml")
    draftline("continue", "runs/base", "runs/tuned", *_TUNING)
    assert Path("runs/tuned/best").is_dir(), "Choose a rate at which the last step is not the best."
    api.run("api.yaml", prompts=[f"Halve {n}." for n in range(12)])


def record_results():
    draftline("bench", "base.yaml", f"server.env={SMALL_VLLM}")
    for form in ("speculators", "z-lab"):
        draftline("export", "runs/base", f"exports/{form}", f"--format={form}")
    commands = {f"status-{run.name}": ["status", run] for run in Path("runs").iterdir()}
    commands["compare"] = ["compare", "runs/base", "runs/tuned"]
    commands["evaluate"] = ["evaluate", "runs/base", "runs/tuned", "--target=./target", "--prompts=prompts.jsonl"]
    commands["evaluate"] += ["--max-new-tokens=12"]
    Path("printed").mkdir()
    for name, command in commands.items():
        Path(f"printed/{name}.json").write_text(draftline(*command, "--json").stdout)


def pack(folder, archive):
    """Takes out what tells of this machine. That includes the pictures, and every log but the run's own."""
    for path in (*folder.rglob("*.log"), *folder.rglob("*.png")):
        if path.name != "run.log":
            path.write_text("")
    for path in folder.rglob("gauges/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "host"}))
    for notes in folder.glob(HASHED_TEXTS):
        notes.write_text("".join(sorted({*notes.read_text().splitlines(keepends=True)})))
    relocate(folder, str(folder), PLACEHOLDER)
    with tarfile.open(archive, "w:xz", format=tarfile.GNU_FORMAT, preset=9) as file:
        file.add(folder, ".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))
    contents, checkout = lzma.decompress(archive.read_bytes()), Path(api.__file__).parents[2]
    names = [f'"{name}"' for name in (socket.gethostname(), getpass.getuser())]  # A short one occurs in any weights.
    private = [*map(str, (folder.parent, checkout, sys.prefix, Path.home())), *names]
    assert not (found := [word for word in private if word.encode() in contents]), found


def record(archive):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch).resolve() / "stored").mkdir()
        hook = _NOTE_HASHED_TEXTS.format(folder=str(folder), notes=str(folder / HASHED_TEXTS))
        Path(scratch, "sitecustomize.py").write_text(hook)
        os.environ["PYTHONPATH"] += os.pathsep + scratch
        with chdir(folder):
            write_inputs()
            record_data()
            record_runs()
            record_results()
        pack(folder, archive)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
