"""Checks at start-up that FP8 works on this GPU.

It runs one small pack twice, compiled in FP8 and uncompiled in bf16, and compares the results.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from draftline.drafter.anchors import sample_anchors
from draftline.drafter.pack import Example, Pack, Packer
from draftline.drafter.step import Step

# Rounding alone gives errors of 0.0002 and 0.35 on the reference drafter. A wrong layout or kernel gives 1 or more.
LOSS_LIMIT, GRADIENT_LIMIT = 0.02, 0.6
_TOKENS = 256


def fp8_fault(step: Step, packer: Packer, largest: Pack) -> str | None:
    """Returns what is wrong with the FP8 step, or None.

    `largest` runs first, because kernels are tuned for the first pack.
    """
    try:
        loss, gradient = fp8_errors(step, packer, largest)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # An older GPU has no FP8, and the compiler may not support it on a newer one.
        return f"it does not run here ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"
    if loss < LOSS_LIMIT and gradient < GRADIENT_LIMIT:
        return None
    return f"its loss is {loss:.1%} and its gradient {gradient:.0%} away from bf16's"


def fp8_errors(step: Step, packer: Packer, largest: Pack) -> tuple[float, float]:
    """Returns the relative error of the loss, and the largest relative error of any weight's gradient."""
    step.train_in_fp8(True)
    _loss_and_gradients(step, largest)
    probe = [_probe(step, largest.states.dtype)]
    fp8_loss, fp8_gradients = _loss_and_gradients(step, packer.pack(probe))
    try:
        with torch.compiler.set_stance("force_eager"):  # In eval mode, the step computes in bf16.
            loss, gradients = _loss_and_gradients(step.eval(), replace(packer, sparse=False).pack(probe))
    finally:
        step.train()
    errors = [
        (actual - expected).float().norm() / expected.float().norm()
        for actual, expected in zip(fp8_gradients, gradients, strict=True)
    ]
    return abs(fp8_loss / loss - 1), torch.stack(errors).max().item()


def _probe(step: Step, dtype: torch.dtype) -> Example:
    spec, rng, mask = step.drafter.spec, np.random.default_rng(0), np.ones(_TOKENS, bool)
    states = torch.from_numpy(rng.standard_normal((_TOKENS, len(spec.taps) + 1, spec.hidden_size), np.float32))
    anchors = sample_anchors(mask, 0.125, [0], 0)
    return Example(rng.integers(len(step.shared.embedding), size=_TOKENS), mask, states.to(dtype), anchors)


def _loss_and_gradients(step: Step, pack: Pack) -> tuple[float, tuple[Tensor, ...]]:
    loss = step(pack.to(step.head.device)).loss
    # What an architecture adds is not in FP8, and may start with a gradient of zero, which has no relative error.
    added = step.drafter.added_weights()
    return loss.item(), torch.autograd.grad(
        loss, [w for name, w in step.drafter.named_parameters() if name not in added]
    )
