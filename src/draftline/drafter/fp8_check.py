"""The start-up check that FP8 works on this card: one small pack, in FP8 as compiled and in bf16 uncompiled."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from draftline.drafter.anchors import sample_anchors
from draftline.drafter.pack import Example, Pack, Packer
from draftline.drafter.step import Step

# Honest rounding gives 0.0002 and 0.35 on the reference drafter. A wrong layout or kernel is off by 1 or more.
LOSS_LIMIT, GRADIENT_LIMIT = 0.02, 0.6
_TOKENS = 256


def fp8_fault(step: Step, packer: Packer, largest: Pack) -> str | None:
    """What is wrong with this FP8 step, if anything is. Kernels are tuned for the first pack, so `largest` leads."""
    try:
        loss, gradient = fp8_errors(step, packer, largest)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an older card has no FP8, and a compiler may lack it for a newer one
        return f"it does not run here ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"
    if loss < LOSS_LIMIT and gradient < GRADIENT_LIMIT:
        return None
    return f"its loss is {loss:.1%} and its gradient {gradient:.0%} away from bf16's"


def fp8_errors(step: Step, packer: Packer, largest: Pack) -> tuple[float, float]:
    """Relative errors of the loss, and of the gradient of the weight that is furthest off."""
    step.train_in_fp8(True)
    _loss_and_gradients(step, largest)
    probe = [_probe(step, largest.states.dtype)]
    rough_loss, rough = _loss_and_gradients(step, packer.pack(probe))
    try:
        with torch.compiler.set_stance("force_eager"):  # while scoring, a step is in bf16
            loss, exact = _loss_and_gradients(step.eval(), replace(packer, sparse=False).pack(probe))
    finally:
        step.train()
    errors = [(ours - its).float().norm() / its.float().norm() for ours, its in zip(rough, exact, strict=True)]
    return abs(rough_loss / loss - 1), torch.stack(errors).max().item()


def _probe(step: Step, dtype: torch.dtype) -> Example:
    spec, rng, mask = step.drafter.spec, np.random.default_rng(0), np.ones(_TOKENS, bool)
    states = torch.from_numpy(rng.standard_normal((_TOKENS, len(spec.taps) + 1, spec.hidden_size), np.float32))
    anchors = sample_anchors(mask, 0.125, [0], 0)
    return Example(rng.integers(len(step.shared.embedding), size=_TOKENS), mask, states.to(dtype), anchors)


def _loss_and_gradients(step: Step, pack: Pack) -> tuple[float, tuple[Tensor, ...]]:
    loss = step(pack.to(step.head.device)).loss
    return loss.item(), torch.autograd.grad(loss, list(step.parameters()))
