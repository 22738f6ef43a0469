"""The whole point: `draftline run` makes a drafter, and the line that it prints has real vLLM serve it."""

import json
import os
import re
import shlex
from pathlib import Path

import httpx
import pytest
import torch

import targets
from commands import draftline, read_metrics, started, wait_until, write_config, write_rows
from drafters import FULL, save_trained_drafter
from draftline.config import load_config
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.evaluation.evaluate import evaluate
from draftline.evaluation.results import Options
from draftline.hidden_states.client import Client
from draftline.serving.serve_drafter import plan_serving
from draftline.system.machine import free_port
from draftline.system.node import data_path
from draftline.target.config import read_target
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling
from preloaded import SMALL_VLLM

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

NEW_TOKENS = 96
ENV = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


def serve_and_count(tmp_path, printed, dtype, prompts):
    """vLLM's text for each prompt, and the acceptance length by its own counters."""
    port, log = free_port(), tmp_path / "vllm.log"
    _, *arguments = shlex.split(re.search(r"vllm serve .*", printed)[0])
    arguments += ["--host=127.0.0.1", f"--port={port}", f"--dtype={dtype}"]
    client = Client(f"http://127.0.0.1:{port}", 60)
    with started(*arguments, log=log, env=os.environ | ENV | SMALL_VLLM, module="vllm.entrypoints.cli.main") as vllm:
        wait_until(client.is_ready, vllm, log)
        texts = [client.generate(prompt, NEW_TOKENS, Sampling())[0] for prompt in prompts]
        metrics = httpx.get(f"{client.url}/metrics").text
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32, "return_token_ids": True}
        plain = httpx.post(f"{client.url}/v1/chat/completions", json=chat, timeout=120).raise_for_status().json()
        greedy = client.generate(plain["prompt_token_ids"], 32, Sampling())[0]
        assert plain["choices"][0]["token_ids"] == greedy
    accepted, rounds = (
        float(re.search(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)", metrics, re.M)[1])
        for name in ("accepted_tokens", "drafts")
    )
    return texts, 1 + accepted / rounds


@pytest.mark.parametrize(
    ("model", "engine", "drafter", "dtype"),
    [
        ("dense", "vllm", {"vocab_size": 300}, "float32"),
        pytest.param("hybrid", "transformers", {}, "bfloat16", marks=pytest.mark.long),
    ],
    ids=["dense", "hybrid"],
)
def test_vllm_serves_the_drafter_as_evaluate_predicts(request, monkeypatch, tmp_path, model, engine, drafter, dtype):
    target = request.getfixturevalue(model)
    config = write_config(
        tmp_path,
        target,
        drafter=drafter,
        data={"max_samples": 48, "regenerate": True, "max_new_tokens": NEW_TOKENS},
        server={"engine": engine, "env": SMALL_VLLM},
        train={"passes": 12, "anchors_per_token": 0.25, "lr": 3e-3},
        bench={"speculative_tokens": [3]},  # `evaluate` scores the whole block.
    )
    printed = draftline("run", config).stdout
    untrained, trained = (line["acceptance_length"] for line in read_metrics(tmp_path / "run", "acceptance_length"))
    assert f"{trained:.2f} (untrained: {untrained:.2f})" in printed

    questions = [json.loads(line)["prompt"] for line in data_path("sample:code").read_text().splitlines()]
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": question} for question in questions[:12]])
    prompts = [prompt for _, prompt in read_prompts([str(file)], Renderer(str(target)), 999, None)]
    drafter = tmp_path / "run" / "drafter"
    if model == "hybrid":  # Its drafter is too weak to pay, so it gets a line only when it is named.
        printed = str(plan_serving(load_config(config, [f"bench.drafters=[{drafter}]"]))[1])
    texts, served = serve_and_count(tmp_path, printed, dtype, prompts)
    if dtype == "float32":
        alone = TargetModel(read_target(str(target)), torch.device("cpu"), torch.float32)
        assert texts == alone.generate(prompts, [NEW_TOKENS] * len(prompts), Sampling())
        options = ["--target", target, "--prompts", file, "--max-new-tokens", NEW_TOKENS, "--json"]
        evaluated = json.loads(draftline("evaluate", drafter, *options).stdout)["acceptance_length"]
    else:  # in bf16 a random model soon writes other text, so vLLM's own text is scored
        monkeypatch.setattr(TargetModel, "generate", lambda _, batch, *__: [texts[prompts.index(p)] for p in batch])
        evaluated = evaluate([str(drafter)], str(target), [str(file)], Options(NEW_TOKENS))[0].acceptance_length
    print(f"{untrained=:.3f} {trained=:.3f} {evaluated=:.3f} {served=:.3f}")

    assert untrained < 1.05
    assert served > 1.1
    assert served == pytest.approx(evaluated, rel=0.05)


@pytest.mark.long
def test_vllm_serves_a_drafter_with_yarn_for_a_target_that_scales_its_logits(tmp_path):
    target = targets.save_family(tmp_path / "target", "granite", logits_scaling=4.0)
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
    file = str(write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Tell me of tide {n}."} for n in range(3)]))
    prompts = [prompt for _, prompt in read_prompts([file], Renderer(str(target)), 999, None)]
    shape = {"layers": (FULL, FULL), "rope_scaling": yarn}
    drafter = save_trained_drafter(tmp_path / "drafter", read_target(str(target)), prompts, NEW_TOKENS, **shape)
    speculation = json.dumps({"method": "dflash", "model": drafter, "num_speculative_tokens": 3})
    flags = ["--enforce-eager", "--max-model-len=256", "--kv-cache-memory-bytes=256M"]
    flags += ['--override-generation-config={"temperature":0}', f"--speculative-config={speculation}"]
    line = shlex.join(["vllm", "serve", str(target), *flags])
    _, served = serve_and_count(tmp_path, line, "float32", prompts)

    def evaluated():
        return evaluate([drafter], str(target), [file], Options(NEW_TOKENS))[0].acceptance_length

    assert served == pytest.approx(evaluated(), rel=0.03)
    layers = json.loads(Path(drafter, "config.json").read_text())["transformer_layer_config"]
    targets.edit_config(Path(drafter), transformer_layer_config=layers | {"rope_parameters": {"rope_theta": 5000}})
    assert evaluated() < served / 2  # With plain RoPE, the same weights fail.
