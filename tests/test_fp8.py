"""FP8's arithmetic, which torch also has on a CPU. test_gpu.py has the compiled step."""

import pytest
import torch

from commands import small_job
from drafters import relative_error, small_spec
from draftline.drafter import fp8, head
from draftline.drafter.losses import LOSSES
from draftline.drafter.model import Drafter
from draftline.drafter.pack import Packer
from draftline.drafter.step import Objective, Step
from draftline.target.config import read_target
from draftline.target.shared import load_shared
from draftline.train.worker import choose_precision


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_a_product_and_its_gradients_are_right_to_fp8_s_precision_at_any_scale(size):
    torch.manual_seed(0)
    inputs, weight = (torch.randn(48, 64) * size).requires_grad_(), torch.randn(80, 64, requires_grad=True)
    upstream = torch.randn(48, 80) / size
    rough, exact = (
        (output := product(inputs, weight), *torch.autograd.grad(output, (inputs, weight), upstream))
        for product in (fp8.linear, torch.nn.functional.linear)
    )
    assert all(0.01 < relative_error(*pair) < 0.07 for pair in zip(rough, exact, strict=True))


def test_a_blank_pack_s_zeros_stay_zeros():
    weight = torch.randn(32, 16, requires_grad=True)
    (fp8.linear(torch.zeros(16, 16), weight) * 0).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_quantised_head_follows_the_plain_one(monkeypatch, loss):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 5000)
    torch.manual_seed(0)
    hidden, weight = torch.randn(37, 64, requires_grad=True), torch.randn(480, 64) / 8
    teacher = torch.randn(37, 64) if loss.needs_distribution else torch.randint(480, (37,))
    bias = head.LowRankBias(*((torch.randn(rows, 4) / 2).requires_grad_() for rows in (37, 480)))
    fused = head.FusedHead(weight, loss, head.loss_kernel(loss, in_fp8=True), fp8.Head(weight))
    rough, exact = (apply(hidden, teacher, bias, 1).losses for apply in (fused, head.PlainHead(weight, loss)))
    assert 0 < relative_error(rough, exact) < 0.03
    gradients = (torch.autograd.grad(losses.sum(), [hidden, *bias]) for losses in (rough, exact))
    # The gradient of the total variation jumps where q crosses p, so rounding moves it more.
    assert max(map(relative_error, *gradients)) < (0.25 if loss.at_serving_temperature else 0.08)


@pytest.fixture
def checked(dense, tmp_path):
    """A step and its start-up check, uncompiled, in a group of one worker."""
    target = read_target(str(dense))
    spec = small_spec(target, block_size=16)
    torch.manual_seed(0)
    step = Step(Drafter(spec), load_shared(target, torch.device("cpu"), torch.float32), Objective())
    packer = Packer(spec, 512, 32)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", rank=0, world_size=1)
    with torch.compiler.set_stance("force_eager"):
        yield step, lambda: choose_precision(step, packer, packer.blank(torch.float32, 16), try_fp8=True)
    torch.distributed.destroy_process_group()


def test_sound_fp8_passes_its_check_and_leaves_no_gradient(checked):
    step, choose = checked
    assert (choose(), step.in_fp8, step.training) == ("FP8", True, True)
    assert all(weight.grad is None for weight in step.parameters())


def unsupported(*_, **__):
    raise RuntimeError("needs compute capability 8.9\nand a long story")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda real: unsupported, "it does not run here (RuntimeError: needs compute capability 8.9)"),
        (lambda real: lambda a, b, *rest, **options: real(a, b, *rest, **options) * torch.nan, "away from bf16's"),
        # Only the backward pass's products, so the loss is right.
        (lambda real: lambda a, *rest, **o: real(a, *rest, **o) * (1 + (a.dtype == fp8.GRADIENTS)), "away from bf16's"),
    ],
    ids=["raises", "nan", "wrong-gradient"],
)
def test_faulty_fp8_falls_back_and_says_why(checked, monkeypatch, spoil, reason):
    step, choose = checked
    monkeypatch.setattr(torch, "_scaled_mm", spoil(torch._scaled_mm))
    precision = choose()
    assert precision.startswith("fp32, as FP8 failed its start-up check")
    assert reason in precision
    monkeypatch.setattr(torch, "_scaled_mm", unsupported)
    step(Packer(step.drafter.spec, 512, 32).blank(torch.float32)).loss.backward()


@pytest.mark.parametrize(
    ("sections", "expected"),
    [({}, True), ({"drafter": {"vocab_size": 300}}, False), ({"train": {"step": "plain"}}, False)],
)
def test_fp8_is_the_default_on_a_gpu_where_the_step_allows(tmp_path, dense, sections, expected):
    assert small_job(tmp_path, dense, run={"device": "cuda"}, **sections).train.fp8 is expected


@pytest.mark.parametrize("architecture", [90, 120])
def test_the_cast_kernel_compiles_for_hopper_and_for_blackwell_workstations(architecture):
    triton = pytest.importorskip("triton", reason="needs Triton")
    from draftline.drafter.fp8_kernel import TILE, cast_tile

    types = ["*bf16", "*fp32", "*fp8e4nv", "*fp8e4nv", "i32", "i32", "constexpr", "constexpr"]
    signature = dict(zip(cast_tile.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(cast_tile, signature, {"TOP": 448.0, "TILE": TILE})
    kernel = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", architecture, 32), {"num_warps": 8})
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= 99 * 1024  # what a block may have on sm_120
