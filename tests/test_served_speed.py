"""The model of served speed, against vLLM's measured speeds, and the lines that it leads to."""

import json
from dataclasses import replace

import pytest
from transformers import LlamaConfig

import targets
from commands import small_job
from draftline.config import load_config
from draftline.errors import BadInput
from draftline.planning.plan import plan
from draftline.serving.adviser import modelled_choice
from draftline.serving.deployment import Deployment
from draftline.serving.options import Arm
from draftline.serving.speed import SpeedModel, assumed_lengths, fewest_gpus
from draftline.system.cards import find_card

H200 = Deployment(card_name="H200", is_card_assumed=False, gpu_bytes=find_card("H200").memory_bytes)
AS_MEASURED = "bench.extra_args=[--quantization=fp8,--kv-cache-memory-bytes=30G]"


@pytest.fixture
def planned(tmp_path):
    model = targets.save_reference_config(tmp_path / "model")
    fixed = [f"target.model={model}", "drafter.init=null", f"run.dir={tmp_path}/run", f"data.cache_dir={tmp_path}"]

    def planned(gpu, *overrides, **options):
        return plan(load_config("qwen3.6-27b", [*fixed, *overrides]), gpu=gpu, gpus=8, **options)

    return planned


@pytest.fixture
def reference(planned):
    job = planned("H200", AS_MEASURED).best.job
    return SpeedModel(job, job.spec, H200)


@pytest.fixture
def middle(tmp_path):
    """SmolLM2-1.7B's shape and its drafter, on GSM8K's lengths."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
    LlamaConfig(**shape, vocab_size=49152, tie_word_embeddings=True).save_pretrained(tmp_path / "small")
    drafter = {"architecture": "dflash2", "layers": 5, "block_size": 16}
    job = small_job(tmp_path, tmp_path / "small", run={"device": "cuda"}, drafter=drafter)
    return SpeedModel(job, job.spec, H200.model_copy(update={"prompt_tokens": 100, "response_tokens": 190}))


# These are tokens a second for 1, 8, 32 and 64 requests, from vLLM 0.36 on one H200, as in docs/performance.md.
@pytest.mark.parametrize(
    ("arm", "measured", "error"),
    [
        (Arm("none"), (98, 687, 1919, 3164), 0.1),
        (Arm("dflash", 7), (294, 1605, 3319, 3628), 0.1),
        (Arm("dflash", 15), (338, 1282, 966, 948), 0.1),
        # The constants were not fitted to these two.
        (Arm("mtp", 3), (204, 1232, 3295, 4289), 0.15),
        (Arm("dflash", 3), (203, 1208, 3297, 4248), 0.17),
    ],
)
def test_the_model_gives_the_speeds_that_were_measured_at_the_reference_shape(reference, arm, measured, error):
    modelled = reference.option(arm, assumed_lengths(15)).tokens_per_second
    assert [*modelled.values()] == pytest.approx(measured, rel=error)


# These are the median milliseconds of a round with no prefill, on another H200, by requests and verified tokens.
@pytest.mark.parametrize(
    ("arm", "measured"),
    [
        (Arm("none"), {(1, 0): 9.9, (8, 0): 10.9, (32, 0): 14.9, (64, 0): 16.5, (128, 0): 23.6}),
        (Arm("mtp", 3), {(1, 3): 12.9, (8, 3): 16, (32, 3): 20.6, (64, 3): 29.5, (120, 3): 49.8}),
        (Arm("mtp", 5), {(1, 5): 14.5, (8, 5): 16.5, (32, 4): 28.9, (64, 2): 30.1}),
        (Arm("dflash", 7), {(1, 7): 12.6, (8, 7): 14.9, (32, 7): 27.2, (64, 3): 35, (95, 4): 55.8}),
        (Arm("dflash", 7), {(32, 5): 27.4, (64, 4): 51.7}),  # These rounds end in a tile that is partly empty.
    ],
)
def test_the_model_gives_the_times_of_the_rounds_that_were_measured(reference, arm, measured):
    assert {case: 1000 * reference.round_seconds(arm, *case) for case in measured} == pytest.approx(measured, rel=0.15)


def test_the_model_gives_the_speed_ups_that_were_measured_for_a_small_dense_target(middle):
    def speed_up(load, length):
        return middle.tokens_per_second(Arm("dflash", 15), load, length) / middle.tokens_per_second(
            Arm("none"), load, 1
        )

    measured = {(1, 3.34): 2.2, (16, 3.34): 1.8, (64, 3.34): 0.91, (1, 2.93): 2, (16, 2.93): 1.5, (64, 1.3): 0.36}
    assert {case: speed_up(*case) for case in measured} == pytest.approx(measured, rel=0.15)


def test_the_model_gives_the_number_of_requests_that_a_hybrid_s_cache_held(reference):
    assert reference.requests_that_fit(Arm("dflash", 15)) in (10, 11)  # without ReplaySSM, as in vLLM 0.36 and 0.32
    # These come from the use of the cache that vLLM 0.36 reported.
    assert reference.requests_that_fit(Arm("dflash", 7)) == pytest.approx(96, rel=0.05)
    assert reference.requests_that_fit(Arm("mtp", 3)) == pytest.approx(120, rel=0.05)


def test_a_full_cache_slows_the_server_only_if_requests_grow_in_it(reference):
    def gain_when_full(model, arm):
        return model.tokens_per_second(arm, 128, 3) / model.tokens_per_second(arm, model.requests_that_fit(arm), 3)

    long_answers = replace(reference, deployment=H200.model_copy(update={"response_tokens": 4000}))
    assert gain_when_full(reference, Arm("dflash", 7)) == 1  # vLLM preempted none of these.
    assert gain_when_full(reference, Arm("dflash", 15)) < 1
    assert gain_when_full(long_answers, Arm("dflash", 7)) < 1


def test_the_reference_job_s_line_drafts_less_as_the_load_grows(planned):
    result = json.loads(json.dumps(planned("H200", AS_MEASURED, row_tokens=544).as_json()))
    rows, line = {row["concurrency"]: row for row in result["serving"]}, result["serve_args"]
    assert [*rows] == [1, 8, 32, 64]
    assert rows[1]["speculative_tokens"] == 7 > rows[64]["speculative_tokens"] > 0
    assert rows[1]["drafter"] > 1.25 * rows[1]["mtp"] > 2 * rows[1]["none"]
    assert json.loads(line[line.index("--speculative-config") + 1])["num_speculative_tokens"] == 7
    assert {"--use-replayssm", "--max-model-len=auto", '{"num_speculative_tokens": 7}'} <= {*line}
    assert result["requests_that_fit"]["drafter"] > 64


@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_a_line_that_gains_only_at_the_highest_load_still_follows_the_load(reference, gpu):
    deployment = H200.model_copy(update={"card_name": gpu, "gpu_bytes": find_card(gpu).memory_bytes})
    arm = modelled_choice(reference.job, reference.spec, deployment, "d", assumed_lengths(15)).drafter.arm
    assert [arm.tokens_at(load) for load in (1, 8, 32, 64)] == [7, 7, 7, 3]  # 32 and 64 requests fill 256 tokens.


def test_the_flags_for_somebody_s_own_line_change_only_its_speculation(planned):
    flags = [word for word in planned("H200").serving.line.additions if word.startswith("--")]
    assert flags[:3] == ["--speculative-config", "--additional-config", "--use-replayssm"]
    assert all(flag.startswith("--max-num-seqs=") for flag in flags[3:])


def test_one_user_gets_the_whole_block(planned):
    advice = planned("H200", AS_MEASURED, "bench.concurrency=1", acceptance=6).serving
    assert (advice.arm.tokens, advice.arm.schedule, advice.line.oldest_vllm) == (15, (), "0.32")
    assert advice.choice.drafter.acceptance_length[1] == pytest.approx(6, abs=0.001)
    assert "--use-replayssm" not in advice.line.arguments


def test_a_drafter_that_would_lose_to_the_mtp_head_is_not_worth_training(planned):
    estimate = planned("H200", AS_MEASURED, acceptance=1.5)
    assert estimate.as_json()["serve_args"] is None
    assert "no faster than the target's MTP head" in str(estimate)
    assert '{"method": "mtp", "num_speculative_tokens": 3}' in estimate.serving.line.arguments
    with pytest.raises(BadInput, match="between 1 and 8"):
        planned("H200", acceptance=0.8)


@pytest.mark.parametrize(("gpu", "size"), [("H200", 1), ("H100", 1), ("L40S", 2), ("RTX 4090", 4)])
def test_the_line_takes_the_fewest_gpus_and_limits_no_load_that_fits(planned, gpu, size):
    advice = planned(gpu, "bench.concurrency=[1,8]", "server.env={NCCL_P2P_DISABLE: '1', OTHER: x}").serving
    flags = dict(flag.split("=", 1) for flag in advice.line.arguments if flag.startswith("--") and "=" in flag)
    assert int(flags.get("--tensor-parallel-size", 1)) == size
    assert advice.choice.drafter.requests_that_fit < int(flags.get("--max-num-seqs", 1024))
    assert (advice.line.environment.get("NCCL_P2P_DISABLE"), "OTHER" in str(advice)) == (
        "1" * (size > 1) or None,
        False,
    )


@pytest.mark.parametrize(("cache", "size"), [("2G", 1), ("30G", 1), ("50G", 2)])
def test_a_cache_of_a_fixed_size_decides_the_gpus_whatever_share_is_asked_for(planned, cache, size):
    flags = f"bench.extra_args=[--quantization=fp8,--kv-cache-memory-bytes={cache},--gpu-memory-utilization=0.1]"
    assert planned("H100", flags).serving.deployment.tensor_parallel == size


@pytest.mark.parametrize(("share", "size"), [(0.2, 1), (0.1, 1), (0.06, 2)])
def test_a_small_target_stays_on_one_gpu_with_a_small_share_that_holds_it(middle, share, size):
    job = middle.job.with_values({"bench.extra_args": (f"--gpu-memory-utilization={share}",)})
    assert fewest_gpus(job, job.spec, Deployment()) == size


@pytest.mark.parametrize(
    ("rate", "is_faster"), [(0.7, True), (0.23, False), (0, False)]
)  # acceptance of 3.3, 1.3 and 1
def test_a_dense_target_s_drafter_is_served_only_where_it_never_loses(middle, rate, is_faster):
    choice = modelled_choice(middle.job, middle.spec, middle.deployment, "d", assumed_lengths(15, rate))
    assert choice.is_faster == is_faster
    speed_ups = [choice.drafter.tokens_per_second[load] / choice.none.tokens_per_second[load] for load in (1, 64)]
    assert (speed_ups[0] > 2, speed_ups[1] > 1) == (is_faster, is_faster)
