"""DFlash 2 and DSpark: what they propose, and upgrading a DFlash drafter to them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from commands import draftline, read_metrics, small_job, write_config
from drafters import (
    FULL,
    SLIDING,
    random_drafter,
    random_examples,
    save_random_drafter,
    save_trained_drafter,
    small_spec,
)
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.model import Drafted
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter
from draftline.errors import BadInput
from draftline.evaluation.evaluate import evaluate
from draftline.evaluation.results import Options
from draftline.runs.drafters import read_spec
from draftline.target.config import read_target
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling
from draftline.target.shared import load_shared

CPU = torch.device("cpu")
NAMES = ["dflash2", "dspark"]


@pytest.fixture(scope="module")
def target(dense):
    return read_target(str(dense))


@pytest.fixture(scope="module")
def shared(target):
    return load_shared(target, CPU, torch.float32)


@torch.no_grad()
def drafted_by(drafter, shared, pack, tokens=None):
    hidden, head = drafter(pack, shared.embedding), shared.head if tokens is None else shared.head[tokens]
    return Drafted(hidden, head, (hidden @ head.T).topk(drafter.top_k).indices, tokens)


@pytest.mark.vllm
def test_dflash2_walks_through_the_edges_that_vllm_scores(target, shared):
    from vllm.model_executor.models.qwen3_dflash2 import _score_edges

    drafter = random_drafter(spec := small_spec(target, architecture=DFlash2(selector_rank=8, selector_top_k=5)))
    selector, pack = drafter.candidate_selector, Packer(spec, 999, 999).pack(random_examples(target, spec, [60]))
    drafted = drafted_by(drafter, shared, pack)
    best = (drafted.hidden @ shared.head.T).unflatten(0, (-1, 3)).topk(5)
    projected = selector.hidden_projection(drafted.hidden).unflatten(0, (-1, 3))
    books = selector.predecessor_codebook, selector.successor_codebook
    edges, expected = _score_edges(*books, best.indices, best.values, projected, pack.tokens[::4], 5), []
    for block, candidates in zip(edges, best.indices, strict=True):
        chosen = 0
        expected += [candidates[slot, chosen := block[slot, chosen].argmax()].item() for slot in range(3)]
    assert (
        drafter.propose(pack._replace(previous=None), drafted).tolist()
        == expected
        != best.indices[..., 0].flatten().tolist()
    )


def test_dspark_biases_each_slot_by_the_token_that_it_drafted_before(target, shared):
    spec, tokens = small_spec(target, architecture=DSpark(markov_rank=8), vocab_size=100), torch.arange(7, 507, 5)
    drafter, pack = random_drafter(spec), Packer(spec, 999, 999).pack(random_examples(target, spec, [60]))
    drafted = drafted_by(drafter, shared, pack, tokens)
    rows = drafter.propose(pack._replace(previous=None), drafted)
    previous = torch.cat([pack.tokens[::4, None], tokens[rows].view(-1, 4)[:, :-1]], 1).flatten()
    bias = drafter.logit_bias(pack._replace(previous=previous))
    assert torch.equal(rows, (drafted.hidden @ drafted.head.T + bias.inputs @ bias.weight.T).argmax(1))
    assert not torch.equal(rows, drafted.candidates[:, 0])


@pytest.mark.parametrize("architecture", [DFlash2(selector_rank=16), DSpark(markov_rank=16)], ids=NAMES)
def test_validation_and_evaluate_count_the_same_rounds(tmp_path, dense, target, shared, architecture):
    prompts = [prompt for _, prompt in read_prompts(["sample:code"], Renderer(target.name), 999, 4)]
    name = save_trained_drafter(tmp_path / "drafter", target, prompts, 24, steps=24, architecture=architecture)
    model, spec, examples = TargetModel(target, CPU, torch.float32), read_spec(name, target), []
    for prompt, response in zip(prompts, model.generate(prompts, [24] * 4, Sampling()), strict=True):
        mask, (states,) = np.arange(len(prompt + response)) >= len(prompt), model.states([prompt + response], (1, 3, 5))
        examples.append(Example(np.array(prompt + response), mask, states, all_anchors(mask)))
    validated = measure(Step(load_drafter(name, spec)[0], shared, Objective()), Packer(spec, 999, 999), examples)
    (evaluated,) = evaluate(name, dense, "sample:code", Options(24, 4))
    assert 1.3 < validated.acceptance_length == evaluated.acceptance_length


@pytest.mark.parametrize("name", NAMES)
def test_an_upgraded_drafter_proposes_exactly_what_its_start_does(tmp_path, dense, target, shared, name):
    init = save_random_drafter(tmp_path / "init", target, layers=(SLIDING, SLIDING))
    job = small_job(tmp_path, dense, drafter={"init": init, "architecture": name}, train={"lr": None})
    before, after = read_spec(init, target), job.spec
    assert (after.architecture.name, replace(after, architecture=before.architecture)) == (name, before)
    assert job.train.upgrade_lr > job.train.lr
    pack = Packer(before, 999, 999).pack(random_examples(target, before, [60, 40]))
    start, upgraded = load_drafter(init, before)[0], load_drafter(init, after, upgrade=True)[0]
    old, new = (drafted_by(drafter, shared, pack) for drafter in (start, upgraded))
    assert torch.equal(old.hidden, new.hidden)
    assert torch.equal(start.propose(pack, old), upgraded.propose(pack, new))
    with pytest.raises(BadInput, match="don't match its config"):
        load_drafter(init, after)


@pytest.mark.parametrize(
    ("start", "drafter", "message"),
    [
        (
            {},
            {"architecture": "dspark", "options": {"sample_from_anchor": True}},
            "only with sample_from_anchor: false",
        ),
        ({"architecture": DFlash2()}, {"architecture": "dspark"}, 'drafter.architecture is "dspark", and .* "dflash2"'),
        ({"architecture": DSpark()}, {"options": {"markov_rank": 3}}, "drafter.options is"),
        (None, {"architecture": "dflash2", "vocab_size": 100}, "needs the target's whole vocabulary"),
        (None, {"architecture": "dflash2", "options": {"conv_group_size": 48}}, "must divide the width, 128"),
        (None, {"architecture": "dflash2", "options": {"selector_top_k": 600}}, "at most 512"),
    ],
)
def test_a_drafter_that_can_t_be_built_is_refused_by_its_cause(tmp_path, dense, target, start, drafter, message):
    init = None if start is None else save_random_drafter(tmp_path / "init", target, **start)
    with pytest.raises(BadInput, match=message):
        small_job(tmp_path, dense, drafter={"init": init, **drafter})


def test_dspark_s_own_format_drafts_from_the_anchor_unless_it_says_otherwise(tmp_path, target):
    name = save_random_drafter(tmp_path / "drafter", target, "z-lab", architecture=DSpark())
    config = json.loads((path := tmp_path / "drafter/config.json").read_text())
    del config["dflash_config"], config["sample_from_anchor"]
    path.write_text(json.dumps(config))
    assert read_spec(name, target).speculative_tokens == 4


@pytest.mark.slow
def test_a_run_upgrades_its_start_with_muon_and_trains_the_new_modules_faster(tmp_path, dense, target):
    init = save_random_drafter(tmp_path / "init", target, layers=(FULL, FULL))
    train = {"optimizer": "muon", "loss": "lk", "lr": 1e-6, "upgrade_lr": 1e-2, "max_steps": 4}
    draftline("run", write_config(tmp_path, dense, drafter={"init": init, "architecture": "dflash2"}, train=train))
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("init", "run/drafter"))
    assert 0 < max((after[name] - weight).abs().max() for name, weight in before.items()) < 1e-4
    assert after["layers.0.mlp_conv.kernel_projection.weight"].abs().max() > 1e-3
    assert read_spec(str(tmp_path / "run/drafter"), target).architecture == DFlash2()
    assert len(read_metrics(tmp_path / "run")) == 4
    assert (tmp_path / "run/verdict.json").exists()
