"""Our forward pass against speculators', which gets its weights by loading the folder that we save.

speculators counts a window from the anchor, and vLLM from each slot. So windows here are too wide to cut anything,
and test_export.py holds narrow ones to z-lab's code.
"""

import numpy as np
import pytest
import torch
from speculators import SpeculatorModel
from speculators.losses import resolve_loss_config
from speculators.models.dflash import core
from speculators.models.dspark import core as dspark_core

from drafters import FULL, random_drafter, random_examples, small_spec
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.model import Drafted
from draftline.drafter.pack import Packer
from draftline.drafter.shape import LayerAttention
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter, save_drafter
from draftline.runs.drafters import read_spec
from draftline.target.config import read_target
from draftline.target.shared import load_shared

SLIDING, SLIDING_CAUSAL = (LayerAttention(100, causal) for causal in (False, True))


def load_peer(folder):
    peer = SpeculatorModel.from_pretrained(str(folder), dtype=torch.float32)
    peer.config.transformer_layer_config._attn_implementation = "sdpa"  # FlexAttention has no backward on a CPU
    peer._create_mask_fn = core.create_mask
    return peer


def peer_inputs(examples, spec, monkeypatch):
    lengths = [len(example.input_ids) for example in examples]
    starts = np.cumsum([0, *lengths])
    anchors = torch.cat([torch.from_numpy(e.anchors + start) for e, start in zip(examples, starts, strict=False)])
    monkeypatch.setattr(core, "select_anchors", lambda *_: (anchors, torch.ones(len(anchors), dtype=torch.bool)))

    def joined(parts, padding=0):
        """speculators reads past a document's end, so its pack is padded."""
        whole = torch.cat([torch.as_tensor(part) for part in parts])
        return torch.cat([whole, whole.new_full((spec.block_size, *whole.shape[1:]), padding)])[None]

    states = joined([example.states for example in examples])
    return {
        "hidden_states": states[:, :, :-1].flatten(2),
        "verifier_last_hidden_states": states[:, :, -1],
        "input_ids": joined([example.input_ids for example in examples]),
        "loss_mask": joined([example.loss_mask for example in examples]),
        "document_ids": joined([np.full(length, i) for i, length in enumerate(lengths)], padding=-1),
        "position_ids": joined([np.arange(length) for length in lengths]),
        "max_anchors": len(anchors),
    }


@pytest.mark.parametrize(
    ("model", "layers", "vocab_size", "loss", "weights"),
    [
        ("dense", (FULL, FULL), 512, "ce", "dpace"),
        ("dense", (SLIDING, FULL), 512, "ce", "decay"),
        ("dense", (SLIDING_CAUSAL, SLIDING_CAUSAL), 512, "kl", "decay"),
        ("dense", (SLIDING, FULL), 100, "ce", "dpace"),
        ("hybrid", (SLIDING, FULL), 512, "kl", "decay"),
    ],
)
def test_logits_loss_and_gradients_match(request, tmp_path, monkeypatch, model, layers, vocab_size, loss, weights):
    target = read_target(str(request.getfixturevalue(model)))
    spec = small_spec(target, layers=layers, vocab_size=vocab_size)
    shared = load_shared(target, torch.device("cpu"), torch.float32)
    draft_tokens = torch.arange(7, 507, 5) if vocab_size < target.vocab_size else None
    step = Step(random_drafter(spec), shared, Objective(loss, weights, decay_gamma=3.0, dpace_alpha=0.3), draft_tokens)
    examples = random_examples(target, spec, [50, 31, 64], per_token=0.6)
    (pack,) = Packer(spec, 1000, 1000).packs(examples)
    logits = step.drafter(pack, shared.embedding) @ step.head.T
    mean = step(pack).loss / pack.labelled.sum()
    mean.backward()

    save_drafter(tmp_path / "drafter", step, target)
    peer = load_peer(tmp_path / "drafter")
    inputs = peer_inputs(examples, spec, monkeypatch)
    peer_logits = (
        peer._backbone_forward(**inputs)[1].view(inputs["max_anchors"], spec.block_size, -1)[:, 1:].flatten(0, 1)
    )
    _, peer_mean, _ = peer(
        **inputs,
        loss_config=resolve_loss_config({"ce": "ce", "kl": "kl_div"}[loss], "eager"),
        per_position_loss_weight={"dpace": "dpace", "decay": "fixed-exp-decay"}[weights],
        gamma=3.0,
        dpace_alpha=0.3,
    )
    peer_mean.backward()

    assert not pack.labelled.all(), "some blocks should reach past their document's end"
    torch.testing.assert_close(logits, peer_logits, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(mean, peer_mean, rtol=1e-5, atol=0)
    peer_weights = dict(peer.named_parameters())
    for name, weight in step.drafter.named_parameters():
        expected = peer_weights[name].grad
        torch.testing.assert_close(weight.grad, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def beside_the_peer(tmp_path, dense, monkeypatch, architecture, vocab_size=512):
    """Returns our step, a pack, the peer with the same weights, and the peer's inputs."""
    target = read_target(str(dense))
    spec = small_spec(target, layers=(SLIDING, FULL), architecture=architecture, vocab_size=vocab_size)
    shared = load_shared(target, torch.device("cpu"), torch.float32)
    tokens = torch.arange(7, 507, 5) if vocab_size < target.vocab_size else None
    step = Step(random_drafter(spec), shared, Objective("ce", "decay"), tokens)
    examples = random_examples(target, spec, [50, 31], per_token=0.6)
    save_drafter(tmp_path / "drafter", step, target)
    pack = Packer(spec, 1000, 1000).pack(examples)
    return step, pack, load_peer(tmp_path / "drafter"), peer_inputs(examples, spec, monkeypatch)


def test_dflash2_s_logits_and_its_selector_s_scores_match(tmp_path, dense, monkeypatch):
    step, pack, peer, inputs = beside_the_peer(
        tmp_path, dense, monkeypatch, DFlash2(conv_kernel_size=3, selector_rank=8)
    )
    hidden, labelled = step.drafter(pack, step.shared.embedding), pack.labelled.flatten()
    peer_hidden, peer_logits, *_, rows = peer._backbone_forward(**inputs)
    previous = peer._predecessor_ids(inputs["input_ids"], rows).view(1, -1)
    selected = peer.candidate_selector.select(peer_logits, peer_hidden, previous)
    logits, candidates, scores = (x[0].unflatten(0, (-1, 4))[:, 1:].flatten(0, 1) for x in (peer_logits, *selected))
    torch.testing.assert_close(hidden @ step.head.T, logits, rtol=1e-4, atol=1e-5)
    ours = step.drafter.candidate_selector(hidden, step.head, candidates, pack.previous)
    torch.testing.assert_close(ours[labelled], scores[labelled], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("from_anchor", "vocab_size"), [(True, 512), (False, 100)])
def test_dspark_s_logits_and_its_confidence_match(tmp_path, dense, monkeypatch, from_anchor, vocab_size):
    architecture, seen = DSpark(markov_rank=8, sample_from_anchor=from_anchor), []
    step, pack, peer, inputs = beside_the_peer(tmp_path, dense, monkeypatch, architecture, vocab_size)
    monkeypatch.setattr(dspark_core, "compute_metrics", lambda *arguments, **_: (seen.extend(arguments), None))
    peer(**inputs)
    logits, confidence = (seen[i][0].unflatten(0, (-1, 4))[:, 1 - from_anchor :][pack.labelled] for i in (0, 2))
    hidden, bias = step.drafter(pack, step.shared.embedding), step.drafter.logit_bias(pack)
    labelled = pack.labelled.flatten()
    ours = hidden @ step.head.T + bias.inputs @ bias.weight.T
    torch.testing.assert_close(ours[labelled], logits, rtol=1e-4, atol=1e-5)
    # For a slot that is sure to be accepted, the loss is minus the logarithm of the confidence.
    loss = step.drafter.extra_loss(pack, Drafted(hidden, step.head, None, None), None, torch.ones(len(hidden)))
    torch.testing.assert_close((-loss[labelled]).exp(), confidence.sigmoid(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("architecture", "vocab_size"), [(DFlash(), 100), (DFlash2(), 512), (DSpark(), 100)])
def test_what_speculators_saves_is_read_whole(tmp_path, dense, architecture, vocab_size):
    target = read_target(str(dense))
    shared, spec = (
        load_shared(target, torch.device("cpu"), torch.float32),
        small_spec(target, vocab_size=vocab_size, architecture=architecture),
    )
    step = Step(random_drafter(spec), shared, Objective(), torch.arange(7, 507, 5) if vocab_size == 100 else None)
    save_drafter(tmp_path / "ours", step, target)
    load_peer(tmp_path / "ours").save_pretrained(theirs := str(tmp_path / "theirs"), max_shard_size="500KB")
    drafter, tokens = load_drafter(theirs, read_spec(theirs, target), shared)
    assert drafter.spec == spec
    torch.testing.assert_close(
        (drafter.state_dict(), tokens), (step.drafter.state_dict(), step.draft_tokens), rtol=0, atol=0
    )
