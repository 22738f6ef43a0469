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

from drafters import FULL, random_drafter, random_examples, small_spec
from draftline.drafter.formats import read_spec
from draftline.drafter.pack import Packer
from draftline.drafter.spec import LayerAttention
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter, save_drafter
from draftline.target.config import read_target
from draftline.target.shared import load_shared

SLIDING, SLIDING_CAUSAL = (LayerAttention(100, causal) for causal in (False, True))


def load_peer(folder):
    peer = SpeculatorModel.from_pretrained(str(folder), dtype=torch.float32)
    peer.config.transformer_layer_config._attn_implementation = "sdpa"  # FlexAttention has no backward on a CPU
    peer._create_mask_fn = core.create_mask
    return peer


@pytest.mark.parametrize(
    ("model", "layers", "vocab_size", "loss", "weights"),
    [
        ("dense", (FULL, FULL), 512, "ce", "dpace"),
        ("dense", (SLIDING, FULL), 512, "ce", "decay"),
        ("dense", (SLIDING_CAUSAL, SLIDING_CAUSAL), 512, "kl", "decay"),
        ("dense", (SLIDING, FULL), 100, "ce", "dpace"),
        ("hybrid", (SLIDING, FULL), 512, "kl", "dpace"),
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
    lengths = [len(example.input_ids) for example in examples]
    starts = np.cumsum([0, *lengths])
    anchors = torch.cat([torch.from_numpy(e.anchors + start) for e, start in zip(examples, starts, strict=False)])
    monkeypatch.setattr(core, "select_anchors", lambda *_: (anchors, torch.ones(len(anchors), dtype=torch.bool)))

    def joined(parts, padding=0):
        """speculators reads past a document's end, so its pack is padded."""
        whole = torch.cat([torch.as_tensor(part) for part in parts])
        return torch.cat([whole, whole.new_full((spec.block_size, *whole.shape[1:]), padding)])[None]

    states = joined([example.states for example in examples])
    inputs = {
        "hidden_states": states[:, :, :-1].flatten(2),
        "verifier_last_hidden_states": states[:, :, -1],
        "input_ids": joined([example.input_ids for example in examples]),
        "loss_mask": joined([example.loss_mask for example in examples]),
        "document_ids": joined([np.full(length, i) for i, length in enumerate(lengths)], padding=-1),
        "position_ids": joined([np.arange(length) for length in lengths]),
        "max_anchors": len(anchors),
    }
    peer_logits = peer._backbone_forward(**inputs)[1].view(len(anchors), spec.block_size, -1)[:, 1:].flatten(0, 1)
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


def test_what_speculators_saves_is_read_whole(tmp_path, dense):
    target = read_target(str(dense))
    shared, spec = load_shared(target, torch.device("cpu"), torch.float32), small_spec(target, vocab_size=100)
    step = Step(random_drafter(spec), shared, Objective(), torch.arange(7, 507, 5))
    save_drafter(tmp_path / "ours", step, target)
    load_peer(tmp_path / "ours").save_pretrained(theirs := str(tmp_path / "theirs"), max_shard_size="500KB")
    drafter, tokens = load_drafter(theirs, read_spec(theirs, target), shared)
    assert drafter.spec == spec
    torch.testing.assert_close(
        (drafter.state_dict(), tokens), (step.drafter.state_dict(), step.draft_tokens), rtol=0, atol=0
    )
