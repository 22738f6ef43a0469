"""What only a CUDA device can show. Run with `pytest -m gpu -s`."""

import copy
import json
import math
import os
import shutil
import time
from contextlib import suppress
from dataclasses import astuple, replace

import numpy as np
import psutil
import pynvml
import pytest
import torch
from safetensors.torch import load_file

import saboteur
import targets
from commands import DRAFTLINE, background, draftline, read_metrics, read_status, wait_until, write_config
from drafters import (
    FULL,
    SLIDING_CAUSAL,
    loss_and_gradients,
    muon_s_weights,
    random_drafter,
    random_examples,
    relative_error,
    save_trained_drafter,
    small_spec,
)
from draftline.config import load_config
from draftline.data.prepare import prepare_corpus
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.drafter import fp8, head
from draftline.drafter.acceptance import measure
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.graphs import GraphedStep, forward_backward
from draftline.drafter.model import Drafter
from draftline.drafter.modules.dflash2 import DFlash2Drafter
from draftline.drafter.pack import Example, Packer
from draftline.drafter.shape import LayerAttention
from draftline.drafter.step import Objective, Step
from draftline.jobs.memory import trainer_bytes
from draftline.launch.admission import admit
from draftline.optimizers.muon_settings import FROM_SCRATCH
from draftline.runs.drafters import read_spec
from draftline.system.machine import free_port
from draftline.target.config import read_target
from draftline.target.model import TargetModel
from draftline.target.shared import load_shared
from draftline.train.loop import learning_rate
from draftline.train.plan import DataPlan
from draftline.train.worker import objective_of

pytestmark = pytest.mark.gpu

LAYERS = (LayerAttention(300, True), LayerAttention(300, False), FULL)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return read_target(str(targets.save_hybrid(tmp_path_factory.mktemp("target"), hidden_size=512, vocab_size=8192)))


@pytest.fixture(scope="module")
def spec(target):
    return small_spec(target, layers=LAYERS, block_size=16, head_dim=128, heads=8, ffn_size=1536)


def make_step(target, drafter, dtype, tuned, loss="ce", in_fp8=False):
    shared = load_shared(target, torch.device("cuda"), dtype)
    return Step(copy.deepcopy(drafter).to("cuda", dtype), shared, Objective(loss), tuned=tuned, in_fp8=in_fp8)


@pytest.mark.parametrize("in_fp8", [False, True], ids=["bf16", "fp8"])
def test_packs_of_any_size_need_no_recompiling(target, spec, monkeypatch, in_fp8):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2048 * target.vocab_size)
    torch.compiler.reset()
    step = make_step(target, random_drafter(spec), torch.bfloat16, tuned=True, in_fp8=in_fp8)
    packer = Packer(spec, 8192, 512, sparse=True, pinned=True)
    loss_and_gradients(step, [largest := packer.blank(torch.bfloat16, 8192, 512)])
    step.warm_up_scoring(largest)
    rng, shapes = np.random.default_rng(0), set()
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in range(60):
            lengths = rng.integers(6, rng.choice([20, 500, 4096]), rng.integers(1, 9))
            examples = random_examples(target, spec, lengths, rng.choice([0.01, 0.1, 0.5]), torch.bfloat16, seed)
            packs = [*packer.packs(examples), packer.blank(torch.bfloat16)]
            shapes |= {(len(pack.states), len(pack.tokens)) for pack in packs}
            assert math.isfinite(loss_and_gradients(step, packs)[0])
            assert math.isfinite(measure(step, packer, examples).loss)
    assert len(shapes) > 30


@pytest.mark.parametrize("loss", ["ce", "kl"])
def test_the_tuned_step_equals_its_plain_twin_within_bf16_error(target, spec, monkeypatch, loss):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2048 * target.vocab_size)
    drafter = random_drafter(spec).to(torch.bfloat16)
    examples = random_examples(target, spec, [900, 41, 1500, 333], dtype=torch.bfloat16)
    results = {}
    for name, dtype in (("exact", torch.float32), ("plain", torch.bfloat16), ("tuned", torch.bfloat16)):
        tuned = name == "tuned"
        packs = Packer(spec, 8192, 512, sparse=tuned).packs(examples)
        results[name] = loss_and_gradients(make_step(target, drafter, dtype, tuned, loss), packs)
    errors = {
        name: {key: relative_error(gradient, results["exact"][1][key]) for key, gradient in results[name][1].items()}
        for name in ("plain", "tuned")
    }
    twins = max(relative_error(gradient, results["plain"][1][key]) for key, gradient in results["tuned"][1].items())
    print({name: result[0] for name, result in results.items()}, {n: max(e.values()) for n, e in errors.items()}, twins)
    assert results["tuned"][0] == pytest.approx(results["plain"][0], rel=2e-3)
    assert twins < 0.03
    # bf16's own error is the plain twin's distance from fp32.
    assert all(errors["tuned"][key] < 1.5 * error for key, error in errors["plain"].items())


@pytest.mark.parametrize("loss", ["ce", "kl"])
def test_fp8_follows_bf16_s_gradients_and_is_off_while_scoring(target, spec, loss):
    torch.compiler.reset()
    drafter = random_drafter(spec).to(torch.bfloat16)
    examples = random_examples(target, spec, [900, 41, 1500, 333], dtype=torch.bfloat16)
    packer = Packer(spec, 8192, 512, sparse=True)
    steps = [make_step(target, drafter, torch.bfloat16, True, loss, in_fp8) for in_fp8 in (False, True)]
    (exact_loss, exact), (rough_loss, rough) = (loss_and_gradients(step, packer.packs(examples)) for step in steps)
    errors = [relative_error(rough[name], gradient) for name, gradient in exact.items()]
    print(f"FP8, {loss}: loss {rough_loss / exact_loss:.4f}x, gradients {min(errors):.3f} to {max(errors):.3f} off")
    assert rough_loss == pytest.approx(exact_loss, rel=0.02)
    assert 0.01 < max(errors) < 0.4
    with torch.no_grad():
        scores = [step.eval()(next(packer.packs(examples)).to(step.head.device)).loss.item() for step in steps]
    assert scores[1] == pytest.approx(scores[0], rel=1e-6)


@pytest.fixture
def fixed_candidates(monkeypatch):
    """A random drafter's candidates hold the label in a few slots, which outweigh the rest. Rounding decides which."""
    extra_loss = DFlash2Drafter.extra_loss

    def among_fixed_tokens(self, pack, drafted, labels, acceptance):
        candidates = torch.arange(100, 100 + self.top_k, device=labels.device).repeat(len(labels), 1)
        return extra_loss(self, pack, drafted._replace(candidates=candidates), labels, acceptance)

    monkeypatch.setattr(DFlash2Drafter, "extra_loss", among_fixed_tokens)


@pytest.mark.usefixtures("fixed_candidates")
@pytest.mark.parametrize(("architecture", "loss"), [("dflash2", "lk"), ("dspark", "ce")])
def test_each_architecture_s_graphs_replay_its_fp8_step_which_follows_the_plain_one(target, spec, architecture, loss):
    torch.compiler.reset()
    spec = replace(spec, architecture=ARCHITECTURES[architecture]())
    drafter, scale = random_drafter(spec).to(torch.bfloat16), torch.ones((), device="cuda")
    for name, weight in drafter.named_parameters():
        if "_conv." in name:  # Large random convolutions would amplify rounding, so these stay near the identity.
            weight.data.mul_(0.1)[:, 0] += name.endswith("base_kernel")
    plain, tuned = (make_step(target, drafter, torch.bfloat16, fast, loss, fast) for fast in (False, True))
    packer, graphed = Packer(spec, 8192, 512, sparse=True, bucketed=True), GraphedStep()
    loss_and_gradients(tuned, [packer.blank(torch.bfloat16, 8192, 512)])

    def run(how, pack):
        tuned.zero_grad(set_to_none=False)
        total = how(tuned, pack.to(scale.device), scale)[0].item()
        return total, {name: weight.grad.clone() for name, weight in tuned.drafter.named_parameters()}

    for seed in range(6):  # Each of two shapes is run as it is, then captured, and then replayed.
        examples = random_examples(target, spec, [900, 41, 333][: 2 + seed % 2], dtype=torch.bfloat16, seed=seed)
        (replayed_loss, replayed), (direct_loss, direct) = (
            run(how, packer.pack(examples)) for how in (graphed, forward_backward)
        )
        assert replayed_loss == pytest.approx(direct_loss, rel=1e-4)
        assert max((replayed[name] - g).norm() / g.norm().clamp(min=1e-9) for name, g in direct.items()) < 0.02
    assert len(graphed._graphs) == 2
    exact_loss, exact = loss_and_gradients(plain, Packer(spec, 8192, 512).packs(examples))
    errors = {name: relative_error(replayed[name], gradient) for name, gradient in exact.items()}
    print(architecture, replayed_loss / exact_loss, sorted(errors.items(), key=lambda pair: -pair[1])[:5])
    assert replayed_loss == pytest.approx(exact_loss, rel=0.03)
    assert relative_error(*(torch.cat([g.flatten() for g in side.values()]) for side in (replayed, exact))) < 0.6


@pytest.mark.parametrize("shape", [(576, 576), (200, 1536), (1530, 300), (2048, 8192), (2048, 2500), (2500, 2048)])
def test_muon_s_kernels_follow_their_plain_twins(shape):
    plain, fast = (muon_s_weights([shape], FROM_SCRATCH, device) for device in ("cpu", "cuda"))
    assert max(map(relative_error, fast, plain)) < 0.02


def test_the_cast_kernel_equals_torch_s_cast_in_both_layouts():
    matrix = torch.randn(400, 1040, device="cuda", dtype=torch.bfloat16) * torch.logspace(-4, 2, 1040).cuda().bfloat16()
    for dtype in (fp8.VALUES, fp8.GRADIENTS):
        expected, (rows, columns) = fp8.Scaled.of(matrix, dtype), fp8.Scaled.both_ways(matrix, dtype)
        assert torch.equal(rows.data.float().T, columns.data.float())
        assert (rows.data.float() != expected.data.float()).float().mean() < 1e-3  # a reciprocal's last bit
    matrix[7, 9] = torch.nan
    assert fp8.Scaled.both_ways(matrix, fp8.VALUES)[0].data.float().isnan().any()


@pytest.mark.slow
@pytest.mark.parametrize("quantized", [False, True], ids=["bf16-states", "fp8-states"])
def test_a_default_run_on_a_hybrid_is_in_fp8_and_follows_the_plain_step(tmp_path, target, quantized):
    """So the engine's quick kernels, the feed's streams and the stored labels are all held to a run with none."""
    config = write_config(
        tmp_path,
        target.name,
        run={"device": "cuda", "skip_checks": ["gpus", "gpu_memory", "all_reduce"]},
        drafter={"architecture": "dflash"},
        data={"max_samples": 20, "regenerate": quantized, "max_new_tokens": 24, "temperature": 0},
        handoff={"quota": "1GiB", "fp8": quantized},
        train={"passes": 4, "lr": 1e-4, "pack_anchors": 32 if quantized else 512},
    )
    assert "Training in FP8." in draftline("run", config).stdout
    job = admit(load_config(config), "own")[0]
    plan, cpu = DataPlan(job, prepare_corpus(job, None, lambda _: None)[0]), torch.device("cpu")
    model, spec = TargetModel(target, cpu, torch.float32), job.spec
    torch.manual_seed(0)
    with torch.device("cuda"):
        drafter = Drafter(spec)
    step = Step(drafter, load_shared(target, torch.device("cuda"), torch.float32), objective_of(job))
    adamw, losses = torch.optim.AdamW(step.parameters(), betas=(0.9, 0.95)), []
    for number in range(1, plan.steps + 1):
        tasks = plan.training_tasks(number)
        states = model.states([task.document.input_ids.tolist() for task in tasks], job.served_layers)
        examples = [Example(*astuple(t.document), its, t.anchors) for t, its in zip(tasks, states, strict=True)]
        pack = Packer(spec, 10**6, 10**6).pack(examples).to(step.head.device)
        adamw.zero_grad()
        (loss := step(pack).loss / pack.labelled.sum()).backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(step.parameters(), 1.0)
        adamw.param_groups[0]["lr"] = learning_rate(job.train, number, plan.steps)
        adamw.step()
    ours = [line["loss"] for line in read_metrics(job.folder.path)]
    print(np.round([ours, losses], 3))
    assert ours == pytest.approx(losses, rel=0.02)


def test_the_doctor_sees_this_gpu_and_who_holds_it(tmp_path, dense):
    config = write_config(tmp_path, dense, run={"device": "cuda"})
    held = torch.ones(2**31, dtype=torch.uint8, device="cuda")
    refused = draftline("doctor", config, status=2)
    print(refused.stdout, refused.stderr)
    assert f"by process {os.getpid()} (" in refused.stderr
    del held
    report = draftline("doctor", config, "run.skip_checks=gpus").stdout
    assert "gave the right sum" in report
    assert "ok   driver" in report


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Qwen3.6-27B's width and vocabulary, with 8 of its 64 layers."""
    folder = targets.save_hybrid(tmp_path_factory.mktemp("wide"), device="cuda", **targets.REFERENCE_WIDTH)
    torch.cuda.empty_cache()
    return folder


def run_and_hold_the_doctor_to_the_peak(tmp_path, model, drafter, train):
    config = write_config(
        tmp_path,
        model,
        run={"device": "cuda", "skip_checks": ["gpus"]},  # this process holds the GPU too
        drafter={"architecture": "dflash", "block_size": 16} | drafter,
        data={"files": ["sample:instructions", "sample:code", "sample:tools"], "max_samples": None, "max_tokens": 4096},
        handoff={"dir": None, "quota": "8GiB"},
        server={"batch_tokens": 4096},
        train={"passes": 6, "batch_tokens": 8192, "lr": 1e-4, "max_steps": 20, "keep_checkpoints": 1} | train,
    )
    estimate, peak = trainer_bytes(admit(load_config(config), "own")[0]), 0
    pynvml.nvmlInit()
    with background([*DRAFTLINE, "run", config], tmp_path / "log") as run:
        while run.poll() is None:
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0)):
                with suppress(psutil.Error):
                    if "draftline.train.worker" in psutil.Process(process.pid).cmdline():
                        peak = max(peak, process.usedGpuMemory)
            time.sleep(0.05)
    print((tmp_path / "log").read_text(), f"estimate {estimate / 2**30:.1f} GiB, peak {peak / 2**30:.1f} GiB")
    assert run.returncode == 0
    return config, estimate / peak


@pytest.mark.slow
def test_a_run_trains_the_full_size_drafter_and_resumes(tmp_path, wide):
    """Needs 80 GB on the GPU, and 60 GB of disk."""
    drafter = {"layers": 5, "windows": [2048, 2048, 2048, 2048, None]}
    config, ratio = run_and_hold_the_doctor_to_the_peak(tmp_path, wide, drafter, {})
    print(draftline("run", config, "train.max_steps=24").stdout)

    run, steps = tmp_path / "run", read_metrics(tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    assert round(read_spec(str(run / "drafter"), read_target(str(wide))).parameters / 1e9, 2) == 1.73
    assert read_status(run)["state"] == "DONE"
    assert [line["step"] for line in steps] == list(range(1, 25))
    before, *_, after = (line["validation_loss"] for line in read_metrics(run, "validation_loss"))
    assert after < before
    assert steps[20]["loss"] < steps[0]["loss"]
    assert 0.85 < ratio < 1.15


@pytest.mark.slow
def test_the_memory_model_holds_for_another_shape(tmp_path, wide):
    train = {"pack_anchors": 1024, "anchors_per_token": 0.25}
    assert 0.85 < run_and_hold_the_doctor_to_the_peak(tmp_path, wide, {"layers": 2}, train)[1] < 1.15


@pytest.mark.slow
def test_a_warm_start_is_killed_and_resumed_skips_a_bad_step_and_exports(tmp_path, monkeypatch):
    folder = targets.save_dense(tmp_path / "target")
    target, port = read_target(str(folder)), free_port()
    prompts = [prompt for _, prompt in read_prompts(["sample:code"], Renderer(target.name), 999, 8)]
    init = save_trained_drafter(tmp_path / "init", target, prompts, 32, layers=(SLIDING_CAUSAL, FULL), head_dim=64)
    train = {"passes": 8, "epochs": 6, "checkpoint_every": 20, "lr": 3e-4}
    config = write_config(
        tmp_path,
        folder,
        run={"device": "cuda"},
        drafter={"init": init, "architecture": "dflash"},
        data={"temperature": 0},
        server={"port": port},
        train=train,
    )
    whole, killed, spoilt = (tmp_path / name for name in ("run", "killed", "spoilt"))
    with saboteur.serving(config, port, tmp_path / "server.log"):
        print(draftline("train", config).stdout)
        with background([*DRAFTLINE, "train", config, f"run.dir={killed}"], log := tmp_path / "log") as trainer:
            wait_until(lambda: read_status(killed).get("step", 0) > 50, trainer, log)
            for process in (trainer, *trainer.children(recursive=True)):
                process.kill()
        time.sleep(3)
        assert "Resuming after step" in draftline("train", config, f"run.dir={killed}").stdout
        saboteur.spoil_steps(tmp_path, monkeypatch, rank=0, passes=(30,))
        # The saboteur hooks the forward pass, and a replayed graph calls no hooks.
        said = draftline("train", config, f"run.dir={spoilt}", "train.cuda_graphs=false").stdout
        assert "0 documents and 1 steps were skipped" in said

    ours, theirs = (read_metrics(run) for run in (killed, whole))
    weights = [
        torch.cat([w.flatten() for w in load_file(run / "drafter/model.safetensors").values()])
        for run in (killed, whole, spoilt)
    ]
    print(f"{len(ours)} steps; resumed, the weights are {relative_error(*weights[:2]):.1e} apart")
    assert [(line["step"], line["anchors"]) for line in ours] == [(line["step"], line["anchors"]) for line in theirs]
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], rel=0.02)
    assert relative_error(*weights[:2]) < 0.01
    assert relative_error(*weights[1:]) < 0.05

    draftline("export", whole, tmp_path / "out")
    torch.testing.assert_close(
        *(load_file(its / "model.safetensors") for its in (whole / "drafter", tmp_path / "out")), rtol=0, atol=0
    )
    options = ["--target", folder, "--prompts=sample:code", "--max-samples=8", "--max-new-tokens=32", "--tree-nodes=16"]
    scores = json.loads(
        draftline("evaluate", init, tmp_path / "out", *options, "--decode", "--dtype=float32", "--json").stdout
    )
    assert [its["tree"]["exact_responses"] for its in scores["drafters"]] == [8, 8]
    print(draftline("evaluate", init, tmp_path / "out", *options, "--temperature=0.05").stdout)
