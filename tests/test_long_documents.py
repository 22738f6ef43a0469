"""Long documents: only the states near their responses are kept, and their histories are computed about once."""

import json
import threading
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from transformers import AutoConfig, AutoModelForCausalLM

import targets
from commands import draftline, read_metrics, small_job, small_request, write_config, write_rows
from drafters import (
    FULL,
    SLIDING,
    SLIDING_CAUSAL,
    loss_and_gradients,
    random_drafter,
    relative_error,
    save_random_drafter,
    small_spec,
)
from draftline.config import load_config
from draftline.data.conversation import Document
from draftline.data.excerpts import Excerpts
from draftline.data.prepare import prepare_corpus
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors, sample_anchors
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.excerpt import Excerpt
from draftline.drafter.pack import Example, Packer
from draftline.drafter.rejection import thresholds
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter
from draftline.evaluation.verdict import Verdict
from draftline.extraction.app import create_app
from draftline.extraction.chunked import ChunkedTarget
from draftline.extraction.transformers_engine import Engine
from draftline.hidden_states.files import write_states
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.prefetch import Prefetcher
from draftline.jobs import layout
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.prefix_cache import KEPT_PREFIXES
from draftline.jobs.resolve import resolve
from draftline.launch.fitting import fit_to_data
from draftline.planning.plan import plan
from draftline.system import machine
from draftline.target.config import read_target
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling
from draftline.target.shared import load_shared
from draftline.train.plan import DataPlan

CPU = torch.device("cpu")
RESPONSES = ((5, 9), (300, 330), (338, 350), (362, 364), (600, 601), (700, 760))


def whole_example(target, spec):
    mask, rng = np.zeros(765, bool), np.random.default_rng(0)
    for start, end in RESPONSES:
        mask[start:end] = True
    states = torch.randn(len(mask), 3, spec.hidden_size, generator=torch.Generator().manual_seed(0))
    return Example(rng.integers(4, target.vocab_size, len(mask)), mask, states, all_anchors(mask))


def excerpt_of(example, window):
    document = Document(example.input_ids, example.loss_mask)
    kept, origin = Excerpts(lambda _: document, np.array([len(example.input_ids)]), window, 100).cut(0, document)
    states = example.states[origin.positions]
    return Example(kept.input_ids, kept.loss_mask, states, all_anchors(kept.loss_mask), origin=origin)


@pytest.mark.parametrize("layer", [SLIDING, SLIDING_CAUSAL], ids=["both-ways", "causal"])
@pytest.mark.parametrize("architecture", ARCHITECTURES.values())
def test_an_excerpt_and_a_document_in_parts_have_the_whole_s_loss_and_gradients(
    dense, monkeypatch, architecture, layer
):
    target = read_target(str(dense))
    spec = small_spec(target, architecture=architecture(), layers=(layer, layer))
    step = Step(random_drafter(spec), load_shared(target, CPU, torch.float32), Objective("kl"))

    def error(example, max_tokens=9999):
        """Returns the largest relative error of the loss and of any weight's gradient."""
        packs = list(Packer(spec, max_tokens, 999).packs([example]))
        assert max(len(pack.states) for pack in packs) <= max_tokens
        ours, gradients = loss_and_gradients(step, packs)
        return max(abs(ours / loss - 1), *(relative_error(gradients[name], expected[name]) for name in expected))

    whole = whole_example(target, spec)
    loss, expected = loss_and_gradients(step, Packer(spec, 9999, 999).packs([whole]))
    excerpt = excerpt_of(whole, layer.window)
    assert len(excerpt.states) == 9 + 76 + 13 + 72
    assert error(excerpt) < 1e-4
    assert error(excerpt_of(whole, layer.window - 2)) > 3e-3
    sampled = (sample_anchors(each.loss_mask, 0.3, (0, 1), 2) for each in (whole, excerpt))
    assert next(sampled).tolist() == excerpt.origin.positions[next(sampled)].tolist()
    monkeypatch.setattr("draftline.drafter.spec._PART_TOKENS", 40)
    assert max(error(whole, max_tokens=40), error(excerpt, max_tokens=40)) < 1e-4


def test_an_excerpt_is_scored_as_its_document_is_at_its_true_length_of_context(dense):
    target = read_target(str(dense))
    spec, shared = small_spec(target, layers=(SLIDING, SLIDING)), load_shared(target, CPU, torch.float32)
    step, whole = Step(random_drafter(spec), shared, Objective()), whole_example(target, spec)
    excerpt, sampling = excerpt_of(whole, SLIDING.window), Sampling(1.0, repetition_penalty=1.5, presence_penalty=0.3)
    ours, theirs = (thresholds(example, shared, sampling) for example in (excerpt, whole))
    np.testing.assert_allclose(ours, theirs[excerpt.origin.positions], rtol=1e-5)
    ours, theirs = (measure(step, Packer(spec, 9999, 999), [example]) for example in (excerpt, whole))
    assert (replace(ours, loss=0), sorted(ours.by_context)) == (replace(theirs, loss=0), [512, 1024])


def save_sliding(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": targets.VOCAB}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    windows = {"use_sliding_window": True, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **sizes, **heads, **windows))
    return targets._save(model, folder, targets.PLAIN_TEMPLATE)


@pytest.mark.parametrize("kind", ["dense", "hybrid", "sliding"])
def test_chunks_and_reused_prefixes_give_the_states_of_one_pass(tmp_path, request, kind):
    folder = save_sliding(tmp_path / "target") if kind == "sliding" else request.getfixturevalue(kind)
    job = small_job(tmp_path, folder, server={"batch_tokens": 50})
    model, rng = TargetModel(job.target, CPU, torch.float32), np.random.default_rng(0)
    chunked, first = ChunkedTarget(job, model), rng.integers(4, targets.VOCAB, 221)

    def computed(shared, length, *branches):
        ids, before = np.concatenate([first[:shared], rng.integers(4, 99, length - shared)]), chunked.computed_tokens
        excerpt = Excerpt(((3, 60), (length - 40, length - 1)), branches)
        (states, last), (expected,) = chunked.states(ids, excerpt), model.states([ids.tolist()], job.served_layers)
        torch.testing.assert_close((states, last), (expected[excerpt.positions], expected[-1, -1]), rtol=0, atol=1e-4)
        return chunked.computed_tokens - before

    assert computed(221, 221, 70, 170) == 221  # Its last chunk has one token.
    assert computed(180, 200, 70, 170) == 30
    assert computed(169, 200, 70) == 130
    assert computed(170, 170, 70, 170) == 0
    assert computed(69, 120) == 120


def test_the_cache_stays_within_its_size_and_keeps_the_shared_prefix(tmp_path, dense):
    job = small_job(tmp_path, dense, data={"max_tokens": 200})
    chunked, rng = ChunkedTarget(job, TargetModel(job.target, CPU, torch.float32)), np.random.default_rng(0)
    prefix, turns = rng.integers(4, 99, 80), range(80, 200, 5)
    assert len(turns) > KEPT_PREFIXES
    for branches in [tuple(turns)] * 2 + [(80, 199)] * 10:
        chunked.states(np.concatenate([prefix, rng.integers(4, 99, 120)]), Excerpt(((0, 1),), branches))
        assert chunked.held_tokens <= 4 * 200
    assert chunked.computed_tokens == 80 + 12 * 120


def test_a_copy_to_ram_that_fails_ends_only_its_own_request(tmp_path, dense, monkeypatch):
    job = small_job(tmp_path, dense)
    model, ids = TargetModel(job.target, CPU, torch.float32), np.arange(4, 84)
    chunked, excerpt = ChunkedTarget(job, model), Excerpt(((0, 80),), (40,))

    def run_out_of_memory(tensor, clone=torch.Tensor.clone):
        if threading.current_thread().name.startswith("copier"):
            raise MemoryError
        return clone(tensor)

    with monkeypatch.context() as patched, pytest.raises(MemoryError):
        patched.setattr(torch.Tensor, "clone", run_out_of_memory)
        chunked.states(ids, excerpt)
    (states, _), (expected,) = chunked.states(ids, excerpt), model.states([ids.tolist()], job.served_layers)
    torch.testing.assert_close(states, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "excerpt", [{"spans": []}, {"spans": [[2, 9]]}, {"spans": [[2, 3], [0, 1]]}, {"spans": [[0, 1]], "branches": [0]}]
)
def test_an_excerpt_outside_its_prompt_is_refused(tmp_path, dense, excerpt):
    client = TestClient(create_app(Engine(small_job(tmp_path, dense))))
    reply = client.post("/v1/completions", json={"prompt": [5, 6, 7], "max_tokens": 1, "kv_transfer_params": excerpt})
    assert (reply.status_code, "kv_transfer_params should lie" in reply.text) == (422, True)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template drops the reasoning of earlier turns, so each turn of a conversation is a document of its own."""
    sizes = {"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    return targets.save_hybrid(tmp_path_factory.mktemp("thinker"), rope_parameters=rope, **sizes)


def agent_sections(folder, conversations, turns):
    """Writes a log with one line for each request. The conversations run side by side, under one system prompt."""
    rng = np.random.default_rng(0)

    def files(count):
        return " ".join(f"src/part_{number}.py" for number in rng.integers(1000, size=count))

    histories, rows = [[{"role": "system", "content": f"You can edit: {files(340)}"}]] * conversations, []
    for _ in range(turns):
        for number, history in enumerate(histories):
            answer = {"role": "assistant", "reasoning_content": f"First {files(2)}.", "content": f"Open {files(2)}."}
            histories[number] = [*history, {"role": "user", "content": f"These fail: {files(12)}"}, answer]
            rows.append({"messages": histories[number]})
    data = {"files": [str(write_rows(folder / "log.jsonl", rows))], "max_samples": None, "max_tokens": 10_000}
    return {"data": data, "drafter": {"windows": [64, 64]}, "handoff": {"quota": "24MiB"}}


class EngineClient:
    url = "an engine"

    def __init__(self, job):
        self.engine = Engine(job)

    def request_states(self, input_ids, excerpt):
        return str(self.engine.submit(input_ids, 1, excerpt=excerpt).result().states_path)


class WholeFiles:
    """Ignores the excerpt, as vLLM does."""

    def __init__(self, job):
        self.job = job

    def request_states(self, input_ids, _excerpt):
        path = self.job.handoff.dir / f"cmpl-{hash(tuple(input_ids))}.safetensors"
        write_states(path, input_ids, torch.ones(len(input_ids), len(self.job.served_layers), 128))
        return str(path)


def fetch_all(plan, clients):
    """Follows the schedule as a trainer would, and checks that each file has the size of its excerpt."""
    job, pool = plan.job, Pool(plan.job, clients, probe=lambda _: None)
    job.handoff.dir.mkdir()
    with closing(Prefetcher(pool, plan.state_requests(0), plan.prefetch_quota, None)) as prefetcher:
        for step in range(1, plan.steps + 1):
            for task in plan.training_tasks(step):
                size = pool.volume.wait_for(task.key).stat().st_size
                assert size == pytest.approx(len(task.document.input_ids) * job.bytes_per_token, abs=999)
            prefetcher.release(step)


def planned(folder, model, **sections):
    job = small_job(folder, model, **sections)
    return fit_to_data(job, prepare_corpus(job, None, lambda _: None)[0])


def distinct_tokens(corpus):
    """Counts the nodes of the documents' prefix tree."""
    documents = sorted(corpus[index].input_ids.tolist() for index in range(len(corpus)))
    shared = [np.argmin([*np.equal(a[: len(b)], b[: len(a)]), False]) for a, b in pairwise(documents)]
    return sum(map(len, documents)) - sum(shared)


def test_two_servers_compute_an_agent_s_log_about_once(tmp_path, thinker):
    plan = planned(tmp_path, thinker, **agent_sections(tmp_path, conversations=3, turns=20))
    corpus, clients = plan.corpus, [EngineClient(plan.job) for _ in range(2)]
    assert len(corpus) == 60 and corpus.lengths.min() > plan.job.data.short_tokens
    plan.check_quota()
    fetch_all(plan, clients)
    computed, distinct = sum(client.engine.chunked.computed_tokens for client in clients), distinct_tokens(corpus)
    assert corpus.lengths.sum() > 15 * distinct
    assert computed - corpus.lengths.min() < 1.3 * distinct  # Each server needs the system prompt.
    assert plan.excerpts.new_tokens.sum() == pytest.approx(computed, rel=0.3)


def test_a_server_that_writes_whole_documents_gets_room_for_them(tmp_path, thinker):
    sections = agent_sections(tmp_path, conversations=3, turns=2)
    plan = planned(tmp_path, thinker, **sections | {"server": {"engine": "vllm", "dtype": "float32"}})
    whole = plan.corpus.lengths.min() * plan.job.bytes_per_token
    assert all(request.size < whole / 20 and request.in_transit > whole for request in plan.state_requests(0))
    fetch_all(plan, [WholeFiles(plan.job)])


def test_a_run_that_an_earlier_release_began_keeps_its_whole_documents_and_their_order(tmp_path, thinker):
    plan = planned(tmp_path, thinker, **agent_sections(tmp_path, conversations=3, turns=3))
    earlier = DataPlan(plan.job.with_values({"data.short_tokens": None}), plan.corpus)
    shuffled = np.random.default_rng(plan.job.run.seed).permutation(earlier.split.training)
    assert earlier.schedule.document.tolist() == shuffled.tolist()
    assert earlier.schedule.tokens.tolist() == plan.corpus.lengths[shuffled].tolist()
    assert not any(request.excerpt for request in earlier.state_requests(0))


@pytest.mark.slow
def test_a_warm_start_on_an_agent_s_log_has_the_loss_of_whole_documents(tmp_path, thinker):
    target, sections = read_target(str(thinker)), agent_sections(tmp_path, conversations=3, turns=2)
    init = save_random_drafter(tmp_path / "init", target, layers=(SLIDING_CAUSAL, FULL), taps=(0, 2))
    said = draftline("run", write_config(tmp_path, thinker, **sections | {"drafter": {"init": init}})).stdout
    assert all(words in said for words in ("near the responses", "after a reused prefix", "of 8,192 tokens or more"))
    assert list(Verdict.read(tmp_path / "run/verdict.json").by_context) == [8192]

    job = Job.read(tmp_path / "run/job.json")
    plan, model = DataPlan(job, prepare_corpus(job, None, lambda _: None)[0]), TargetModel(target, CPU, torch.float32)
    examples = []
    for visit, task in zip(plan.schedule.visits(1), plan.training_tasks(1), strict=True):
        whole = plan.corpus[visit.document]
        (states,) = model.states([whole.input_ids.tolist()], job.served_layers)
        examples.append(Example(whole.input_ids, whole.loss_mask, states.clone(), task.origin.positions[task.anchors]))
    step = Step(load_drafter(init, job.spec)[0], load_shared(target, CPU, torch.float32), Objective())
    packs = [Packer(job.spec, 10**6, 10**6).pack([example]) for example in examples]
    loss, gradients = loss_and_gradients(step, packs)
    slots, first = sum(int(pack.labelled.sum()) for pack in packs), read_metrics(tmp_path / "run")[0]
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    assert (first["loss"], first["gradient_norm"]) == pytest.approx((loss / slots, norm / slots), rel=1e-4)


@pytest.fixture
def reference(tmp_path):
    folder = targets.save_reference_config(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    return targets.edit_config(folder, text_config=config["text_config"] | {"max_position_embeddings": 262_144})


@pytest.mark.parametrize(
    ("tokens", "gpu_gib", "asked", "engine"),
    [
        (8192, 80, {}, "vllm"),
        (16_384, 140, {}, "vllm"),
        (16_384, 72, {}, "transformers"),
        (128_000, 80, {}, "transformers"),
        (128_000, 48, {}, "vllm"),
        (128_000, 80, {"engine": "vllm"}, "vllm"),
        (128_000, 80, {"extra_args": ["--quantization=fp8"]}, "vllm"),
    ],
)
def test_long_documents_go_to_the_engine_that_takes_chunks(
    tmp_path, reference, monkeypatch, tokens, gpu_gib, asked, engine
):
    monkeypatch.setattr(machine, "installed", lambda _: "0.36.0")
    monkeypatch.setattr(machine, "gpu_memory", lambda _: gpu_gib * 2**30)
    server = {"engine": None, "gpus": [0, 1]} | asked
    config = small_request(tmp_path, reference, run={"device": "cuda"}, data={"max_tokens": tokens}, server=server)
    job = resolve(config, Placement(("0", "1"), ("2",), gpu_bytes=gpu_gib * 2**30))
    assert (job.server.engine, job.server.size, layout.text_layout(job)["server.engine"]) == (engine, 2, "vllm")


def test_128_000_tokens_are_planned_with_one_80_gb_gpu_as_the_server(tmp_path, reference):
    def modelled(*overrides):
        fixed = [f"target.model={reference}", "drafter.init=null", "data.max_tokens=128000", f"run.dir={tmp_path}/run"]
        return plan(load_config("qwen3.6-27b", [*fixed, *overrides]), gpu="h100", gpus=4, row_tokens=128_000)

    chunked = modelled("server.engine=null")
    assert (chunked.problems, chunked.best.job.server.tensor_parallel) == ([], 1)
    assert chunked.work.tokens / chunked.work.documents == 7168 + 256
    assert chunked.work.document_tokens == pytest.approx(128_000)
    assert "server.engine=transformers needs less" in modelled().splits[0].problems[0]
