"""The model of a job's hours, and `draftline plan` on runs whose true costs are known."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from commands import small_config, small_job, small_request
from drafters import FULL, random_drafter, random_examples, small_spec
from draftline.config import parse_config
from draftline.data.prepare import prepare_corpus
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.pack import Packer
from draftline.drafter.spec import DrafterSpec
from draftline.drafter.step import Objective, Step
from draftline.errors import BadInput
from draftline.jobs.memory import trainer_bytes
from draftline.planning.hours import Costs, Setup, Workload, forecast, with_replay
from draftline.planning.measured import measure
from draftline.planning.node import Node
from draftline.planning.plan import plan
from draftline.planning.search import as_configured, search
from draftline.runs.rates import WARM_UP_STEPS, Rates
from draftline.system import machine
from draftline.target.config import read_target
from draftline.target.shared import load_shared
from draftline.train.plan import DataPlan

SPEC = DrafterSpec(
    5120, 17408, 32, 8, 128, (FULL,) * 5, 1e7, 1e-6, 16, (1, 16, 31, 46, 61), 0, 248320, 248320, DFlash()
)
WORK = Workload(SPEC, tokens=9e8, supervised=0.75, documents=9e5, tokens_per_step=49152)
SETUP = Setup(server_gpus=2, workers=6, epochs=1, passes=6, anchors_per_token=0.125)
COSTS = st.builds(Costs, st.floats(1e-6, 1e-2), st.floats(1e-16, 1e-14), st.floats(0, 1))


def test_useful_flops_are_torch_s_count_of_the_products_with_weights(dense):
    target = read_target(str(dense))
    spec = small_spec(target)
    step = Step(random_drafter(spec), load_shared(target, torch.device("cpu"), torch.float32), Objective())
    (example,) = random_examples(target, spec, [60])
    pack = Packer(spec, 999, 999).pack([replace(example, labels=step.labels(example.states[:, -1]).numpy())])
    with FlopCounterMode(display=False) as counter:
        step(pack).loss.backward()
    assert spec.flops(len(example.anchors), len(pack.states)) == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_the_slower_side_sets_the_hours_unless_they_share_a_device():
    costs = Costs(served_token=1e-4, flop=0, step=0.1)
    serving, training = 9e8 * 1e-4 / 2 / 3600, 6 * 9e8 / 49152 * 0.1 / 3600
    apart = forecast(costs, WORK, SETUP)
    assert (apart.hours, apart.waiting) == pytest.approx((serving, 1 - training / serving))
    assert forecast(replace(costs, shared=True), WORK, SETUP).hours == pytest.approx(serving + training)
    assert forecast(costs, WORK, replace(SETUP, epochs=6, passes=1)).hours == pytest.approx(6 * serving)


@given(costs=COSTS, gpus_per_server=st.sampled_from([1, 2]))
def test_advice_never_takes_longer_nor_trains_less(dense, costs, gpus_per_server):
    sections = {
        "run": {"device": "cuda"},
        "server": {"engine": "vllm", "replicas": 2 // gpus_per_server, "tensor_parallel": gpus_per_server},
        "train": {"workers": 6, "epochs": 3, "passes": 1},
    }
    config, job = small_request(dense, dense, **sections), small_job(dense, dense, **sections)
    node = Node("a node", {}, None, lambda *_: costs, {}, {}, run=job.settings)
    configured, best = as_configured(node, job, WORK).forecast, search(node, config, job, WORK)[1].forecast
    setups = (Setup(servers, 8 - servers, 1, 3, 0.125) for servers in range(gpus_per_server, 8, gpus_per_server))
    fastest = min(forecast(costs, WORK, setup).hours for setup in setups)
    assert best.hours == pytest.approx(fastest)
    assert fastest <= configured.hours
    assert best.setup.server_gpus + best.setup.workers == 8
    assert best.setup.server_gpus % gpus_per_server == 0
    assert best.steps >= configured.steps
    assert 0.125 <= best.setup.anchors_per_token <= 1


def test_epochs_are_traded_for_at_most_the_passes_that_were_measured():
    traded = [with_replay(replace(SETUP, epochs=e, passes=p)) for e, p in ((6, 1), (12, 1), (7, 1), (2, 12))]
    assert [(setup.epochs, setup.passes) for setup in traded] == [(1, 6), (2, 6), (7, 1), (2, 12)]


def write_run(job, steps, shared=False, **more):
    """A run whose server takes 1 ms a token, and whose trainer takes 0.1 s a step and 0.3 s for 1e9 FLOPs."""
    folder, serving, served = job.folder, 0.0, 0
    folder.path.mkdir(parents=True)
    folder.start()
    folder.write_config(job.settings, job.chosen)
    folder.status.update(state=folder.status.read().state.DONE, shared_device=shared, startup_seconds=30)
    for step in range(1, steps + 1):
        busy, cold = step <= 8, 50 * (step == 1 and not shared)
        computing = 0.3 + cold + 0.5 * (busy and shared)
        seconds = computing + 0.1 + 0.1 * busy
        serving, served = serving + busy * (seconds if shared else 0.6), served + 600 * busy
        line = {"seconds": seconds, "waited": 0.1 * busy, "computing": computing, "flops": 1e9, "tokens": 600}
        folder.metrics.append(step=step, loss=1, served_tokens=served, serving_seconds=serving, **line | more)
    return folder


@pytest.mark.parametrize("shared", [False, True])
def test_costs_leave_out_the_warm_up_and_the_other_side_s_turns(tmp_path, dense, shared):
    costs, _ = measure(write_run(small_job(tmp_path, dense), 20, shared))
    assert (costs.served_token, costs.flop, costs.step) == pytest.approx((1e-3, 3e-10, 0.1))


def test_a_run_s_time_for_updates_is_counted_as_traffic_that_grows_with_the_workers(tmp_path, dense):
    costs, _ = measure(write_run(small_job(tmp_path, dense, train={"workers": 2}), 20, updating=0.06))
    costs = replace(costs, served_token=0, flop=0, startup=0)
    for workers, traffic in ((2, 0.06), (4, 0.07)):  # The reduction takes 0.04 s, and the gathering the rest.
        estimate = forecast(costs, WORK, replace(SETUP, workers=workers))
        assert estimate.hours * 3600 / estimate.steps == pytest.approx(0.04 + traffic, rel=1e-3)
        assert estimate.traffic == pytest.approx(traffic / (0.04 + traffic))


def test_rates_are_of_the_steps_after_warm_up(tmp_path, dense):
    rates = Rates.of(write_run(small_job(tmp_path, dense), WARM_UP_STEPS + 4))
    assert (rates.server, rates.trainer, rates.waiting, rates.tflops) == pytest.approx((1000, 1200, 0.2, 0.002))


def test_too_few_steps_or_no_run_or_another_target_s_are_refused(tmp_path, dense, hybrid, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job, config = small_job(tmp_path, dense), small_request(tmp_path, dense)
    with pytest.raises(BadInput, match="No run of"):
        plan(config, None)
    write_run(job, 13)
    with pytest.raises(BadInput, match="too few steps to plan from: 9 after warm-up, and 10 are needed"):
        plan(config, None)
    other = write_run(small_job(tmp_path / "runs", hybrid), 20)
    with pytest.raises(BadInput, match="says nothing of"):
        plan(config, other.path)


def test_a_plan_counts_the_job_s_own_steps_from_the_newest_run_of_its_target(tmp_path, dense, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_run(small_job(tmp_path / "runs", dense), 20, shared=True)
    config = small_request(tmp_path, dense, data={"max_samples": None}, train={"passes": 6})
    job = small_job(tmp_path, dense, data={"max_samples": None}, train={"passes": 6})
    advice = plan(config, None)
    assert advice.as_json()["measured"] == {"run": str(folder.path), "steps": 12}
    assert advice.configured.forecast.steps == pytest.approx(
        DataPlan(job, prepare_corpus(job, None, lambda _: None)[0]).steps, rel=0.03
    )
    assert "No other split" in str(advice)
    assert json.loads(json.dumps(advice.as_json()))["hours"] == advice.configured.forecast.hours


def test_on_a_node_the_advice_is_settings_that_resolve_and_missing_data_is_said(tmp_path, dense):
    node = {
        "run": {"device": "cuda"},
        "server": {"engine": "vllm", "gpus": [4, 5], "replicas": 2},
        "train": {"gpus": [0, 1, 2, 3, 6, 7], "workers": 6, "batch_tokens": 32768},
    }
    folder = write_run(small_job(tmp_path, dense, **node), 20)
    node["train"] |= {"epochs": 6, "passes": 1}
    advice = plan(parse_config(small_config(tmp_path, dense, data={"files": ["absent.jsonl"]}, **node)), folder.path)
    servers = advice.best.forecast.setup.server_gpus
    assert advice.best.forecast.hours < advice.configured.forecast.hours
    assert "for a billion tokens" in str(advice)
    assert f"SERVER_GPUS={','.join('45012367'[:servers])} " in str(advice)
    assert (advice.best.settings["server.replicas"], advice.best.settings["train.passes"]) == (servers, 6)
    assert advice.best.settings["train.workers"] == 8 - servers


@pytest.mark.parametrize(("fitting_workers", "best"), [(1, "7 + 1"), (4, "4 + 4"), (7, "2 + 6")])
def test_a_slow_server_gets_only_the_gpus_that_the_trainer_can_spare(
    tmp_path, dense, monkeypatch, fitting_workers, best
):
    node = {
        "run": {"device": "cuda"},
        "drafter": {"ffn_size": 2**20},  # It needs more memory than the server.
        "server": {"engine": "vllm", "replicas": 2},
        "train": {"workers": 6, "passes": 1, "batch_tokens": 32768},
    }
    job = small_job(tmp_path, dense, **node)
    folder = write_run(job, 20, flops=1e15)
    monkeypatch.setattr(
        machine, "gpu_memory", lambda _: trainer_bytes(job.with_values({"train.workers": fitting_workers}))
    )
    advice = plan(small_request(tmp_path, dense, **node), folder.path)
    assert (advice.best.name, advice.as_json()["fits"]) == (best, fitting_workers < 7)


def test_both_kinds_of_plan_have_the_same_keys(tmp_path, dense):
    config, folder = small_request(tmp_path, dense), write_run(small_job(tmp_path, dense), 20, shared=True)
    measured, modelled = plan(config, folder.path).as_json(), plan(config, gpu="H100", gpus=2).as_json()
    assert list(measured) == list(modelled)
    assert list(measured["best"]) == list(modelled["best"])
    assert (measured["gpu"], measured["fits"], modelled["configured"]) == (None, None, None)


@pytest.mark.parametrize("batch_tokens", [50, 600, 10_000])
def test_min_steps_adds_passes_and_no_work_for_the_target(tmp_path, dense, batch_tokens):
    jobs = [small_job(tmp_path, dense, train={"batch_tokens": batch_tokens, "min_steps": n}) for n in (1, 40)]
    short, long = (DataPlan(job, prepare_corpus(job, None, lambda _: None)[0]) for job in jobs)
    assert short.passes == 2
    assert short.steps < 40 <= long.steps
    assert long.schedule.target_tokens(long.steps) == short.schedule.target_tokens(short.steps)
