"""Exports, and z-lab's own code on them."""

import json
import os
import shlex
import shutil
import socket
import threading
from itertools import product

import numpy as np
import pytest
import torch
import yaml
from dflash.model import DFlashDraftModel, dflash_generate, extract_context_feature
from hub import TOKEN, Repository, local_hub
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from commands import draftline, save_manifest, small_job
from drafters import FULL, SLIDING_CAUSAL, random_drafter, save_random_drafter, save_trained_drafter
from draftline.drafter.estimate import Estimate
from draftline.drafter.shape import LayerAttention
from draftline.errors import BadInput, RunFailed
from draftline.evaluation.proposer import Proposer
from draftline.evaluation.results import Options
from draftline.evaluation.trials import run_trials
from draftline.evaluation.verdict import SetComparison, Verdict
from draftline.publishing.export import export
from draftline.publishing.names import target_name
from draftline.runs.drafters import read_spec
from draftline.serving.report import BestLine, Report, Row
from draftline.system import visibility
from draftline.target.config import read_target
from draftline.target.serving import ServingSettings
from draftline.target.shared import load_shared

CAUSALITIES = {"none": lambda _: False, "all": lambda _: True, "sliding": bool}


@pytest.mark.parametrize("causality", CAUSALITIES)
@pytest.mark.parametrize("windows", [*product([None, 12], repeat=2), (3, 3)], ids=str)
def test_z_lab_s_package_loads_an_export_and_proposes_the_same_tokens(tmp_path, dense, windows, causality):
    target, ids = read_target(str(dense)), list(range(30, 70))
    layers = tuple(LayerAttention(window, CAUSALITIES[causality](window)) for window in windows)
    folder = save_random_drafter(tmp_path / "drafter", target, "z-lab", layers=layers)
    peer, report = DFlashDraftModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())

    model = AutoModelForCausalLM.from_pretrained(dense)
    taps = extract_context_feature(
        model(torch.tensor([ids]), output_hidden_states=True).hidden_states, peer.target_layer_ids
    )
    proposer = Proposer(folder, read_spec(folder, target), load_shared(target, torch.device("cpu"), torch.float32))
    ours, _ = proposer.draft(ids, taps[0].detach().unflatten(1, (2, -1)), anchors := np.array([5, 20, 39]), ranks=5)
    for index, anchor in enumerate(anchors):
        block = model.get_input_embeddings()(torch.tensor([[ids[anchor], *[peer.mask_token_id] * 3]]))
        hidden = peer(torch.arange(anchor + 4)[None], noise_embedding=block, target_hidden=taps[:, :anchor])
        theirs = model.lm_head(hidden[0, 1:]).log_softmax(-1).topk(5)
        assert ours.tokens[index].tolist() == theirs.indices.tolist()
        torch.testing.assert_close(torch.from_numpy(ours.log_probabilities[index]), theirs.values)


def test_z_lab_s_decoder_takes_the_rounds_that_evaluate_counts(tmp_path, dense, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # it times itself
    target, prompt = read_target(str(dense)), list(range(30, 70))
    folder = save_trained_drafter(tmp_path / "drafter", target, [prompt], 60, steps=12, layers=(SLIDING_CAUSAL, FULL))
    models = DFlashDraftModel.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(dense)
    theirs = dflash_generate(*models, torch.tensor([prompt]), 60, [2], return_stats=True).acceptance_lengths
    (trial,) = run_trials(
        {folder: read_spec(folder, target)}, target, [("", prompt)], Options(60), ServingSettings(), print
    )
    assert [count + 1 for count in trial.attempts[0].chain[:-2]] == theirs[: len(trial.attempts[0].chain) - 2]
    assert len(set(theirs)) > 2


def make_run(folder, model, **sections):
    """With checkpoints at steps 5, which is the best, and 9. Each one's weights are multiplied by its step."""
    job = small_job(folder, model, **sections)
    weights = random_drafter(job.spec).state_dict()
    for step, score in ((5, 1.75), (9, 1.5)):
        (path := job.folder.checkpoint(step)).mkdir(parents=True)
        tensors = {f"weight/{name}": weight * step for name, weight in weights.items()}
        small = {"draft_tokens": torch.arange(3, 103)} if job.drafter.vocab_size == 100 else {}
        save_file(tensors | small, path / "part-0.safetensors")
        save_manifest(job, step, acceptance_length=score)
        job.folder.metrics.append(step=step, acceptance_length=score, accepted_at_1=0.5, accepted_at_2=0.25)
    return job, weights


def test_damaged_metrics_are_reported_because_the_card_is_made_from_them(tmp_path, dense):
    job, _ = make_run(tmp_path, dense)
    assert "WARNING" not in export(job.folder.path, tmp_path / "whole")
    with job.folder.metrics.path.open("a") as metrics:
        metrics.write('{"step": 1\n')
    assert "damaged lines, which are left out: 1." in export(job.folder.path, tmp_path / "out")


def test_any_checkpoint_is_exported_whole_with_a_card_that_names_no_folder(tmp_path, dense, hub):
    hub.repositories["datasets/some/set"] = Repository(False)
    files = ["sample:code", str(tmp_path / "our `logs`.jsonl"), {"hub": "some/set", "count": 9}]
    job, weights = make_run(tmp_path, dense, data={"files": files})
    run = job.folder.path
    for name, source, choice, step in (
        ("a", run, "last", 9),
        ("b", run, "best", 5),
        ("c", shutil.copytree(job.folder.checkpoint(5), tmp_path / "kept"), "last", 5),
    ):
        export(source, tmp_path / name, checkpoint=choice)
        expected = {key: weight * step for key, weight in weights.items()}
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), expected, rtol=0, atol=0)
    assert (
        "step 5"
        in draftline("export", run, tmp_path / "d", "--format=z-lab", "--checkpoint=5", "--dtype=bfloat16").stdout
    )
    assert json.loads((tmp_path / "d/config.json").read_text())["dtype"] == "bfloat16"
    assert read_spec(str(tmp_path / "d"), job.target) == job.spec

    card = (tmp_path / "b/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["datasets"] == ["some/set"]
    assert all(words in card for words in (dense.name, "| 5 (this drafter) | 1.750 | 50% 25% |", "9 rows", "lr: 0.001"))
    assert str(tmp_path.parent) not in card


@pytest.mark.parametrize(
    ("sections", "options", "message"),
    [
        ({"drafter": {"vocab_size": 100}}, {"form": "z-lab"}, "proposes 100 of the target's 512"),
        ({"drafter": {"windows": [8, None], "causal": [True, False]}}, {"form": "speculators"}, "Use --format z-lab"),
        ({"target": {"layers": [1, 5]}}, {"form": "z-lab"}, "taps the target's last layer"),
        ({}, {"form": "zlab"}, "Give speculators or z-lab"),
        ({}, {"checkpoint": "7"}, "It has those of steps 5, 9"),
    ],
)
def test_what_a_format_can_t_say_is_refused_and_nothing_is_written(tmp_path, dense, sections, options, message):
    run = make_run(tmp_path, dense, **sections)[0].folder.path
    with pytest.raises(BadInput, match=message):
        export(run, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    export(run, tmp_path / "out")
    with pytest.raises(BadInput, match="is not an empty folder"):
        export(run, tmp_path / "out")


@pytest.fixture
def hub(monkeypatch):
    with local_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # The stand-in takes large files by LFS only.
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


def save_bench(run, name, arm, speed_up):
    def row(concurrency, tokens, factor):
        times = dict.fromkeys(("median_seconds", "p95_seconds", "ms_per_token", "acceptance_length", "same_text"), 1)
        speeds = {"tokens_per_second": 100 * factor, "speed_up": factor}
        return Row(arm=str(arm), speculative_tokens=tokens, concurrency=concurrency, **speeds, **times)

    (folder := run.bench / name).mkdir(parents=True)
    rows = [row(1, 2, speed_up), row(1, 3, speed_up + 0.1), row(8, 2, 1.1), row(8, 3, 0.9)]
    rows += [row(load, 0, 1).model_copy(update={"arm": "no speculation"}) for load in (1, 8)]
    Report(target="any", setting="vLLM on a made-up machine.", rows=rows).write(folder)
    return folder / "bench.json"


def test_an_upload_is_private_and_whole_and_its_card_tells_the_story_with_no_local_path(tmp_path, hybrid, hub):
    model = shutil.copytree(hybrid, tmp_path / "the-target")
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    template = shutil.copy(model / "chat_template.jinja", tmp_path / "mine.jinja")
    first, _ = make_run(tmp_path / "first", model, run={"dir": str(tmp_path / "base")})
    first.folder.write_config(first.settings, first.chosen, "its fingerprint")
    sections = {"drafter": {"init": str(first.folder.checkpoint(5))}, "target": {"chat_template": str(template)}}
    sections["server"] = {"reasoning_parser": "qwen3"}
    job = make_run(tmp_path, model, data={"files": [str(tmp_path / "traffic.jsonl")]}, **sections)[0]
    (run := job.folder).write_config(job.settings, job.chosen, "its fingerprint")
    ratio = Estimate(1.25, (1.2, 1.3))
    scores = SetComparison(conversations=40, start=Estimate(1.4, None), best=Estimate(1.75, None), ratio=ratio)
    Verdict(outcome="better", step=5, is_paired=True, held_out=scores, others={str(tmp_path / "b.csv"): scores}).write(
        run.verdict
    )
    export(run.path, run.best, checkpoint="best")
    save_bench(run, "1", run.best, 1.5)
    save_bench(run, "2", run.checkpoint(9), 1.7)  # This is of other weights,
    os.utime(save_bench(run, "3", run.best, 1.9), (0, 0))  # and this is of those that were in best/ earlier.

    said = export(run.path, out := tmp_path / "out", checkpoint="best", push="me/mine")
    assert "where it is private" in said
    assert hub.repositories == {"me/mine": Repository(True, {path.name: path.read_bytes() for path in out.iterdir()})}
    files = hub.repositories["me/mine"].files
    assert files.keys() == {"README.md", "config.json", "model.safetensors", "chat_template.jinja"}
    assert [
        name for name in files if str(tmp_path.parent).encode() in files[name] or TOKEN.encode() in files[name]
    ] == []
    assert read_spec(str(out), first.target) == first.spec
    card = files["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1])["license"] == "mit"
    expected = [
        "1. Random weights.\n2. An earlier run: 5 steps on `sample:code`.\n",
        "3. This drafter: 5 steps on 1 unnamed data set, with a replay of `sample:code`.",
        "against the starting drafter: better. Step 5 has 1.250 (1.200 to 1.300) times",
        "On `validation set 1`: better",
    ]
    assert [words for words in expected if words not in card] == []
    assert "| 1 | 100 | 150 | 2 | 1.00 | 1.50x | | 8 | 100 | 110 | 2 | 1.00 | 1.10x |" in " ".join(card.split())
    target, _, speculation, *flags = shlex.split(card.partition("vllm serve")[2].partition("\n")[0])
    assert (target, json.loads(speculation)) == (
        "the-target",
        {"method": "dflash", "model": "me/mine", "num_speculative_tokens": 2},
    )
    assert flags[:2] == ["--chat-template", "chat_template.jinja"]
    assert "--reasoning-parser=qwen3" in flags

    shutil.rmtree(first.folder.path)
    measured, advised = Report.read(run.bench / "2"), Report.read(save_bench(run, "4", "the serve line", 1.9).parent)
    schedule = {"schedule": ((1, 1, 2), (2, 8, 1), (9, 9, 0))}
    advised.rows += measured.rows
    advised.advice = BestLine(drafter=str(run.checkpoint(9)), sample_method="greedy", **schedule)
    advised.write(run.bench / "4")
    export(run.path, out := tmp_path / "named", checkpoint="last", base_model="their/target", licence="apache-2.0")
    card, config = (out / "README.md").read_text(), json.loads((out / "config.json").read_text())
    assert config["speculators_config"]["verifier"]["name_or_path"] == "their/target"
    assert {"base_model": "their/target", "license": "apache-2.0"}.items() <= yaml.safe_load(
        card.split("---")[1]
    ).items()
    assert all(
        words in " ".join(card.split())
        for words in (
            "1. An unnamed drafter.",
            "is from step 9",
            "| 8 | 100 | 110 | 1 |",
            "| 1.90x |",
            "[[1, 1, 2], [2, 8, 1]]",
        )
    )
    assert target_name("/home/me/.cache/huggingface/hub/models--Qwen--Qwen3-8B/snapshots/12ab") == "Qwen/Qwen3-8B"


def test_an_upload_names_public_data_and_only_counts_the_rest(tmp_path, dense, hub):
    hub.repositories |= {"datasets/open/set": Repository(False), "datasets/hush/set": Repository(True)}
    first, _ = make_run(tmp_path, dense, run={"dir": str(tmp_path / "hush-run")}, data={"files": ["/hush/old.csv"]})
    first.folder.write_config(first.settings, first.chosen, "its fingerprint")
    files = [{"hub": "open/set"}, {"hub": "hush/set"}, {"hub": "hush/deleted"}, "/data/hush.jsonl", "sample:code"]
    data = {"files": files, "validation_files": ["/data/hush.csv", {"hub": "hush/set"}, {"hub": "open/set"}]}
    data["replay_files"] = ["/hush/old.csv"]
    run = make_run(tmp_path, dense, drafter={"init": str(first.folder.checkpoint(5))}, data=data)[0].folder
    scores = SetComparison.unpaired(Estimate(2, (1.9, 2.1)), Estimate(1.5, (1.4, 1.6)), 40)
    others = dict.fromkeys(("hush.csv", "hush/set (train)", "open/set (train)", "replayed data"), scores)
    Verdict(outcome="worse", step=9, is_paired=True, held_out=scores, others=others).write(run.verdict)
    stored = json.loads((report := save_bench(run, "1", run.checkpoint(9), 1.5)).read_text())
    del stored["prompt_files"]
    setting = "Each stream sends 2 of 8 prompts from hush, for up to 3.txt, sample:tools, for up to 9 new tokens."
    report.write_text(json.dumps(stored | {"setting": setting}))

    export(run.path, tmp_path / "out", checkpoint="9", push="me/mine")
    uploaded = hub.repositories["me/mine"].files
    assert [name for name, content in uploaded.items() if b"hush" in content] == []
    card = uploaded["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1])["datasets"] == ["open/set"]
    expected = [
        "2. An earlier run: 5 steps on 1 unnamed data set.",
        "9 steps on `open/set (train)`, `sample:code` and 3 unnamed data sets, with a replay of 1 unnamed data set.",
        "2 of 8 prompts, for up to 9 new tokens. The prompts are from `sample:tools` and ",
        *(f"On `{name}`: worse" for name in ("validation set 2", "open/set (train)", "replayed data")),
    ]
    assert [words for words in expected if words not in card] == []


@pytest.mark.parametrize(
    ("init", "origin"),
    [
        ("open/drafter", "The drafter `open/drafter`."),
        ("/cache/models--open--drafter/snapshots/12ab", "The drafter `open/drafter`."),
        ("hush/drafter", "An unnamed drafter."),
        ("/cache/models--hush--drafter/snapshots/12ab", "An unnamed drafter."),
        ("/models/hush", "An unnamed drafter."),
    ],
)
def test_a_starting_drafter_is_named_only_if_it_is_public(tmp_path, dense, hub, init, origin):
    hub.repositories |= {"open/drafter": Repository(False), "hush/drafter": Repository(True)}
    job, _ = make_run(tmp_path, dense)
    (job.folder.checkpoint(9) / "manifest.json").unlink()
    save_manifest(job.with_values({"drafter.init": init}), 9)
    export(job.folder.path, tmp_path / "out", checkpoint="9")
    card = (tmp_path / "out/README.md").read_text()
    assert f"1. {origin}" in card and "hush" not in card


def test_an_export_does_not_wait_for_a_network_that_never_answers(tmp_path, dense, hub, monkeypatch):
    hub.repositories["datasets/open/set"] = Repository(False)
    run, released = make_run(tmp_path, dense, data={"files": [{"hub": "open/set"}]})[0].folder, threading.Event()
    monkeypatch.setattr(visibility, "_SECONDS", 0.1)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait() and [])
    export(run.path, tmp_path / "out")
    released.set()
    card = (tmp_path / "out/README.md").read_text()
    assert "steps on 1 unnamed data set" in card and "open/set" not in card


def test_an_upload_that_can_t_be_made_as_asked_is_refused_before_anything_is_written(tmp_path, dense, hub, monkeypatch):
    run, out = make_run(tmp_path, dense)[0].folder.path, tmp_path / "out"
    hub.repositories |= {"me/open": Repository(False), "me/closed": Repository(True)}
    for options, message in (
        ({"push": "me/open"}, "exists and is public"),
        ({"push": "me/closed", "public": True}, "exists and is private"),
        ({"push": "../a/b"}, "as owner/name"),
        ({"public": True}, "Name the repository with --push"),
    ):
        with pytest.raises(BadInput, match=message):
            export(run, out, **options)
    with monkeypatch.context() as wrong, pytest.raises(BadInput, match=r"401.*set HF_TOKEN") as refusal:
        wrong.setenv("HF_TOKEN", "hf_wrong")
        export(run, out, push="me/new")
    assert ("hf_wrong" in str(refusal.value), out.exists()) == (False, False)

    export(run, tmp_path / "public", push="me/new", public=True)
    assert (hub.repositories["me/new"].private, len(hub.repositories["me/new"].files)) == (False, 3)
    hub.refuses_commits = True
    with pytest.raises(RunFailed, match=r"storage is full.*hf upload me/closed"):
        export(run, out, push="me/closed")
    assert (out / "model.safetensors").exists()


def test_an_export_trusts_the_target_s_code_if_its_run_did(tmp_path, dense):
    for trust in (False, True):
        job, _ = make_run(tmp_path / str(trust), dense, target={"trust_remote_code": trust})
        export(job.folder.path, out := tmp_path / f"out-{trust}")
        assert ("--trust-remote-code" in (out / "README.md").read_text()) == trust
