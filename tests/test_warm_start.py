"""`drafter.init`."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import targets
from commands import (
    draftline,
    read_metrics,
    save_manifest,
    small_job,
    small_request,
    write_config,
    write_rows,
)
from drafters import FULL, SLIDING, SLIDING_CAUSAL, save_random_drafter, save_trained_drafter, small_spec
from draftline.config import load_config
from draftline.data.conversation import Document
from draftline.data.corpus import REPLAY, Corpus, write_corpus
from draftline.data.inputs import Reader
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.data.signature import Signature
from draftline.drafter.estimate import Estimate
from draftline.drafter.formats import StoredDrafter, format_for, to_config
from draftline.drafter.shape import LayerAttention
from draftline.drafter.store import load_drafter
from draftline.errors import BadInput
from draftline.evaluation.verdict import SetComparison, Verdict
from draftline.jobs.choices import Choices
from draftline.jobs.defaults import DEFAULT_WINDOW, choose_defaults
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.jobs.resume import check_settings
from draftline.launch.summary import summary
from draftline.runs.drafters import read_spec
from draftline.system.machine import free_port
from draftline.target.config import read_target
from draftline.target.shared import load_shared
from draftline.train.plan import DataPlan
from saboteur import serving

SHAPE = {"layers": (SLIDING_CAUSAL, SLIDING_CAUSAL), "norm_eps": 1e-3, "mask_token_id": 77}
ROOT = Path(__file__).parents[1]


@pytest.fixture
def init(tmp_path, dense):
    return save_random_drafter(tmp_path / "init", read_target(str(dense)), "z-lab", **SHAPE)


def test_the_shape_is_the_starting_drafter_s_and_a_resumed_run_no_longer_needs_it(tmp_path, dense, init):
    job = small_job(tmp_path, dense, drafter={"init": init, "layers": None, "block_size": None})
    assert job.spec == small_spec(job.target, **SHAPE)
    save_manifest(job)
    shutil.rmtree(init)
    assert small_job(tmp_path, dense, drafter={"init": init}).settings.flat() == job.settings.flat()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"drafter": {"layers": 3}}, "drafter.layers is 3, and {init} has 2"),
        ({"target": {"layers": [2, 1]}}, "target.layers is [1, 2], and {init} has [1, 3]"),
    ],
)
def test_a_conflict_names_both_values_even_in_test_mode(tmp_path, dense, init, sections, message):
    sections = sections | {"drafter": sections.get("drafter", {}) | {"init": init, "init_optional": True}}
    with pytest.raises(BadInput, match=re.escape(message.format(init=init))):
        small_job(tmp_path, dense, **sections)


@pytest.mark.parametrize(
    ("start", "asked", "trained"),
    [
        ((SLIDING_CAUSAL, FULL), {}, (SLIDING_CAUSAL, SLIDING_CAUSAL)),
        ((FULL, SLIDING), {}, (SLIDING, SLIDING)),
        ((FULL, FULL), {}, (LayerAttention(DEFAULT_WINDOW, causal=False),) * 2),
        ((FULL, FULL), {"windows": [12, 12]}, (SLIDING, SLIDING)),
        ((SLIDING_CAUSAL, FULL), {"causal": [False, False]}, (SLIDING, SLIDING)),
        ((SLIDING_CAUSAL, FULL), {"windows": [12, None]}, (SLIDING_CAUSAL, FULL)),
        ((SLIDING_CAUSAL, FULL), {"causal": [True, False]}, (SLIDING_CAUSAL, FULL)),
    ],
)
def test_a_full_layer_gets_a_window_that_vllm_can_serve_unless_it_is_asked_for(tmp_path, dense, start, asked, trained):
    init = save_random_drafter(tmp_path / "init", read_target(str(dense)), layers=start)
    job = small_job(tmp_path, dense, drafter={"init": init} | asked)
    assert job.spec.layers == StoredDrafter.parse(to_config(job.spec, job.target, "float32")).spec.layers == trained
    assert ("get a window" in job.notice) == (trained != start)


def test_every_layer_has_a_window_by_default_and_a_run_that_began_with_full_layers_keeps_them(tmp_path, dense, init):
    for name, drafter in (("scratch", {}), ("warm", {"init": init})):
        job = small_job(tmp_path / name, dense, drafter=drafter)
        assert all(job.drafter.windows)
        save_manifest(job.with_values({"drafter.windows": (None, None)}))
        assert small_job(tmp_path / name, dense, drafter=drafter).drafter.windows == (None, None)


def test_another_target_s_drafter_is_refused(tmp_path, dense, hybrid, init):
    with pytest.raises(BadInput, match=r"and 6 layers\. .* and 8 layers\."):
        small_job(tmp_path, hybrid, drafter={"init": init})
    target, weights = read_target(str(dense)), Path(init, "model.safetensors")
    save_file({k: v.clone() for k, v in load_file(weights).items()} | {"lm_head.weight": torch.ones(512, 128)}, weights)
    with pytest.raises(BadInput, match=r"The head of .* is not the target's"):
        load_drafter(init, read_spec(init, target), load_shared(target, torch.device("cpu"), torch.float32))


def test_a_gated_drafter_says_how_to_get_in_and_test_mode_starts_from_scratch(tmp_path, dense, monkeypatch):
    def gated(*_, **__):
        response = httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1"))
        raise huggingface_hub.errors.GatedRepoError("gated", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    with pytest.raises(BadInput, match=r"is gated\. Accept its terms .* HF_TOKEN\. Or start from scratch"):
        small_job(tmp_path, dense, drafter={"init": "some/drafter"})
    job = small_job(tmp_path, dense, drafter={"init": "some/drafter", "init_optional": True})
    assert (job.drafter.init, job.notice.startswith("Starting from scratch")) == (None, True)


def test_a_run_from_scratch_refuses_a_new_init_unless_that_is_optional(tmp_path, dense, init):
    manifest = save_manifest(small_job(tmp_path, dense))
    check_settings(job := small_job(tmp_path, dense, drafter={"init": init, "init_optional": True}), manifest)
    assert "began from scratch" in job.notice
    with pytest.raises(BadInput, match=r"drafter\.init was None"):
        check_settings(small_job(tmp_path, dense, drafter={"init": init}), manifest)


def test_the_reference_job_takes_a_drafter_like_the_published_one_and_gives_every_layer_its_window(tmp_path):
    published = {
        **{"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "block_size": 16, "num_target_layers": 64},
        **{"hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320, "num_hidden_layers": 5},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6},
        **{"rope_theta": 10_000_000, "rope_scaling": None, "sliding_window": 2048, "use_sliding_window": True},
        "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
        "dflash_config": {"mask_token_id": 248070, "target_layer_ids": [1, 16, 31, 46, 61]},
    }
    (init := tmp_path / "published").mkdir()
    (init / "config.json").write_text(json.dumps(published))
    (init / "model.safetensors").touch()
    overrides = [f"target.model={targets.save_reference_config(tmp_path / 'target')}", f"drafter.init={init}"]
    job = resolve(load_config(ROOT / "configs/qwen3.6-27b.yaml", overrides), Placement(("0", "1"), ("2",)))
    assert (job.drafter.windows, job.drafter.causal) == ((2048,) * 5, (True,) * 5)
    assert (format_for(job.spec, job.target), job.drafter.block_size) == ("speculators", 8)
    train = job.train
    assert (job.drafter.architecture, train.lr, train.upgrade_lr) == ("dflash2", 6e-4, 1.3e-3)


def test_a_warm_start_has_its_own_recipe_and_a_run_keeps_the_one_that_it_began_with(tmp_path, dense, init):
    def recipe(name, train=(), **drafter):
        train = small_job(
            tmp_path / name, dense, drafter=drafter, train={"optimizer": None, "lr": None, **dict(train)}
        ).train
        return train.optimizer, train.lr

    assert recipe("scratch") == ("muon", 3e-3)
    assert recipe("scratch", {"optimizer": "adamw"}) == ("adamw", 6e-4)
    assert recipe("scratch", {"lr": 5e-4}) == ("muon", 5e-4)
    assert recipe("warm", init=init) == ("muon", 3e-4)
    assert recipe("warm", {"optimizer": "adamw"}, init=init) == ("adamw", 1e-4)
    save_manifest(small_job(tmp_path / "begun", dense, drafter={"init": init}, train={"lr": 6e-4}))
    assert recipe("begun", init=init) == ("adamw", 6e-4)
    save_manifest(small_job(tmp_path / "with-muon", dense, train={"optimizer": None, "lr": None}))
    assert recipe("with-muon", {"lr": 1e-3}) == ("muon", 1e-3)


@pytest.mark.parametrize(
    ("data", "train", "expected"),
    [
        ({}, {}, ("muon", 2e-3, 10, 0.8)),
        ({}, {"lr": 1e-3}, ("muon", 1e-3, 10, 0.8)),
        ({}, {"optimizer": "adamw"}, ("adamw", 1e-4, 6, 0.25)),
        ({"replay_share": 0.9}, {"passes": 3}, ("muon", 2e-3, 3, 0.9)),
        ({"replay_share": 0.5}, {}, ("muon", 3e-4, 6, 0.5)),
        ({"replay_files": None}, {}, ("muon", 3e-4, 6, 0)),
    ],
)
def test_a_warm_start_is_bold_only_if_it_replays_enough(tmp_path, dense, init, data, train, expected):
    data, train = {"replay_files": ["sample:tools"]} | data, dict.fromkeys(("optimizer", "lr", "passes")) | train
    job = small_job(tmp_path, dense, drafter={"init": init}, data=data, train=train)
    assert (job.train.optimizer, job.train.lr, job.train.passes, job.data.replay_share) == expected


@pytest.mark.parametrize(
    ("old_rows", "asked", "expected"),
    [
        (50, {}, ("muon", 2e-3, 10)),
        (20, {}, ("muon", 2e-3, 10)),
        (12, {}, ("muon", 3e-4, 6)),
        (12, {"lr": 5e-5, "passes": 3}, ("muon", 5e-5, 3)),
        (120, {}, ("muon", 3e-4, 6)),  # 48 are replayed, which is under half.
        (120, {"optimizer": "muon"}, ("muon", 3e-4, 6)),
        (120, {"optimizer": "adamw"}, ("adamw", 1e-4, 6)),
        (12, {"optimizer": "muon"}, ("muon", 2e-3, 10)),
    ],
)
def test_the_default_is_cautious_if_the_replay_is_a_small_part_of_the_new_or_the_old_rows(
    tmp_path, dense, init, old_rows, asked, expected
):
    new, old = (
        str(write_rows(tmp_path / name, [{"prompt": f"{name} {n}", "response": "A"} for n in range(rows)]))
        for name, rows in (("new.jsonl", 12), ("old.jsonl", old_rows))
    )
    sections = {"drafter": {"init": init}, "data": {"files": [new], "replay_files": [old], "max_samples": None}}
    config = small_request(tmp_path, dense, **sections, train=dict.fromkeys(("optimizer", "lr", "passes")) | asked)
    job = Reader(config).read(resolve(config, Placement((), ()))).job
    assert (job.train.optimizer, job.train.lr, job.train.passes) == expected
    checkpoint = save_manifest(job)
    check_settings(resolve(config, Placement((), ())), checkpoint)


def test_only_the_counted_rows_of_a_replayed_file_are_old_data(tmp_path, dense, init):
    new, old = (
        str(write_rows(tmp_path / name, [{"prompt": f"{name} {n}", "response": "A"} for n in range(rows)]))
        for name, rows in (("new.jsonl", 12), ("old.jsonl", 200))
    )
    data = {"files": [new], "replay_files": [{"path": old, "count": 40}], "max_samples": None}
    config = small_request(tmp_path, dense, drafter={"init": init}, data=data, train={"optimizer": None, "lr": None})
    assert Reader(config).read(resolve(config, Placement((), ()))).job.train.lr == 2e-3


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    ("kind", "bench", "asked", "expected"),
    [
        ("hybrid", {}, None, 8),
        ("hybrid", {}, 16, 16),
        ("hybrid", {"concurrency": [1, 8]}, None, 16),
        ("hybrid", {"speculative_tokens": [3, 15]}, None, 16),
        ("dense", {}, None, 16),
        ("dense", {"speculative_tokens": [3, 7]}, None, 8),
    ],
)
def test_the_block_is_short_if_the_serve_line_will_be(tmp_path, request, is_warm, kind, bench, asked, expected):
    model = request.getfixturevalue(kind)
    init = save_random_drafter(tmp_path / "init", read_target(str(model)), block_size=16) if is_warm else None
    job = small_job(tmp_path, model, drafter={"init": init, "block_size": asked}, bench=bench)
    assert job.drafter.block_size == expected
    assert ("Only the first 8 slots" in str(job.notice)) == (is_warm and expected == 8)
    save_manifest(job)
    resumed = small_job(tmp_path, model, drafter={"init": init, "block_size": asked}, bench={"concurrency": [1]})
    assert resumed.drafter.block_size == expected


def test_only_a_run_from_scratch_on_a_gpu_distils_greedy_text_and_has_muon_s_faster_settings(tmp_path, dense, init):
    sections = {"run": {"device": "cuda"}, "data": {"temperature": 0}}
    scratch, warm = (small_job(tmp_path, dense, drafter={"init": start}, **sections).train for start in (None, init))
    assert (scratch.loss, scratch.muon.momentum, warm.loss, warm.muon.momentum) == ("kl", 0.85, "ce", 0.95)


def test_muon_from_scratch_has_its_own_schedule_and_decay_unless_they_are_given_or_begun(tmp_path, dense, init):
    def recipe(name, drafter=(), **train):
        job = small_job(tmp_path / name, dense, drafter=dict(drafter), train={"optimizer": "muon"} | train)
        return job.train.schedule, job.train.weight_decay

    assert recipe("scratch") == ("linear", 0.1)
    assert recipe("scratch", optimizer="adamw") == recipe("warm", {"init": init}) == ("cosine", 0.01)
    assert recipe("scratch", schedule="cosine", weight_decay=0) == ("cosine", 0)
    began = {"optimizer": "muon", "schedule": "cosine", "weight_decay": 0.01}
    save_manifest(small_job(tmp_path / "begun", dense, train=began))
    assert recipe("begun") == ("cosine", 0.01)


@pytest.mark.parametrize(
    ("optimizer", "init", "width", "rate"),
    [
        ("muon", None, 2048, 3e-3),
        ("muon", None, 5120, 1.9e-3),
        ("muon", "some", 2048, 3e-4),
        ("muon", "some", 5120, 1.9e-4),
        ("adamw", "some", 64, 1e-4),
        ("adamw", "some", 576, 1e-4),
        ("adamw", "some", 5120, 1.1e-5),
    ],
)
def test_a_wider_drafter_gets_a_lower_rate(tmp_path, dense, optimizer, init, width, rate):
    config, values = small_request(tmp_path, dense), Choices({"drafter.init": init, "train.optimizer": optimizer})
    choose_defaults(values, config, replace(read_target(str(dense)), hidden_size=width), Placement((), ()), False)
    assert values["train.lr"] == rate


def test_a_run_s_folder_is_a_start_and_its_data_is_replayed(tmp_path, dense):
    files = [str(write_rows(tmp_path / name, [{"prompt": "Q", "response": "A"}])) for name in ("kept", "gone", "again")]
    earlier = small_job(tmp_path / "earlier", dense, data={"files": files})
    earlier.folder.path.mkdir(parents=True)
    earlier.folder.write_config(earlier.settings, earlier.chosen)
    sections = {"drafter": {"init": str(earlier.folder.path)}, "data": {"files": files[2:]}}
    with pytest.raises(BadInput, match="neither a drafter nor a checkpoint"):
        small_job(tmp_path, dense, **sections)
    drafter = save_random_drafter(earlier.folder.drafter, earlier.target, **SHAPE)
    job = small_job(tmp_path, dense, **sections)
    assert (job.drafter.init, job.settings.flat()["data.replay_files"]) == (drafter, files[:2])
    assert job.data.replay_share > 0
    assert job.notice is None
    earlier.folder.status.update(verdict="worse")
    assert ["scored worse" in str(made.notice) for made in (job, small_job(tmp_path, dense, **sections))] == [
        False,
        True,
    ]
    save_manifest(job)
    assert small_job(tmp_path, dense, **sections).settings.flat() == job.settings.flat()


@pytest.mark.parametrize(
    ("conversations", "interval", "outcome"),
    [
        (50, (1.01, 1.2), "better"),
        (50, (0.98, 1.2), "can't tell"),
        (50, (0.8, 0.99), "worse"),
        (2, (0.8, 0.9), "can't tell"),
    ],
)
def test_only_a_drafter_that_is_better_is_advised(tmp_path, dense, init, conversations, interval, outcome):
    job, score = small_job(tmp_path, dense, drafter={"init": init}), Estimate(2.0, None)
    job.folder.path.mkdir()
    job.folder.start()
    scores = SetComparison(conversations=conversations, start=score, best=score, ratio=Estimate(interval[0], interval))
    verdict = Verdict(outcome=scores.outcome, step=4, is_paired=True, held_out=scores, others={"old": scores})
    verdict.write(job.folder.verdict)
    job.folder.write_config(job.settings, job.chosen)
    shutil.copytree(init, job.folder.drafter)
    text = "\n".join(summary(job, verdict))
    assert ("An outcome needs 10." in text) == (conversations < 10)
    assert f"Verdict: {outcome}." in text
    assert ("Serve the drafter with" in text, f"Keep {init}" in text) == (outcome == "better", outcome != "better")


@pytest.mark.parametrize(
    ("steps", "trained", "held_out", "replays", "advice"),
    [  # The losses are those of SmolLM2-1.7B's drafters after 3, 6 and 24 passes.
        (80, 1.85, 1.98, False, "1.07 times the last steps' loss. More passes would help"),
        (160, 1.53, 1.97, False, "1.29 times the last steps' loss. More data would help the most"),
        (638, 0.34, 2.25, False, "6.62 times the last steps' loss. Only more data would help"),
        (638, 0.34, 2.25, True, None),
        (20, 1.85, 1.98, False, None),
    ],
)
def test_a_finished_run_says_what_would_help(tmp_path, dense, init, steps, trained, held_out, replays, advice):
    data = {"replay_files": ["sample:code"] * replays}
    job, score = small_job(tmp_path, dense, drafter={"init": init}, data=data), Estimate(2.0, None)
    job.folder.path.mkdir()
    job.folder.start()
    job.folder.metrics.append(step=0, acceptance_length=1.0, validation_loss=9.0)
    for step in range(1, steps + 1):  # A skipped step has no loss.
        job.folder.metrics.append(step=step, loss=None if step == steps else trained if step > 0.9 * steps else 9.0)
    job.folder.metrics.append(step=steps, acceptance_length=2.0, validation_loss=held_out)
    scores = SetComparison(conversations=50, start=score, best=score, ratio=Estimate(1.2, (1.1, 1.3)))
    verdict = Verdict(outcome="better", step=steps, is_paired=True, held_out=scores, others={})
    said = [line for line in summary(job, verdict) if line.startswith("The held-out loss is")]
    assert [advice in line for line in said] == [True] * bool(advice)


@pytest.mark.parametrize(
    ("new", "old", "outcome"),
    [(1.2, 1.0, "better"), (1.2, 0.9, "mixed"), (1.0, 0.9, "worse"), (1.0, 1.2, "can't tell"), (0.9, 1.2, "worse")],
)
def test_forgetting_counts_in_the_verdict(new, old, outcome):
    def scores(ratio):
        score = Estimate(2.0, None)
        return SetComparison(
            conversations=50, start=score, best=score, ratio=Estimate(ratio, (ratio - 0.03, ratio + 0.03))
        )

    verdict = Verdict.of(4, True, scores(new), {"a file": scores(1.2), "replayed data": scores(old)})
    assert verdict.as_status()["verdict"] == outcome


def test_replayed_data_does_not_hide_the_new_tokens_that_an_inherited_vocabulary_misses(tmp_path, dense):
    for name, tokens, count in (("new", [9, 5, 5, 5, 6], 10), ("old", [9, 5, 5, 5, 5], 30)):
        (tmp_path / name).mkdir()
        document = Document(np.array(tokens), np.arange(5) > 0)
        write_corpus(
            tmp_path / name / "documents.arrow", [[(document, Signature(2**64 // count * n)) for n in range(count)]]
        )
    plan = DataPlan(small_job(tmp_path, dense), Corpus(tmp_path / "new", {REPLAY: tmp_path / "old"}))
    assert plan.share_outside(np.array([5])) == 0.25


@pytest.mark.slow
def test_export_and_then_a_warm_start_keep_every_weight_and_the_score(tmp_path, dense):
    target, port = read_target(str(dense)), free_port()
    prompts = [prompt for _, prompt in read_prompts(["sample:code"], Renderer(target.name), 999, 4)]
    init = save_trained_drafter(tmp_path / "init", target, prompts, 32, **SHAPE)
    config = write_config(tmp_path, dense, drafter={"init": init}, server={"port": port})
    first, second = tmp_path / "run", tmp_path / "second"
    with serving(config, port, tmp_path / "server.log"):
        assert "(the starting drafter: " in draftline("train", config).stdout
        draftline("export", first, tmp_path / "out")
        # A rate too small to move any weight.
        draftline("train", config, f"drafter.init={tmp_path}/out", f"run.dir={second}", "train.lr=1e-30")
    ours, theirs = (load_file(run / "drafter/model.safetensors") for run in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    (before, after), (again, _) = (read_metrics(run, "validation_loss") for run in (first, second))
    assert again == after | {"step": 0} != before
    assert read_spec(str(second / "drafter"), target) == small_spec(target, **SHAPE)


@pytest.mark.slow
def test_the_verdict_scores_the_start_with_its_own_attention(tmp_path, dense):
    target, port = read_target(str(dense)), free_port()
    prompts = [prompt for _, prompt in read_prompts(["sample:code"], Renderer(target.name), 999, 4)]
    init = save_trained_drafter(tmp_path / "init", target, prompts, 32, layers=(LayerAttention(2, True), FULL))
    data = {"max_samples": 4, "regenerate": True, "max_new_tokens": 32}
    # The rate is too small to move any weight, so only the attention differs.
    sections = {"drafter": {"init": init}, "data": data, "train": {"lr": 1e-30}, "server": {"port": port}}
    config = write_config(tmp_path, dense, **sections, bench={"speculative_tokens": [15]})
    with serving(config, port, tmp_path / "server.log"):
        draftline("train", config)
        draftline("train", config, f"run.dir={tmp_path}/kept", "drafter.windows=[2,null]")
    windowed, kept = (Verdict.read(tmp_path / run / "verdict.json").held_out for run in ("run", "kept"))
    assert windowed.best.value < windowed.start.value == kept.start.value == kept.best.value
    assert Verdict.read(tmp_path / "run/verdict.json").by_context == {512: windowed}
    assert "dflash_config" in json.loads((tmp_path / "kept/drafter/config.json").read_text())
