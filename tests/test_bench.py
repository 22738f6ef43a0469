"""`bench` and `serve-drafter`, on real vLLM."""

import json
import os
import shutil

import httpx
import numpy as np
import psutil
import pytest

import targets
from commands import draftline, small_config, small_job, started, wait_until, write_config
from drafters import FULL, SLIDING, SLIDING_CAUSAL, save_random_drafter, save_trained_drafter
from draftline.config import parse_config
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.data.snapshot import take
from draftline.data.sources import source_at
from draftline.errors import BadInput, RunFailed
from draftline.evaluation.evaluate import evaluate
from draftline.evaluation.results import Options
from draftline.extraction import vllm_engine
from draftline.hidden_states.client import Client
from draftline.serving.arms import Setup
from draftline.serving.bench import bench, bench_server
from draftline.serving.options import Arm
from draftline.system import node
from draftline.system.machine import free_port
from draftline.system.processes import Child
from draftline.target.config import read_target
from preloaded import SMALL_VLLM

pytestmark = pytest.mark.vllm

LOAD = {"prompts": ["sample:code"], "concurrency": [1, 4], "requests_per_stream": 3, "max_new_tokens": 96}


def prompts_alone(folder):
    """Writes some prompts that `train` uses, with no responses, so that each gets all of bench.max_new_tokens."""
    snapshot = take([source_at(node.data_path("sample:code"))], 12, 0)
    rows = [{"messages": record.parse().messages[:-1]} for record in snapshot.records()][:6]
    (file := folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def train(folder, model, layers):
    target = read_target(str(model))
    prompts = [prompt for _, prompt in read_prompts(["sample:code"], Renderer(target.name), 999, 12)]
    return save_trained_drafter(folder / "run/drafter", target, prompts, 96, layers=layers)


def rows_of(folder):
    (results,) = (folder / "run/bench").iterdir()
    assert (results / "bench.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((results / "bench.json").read_text())["rows"]


def test_the_arms_are_the_baselines_and_each_drafter_at_the_lengths_that_it_has(tmp_path, hybrid):
    model = targets.add_mtp_head(shutil.copytree(hybrid, tmp_path / "target"))
    target = read_target(str(model))

    def setup(**sections):
        return Setup.of(parse_config(small_config(tmp_path, model, **sections)))

    with pytest.raises(BadInput, match="has no drafter yet"):
        setup()
    own = save_random_drafter(tmp_path / "run/drafter", target, layers=(FULL, FULL), block_size=6)
    init = save_random_drafter(tmp_path / "init", target, layers=(FULL, FULL))
    arms = setup(drafter={"init": init}, bench={"mtp_tokens": [2]}).arms()
    assert arms == [Arm("none"), Arm("mtp", 2), Arm("dflash", 3, own), Arm("dflash", 5, own), Arm("dflash", 3, init)]
    assert "Leaving out drafter.init" in setup(drafter={"init": "./absent"}).notes[0]
    with pytest.raises(BadInput, match="any temperature but 0"):
        bench(parse_config(small_config(tmp_path, model, bench={"temperature": 0.7})))
    with pytest.raises(BadInput, match="CPU build can't serve"):
        setup(bench={"drafters": save_random_drafter(tmp_path / "mixed", target)})


def test_a_head_whose_weights_were_not_saved_is_no_arm(tmp_path, hybrid):
    model = targets.add_mtp_head(shutil.copytree(hybrid, tmp_path / "target"))
    shutil.copy(hybrid / "model.safetensors", model)
    save_random_drafter(tmp_path / "run/drafter", read_target(str(model)), layers=(FULL, FULL))
    assert [arm.method for arm in Setup.of(parse_config(small_config(tmp_path, model))).arms()] == ["none", "dflash"]


@pytest.mark.slow
def test_while_vllm_compiles_bench_shows_the_end_of_its_log(tmp_path, dense, monkeypatch, capsys):
    (tmp_path / "compiling.py").write_text("import time\nprint('Building JIT module topk', flush=True)\ntime.sleep(60)")

    def start_slowly(arguments, environment, log):
        return Child("vLLM", ["compiling"], {**environment, "PYTHONPATH": str(tmp_path)}, log)

    monkeypatch.setattr("draftline.serving.bench.start_vllm", start_slowly)
    monkeypatch.setattr("draftline.serving.bench._NOTICE_SECONDS", 0.5)
    save_random_drafter(tmp_path / "run/drafter", read_target(str(dense)), layers=(FULL, FULL))
    with pytest.raises(RunFailed, match="was not ready in"):
        bench(parse_config(small_config(tmp_path, dense, server={"startup_seconds": 5}, bench=LOAD)))
    assert "vLLM is still starting. Its log ends: Building JIT module topk" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer", [SLIDING_CAUSAL, pytest.param(SLIDING, marks=pytest.mark.long)], ids=["causal", "both-ways"]
)
def test_under_a_narrow_window_vllm_accepts_what_evaluate_says(tmp_path, dense, layer):
    drafter = train(tmp_path, dense, (layer, layer))
    prompts = prompts_alone(tmp_path)
    load = LOAD | {"prompts": [prompts], "concurrency": [1], "requests_per_stream": 6}
    config = write_config(tmp_path, dense, data={"files": [prompts]}, server={"env": SMALL_VLLM}, bench=load)
    said = draftline("bench", config).stdout
    alone, served = rows = [row for row in rows_of(tmp_path) if row["arm"] != "the serve line"]
    (evaluated,) = evaluate([drafter], str(dense), [prompts], Options(96))
    print(said, evaluated)
    assert (alone["speed_up"], alone["acceptance_length"]) == (1, None)
    assert [(row["same_text"], row["failed_requests"]) for row in rows] == [(1, 0)] * 2
    assert all(0 < row["ttft_ms"] <= row["ttft_p99_ms"] and 0 < row["tpot_ms"] <= row["tpot_p99_ms"] for row in rows)
    assert served["speed_up"] == pytest.approx(served["tokens_per_second"] / alone["tokens_per_second"])
    assert 1.2 < served["acceptance_length"] == pytest.approx(evaluated.acceptance_length, rel=0.03)
    assert all(words in said for words in ("Fastest: ", "was trained on these prompts"))


@pytest.mark.slow
def test_a_running_server_is_timed_with_its_key_and_only_fair_hits_in_its_cache(tmp_path, dense, monkeypatch):
    """Each turn adds 256 tokens to its conversation, and all conversations open with the same 256."""
    rng, port, log = np.random.default_rng(0), free_port(), tmp_path / "log"
    system, mask = rng.integers(10, 200, 256).tolist(), [0] * 256 + ([0] * 252 + [1] * 4) * 2
    rows = [{"input_ids": system + rng.integers(10, 200, 512).tolist(), "loss_mask": mask} for _ in range(2)]
    (run := tmp_path / "run").mkdir()
    (run / "held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = parse_config(small_config(tmp_path, dense, bench={"concurrency": [1, 3], "requests_per_stream": 4}))
    monkeypatch.setenv("VLLM_API_KEY", "a-secret-key")
    job, url = small_job(tmp_path, dense, server={"port": port}), f"http://127.0.0.1:{port}/v1"
    flags = [*vllm_engine.machine_flags(job), *vllm_engine.device_flags(job), "--dtype=float32"]
    flags += ["--max-model-len=1024", "--block-size=128", "--served-model-name=alias"]
    server = vllm_engine.start_vllm([str(dense), *flags], vllm_engine.environment(job, os.environ | SMALL_VLLM), log)
    try:
        wait_until(Client(url.removesuffix("/v1"), 5).is_ready, server.process, log)
        (first, loaded), (again, _) = (bench_server(config, url).rows for _ in range(2))
        monkeypatch.setenv("VLLM_API_KEY", "another-key")
        with pytest.raises(BadInput, match="Export its key as VLLM_API_KEY"):
            bench_server(config, url)
    finally:
        server.stop(grace_seconds=20)
    # The first turn finds the system prompt, and the second finds the whole blocks of the first turn's prompt.
    assert first.cached_share == again.cached_share == pytest.approx((256 + 384) / (508 + 764))
    assert (first.arm, first.speed_up, loaded.failed_requests) == ("the running server", None, 0)
    assert not [path for path in (log, *run.rglob("*.*")) if "a-secret-key" in path.read_text()]


@pytest.mark.long
def test_a_hybrid_is_served_with_a_named_drafter_and_benched_with_its_mtp_head(tmp_path, hybrid):
    """Serving comes first, because a drafter that `bench` has found slower is not served."""
    model, port = targets.add_mtp_head(shutil.copytree(hybrid, tmp_path / "target")), free_port()
    drafter = train(tmp_path, model, (SLIDING, SLIDING))
    config = write_config(
        tmp_path, model, server={"port": port}, bench=LOAD | {"mtp_tokens": [2], "max_new_tokens": 32}
    )
    client, log = Client(f"http://127.0.0.1:{port}", 60), tmp_path / "log"
    with started("serve-drafter", config, f"bench.drafters=[{drafter}]", log=log) as server:
        wait_until(client.is_ready, server, log)
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}
        httpx.post(f"{client.url}/v1/chat/completions", json=chat, timeout=60).raise_for_status()
        assert client.counters()["vllm:spec_decode_num_drafts_total"] > 0
        family = server.children(recursive=True)
        server.terminate()
        assert server.wait(60) == 0
    assert not [p for p in psutil.wait_procs(family, timeout=10)[1] if p.status() != psutil.STATUS_ZOMBIE]

    print(draftline("bench", config).stdout)
    accepted = {row["arm"]: row["acceptance_length"] for row in rows_of(tmp_path) if row["arm"] != "the serve line"}
    assert list(accepted) == ["no speculation", "the target's MTP head", drafter]
    assert accepted["the target's MTP head"] >= 1
    assert accepted[drafter] > 1.05
