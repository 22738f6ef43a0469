"""Whole jobs on a GPU with CUDA vLLM, through to `bench`. Run with `pytest -m gpu -s`.

DRAFTLINE_TEST_MODEL names a local copy of SmolLM2-135M-Instruct. DRAFTLINE_TEST_DATA names a larger file of prompts,
such as GSM8K's training questions, in place of the shipped samples.
"""

import json
import os

import pytest

import targets
from commands import draftline, read_metrics, read_status, write_config

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1800)]

# With these, vLLM starts in a minute and leaves the rest of the GPU to other tests.
FLAGS = ["--enforce-eager", "--kv-cache-memory-bytes=4G", "--gpu-memory-utilization=0.1"]
RUN = {"device": "cuda", "skip_checks": ["gpus", "gpu_memory"]}
GREEDY_TEXT = {"regenerate": True, "temperature": 0}


def run_and_bench(folder, config):
    """Returns the run's validations, and the benchmark's rows with no draft and with the longest draft."""
    output = draftline("run", config).stdout
    print(output, flush=True)
    status = read_status(folder / "run")
    assert (status["state"], status["precision"], status["stages"][0]) == ("DONE", "FP8", "regenerate")
    assert "match transformers" in status["proof"]
    assert status["agreement"] > 0.8  # The text is the target's own, apart from bf16's near ties.
    print(draftline("bench", config).stdout, flush=True)
    (results,) = folder.glob("run/bench/*/bench.json")
    alone, *drafted = json.loads(results.read_text())["rows"]
    longest = max(drafted, key=lambda row: row["speculative_tokens"])
    return read_metrics(folder / "run", "acceptance_length"), (alone, longest)


def test_smollm2_s_drafter_learns_and_vllm_accepts_as_much_as_validation_says(tmp_path):
    files = os.environ.get("DRAFTLINE_TEST_DATA") or ["sample:instructions", "sample:code"]
    config = write_config(
        tmp_path,
        os.environ.get("DRAFTLINE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        run=RUN,
        drafter={"layers": 5, "block_size": 16},
        data={"files": files, "max_samples": None, "max_tokens": 640, "max_new_tokens": 256} | GREEDY_TEXT,
        server={"engine": "vllm", "extra_args": FLAGS},
        handoff={"dir": None, "quota": "16GiB"},
        train={
            "passes": 6,
            "min_steps": 300,
            "batch_tokens": 8192,
            "lr": None,
        },
        bench={
            "prompts": files,
            "concurrency": 32,
            "requests_per_stream": 4,
            "speculative_tokens": 15,
            "extra_args": FLAGS,
        },
    )
    (untrained, *_, trained), (alone, drafted) = run_and_bench(tmp_path, config)
    assert untrained["acceptance_length"] < 1.05 < 1.15 < trained["acceptance_length"]
    assert alone["acceptance_length"] is None
    assert drafted["acceptance_length"] > 0.9 * trained["acceptance_length"]  # Most of its prompts were trained on.


@pytest.mark.parametrize("architecture", ["dflash", "dflash2", "dspark"])
def test_a_hybrid_s_drafter_with_sliding_and_full_layers_is_trained_and_served(tmp_path, architecture):
    model = targets.sharpen(targets.save_hybrid(tmp_path / "random"), tmp_path / "target")
    flags = [*FLAGS, *targets.DELTANET_FLAGS]
    config = write_config(
        tmp_path,
        model,
        run=RUN,
        drafter={"architecture": architecture, "windows": [64, None]},
        data={"max_samples": 40, "max_new_tokens": 48} | GREEDY_TEXT,
        server={"engine": "vllm", "extra_args": flags},
        handoff={"quota": "1GiB"},
        train={"passes": 60, "batch_tokens": 2048, "anchors_per_token": 0.5},
        bench={"prompts": "sample:code", "concurrency": 8, "max_new_tokens": 48, "extra_args": flags},
    )
    (untrained, *_, trained), (_, drafted) = run_and_bench(tmp_path, config)
    assert trained["validation_loss"] != untrained["validation_loss"]
    assert drafted["acceptance_length"] > 1.05
