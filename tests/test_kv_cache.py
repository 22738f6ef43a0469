"""The model of vLLM's KV cache, against vLLM's own planner. test_server.py holds it to a running vLLM too."""

import json
import os
import sys
from pathlib import Path

import pytest
from transformers import GptOssConfig, Qwen3Config

import targets
from draftline.config import load_config
from draftline.extraction import vllm_engine
from draftline.jobs.kv_cache import cache_blocks, kv_bytes, max_model_len
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from engine import must


def reference_job(model, *overrides):
    fixed = [f"target.model={model}", "target.layers=null", "drafter.init=null", "drafter.mask_token_id=0"]
    config = load_config("qwen3.6-27b", [*fixed, "server.gpus=null", *overrides])
    return resolve(config, Placement(("0", "1"), tuple("234567")))


def test_the_model_gives_the_capacity_that_cuda_vllm_reported(tmp_path):
    """On an H200, vLLM 0.32 reported that 16G holds 14,890 tokens of this shape, with a recurrent state in bf16."""
    job = reference_job(targets.save_reference_config(tmp_path, state_dtype=None))
    block_bytes, blocks = cache_blocks(job, 4160)
    assert int(16 * 2**30 // block_bytes / blocks * 4160) == 14_890


def test_the_length_is_chosen_to_waste_little_of_the_cache(tmp_path):
    job = reference_job(targets.save_reference_config(tmp_path), "data.max_tokens=16384")
    assert max_model_len(job) == 17_600
    assert cache_blocks(job, 17_600)[1] < 0.71 * cache_blocks(job, 16_448)[1]


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_accepts_the_arguments_and_starts_with_the_modelled_cache_and_with_no_less(tmp_path):
    hybrid = targets.save_reference_config(tmp_path / "hybrid")
    Qwen3Config(num_key_value_heads=8, architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path / "dense")
    GptOssConfig(architectures=["GptOssForCausalLM"]).save_pretrained(tmp_path / "sliding")
    jobs = [
        reference_job(hybrid, "server.tensor_parallel=2"),
        reference_job(hybrid),
        reference_job(hybrid, "data.max_tokens=16384"),
        reference_job(tmp_path / "dense"),
        reference_job(tmp_path / "sliding", "data.max_tokens=4096"),
    ]
    cases = [(vllm_engine.arguments(job), [kv_bytes(job), kv_bytes(job) - 1]) for job in jobs]
    command = [sys.executable, Path(__file__).with_name("vllm_planner.py"), json.dumps(cases)]
    readings = json.loads(must(*command, env=vllm_engine.environment(jobs[0], os.environ)).splitlines()[-1])
    for job, reading in zip(jobs, readings, strict=True):
        enough, too_little = reading.pop("capacities")
        assert (enough > job.data.max_tokens, too_little) == (True, None)
    assert readings[0] == {
        "layers": [2, 17, 32, 47, 62, 64],
        "tensor_parallel": 2,
        "max_model_len": 9600,
        "caches_prefixes": False,
        "is_hybrid_manager_off": False,
        "connector": "ExampleHiddenStatesConnector",
        "is_nccl_only": True,
    }
