"""Small drafters and random documents."""

from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import torch

from draftline.drafter.anchors import all_anchors, sample_anchors
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.modules import build_drafter
from draftline.drafter.pack import Example, Packer
from draftline.drafter.shape import LayerAttention
from draftline.drafter.spec import DrafterSpec
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import Contents, save_drafter, write_drafter
from draftline.optimizers.muon import Muon
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling
from draftline.target.shared import load_shared
from draftline.target.taps import served_layers

FULL = LayerAttention(window=None, causal=False)
SLIDING = LayerAttention(window=12, causal=False)
SLIDING_CAUSAL = LayerAttention(window=12, causal=True)


def small_spec(target, **changes):
    spec = DrafterSpec(
        hidden_size=target.hidden_size,
        ffn_size=192,
        heads=4,
        kv_heads=2,
        head_dim=32,
        layers=(SLIDING, FULL),
        rope_theta=5000.0,
        norm_eps=target.norm_eps,
        block_size=4,
        taps=(1, 3),
        mask_token_id=3,
        vocab_size=target.vocab_size,
        target_vocab_size=target.vocab_size,
        architecture=DFlash(),
    )
    return replace(spec, **changes)


def random_drafter(spec):
    """With weights large enough that attention is sharp, and no norm left at its neutral gain."""
    torch.manual_seed(0)
    drafter = build_drafter(spec)
    for weight in drafter.parameters():
        weight.data.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.data.normal_(std=weight.shape[1] ** -0.5)
    return drafter


def random_examples(target, spec, lengths, per_token=0.3, dtype=torch.float32, seed=0):
    """Each has an unsupervised prompt, and one unsupervised token at its end as a template leaves it."""
    rng, examples = np.random.default_rng(seed), []
    torch.manual_seed(seed)
    for length in lengths:
        mask = (np.arange(length) >= length // 3) & (np.arange(length) < length - 1)
        states = torch.randn(length, len(served_layers(spec.taps, target.layers)), spec.hidden_size).to(dtype)
        anchors = sample_anchors(mask, per_token, (seed, length), 0)
        examples.append(Example(rng.integers(4, target.vocab_size, length), mask, states, anchors))
    return examples


def loss_and_gradients(step, packs):
    step.zero_grad()
    total = 0.0
    for pack in packs:
        loss = step(pack.to(step.head.device)).loss
        loss.backward()
        total += loss.item()
    return total, {name: weight.grad.float().clone() for name, weight in step.drafter.named_parameters()}


def relative_error(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


def save_random_drafter(folder, target, form=None, **changes):
    spec = small_spec(target, **changes)
    write_drafter(folder, Contents(spec, random_drafter(spec).state_dict()), target, form)
    return str(folder)


def save_trained_drafter(folder, target, prompts, new_tokens, steps=60, **changes):
    """It has learnt the target's greedy responses to these prompts, in a second or two."""
    cpu, spec = torch.device("cpu"), small_spec(target, **changes)
    model, examples = TargetModel(target, cpu, torch.float32), []
    for prompt, response in zip(prompts, model.generate(prompts, [new_tokens] * len(prompts), Sampling()), strict=True):
        (states,) = model.states([prompt + response], served_layers(spec.taps, target.layers))
        mask = np.arange(len(states)) >= len(prompt)
        examples.append(Example(np.array(prompt + response), mask, states.clone(), all_anchors(mask)))
    torch.manual_seed(0)
    step = Step(build_drafter(spec), load_shared(target, cpu, torch.float32), Objective())
    packs, adamw = list(Packer(spec, 10**6, 2 * new_tokens).packs(examples)), torch.optim.AdamW(step.parameters(), 3e-3)
    for pack in islice(cycle(packs), steps):
        adamw.zero_grad()
        step(pack).loss.backward()
        adamw.step()
    save_drafter(folder, step, target)
    return str(folder)


def muon_s_weights(shapes, settings, device, scales=(1, 5, torch.nan, 2)):
    """Returns two weights of each shape after some steps of Muon. The last one reads taps.

    Each step's gradient is multiplied by a scale, which Muon is told of. The step with a NaN is to be skipped.
    """
    random = torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=random).to(device) / 100 for shape in shapes * 2]
    groups = [{"params": weights[:-1]}, {"params": weights[-1:], "reads_taps": True}]
    optimizer = Muon([group | {"is_matrix": True} for group in groups], settings, lr=0.1, weight_decay=1, fused=True)
    for scale in torch.tensor(scales, dtype=torch.float32, device=device):
        optimizer.grad_scale, optimizer.found_inf = scale, scale.isnan().float()
        for weight in weights:
            noise = torch.ones(weight.shape) if scale.isnan() else torch.randn(weight.shape, generator=random)
            weight.grad = scale * (noise / torch.arange(1, weight.shape[1] + 1)).to(device)
        optimizer.step()
    return [weight.cpu() for weight in weights]
