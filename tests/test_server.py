"""Both engines, started by `draftline serve`, against transformers' own hidden states."""

import re
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import targets
from commands import small_job, started, wait_until
from drafters import relative_error
from draftline.drafter.excerpt import Excerpt
from draftline.errors import BadInput, RunFailed
from draftline.extraction import vllm_engine
from draftline.extraction.transformers_engine import Request, take_alike, take_batch
from draftline.hidden_states.client import Client
from draftline.hidden_states.fetch import fetch_once
from draftline.hidden_states.files import StateShape, read_states, take_states
from draftline.hidden_states.parity import ParityCheck
from draftline.hidden_states.volume import Volume
from draftline.jobs.kv_cache import cache_blocks, max_model_len
from draftline.jobs.memory import fixed_cache_bytes
from draftline.regeneration.counting import TokenCounter
from draftline.system.machine import free_port
from draftline.target.fusing import causal_convolution
from draftline.target.serving import Sampling
from draftline.target.shared import load_shared
from preloaded import SMALL_VLLM

MAX_TOKENS = 256
CHUNK = 96  # vLLM's prefill takes this many tokens at a time
KV_MEMORY = {"dense": "12M", "hybrid": "24M"}  # a hybrid would need 130M if each token took a cache block


class Served:
    def __init__(self, job, process, log):
        self.job, self.process, self.log = job, process, log
        self.client, self.volume = Client(job.server_urls[0], 120), Volume(job.handoff.dir, 120)
        self.reference = AutoModelForCausalLM.from_pretrained(job.target.name, dtype=torch.float32)

    def states(self, key, ids):
        self.volume.publish(self.volume.await_file(self.client.request_states(ids.tolist())), str(key))
        shape = StateShape(len(self.job.served_layers), 128, getattr(torch, self.job.server.dtype))
        states = read_states(self.volume.wait_for(str(key)), ids, shape)
        self.volume.delete(str(key))
        return states


@pytest.fixture(
    scope="module",
    ids="-".join,
    params=[
        pytest.param((engine, model), marks=[pytest.mark.slow, *[pytest.mark.vllm] * (engine == "vllm")])
        for engine in ("transformers", "vllm")
        for model in ("dense", "hybrid")
    ],
)
def served(request, tmp_path_factory):
    (engine, model), folder = request.param, tmp_path_factory.mktemp("server")
    server = {"engine": engine, "port": free_port(), "batch_tokens": CHUNK}
    if engine == "vllm":
        server["extra_args"] = [f"--kv-cache-memory-bytes={KV_MEMORY[model]}"]
    if (engine, model) == ("vllm", "hybrid"):  # The dense target's vLLM has all the processes that a user's has.
        server["env"] = SMALL_VLLM
    taps = [3, 0, 5] if model == "dense" else [1, 3, 4]  # out of order, and with the dense model's last layer
    job = small_job(folder, request.getfixturevalue(model), server=server, target={"layers": taps})
    job.folder.path.mkdir()
    job.folder.write_config(job.settings, job.chosen)
    log = folder / "server.log"
    with started("serve", job.folder.config, log=log) as process:
        server = Served(job, process, log)
        wait_until(server.client.is_ready, process, log)
        yield server
        family = [process, *process.children(recursive=True)]
        process.terminate()
        assert not [p for p in psutil.wait_procs(family, timeout=30)[1] if p.status() != psutil.STATUS_ZOMBIE]


def test_either_engine_s_file_ends_up_with_only_the_excerpt(served):
    ids, excerpt = np.random.default_rng(1).integers(4, targets.VOCAB, 200), Excerpt(((10, 30), (150, 200)), (64,))
    states = fetch_once(served.job, served.volume, ids.tolist(), take_states, served.client, excerpt)
    assert relative_error(states, served.states("whole", ids)[excerpt.positions]) < 1e-4
    assert not list(served.volume.folder.iterdir())


def test_states_match_transformers(served):
    job, rng = served.job, np.random.default_rng(0)
    lengths = [MAX_TOKENS, 1, 2, CHUNK, CHUNK + 1, MAX_TOKENS, *rng.integers(100, MAX_TOKENS, 30)]
    documents = [rng.integers(4, targets.VOCAB, length) for length in lengths]
    if job.server.engine == "vllm":
        capacity = int(re.search(r"KV cache size: ([\d,]+) tokens", served.log.read_text())[1].replace(",", ""))
        assert sum(lengths) > 2 * capacity, "the cache's blocks must be used again"
        block_bytes, blocks = cache_blocks(job, length := max_model_len(job))
        assert capacity == int(fixed_cache_bytes(job) // block_bytes / blocks * length)
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(served.states, range(len(documents)), documents))

    shared = load_shared(job.target, torch.device("cpu"), torch.float32)
    # bf16's error on a hybrid is up to 0.05, and a neighbouring layer is 0.29 or more away.
    limit = 1e-4 if job.server.dtype == "float32" else 0.08
    for ids, states in zip(documents, results, strict=True):
        with torch.no_grad():
            expected = served.reference(torch.from_numpy(ids)[None], output_hidden_states=True).hidden_states
        for column, layer in enumerate(job.served_layers[:-1]):
            assert relative_error(states[:, column], expected[layer + 1][0]) < limit
        assert relative_error(shared.final_norm(states[:, -1]), expected[-1][0]) < limit
    assert not list(served.volume.folder.iterdir())


def test_the_parity_check_passes_and_fills_vllm_s_batches(served):
    cpu = torch.device("cpu")
    check = ParityCheck.of(served.job, list(range(10, 110)), cpu, lambda _: None)
    result = check.check_servers([served.client], load_shared(served.job.target, cpu, torch.float32))
    if served.job.server.engine == "vllm":
        assert re.match(rf"The states of {MAX_TOKENS} tokens match .* alone and in a batch of 8 requests", result)
    else:
        assert result.startswith("The states of 100 tokens match")


def test_generated_text_is_the_target_s_own(served):
    prompt = list(range(20, 50))
    with TokenCounter([served.client.url]) as counter:
        tokens, states_path = served.client.generate(prompt, 12, Sampling())
        wait_until(lambda: counter.tokens == 12, served.process, served.log, seconds=30)
    if states_path:
        served.volume.discard(states_path)
    with torch.no_grad():
        logits = served.reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    shortfall = logits.max(-1).values - logits[range(len(tokens)), tokens]
    assert len(tokens) == 12
    assert shortfall.max() <= (1e-5 if served.job.server.dtype == "float32" else 0.05)
    assert not list(served.volume.folder.iterdir())


def test_bad_requests_are_refused_and_the_server_lives_on(served):
    for ids in ([5] * 2 * MAX_TOKENS, [5, 10**6]):
        with pytest.raises(RunFailed, match="answered 400"):
            served.client.request_states(ids)
    assert httpx.post(f"{served.job.server_urls[0]}/v1/completions", json={"prompt": []}).is_client_error
    served.client.check_model(served.job.target.name)
    with pytest.raises(BadInput, match=r"target\.model is other/model"):
        served.client.check_model("other/model")
    served.client.check_model(served.job.target.name, served.job.data.max_tokens)
    with pytest.raises(BadInput, match=r"Start the server again with data\.max_tokens=9999"):
        served.client.check_model(served.job.target.name, 9999)
    assert len(served.states("after", np.array([5, 6]))) == 2


def test_it_listens_on_loopback(served):
    family = [served.process, *served.process.children(recursive=True)]
    listening = {c.laddr for process in family for c in process.net_connections() if c.status == "LISTEN"}
    assert {address.ip for address in listening if address.port == served.job.server.port} == {"127.0.0.1"}


def test_batches_are_cut_by_padded_tokens_and_by_kind():
    shapes = [(10, 1), (30, 1), (20, 1), (5, 1), (5, 9), (500, 1)]
    waiting, batches = deque(Request([0] * length, new) for length, new in shapes), []
    while waiting:
        batches.append([len(request.prompt) for request in take_batch(waiting, max_tokens=100, max_rows=8)])
    assert batches == [[10, 30, 20], [5], [5], [500]]


def test_the_oldest_request_takes_those_nearest_in_length_and_the_rest_keep_their_order():
    waiting = deque(Request([0] * length, 1) for length in (30, 5, 90, 33, 6, 28, 20))
    assert [len(request.prompt) for request in take_alike(waiting, max_tokens=100)] == [30, 28, 33]
    assert [len(request.prompt) for request in waiting] == [5, 90, 6, 20]
    assert len(take_alike(waiting, max_tokens=0)) == 1


def test_the_fused_convolution_equals_torch_s():
    inputs, weight, bias = torch.randn(2, 9, 6), torch.randn(6, 4), torch.randn(6)
    expected = torch.nn.functional.conv1d(inputs.mT, weight[:, None], bias, padding=3, groups=6)[:, :, :9].mT
    torch.testing.assert_close(causal_convolution(inputs, weight, bias, "silu"), torch.nn.functional.silu(expected))


def test_on_cuda_vllm_is_stock_and_gets_no_expandable_segments(tmp_path, hybrid):
    job = small_job(tmp_path, hybrid, run={"device": "cuda"}, server={"engine": "vllm", "tensor_parallel": 2})
    arguments = " ".join(vllm_engine.arguments(job))
    assert '"kv_connector": "ExampleHiddenStatesConnector"' in arguments
    assert "draftline.serve" not in arguments
    assert "--disable-custom-all-reduce" in vllm_engine.device_flags(job)  # `bench` and `serve` use these too.
    environment = vllm_engine.environment(job, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "A": "b"})
    assert ("PYTORCH_CUDA_ALLOC_CONF" in environment, environment["A"]) == (False, "b")
    assert (environment["VLLM_ALLREDUCE_USE_SYMM_MEM"], environment["VLLM_ALLREDUCE_USE_FLASHINFER"]) == ("0", "0")
