"""Kinds of target, taking turns and a long document, on one GPU with CUDA vLLM. Run with `pytest -m gpu -s`."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import targets
from commands import draftline, read_metrics, read_status, write_config, write_rows

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1800)]

# With these, vLLM starts in a minute and leaves the rest of the GPU to other tests.
FLAGS = ["--enforce-eager", "--kv-cache-memory-bytes=2G", "--gpu-memory-utilization=0.1"]
RUN = {"device": "cuda", "skip_checks": ["gpus", "gpu_memory"]}


def run(folder, model, **sections):
    output = draftline("run", write_config(folder, model, **{"run": RUN} | sections)).stdout
    print(output, flush=True)
    assert read_status(folder / "run")["state"] == "DONE"
    return output


@pytest.mark.parametrize("kind", ["block", "channel", "quantised at the start", "experts"])
def test_the_states_pass_the_full_check(tmp_path, kind):
    # vLLM joins the queries, keys and values into one matrix, so each of them must fill whole blocks of 128.
    save = targets.save_experts if kind == "experts" else partial(targets.save_dense, head_dim=128)
    model = save(tmp_path / "plain")
    if kind in ("block", "channel"):
        model = targets.quantize_to_fp8(model, tmp_path / "fp8", kind)
    flags = [*FLAGS, *["--quantization=fp8"] * (kind == "quantised at the start")]
    output = run(tmp_path, model, server={"engine": "vllm", "extra_args": flags}, train={"max_steps": 2})
    assert f"(limit {0.35 if kind == 'experts' else 0.6}), alone and in a batch of" in output


def test_vllm_and_the_trainer_take_turns(tmp_path, dense):
    server = {"engine": "vllm", "extra_args": FLAGS, "take_turns": True}
    output = run(tmp_path, dense, server=server, handoff={"quota": "2MiB"}, train={"window_tokens": 300})
    assert output.count("The server's turn") > 1
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == list(range(1, 11))


def test_a_document_of_16_384_tokens_goes_through_the_reference_shape(tmp_path):
    """The services take turns in 80 GiB. vLLM makes up the layers' weights, so the states are not compared."""
    model, (rows, width) = targets.save_reference_config(tmp_path / "model"), (248_320, 5120)
    targets.save_tokenizer(model)
    weights = {name: torch.randn(rows, width, dtype=torch.bfloat16) / 50 for name in ("embed_tokens", "lm_head")}
    weights = {f"{name}.weight": weight for name, weight in (weights | {"norm": torch.zeros(width)}).items()}
    save_file(weights, model / "shared.safetensors")
    shards = dict.fromkeys(weights, "shared.safetensors") | {"layers": "absent.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    documents = np.random.default_rng(0).integers(4, targets.VOCAB, (4, 16_384)).tolist()
    data = write_rows(tmp_path / "long.jsonl", [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in documents])
    flags = ["--load-format=dummy", "--enforce-eager", "--gdn-prefill-backend=triton", "--kv-cache-memory-bytes=19G"]
    share = 80 * 2**30 / torch.cuda.get_device_properties().total_memory
    run(
        tmp_path,
        model,
        run={"device": "cuda", "skip_checks": ["access", "states", "disk", "gpus"]},
        drafter={"layers": 5, "block_size": 16, "windows": [2048] * 4 + [None]},
        data={"files": [str(data)], "max_tokens": 16_384},
        server={"engine": "vllm", "extra_args": flags, "gpu_memory_utilization": share, "take_turns": True},
        handoff={"quota": "8GiB"},
        train={"batch_tokens": 16_384, "max_steps": 2, "keep_checkpoints": 1},
    )
    assert [line["tokens"] for line in read_metrics(tmp_path / "run")] == [16_384] * 2
