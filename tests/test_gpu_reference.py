"""Whole runs at Qwen3.6-27B's shape, on one GPU with CUDA vLLM. Run with `pytest -m gpu -s`.

vLLM makes up the layers' weights, so the states are not compared with transformers', and nothing can be learned.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import targets
from commands import draftline, read_metrics, read_status, write_config, write_rows
from draftline.config import load_config
from draftline.drafter.modules import build_drafter
from draftline.drafter.store import Contents, write_drafter
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.runs.drafters import read_spec

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1800)]

REFERENCE_CONFIG = Path(__file__).parents[1] / "configs/qwen3.6-27b.yaml"
FLAGS = ["--load-format=dummy", "--enforce-eager", *targets.DELTANET_FLAGS]
SKIPPED_CHECKS = ["access", "states", "disk", "gpus"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has only the weights that the drafter shares."""
    folder = targets.save_reference_config(tmp_path_factory.mktemp("model"))
    rows, width = (targets.REFERENCE_WIDTH[key] for key in ("vocab_size", "hidden_size"))
    targets.save_tokenizer(folder)
    weights = {name: torch.randn(rows, width, dtype=torch.bfloat16) / 50 for name in ("embed_tokens", "lm_head")}
    weights = {f"{name}.weight": weight for name, weight in (weights | {"norm": torch.zeros(width)}).items()}
    save_file(weights, folder / "shared.safetensors")
    shards = dict.fromkeys(weights, "shared.safetensors") | {"layers": "absent.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def write_documents(path, count, length, prompt_length=0):
    documents = np.random.default_rng(0).integers(4, targets.VOCAB, (count, length)).tolist()
    mask = [0] * prompt_length + [1] * (length - prompt_length)
    return write_rows(path, [{"input_ids": ids, "loss_mask": mask} for ids in documents])


def save_starting_drafter(folder, model):
    """Saves an untrained DFlash drafter of the published one's shape. Returns the target."""
    settings = [f"target.model={model}", "drafter.init=null", "drafter.architecture=dflash", "data.files=[sample:code]"]
    job = resolve(load_config(REFERENCE_CONFIG, [*settings, "server.gpus=null"]), Placement(("0",), ("0",)))
    spec = job.spec
    with torch.device("cuda"):
        write_drafter(folder, Contents(spec, build_drafter(spec).bfloat16().state_dict()), job.target)
    return job.target


def test_a_document_of_16_384_tokens_goes_through_the_reference_shape(tmp_path, model):
    """The services take turns in 80 GiB."""
    flags, share = [*FLAGS, "--kv-cache-memory-bytes=19G"], 80 * 2**30 / torch.cuda.get_device_properties().total_memory
    config = write_config(
        tmp_path,
        model,
        run={"device": "cuda", "skip_checks": SKIPPED_CHECKS},
        drafter={"layers": 5, "block_size": 16, "windows": [2048] * 4 + [None]},
        data={"files": [str(write_documents(tmp_path / "long.jsonl", 4, 16_384))], "max_tokens": 16_384},
        server={"engine": "vllm", "extra_args": flags, "gpu_memory_utilization": share, "take_turns": True},
        handoff={"quota": "8GiB"},
        train={"batch_tokens": 16_384, "max_steps": 2, "keep_checkpoints": 1},
    )
    print(draftline("run", config).stdout, flush=True)
    assert read_status(tmp_path / "run")["state"] == "DONE"
    assert [line["tokens"] for line in read_metrics(tmp_path / "run")] == [16_384] * 2


def test_the_reference_config_upgrades_a_drafter_with_one_worker_s_share_of_each_step(tmp_path, model):
    """The target is in FP8, so that the server can run beside the trainer as it does on the reference node."""
    if torch.cuda.get_device_properties().total_memory < 130 * 2**30:
        pytest.skip("needs a GPU of 130 GiB")
    target, run = save_starting_drafter(tmp_path / "start", model), tmp_path / "run"
    torch.cuda.empty_cache()
    train = load_config(REFERENCE_CONFIG).train
    settings = {
        "run.dir": str(run),
        "run.skip_checks": [*SKIPPED_CHECKS, "gpu_memory"],
        "target.model": str(model),
        "drafter.init": str(tmp_path / "start"),
        "data.files": [str(write_documents(tmp_path / "rows.jsonl", 90, 3300, prompt_length=300))],
        "data.cache_dir": str(tmp_path / "cache"),
        "data.regenerate": False,
        "data.thinking": None,
        "server.gpus": None,
        "server.take_turns": False,
        "server.gpu_memory_utilization": 0.3,
        "server.extra_args": [*FLAGS, "--quantization=fp8", "--kv-cache-memory-bytes=11G"],
        "handoff.quota": "24GiB",
        "handoff.gpu_cache": False,  # Several workers have no such cache.
        "train.batch_tokens": train.batch_tokens // 6,
    }
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    print(draftline("run", REFERENCE_CONFIG, *overrides).stdout, flush=True)
    status, steps = read_status(run), read_metrics(run)
    assert (status["state"], status["precision"], status["skipped_steps"]) == ("DONE", "FP8", 0)
    assert "compare" in status["stages"]
    assert np.median([line["anchors"] for line in steps]) > 2 * train.pack_anchors  # Packs are built in mid-step.
    before, after = read_metrics(run, "validation_loss")
    assert after["validation_loss"] != before["validation_loss"]
    assert read_spec(str(run / "drafter"), target).architecture.name == "dflash2"
