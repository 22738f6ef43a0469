"""An architecture, a loss and an optimizer that are each added to their tables, with no other change."""

import copy
import json

import numpy as np
import pytest
import torch

from commands import serve_args, small_config, small_job
from drafters import random_examples, small_spec
from draftline.config import parse_config
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.formats import to_config
from draftline.drafter.head import FusedHead, PlainHead, loss_kernel
from draftline.drafter.losses import LOSSES, Loss
from draftline.drafter.modules import MODULES, build_drafter
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import Contents, write_drafter
from draftline.errors import BadInput
from draftline.evaluation.evaluate import evaluate
from draftline.evaluation.proposer import Proposer
from draftline.evaluation.results import Options
from draftline.hidden_states import sources
from draftline.jobs.memory import trainer_bytes
from draftline.optimizers import OPTIMIZERS, OptimizerSpec
from draftline.runs.drafters import read_spec
from draftline.target.shared import load_shared
from toy_architecture import Toy, ToyDrafter

CPU = torch.device("cpu")
BRIER = Loss(
    needs_distribution=True,
    value=lambda log_q, log_p: (log_q.exp() - log_p.exp()).square().sum(-1) / 2,
    gradient=lambda q, p: q * (q - p - (q * (q - p)).sum(-1, keepdim=True)),
)
MOMENTUM = OptimizerSpec(lambda groups, config: torch.optim.SGD(groups, momentum=0.9), 4)


@pytest.fixture
def job(tmp_path, dense, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "toy", Toy)
    monkeypatch.setitem(MODULES, Toy, ToyDrafter)
    monkeypatch.setitem(LOSSES, "brier", BRIER)
    monkeypatch.setitem(OPTIMIZERS, "sgd", MOMENTUM)
    drafter = {"architecture": "toy", "options": {"rank": 3}}
    return small_job(
        tmp_path,
        dense,
        drafter=drafter,
        train={"loss": "brier", "optimizer": "sgd", "clip_norm": 1e9, "lr": 1, "upgrade_lr": 10},
    )


@pytest.fixture
def step(job):
    torch.manual_seed(0)
    drafter = build_drafter(job.spec)
    return Step(drafter, load_shared(job.target, CPU, torch.float32), Objective(job.train.loss))


@pytest.mark.parametrize("form", ["speculators", "z-lab"])
def test_a_new_architecture_is_stored_read_back_evaluated_and_warm_started(tmp_path, dense, job, step, form):
    spec, folder = step.drafter.spec, tmp_path / "drafter"
    assert (spec.speculative_tokens, len(spec.layers)) == (4, 2)
    assert spec.parameters == sum(weight.numel() for weight in step.parameters())
    write_drafter(folder, Contents(spec, step.drafter.state_dict()), job.target, form)
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["ToyDraftModel"]
    assert read_spec(str(folder), job.target) == spec
    assert len(evaluate(folder, dense, "sample:code", Options(6, 2))[0].by_position) == 4
    warm = small_job(tmp_path, dense, drafter={"init": str(folder)})
    assert warm.spec == spec
    assert '"method": "toy_method"' in " ".join(serve_args(job))


def test_validation_and_evaluate_take_an_architecture_s_own_proposals(tmp_path, job, step):
    spec, mask = step.drafter.spec, np.ones(21, bool)
    states = torch.randn(1, len(job.served_layers), spec.hidden_size).repeat(21, 1, 1)
    example, label = Example(np.full(21, 9), mask, states, all_anchors(mask)), int(step.labels(states[:1, -1]))
    assert measure(step, Packer(spec, 99, 99), [example]).acceptance_length == 1
    step.drafter.bias[0].weight.data.fill_(1)
    step.drafter.bias[1].weight.data[label] = 100
    assert measure(step, Packer(spec, 99, 99), [example]).acceptance_length == 5
    write_drafter(tmp_path / "drafter", Contents(spec, step.drafter.state_dict()), job.target)
    candidates, chain = Proposer(str(tmp_path / "drafter"), spec, step.shared).draft([9] * 21, states, np.array([5]), 1)
    assert chain.tolist() == [[label] * 4] != candidates.tokens[..., 0].tolist()


@pytest.mark.parametrize("name", [*ARCHITECTURES, "toy"])
def test_each_architecture_counts_its_weights_and_has_names_of_its_own(job, name):
    architecture, target = ARCHITECTURES[name], job.target
    spec = small_spec(target, architecture=architecture())
    assert spec.parameters == sum(weight.numel() for weight in build_drafter(spec).parameters())
    assert architecture.name == name
    assert [ARCHITECTURES[key].model_class for key in ARCHITECTURES].count(architecture.model_class) == 1
    shared = to_config(small_spec(target), target, "float32", "speculators")
    shared |= to_config(small_spec(target), target, "float32", "z-lab")["dflash_config"]
    # Its options are stored beside these keys.
    assert not architecture.model_fields.keys() & shared.keys() - {"sample_from_anchor"}


def test_an_architecture_that_inherits_its_names_is_refused():
    with pytest.raises(TypeError, match="must set its own title, model_class, vllm_method"):

        class Forgetful(DFlash, frozen=True):
            name = "forgetful"


def test_a_new_loss_has_the_same_gradient_in_the_fused_head_as_through_autograd():
    torch.manual_seed(0)
    hidden, weight, teacher = torch.randn(7, 16, requires_grad=True), torch.randn(90, 16) / 4, torch.randn(7, 16)
    heads = FusedHead(weight, BRIER, loss_kernel(BRIER)), PlainHead(weight, BRIER)
    torch.testing.assert_close(
        *(torch.autograd.grad(head(hidden, teacher, None, 1)[0].sum(), hidden) for head in heads)
    )


def test_under_deepspeed_a_new_optimizer_gives_each_group_its_rate_and_stores_its_state(
    tmp_path, job, step, monkeypatch
):
    for name, value in {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    from draftline.train.zero import ZeroEngine, join_workers

    spec, plain = step.drafter.spec, copy.deepcopy(step)
    packer = Packer(spec, 999, 999)
    pack = packer.pack(random_examples(job.target, spec, [30, 20]))
    plain(pack).loss.backward()
    join_workers(CPU, 0, 1, f"file://{tmp_path}/meet", 60)
    try:
        engine = ZeroEngine(step, job.train)
        engine.warm_up(packer.blank(torch.float32))
        engine.update([pack], slots=1, lr=0.01)
        state = dict(engine.gather_state())
    finally:
        torch.distributed.destroy_process_group()
    for name, weight in plain.drafter.named_parameters():
        assert weight.grad.any()
        lr = 0.1 if name.startswith("bias.") else 0.01
        torch.testing.assert_close(state[f"weight/{name}"], weight - lr * weight.grad)
        torch.testing.assert_close(state[f"momentum_buffer/{name}"], weight.grad)
    assert trainer_bytes(job.with_values({"train.optimizer": "adamw"})) - trainer_bytes(job) == 4 * spec.parameters


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"loss": "mse"}}, "train.loss: should be .*'ce'.*'kl'.*; got 'mse'"),
        ({"train": {"optimizer": "lion"}}, "train.optimizer: should be .*'adamw'"),
        ({"drafter": {"architecture": "eagle"}}, "drafter.architecture: should be .*'dflash'"),
        ({"drafter": {"options": {"rank": 3}}}, "drafter.options is not valid for the architecture dflash. rank"),
    ],
)
def test_a_name_that_is_in_no_table_is_refused(tmp_path, dense, sections, message):
    with pytest.raises(BadInput, match=message):
        small_job(tmp_path, dense, **sections)


@pytest.mark.parametrize(
    ("sections", "mode", "source"),
    [
        ({}, "own", sources.ChildServer),
        ({}, "paired", sources.PairedServer),
        ({}, "foreign", sources.StateSource),
        ({"server": {"urls": "http://box:1"}}, "paired", sources.RemoteServers),
        ({"server": {"urls": "http://box:1"}, "handoff": {"offline": "states"}}, "own", sources.OfflineStates),
    ],
)
def test_the_source_follows_from_the_config_and_the_command(tmp_path, sections, mode, source):
    assert sources.choose_source(parse_config(small_config(tmp_path, "model", **sections)), mode) is source
