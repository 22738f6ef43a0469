"""FP8's arithmetic, which torch also has on a CPU. test_gpu.py has the compiled step."""

import pytest
import torch

from drafters import relative_error
from draftline.drafter import fp8, head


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


@pytest.mark.parametrize("soft", [False, True], ids=["ce", "kl"])
def test_the_quantised_head_follows_the_plain_one(monkeypatch, soft):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 5000)
    torch.manual_seed(0)
    hidden, weight = torch.randn(37, 64, requires_grad=True), torch.randn(480, 64) / 8
    teacher = torch.randn(37, 64) if soft else torch.randint(480, (37,))
    rough = head.fused_losses(hidden, weight, teacher, head.loss_and_fp8_gradient, fp8.Head(weight))[0]
    exact = head.plain_losses(hidden, weight, teacher)[0]
    assert 0 < relative_error(rough, exact) < 0.03
    assert relative_error(*(torch.autograd.grad(losses.sum(), hidden)[0] for losses in (rough, exact))) < 0.08
