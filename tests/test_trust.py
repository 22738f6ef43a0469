"""What comes from elsewhere: weights, code and requests."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from fastapi.testclient import TestClient
from safetensors.torch import load_file

from commands import small_job
from draftline.data.render import Renderer
from draftline.errors import BadInput
from draftline.extraction import vllm_engine
from draftline.extraction.app import create_app
from draftline.extraction.transformers_engine import Engine
from draftline.system import node
from draftline.system.known_failures import explain
from draftline.target.config import read_target
from draftline.target.model import TargetModel
from draftline.target.shared import load_shared

CPU = torch.device("cpu")
CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class Own(transformers.PreTrainedTokenizerFast):
    pass
"""


def test_pickled_weights_are_never_loaded(tmp_path, dense):
    folder = shutil.copytree(dense, tmp_path / "target")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    for load in (load_shared, TargetModel):
        with pytest.raises(BadInput, match="safetensors"):
            load(read_target(str(folder)), CPU, torch.float32)
    assert "--load-format=safetensors" in vllm_engine.arguments(small_job(tmp_path, dense))


def test_a_model_s_own_code_runs_only_when_asked_for(tmp_path, dense, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda _: "yes")  # left to itself, transformers would ask
    folder, mark = shutil.copytree(dense, tmp_path / "target"), tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    for name, changes in (
        ("tokenizer_config.json", {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}),
        ("config.json", {"model_type": "own"}),
    ):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    for load in (lambda: Renderer(str(folder)), lambda: TargetModel(read_target(str(folder)), CPU, torch.float32)):
        with pytest.raises(BadInput) as refusal:
            load()
        assert "target.trust_remote_code=true" in str(explain(refusal.value))
    assert not mark.exists()
    Renderer(str(folder), trust_remote_code=True)
    assert mark.exists()
    for trust in (False, True):
        job = small_job(tmp_path, folder, target={"trust_remote_code": trust})
        assert ("--trust-remote-code" in vllm_engine.arguments(job)) == trust


@pytest.fixture
def engine(tmp_path, dense):
    (tmp_path / "states").mkdir()
    return Engine(small_job(tmp_path, dense, server={"max_queue": 2}))


def test_the_engine_refuses_a_wrong_key_and_a_request_too_large_to_be_right(engine, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    with TestClient(create_app(engine)) as client:
        assert client.get("/health").status_code == 200
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer ü".encode()}):
            assert client.get("/v1/models", headers=headers).status_code == 401
        client.headers["Authorization"] = "Bearer right"
        large = client.post("/v1/completions", json={"prompt": [5] * 10**5})
        assert (large.status_code, "data.max_tokens allows" in large.text) == (413, True)
        assert client.post("/v1/completions", content=iter([b"{}"])).status_code == 411
        assert client.post("/v1/completions", json={"prompt": [511] * 256, "max_tokens": 1}).status_code == 200
    monkeypatch.setenv("VLLM_API_KEY", "two\nlines")
    with pytest.raises(BadInput, match=r"^VLLM_API_KEY has a space"):
        node.api_key()


def test_the_engine_refuses_more_than_its_queue_holds_and_then_recovers(engine, monkeypatch):
    busy, free, states = threading.Event(), threading.Event(), engine.model.states
    monkeypatch.setattr(engine.model, "states", lambda *given: (busy.set(), free.wait(30), states(*given))[-1])
    with TestClient(create_app(engine)) as client, ThreadPoolExecutor(1) as threads:

        def ask():
            return client.post("/v1/completions", json={"prompt": [5, 6], "max_tokens": 1})

        first = threads.submit(ask)
        assert busy.wait(30)
        waiting = [engine.submit([5], 1) for _ in range(2)]
        refused = ask()
        free.set()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert "server.max_queue" in refused.text
        assert all(reply.result(30).states_path.exists() for reply in waiting)
        assert (first.result().status_code, ask().status_code) == (200, 200)


def test_the_engine_answers_4xx_to_what_json_can_t_hold_and_serves_extreme_numbers(engine):
    odd = (b"NaN", b"Infinity", b"-Infinity", b"1e999", rb'"\ud800"', b'"\xff\xfe"', b"[" * 9000, rb'{"\ud800": NaN}')
    fields = (b'"prompt": [%b]', b'"prompt": %b', b'"max_tokens": %b', b'"temperature": %b', b'"top_p": %b')
    bodies = [b'{"prompt": [5], ' + field % value + b"}" for field in fields for value in odd]
    with TestClient(create_app(engine), raise_server_exceptions=False) as client:
        for body, kind in product([*bodies, *odd], ("application/json", "text/plain")):
            reply = client.post("/v1/completions", content=body, headers={"Content-Type": kind})
            assert (reply.is_client_error, bool(reply.json()["detail"])) == (True, True), body
        for extreme in ({"temperature": 1e-320}, {"temperature": 1e308}, {"top_k": 10**30}, {"top_p": 1e-320}):
            request = {"prompt": [5], "max_tokens": 2, "temperature": 1} | extreme
            assert client.post("/v1/completions", json=request).status_code == 200, extreme
