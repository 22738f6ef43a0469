"""Kinds of target, long documents and taking turns, on one GPU with CUDA vLLM. Run with `pytest -m gpu -s`."""

from functools import partial

import numpy as np
import pytest
import torch

import targets
from commands import draftline, read_metrics, read_status, small_job, write_config
from drafters import relative_error
from draftline.drafter.excerpt import Excerpt
from draftline.extraction.chunked import ChunkedTarget
from draftline.target.chunk_attention import attend_after_cache, plain_attention, split_attention
from draftline.target.model import TargetModel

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


def test_attention_in_two_parts_is_the_plain_one_at_qwen_s_sizes():
    shapes = (24, 3000), (4, 20_000), (4, 20_000)
    query, key, value = (torch.randn(1, *shape, 256, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    split = split_attention(query, key, value, 0.1, far=16_384)
    assert relative_error(split, plain_attention(query, key, value, 0.1)) < 0.01
    assert torch.equal(attend_after_cache(query, key, value, 0.1), split)


def test_chunks_and_a_reused_prefix_give_the_states_of_one_pass(tmp_path, dense):
    job = small_job(tmp_path, dense, run=RUN, server={"batch_tokens": 4096})
    model, ids = TargetModel(job.target, torch.device("cuda"), torch.bfloat16), np.arange(20_000) ** 2 % 251
    chunked, (expected,) = ChunkedTarget(job, model), model.states([ids.tolist()], job.served_layers)
    for _ in range(2):
        states, _ = chunked.states(ids, Excerpt(((0, len(ids)),), (15_000,)))
        assert relative_error(states, expected.cpu()) < 0.02
    assert chunked.computed_tokens == 25_000
