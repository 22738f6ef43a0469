"""`draftline plan --gpu`, which needs no GPU, no run, and of the target only its config."""

import json
from dataclasses import replace

import numpy as np
import pytest

import targets
from commands import small_config, small_job
from draftline.config import load_config, parse_config
from draftline.data.prepare import prepare_corpus
from draftline.data.schedule import Schedule
from draftline.errors import BadInput
from draftline.planning.plan import plan
from draftline.system.cards import CARDS, find_card
from draftline.train.plan import DataPlan


@pytest.fixture
def planned(tmp_path):
    model = targets.save_reference_config(tmp_path / "model")
    fixed = [
        f"target.model={model}",
        "drafter.init=null",
        f"run.dir={tmp_path}/run",
        f"data.cache_dir={tmp_path}/cache",
    ]

    def planned(gpu, gpus, *overrides, **options):
        return plan(load_config("qwen3.6-27b", [*fixed, *overrides]), gpu=gpu, gpus=gpus, **options)

    return planned


def test_the_reference_job_gets_a_split_stages_a_cost_and_its_basis(planned, tmp_path):
    estimate = planned("rtx-pro-6000", 8, price=2)
    result = json.loads(json.dumps(estimate.as_json()))
    assert (result["fits"], result["cost"]) == (True, pytest.approx(16 * result["hours"]))
    assert result["hours"] == pytest.approx(sum(result["stages"].values()))
    assert result["hours"] == min(split["hours"] for split in result["splits"])
    assert sorted(result["settings"]["server.gpus"] + result["settings"]["train.gpus"]) == list(range(8))
    assert result["stages"]["regenerate"] > 0 == result["stages"]["compare"]
    assert result["tokens"] == 100_000 * 3300 * 0.99
    assert all(words in str(estimate) for words in ("Measured:", "Modelled:", "A row has 3,300 tokens", "15 GB/s"))
    assert "  make train SERVER_GPUS=0,1,2 TRAINER_GPUS=3,4,5,6,7\n" in str(estimate)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(("flags", "states"), [("[]", 12_400), ("[--quantization=fp8]", 18_500)])
def test_on_the_card_that_was_measured_the_model_gives_the_measured_rates(planned, flags, states):
    estimate = planned("H200", 8, f"server.extra_args={flags}", "train.optimizer=adamw", "drafter.block_size=16")
    costs = estimate.best.costs
    assert 1 / costs.served_token == pytest.approx(states, rel=0.005)
    # Five passes take the measured 2.455 s. The first also computes the labels, in the bare step's ratio.
    mean_seconds = 2.455 * (5 + 174 / 156) / 6
    assert costs.flop * estimate.work.spec.flops(8250, 72_600) == pytest.approx(mean_seconds, rel=0.005)


@pytest.mark.parametrize("card", ["RTX PRO 6000", "H200"])
def test_the_reference_job_s_large_step_spreads_its_traffic_and_leaves_the_server_room_to_work_ahead(planned, card):
    estimate = planned(card, 8, "train.optimizer=adamw", bandwidth=15)
    assert estimate.best.forecast.traffic < 0.22  # A block of 8 halves a step's arithmetic, and not its traffic.
    long_block = planned(card, 8, "train.optimizer=adamw", "drafter.block_size=16", bandwidth=15)
    assert long_block.best.forecast.traffic < 0.15
    job, lengths = estimate.best.job, np.random.default_rng(0).integers(300, 8192, 20_000)
    sizes = job.train.model_dump(include={"epochs", "passes", "batch_tokens", "window_tokens"})
    schedule = Schedule(np.arange(len(lengths)), lengths, seed=0, **sizes)
    held = schedule.peak(schedule.tokens) + job.data.validation_tokens
    assert held + sizes["batch_tokens"] / sizes["passes"] < job.handoff.quota / job.held_bytes_per_token


def test_a_slow_link_costs_each_step_the_time_of_its_bytes(planned):
    slow, fast = (planned("H200", 8, bandwidth=speed).splits[4].forecast for speed in (10, 20))
    assert (slow.setup.workers, slow.waiting, fast.waiting) == (3, 0, 0)
    sent = 2 * planned("H200", 8).work.spec.parameters * (1 + 2 / 3)  # All is reduced, and two thirds are gathered.
    assert (slow.hours - fast.hours) * 3600 / slow.steps == pytest.approx(sent / 10e9 - sent / 20e9, rel=1e-3)


def test_fewer_or_smaller_gpus_take_turns_split_the_target_or_do_not_fit(planned):
    by_count = [planned("RTX PRO 6000", count) for count in (1, 2, 4, 8)]
    assert [estimate.best.name for estimate in by_count[:2]] == ["in turns", "1 + 1"]
    hours = [estimate.best.forecast.hours for estimate in by_count]
    assert hours == sorted(hours, reverse=True)
    assert planned("RTX PRO 6000", 1, "handoff.quota=1TiB").best.forecast.hours < 0.8 * hours[0]
    assert planned("L40S", 8, "train.pack_anchors=256").best.settings["server.tensor_parallel"] == 2
    too_small = planned("RTX 4090", 1, price=1)
    assert [too_small.as_json()[key] for key in ("fits", "hours", "cost")] == [False, None, None]
    assert "does not fit" in str(too_small) and "The server needs about" in str(too_small)


def test_the_make_line_overrides_what_the_config_says_of_another_node(planned):
    assert "TRAINER_GPUS=0 SET=server.take_turns=true\n" in str(planned("RTX PRO 6000", 1))
    assert "TRAINER_GPUS=1 SET=train.workers=1\n" in str(planned("RTX PRO 6000", 2, "train.workers=6"))


def test_an_fp8_target_and_fewer_active_weights_are_faster(planned):
    estimate = planned("H100", 8)
    job = estimate.best.job
    jobs = [
        job,
        job.with_values({"server.extra_args": ("--quantization=fp8",)}),
        job.model_copy(update={"target": replace(job.target, active_parameters=3 * 10**9)}),
    ]
    bf16, fp8, sparse = (estimate.node.costs(one, estimate.work, False).served_token for one in jobs)
    assert bf16 / 2 < fp8 < bf16 and sparse < fp8


def test_data_that_is_here_is_measured(tmp_path, dense):
    sections = {"data": {"max_samples": None}, "train": {"passes": 6}}
    job = small_job(tmp_path, dense, **sections)
    estimate = plan(parse_config(small_config(tmp_path, dense, **sections)), gpu="A100", gpus=2)
    steps = DataPlan(job, prepare_corpus(job, None, lambda _: None)[0]).steps
    assert estimate.best.forecast.steps == pytest.approx(steps, rel=0.03)
    assert "A row has" not in str(estimate)


def test_a_card_is_found_by_any_of_its_names():
    assert [find_card(card.name) for card in CARDS] == list(CARDS)
    names = {
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": "RTX PRO 6000",
        "NVIDIA H100 80GB HBM3": "H100",
        "h100-pcie": "H100 PCIe",
        "NVIDIA A100-SXM4-40GB": "A100 40GB",
        "NVIDIA A100-PCIE-40GB": "A100 40GB",
        "4090": "RTX 4090",
    }
    assert {name: find_card(name).name for name in names} == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "RTX A6000", "gpus": 8}, "not a known GPU. Choose from: RTX PRO 6000, "),
        ({"gpu": "H100", "gpus": 0}, "--gpus is 0"),
        ({"gpu": "H100", "gpus": None}, "give the number of GPUs"),
        ({"gpu": None, "gpus": 8}, "Name its card with --gpu"),
        ({"gpu": "H100", "gpus": 8, "price": float("nan")}, "--price is nan"),
        ({"gpu": "H100", "gpus": 8, "bandwidth": 0}, "--bandwidth is 0"),
    ],
)
def test_bad_options_are_refused(planned, options, message):
    with pytest.raises(BadInput, match=message):
        planned(**options)
