"""The plugin in real vLLM: `serve-drafter --record`, `swap`, and a restart."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from commands import draftline, small_job, started, wait_until, write_config
from drafters import FULL, random_drafter, save_random_drafter, save_trained_drafter, small_spec
from draftline import api
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.data.traffic import copy_new
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.store import Contents, write_drafter
from draftline.errors import BadInput
from draftline.extraction import vllm_engine
from draftline.hidden_states.client import Client
from draftline.recorded.rows import FILES, Decoder
from draftline.serving.plugin.protocol import SALT_PREFIX
from draftline.serving.swap import server_status
from draftline.system.machine import free_port
from draftline.target.config import read_target
from draftline.target.serving import Sampling
from engine import must
from preloaded import SMALL_VLLM
from targets import VOCAB, save_dense

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

KEY, NEW_TOKENS, SHAPE = "not-a-real-key", 48, {"layers": (FULL, FULL)}
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Server:
    folder: Path
    model: Path
    prompts: list[list[int]]
    url: str

    def post(self, route, **body):
        headers = {"Authorization": f"Bearer {KEY}"}
        return httpx.post(self.url + route, json=body, headers=headers, timeout=120)

    def texts(self, prompts=None, threads=4):
        client = Client(self.url, 60)
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda p: client.generate(p, NEW_TOKENS, Sampling())[0], prompts or self.prompts))

    def measure(self):
        """Returns the texts, and their acceptance length. Each prompt has a new salt, so no prefix is cached."""
        before, body = server_status(self.url), {"max_tokens": NEW_TOKENS, "return_token_ids": True}
        replies = [self.post("/v1/completions", prompt=p, cache_salt=os.urandom(8).hex(), **body) for p in self.prompts]
        texts = [reply.json()["choices"][0]["token_ids"] for reply in replies]
        after = server_status(self.url)
        return texts, 1 + (after.accepted_tokens - before.accepted_tokens) / (after.rounds - before.rounds)

    def recorded(self):
        """Returns each recorded prompt with its response and its row."""
        found = []
        for path in sorted((self.folder / "traffic").glob(FILES)):
            for row, branch in map(Decoder().read, path.read_bytes().splitlines()):
                tokens = branch.tokens().tolist()
                found.append((tokens[: row.prompt_tokens], tokens[row.prompt_tokens :], row))
        return found

    @contextmanager
    def running(self, *overrides):
        log, record = self.folder / "log", self.folder / "traffic"
        with started("serve-drafter", self.folder / "job.yaml", "--record", record, *overrides, log=log) as process:
            wait_until(Client(self.url, 5).is_ready, process, log)
            yield process


def prepared(folder, model, env=SMALL_VLLM):
    """It starts with a random drafter. The one in `trained` has learnt the prompts' responses."""
    target, port = read_target(str(model)), free_port()
    prompts = [prompt for _, prompt in read_prompts(["sample:code"], Renderer(str(model)), 999)]
    prompts = sorted(prompts, key=len)[:4]
    first = save_random_drafter(folder / "first", target, **SHAPE)
    save_trained_drafter(folder / "trained", target, prompts, NEW_TOKENS, **SHAPE)
    bench = {"drafters": [first], "prefix_caching": True}
    write_config(folder, model, server={"port": port, "env": env}, bench=bench)
    return Server(folder, model, prompts, f"http://127.0.0.1:{port}")


@pytest.fixture(scope="module", autouse=True)
def key():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", KEY)
        yield


@pytest.fixture(scope="class")
def server(tmp_path_factory, dense):
    with (server := prepared(tmp_path_factory.mktemp("server"), dense)).running() as server.process:
        yield server


class TestARunningServer:
    """These tests take one server through its life, in their order."""

    def test_every_api_is_recorded_with_its_exact_tokens(self, server):
        chat = {"messages": HELLO, "max_tokens": 12, "return_token_ids": True}
        whole = server.post("/v1/chat/completions", **chat).json()
        expected = (whole["prompt_token_ids"], whole["choices"][0]["token_ids"])
        model = {"model": str(server.model)}
        for stream in (False, True):
            server.post("/v1/chat/completions", **chat, stream=stream).raise_for_status()
            server.post("/v1/completions", prompt=expected[0], max_tokens=12, stream=stream).raise_for_status()
            server.post("/v1/responses", input="Hello", max_output_tokens=12, stream=stream).raise_for_status()
            server.post("/v1/messages", **model, messages=HELLO, max_tokens=12, stream=stream).raise_for_status()
            server.post("/v1/chat/completions", **chat, stream=stream, n=2, temperature=0.5).raise_for_status()
        server.post("/v1/completions", prompt=expected[0], max_tokens=1).raise_for_status()
        server.post("/v1/completions", prompt=expected[0], cache_salt=f"{SALT_PREFIX}1").raise_for_status()
        endless = {"prompt": expected[0], "max_tokens": 200, "ignore_eos": True, "stream": True}
        headers = {"Authorization": f"Bearer {KEY}"}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=endless, headers=headers) as response:
            next(response.iter_lines())

        outcomes, log = {"recorded": 13, "too_short": 1, "benchmark": 1, "aborted": 1}, server.folder / "log"
        wait_until(lambda: server_status(server.url).recording.requests == outcomes, server.process, log, 20)
        rows = server.recorded()
        assert [(p, r) for p, r, row in rows if not row.about.sampling["temperature"]] == [expected] * 9
        assert [p for p, _, row in rows if row.about.sampling["temperature"] == 0.5] == [expected[0]] * 4
        assert rows[0][2].about.finish_reason == whole["choices"][0]["finish_reason"]
        assert copy_new(server.folder / "traffic", {}, None, read_target(str(server.model))).requests == 13
        modes = {path.stat().st_mode & 0o777 for path in (server.folder / "traffic").iterdir()}
        assert (modes, (server.folder / "traffic").stat().st_mode & 0o777) == ({0o600}, 0o700)

    def test_the_routes_need_the_key(self, server, monkeypatch):
        assert httpx.get(f"{server.url}/v1/draftline").status_code == 401
        assert httpx.post(f"{server.url}/v1/draftline/swap", json={"name": "x"}).status_code == 401
        monkeypatch.setenv("VLLM_API_KEY", "another-key")
        assert "VLLM_API_KEY" in draftline("swap", server.folder / "trained", "--url", server.url, status=2).stderr

    def test_a_refused_swap_changes_nothing(self, server, tmp_path):
        before, drafter = server.measure(), server_status(server.url).drafter
        target, other = read_target(str(server.model)), read_target(str(save_dense(tmp_path / "other", tied=True)))
        cut = Path(shutil.copytree(server.folder / "trained", tmp_path / "cut"))
        os.truncate(cut / "model.safetensors", 100_000)
        for refused, reason in {
            cut: "damaged",
            save_random_drafter(tmp_path / "deeper", target, layers=(FULL,) * 3): "another shape",
            save_random_drafter(tmp_path / "foreign", other, **SHAPE): "another target",
            "unknown": "no folder named",
        }.items():
            with pytest.raises(BadInput, match=reason):
                api.swap(refused, server.url)
        for name in (str(server.folder / "trained"), "../../trained", "..", ""):
            assert server.post("/v1/draftline/swap", name=name).status_code == 400
        assert (server.measure(), server_status(server.url).drafter) == (before, drafter)
        assert not list((server.folder / "run/served").glob("drafter-*"))

    def test_a_swap_under_load_loses_no_request_and_changes_no_text(self, server):
        texts, untrained = server.measure()
        with ThreadPoolExecutor(1) as background:
            load = background.submit(server.texts, list(islice(cycle(server.prompts), 48)), 16)
            swaps = 0
            while not load.done():
                api.swap(server.folder / ("trained", "first")[swaps % 2], server.url)
                swaps += 1
        assert swaps >= 2
        assert load.result() == texts * 12

        api.swap(server.folder / "first", server.url)
        assert server.measure() == (texts, untrained)
        printed = draftline("swap", server.folder / "trained", "--url", server.url).stdout
        same_texts, trained = server.measure()
        assert same_texts == texts
        assert trained > untrained + 0.5

        status = api.swap(server.folder / "trained", server.url, promoted_acceptance_length=2.5)
        assert status.drafter.source == str(server.folder / "trained") and status.drafter.source in printed
        assert status.acceptance_length == pytest.approx(trained)
        assert sum(point.rounds for point in status.history) > status.rounds
        families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        gauges = {family.name: family.samples[0].value for family in families if family.name.startswith("draftline:")}
        assert gauges["draftline:acceptance_length"] == pytest.approx(trained)
        assert gauges["draftline:promoted_acceptance_length"] == 2.5
        assert gauges["draftline:last_swap_timestamp_seconds"] == status.drafter.swapped_at

        assert "It had it already." in draftline("swap", server.folder / "trained", "--url", server.url).stdout
        api.swap(status.command_line_drafter, server.url)
        assert api.swap(server.folder / "trained", server.url).drafter.promoted_acceptance_length == 2.5

    def test_a_killed_server_comes_back_with_its_last_drafter(self, server, tmp_path):
        drafter = shutil.copytree(server.folder / "trained", tmp_path / "deleted later")
        before = api.swap(drafter, server.url, promoted_acceptance_length=2.5).drafter
        measured, rows = server.measure(), len(server.recorded())
        shutil.rmtree(drafter)
        for process in [*server.process.children(recursive=True), server.process]:
            process.kill()
        server.process.wait()
        with server.running():
            assert server_status(server.url).drafter == before
            assert server.measure() == measured
        assert len(server.recorded()) >= rows + len(server.prompts)


@pytest.mark.long
@pytest.mark.parametrize("flags", [["--tensor-parallel-size=2"], ["--api-server-count=2"]], ids=["ranks", "processes"])
def test_a_swap_reaches_every_process(tmp_path, dense, flags):
    """The swapped drafter is accepted exactly as often as the one that vLLM has loaded itself."""
    server = prepared(tmp_path, dense, env={"VLLM_CPU_OMP_THREADS_BIND": "nobind"})
    with server.running(f"bench.extra_args={json.dumps(flags)}", f"bench.drafters=[{tmp_path / 'trained'}]"):
        texts, trained = server.measure()
        name = api.swap(tmp_path / "first", server.url).drafter.name
        assert {server_status(server.url).drafter.name for _ in range(10)} == {name}
        same_texts, untrained = server.measure()
        assert same_texts == texts and trained > untrained + 0.5
        api.swap(tmp_path / "trained", server.url)
        assert server.measure() == (texts, trained)


@pytest.mark.long
def test_each_architecture_is_overwritten_in_place_with_what_a_fresh_load_gives(tmp_path, dense):
    """CUDA graphs hold the tensors' addresses. The embedding and the head are the target's, and must not change."""
    target, cases = read_target(str(dense)), []
    for name, architecture in ARCHITECTURES.items():
        spec = small_spec(target, architecture=architecture(), **SHAPE)
        old = random_drafter(spec).state_dict()
        new = {key: weight + 1 for key, weight in old.items()} | {"embed_tokens.weight": torch.ones(VOCAB, 128)}
        folders = [tmp_path / f"{name}-old", tmp_path / f"{name}-new"]
        for folder, weights in zip(folders, (old, new), strict=True):
            write_drafter(folder, Contents(spec, weights), target)
        cases.append([str(dense), architecture.vllm_method, *map(str, folders)])
    command = [sys.executable, Path(__file__).with_name("vllm_swapper.py"), json.dumps(cases)]
    printed = must(*command, env=vllm_engine.environment(small_job(tmp_path, dense), os.environ))
    for found in json.loads(printed.splitlines()[-1]):
        assert {"model.fc.weight", "model._fused_kv_weight", "model._k_norm_weights"} <= {*found["changed"]}
        assert not found["moved"]
        assert not (the_target_s := {"model.embed_tokens.weight", "lm_head.weight"}) & {*found["changed"]}
        assert {*found["wrong"]} <= the_target_s
