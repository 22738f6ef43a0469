"""Muon, the layout of the weights over the workers, and what the workers send each other."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from drafters import muon_s_weights
from draftline.optimizers import OPTIMIZERS, Hyperparameters
from draftline.optimizers.muon import Muon, column_scales, newton_schulz
from draftline.optimizers.muon_settings import FROM_SCRATCH, MINIMAX_STEPS, MuonSettings
from draftline.train.partition import Layout, PartitionOptimizer


@pytest.mark.parametrize("momentum", [0.85, 0.95])
def test_muon_follows_torch_s_on_matrices_and_adamw_on_the_rest(momentum):
    steps = ((3.4445, -4.7750, 2.0315),) * 5  # torch's
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((48, 16), (48, 16), (16, 32), (90, 16), (16,))]
    ours, theirs = ([weight.clone() for weight in start] for _ in range(2))
    common = {"lr": 0.01, "weight_decay": 0.1}
    as_torch = MuonSettings(steps=steps, momentum=momentum, adamw_factor=1, halved_side=None)
    optimizers = [
        Muon([{"params": ours[:3], "is_matrix": True}, {"params": ours[3:], "is_matrix": False}], as_torch, **common),
        torch.optim.Muon(theirs[:3], momentum=momentum, adjust_lr_fn="match_rms_adamw", **common),
        torch.optim.AdamW(theirs[3:], **common),
    ]
    for _ in range(5):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for own, other, first in zip(ours[:3], theirs, start, strict=False):
        assert (own - other).norm() < 0.03 * (other - first).norm()  # torch's iterates in bf16.
    torch.testing.assert_close(ours[3:], theirs[3:], rtol=0, atol=0)


def test_muon_divides_out_a_gradient_s_scale_and_keeps_no_trace_of_a_skipped_step():
    plain = muon_s_weights([(8, 12)], FROM_SCRATCH, "cpu", scales=(1, 1, 1))
    scaled = muon_s_weights([(8, 12)], FROM_SCRATCH, "cpu", scales=(1, 16, torch.nan, 2))
    torch.testing.assert_close(scaled, plain, rtol=0, atol=0)


@pytest.fixture
def alone(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("fused", [True, False])
def test_a_partition_s_gradient_is_clipped_as_torch_clips_it_and_skipped_if_it_is_not_finite(alone, fused):
    torch.manual_seed(0)
    layout, ours, theirs = Layout.of({"a": torch.Size([64])}, 1, True), torch.ones(64), torch.ones(64)
    build = partial(torch.optim.AdamW, lr=0.1, fused=fused)
    optimizer, plain = PartitionOptimizer([ours], layout, 0, lambda own: build(own.values()), 2), build([theirs])
    optimizer.attach()
    for size in (0.1, 30, torch.nan, torch.inf, 3):
        theirs.grad = size * torch.randn(64)
        ours.grad = theirs.grad.clone()
        optimizer.step()
        norm = torch.nn.utils.clip_grad_norm_(theirs, 2)
        torch.testing.assert_close(optimizer.gradient_norm, norm, equal_nan=True)
        if norm.isfinite():
            plain.step()
        torch.testing.assert_close(ours, theirs)


def test_a_gradient_of_zero_moves_nothing():
    for reads_taps in (False, True):
        (weight := torch.zeros(4, 4)).grad = torch.zeros(4, 4)
        Muon([{"params": [weight], "is_matrix": True, "reads_taps": reads_taps}], FROM_SCRATCH).step()
        assert not weight.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("rows", "columns"), [(64, 64), (64, 200), (200, 64)])
def test_singular_values_over_a_wide_range_come_near_one_and_keep_their_directions(rows, columns, dtype):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 64)).Q for size in (rows, columns))
    values = torch.cat([torch.tensor([0.98]), torch.logspace(-1.2, -2.69, 63)])
    result = newton_schulz((left * values @ right.T)[None].to(dtype), MINIMAX_STEPS)[0].float()
    within = left.T @ result @ right
    assert 0.6 < within.diagonal().min() < within.diagonal().max() < 1.4
    assert (within - within.diagonal().diag()).norm() < 0.1 * within.norm()


@pytest.mark.parametrize(
    ("shape", "dim"), [((16, 16), 0), ((16, 40), 0), ((40, 16), 1), ((14, 40), None), ((17, 40), None)]
)
def test_a_large_matrix_is_orthogonalized_in_the_halves_of_its_shorter_side(shape, dim):
    torch.manual_seed(0)
    weights, gradients = [torch.zeros(shape) for _ in range(3)], torch.randn(3, *shape)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()
    Muon([{"params": weights, "is_matrix": True}], FROM_SCRATCH.model_copy(update={"halved_side": 16}), lr=1).step()
    for weight, gradient in zip(weights, gradients, strict=True):
        parts = [gradient] if dim is None else gradient.chunk(2, dim)
        expected = torch.cat([newton_schulz(part[None] / part.norm(), MINIMAX_STEPS)[0] for part in parts], dim or 0)
        torch.testing.assert_close(weight, -0.2 * max(shape) ** 0.5 * expected, rtol=0, atol=1e-3)


def test_from_scratch_the_weights_that_muon_leaves_to_adamw_have_a_higher_rate():
    groups = [{"params": [torch.ones(2, 2)], "is_matrix": is_matrix, "lr_factor": 2} for is_matrix in (True, False)]
    optimizer = OPTIMIZERS["muon"].build(groups, Hyperparameters(1e-3, 0, FROM_SCRATCH))
    assert [group["lr_factor"] for group in optimizer.param_groups] == [2, 10]


@pytest.mark.parametrize("architecture", [90, 120])
def test_the_symmetric_kernel_compiles_for_hopper_and_for_blackwell_workstations(architecture):
    triton = pytest.importorskip("triton", reason="needs Triton")
    from draftline.optimizers.muon_kernels import OPTIONS, SIZES, product_tile

    types = ["*fp16"] * 3 + ["i32"] * 3 + ["constexpr"] + ["fp32"] * 3 + ["constexpr"] * 2
    signature = dict(zip(product_tile.arg_names, types, strict=True))
    aligned = {(argument,): [["tt.divisibility", 16]] for argument in range(6)}  # Only then are the loads pipelined.
    source = triton.compiler.ASTSource(product_tile, signature, SIZES | {"depth_stride": 1}, aligned)
    kernel = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", architecture, 32), OPTIONS)
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= 99 * 1024  # what a block may have on sm_120


INTERPRETED = """
import torch
from drafters import muon_s_weights
from draftline.optimizers import muon, muon_kernels, muon_settings

shapes = [(8, 8), (6, 1100), (10, 1100), (24, 8)]
settings = muon_settings.FROM_SCRATCH.model_copy(update={"halved_side": 8})
plain = muon_s_weights(shapes, settings, "cpu")
muon._kernels = lambda _: muon_kernels
torch.testing.assert_close(muon_s_weights(shapes, settings, "cpu"), plain, rtol=0, atol=1e-4)
"""


@pytest.mark.slow
def test_muon_s_kernels_in_triton_s_interpreter_follow_their_plain_twins():
    pytest.importorskip("triton", reason="needs Triton")
    variables = os.environ | {"TRITON_INTERPRET": "1"}  # Triton reads it as it is imported.
    assert not subprocess.call([sys.executable, "-c", INTERPRETED], cwd=Path(__file__).parent, env=variables)


def test_what_muon_learns_from_the_taps_does_not_depend_on_the_sizes_of_their_channels():
    torch.manual_seed(0)
    taps, output_gradients, sizes = torch.randn(32, 64), torch.randn(32, 8), torch.logspace(-1, 2, 64)

    def change_of_outputs(taps, reads_taps):
        (weight := torch.zeros(8, 64)).grad = output_gradients.T @ taps
        Muon([{"params": [weight], "is_matrix": True, "reads_taps": reads_taps}], FROM_SCRATCH).step()
        return (change := taps @ weight.T) / change.norm()

    assert (change_of_outputs(taps * sizes, True) - change_of_outputs(taps, True)).norm() < 1e-4
    assert (change_of_outputs(taps * sizes, False) - change_of_outputs(taps, False)).norm() > 0.3
    assert not column_scales(torch.zeros(4, 4)).any()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 500), min_size=1, max_size=8), st.integers(1, 9), st.booleans())
def test_the_workers_pieces_make_up_each_weight_once(sizes, workers, whole):
    layout = Layout.of({str(i): torch.Size([size]) for i, size in enumerate(sizes)}, workers, whole)
    flat, found = torch.arange(layout.size), {name: [] for name in layout.shapes}
    for rank, partition in enumerate(flat.split(layout.partition_size)):
        for name, place, within in layout.pieces(rank):
            assert torch.equal(partition[place], layout.view(flat, name)[within])
            found[name].append(partition[place])
    assert len(torch.cat([piece for pieces in found.values() for piece in pieces]).unique()) == sum(sizes)
    assert not whole or all(len(pieces) == 1 for pieces in found.values())


@pytest.mark.slow
def test_three_workers_move_two_units_learn_as_one_and_restore_its_state_bit_for_bit(tmp_path, dense):
    def train(workers):
        command = [sys.executable, Path(__file__).with_name("zero_worker.py"), dense, tmp_path]
        variables = os.environ | {"WORLD_SIZE": str(workers), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
        ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(workers)]
        processes = [subprocess.Popen(command, env=variables | rank) for rank in ranks]
        assert [process.wait(200) for process in processes] == [0] * workers

    train(1)
    train(3)
    for optimizer in ("adamw", "muon"):
        one, three, restored = (load_file(tmp_path / f"{optimizer}-{name}") for name in ("1", "3", "3-restored"))
        torch.testing.assert_close(restored, one, rtol=0, atol=0)
        torch.testing.assert_close(three, one, rtol=0, atol=1e-4)
        # A unit is the traffic of one reduce-scatter of the weights. The rest is padding.
        assert 2 <= json.loads((tmp_path / f"{optimizer}-units").read_text()) < 2.05
    assert {"momentum/fc.weight", "exp_avg/markov_head.markov_w1.weight"} < one.keys()
