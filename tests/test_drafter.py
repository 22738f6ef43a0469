import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drafters import FULL, SLIDING_CAUSAL, loss_and_gradients, random_drafter, random_examples, small_spec
from draftline.drafter import head
from draftline.drafter.acceptance import visit_chain
from draftline.drafter.anchors import all_anchors, label_mask, sample_anchors
from draftline.drafter.attention import TILE
from draftline.drafter.losses import LOSSES
from draftline.drafter.pack import Packer
from draftline.drafter.shape import LayerAttention
from draftline.drafter.step import Objective, Step
from draftline.target.config import read_target
from draftline.target.shared import load_shared

masks = st.lists(st.booleans(), min_size=2, max_size=60).map(np.array)


@pytest.fixture(scope="module")
def target(dense):
    return read_target(str(dense))


@pytest.fixture
def step(target):
    spec = small_spec(target, layers=(SLIDING_CAUSAL, FULL))
    return Step(random_drafter(spec), load_shared(target, torch.device("cpu"), torch.float32), Objective())


@given(masks, st.integers(2, 16))
def test_labels_end_with_the_turn(mask, block_size):
    anchors = all_anchors(mask)
    for anchor, labelled in zip(anchors, label_mask(mask, anchors, block_size - 1), strict=True):
        expected = [anchor + k < len(mask) and mask[anchor : anchor + k + 1].all() for k in range(1, block_size)]
        assert labelled.tolist() == expected
        assert labelled[0]


def test_the_anchor_budget_is_per_supervised_token_and_passes_are_fresh():
    mask = np.arange(500) >= 99
    passes = [sample_anchors(mask, 0.25, (0, 7), index) for index in range(4)]
    assert [len(anchors) for anchors in passes] == [100] * 4
    assert sorted(np.concatenate(passes)) == list(range(99, 499))
    assert np.array_equal(passes[0], sample_anchors(mask, 0.25, (0, 7), 0))
    assert not np.array_equal(passes[0], sample_anchors(mask, 0.25, (1, 7), 0))


def test_the_parameter_count_is_the_model_s(step):
    assert step.drafter.spec.parameters == sum(weight.numel() for weight in step.parameters())


@pytest.mark.parametrize(("max_tokens", "max_anchors"), [(1, 1000), (1000, 5), (90, 17)])
def test_packing_changes_neither_loss_nor_gradients(target, step, max_tokens, max_anchors):
    spec = step.drafter.spec
    examples = random_examples(target, spec, [50, 31, 64, 9])
    packs = list(Packer(spec, max_tokens, max_anchors).packs(examples))
    assert len(packs) > 1
    assert max(len(pack.labelled) for pack in packs) <= max_anchors
    whole = loss_and_gradients(step, Packer(spec, 1000, 1000).packs(examples))
    torch.testing.assert_close(loss_and_gradients(step, packs), whole, rtol=1e-4, atol=1e-4)


def test_bucketed_packs_have_few_shapes_and_the_same_gradients(target, step):
    spec = step.drafter.spec
    packer = Packer(spec, 4096, 2048, sparse=True, bucketed=True)
    packs = [packer.pack(random_examples(target, spec, [length, 30])) for length in range(60, 400, 20)]
    assert len({tuple(tensor.shape for tensor in pack.tensors()) for pack in packs}) == 2
    dense_masks = tuple(mask._replace(tiles=()) for mask in packs[0].masks)
    plain = Packer(spec, 4096, 2048).pack(random_examples(target, spec, [60, 30]))
    torch.testing.assert_close(
        *(loss_and_gradients(step, [p]) for p in (packs[0]._replace(masks=dense_masks), plain)), rtol=1e-4, atol=1e-4
    )


def test_padding_to_tiles_changes_neither_loss_nor_gradients(target, step):
    spec = step.drafter.spec
    examples = random_examples(target, spec, [50, 31])
    padded = Packer(spec, 1000, 1000, sparse=True).pack(examples)
    padded = padded._replace(masks=tuple(mask._replace(tiles=()) for mask in padded.masks))
    assert len(padded.states) == len(padded.tokens) == 2 * TILE
    whole = loss_and_gradients(step, Packer(spec, 1000, 1000).packs(examples))
    torch.testing.assert_close(loss_and_gradients(step, [padded]), whole, rtol=1e-4, atol=1e-4)


def test_a_block_is_blind_to_its_anchor_s_state_and_all_that_follows(target, step):
    spec = step.drafter.spec
    (example,) = random_examples(target, spec, [40], per_token=0.01)
    packer, (anchor,) = Packer(spec, 1000, 1000), example.anchors
    before = step.drafter(packer.pack([example]), step.shared.embedding)
    example.states[anchor:] += 1
    example.input_ids[anchor + 1 :] = 5
    assert torch.equal(step.drafter(packer.pack([example]), step.shared.embedding), before)
    example.states[anchor - 1] += 1
    assert not torch.allclose(step.drafter(packer.pack([example]), step.shared.embedding), before)


def test_a_blank_pack_gives_every_weight_a_zero_gradient(step):
    loss, gradients = loss_and_gradients(step, [Packer(step.drafter.spec, 64, 8).blank(torch.float32, 64, 8)])
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())


@given(
    st.lists(st.integers(6, 700), min_size=1, max_size=4),
    st.sampled_from([4, 6, 16]),
    st.builds(LayerAttention, st.sampled_from([None, 5, 300]), st.booleans()),
)
def test_tiles_are_those_of_the_dense_mask(target, lengths, block_size, layer):
    spec = small_spec(target, layers=(layer,), block_size=block_size, hidden_size=2)
    pack = Packer(spec, 10_000, 10_000, sparse=True).pack(random_examples(target, spec, lengths, per_token=0.1))
    (runs, tiles), keys = pack.masks[0], torch.arange(len(pack.positions))
    a, b, c, d = (bounds[:, None] for bounds in runs)
    seen = ((a <= keys) & (keys < b)) | ((c <= keys) & (keys < d))
    share = seen.view(-1, TILE, len(keys) // TILE, TILE).float().mean((1, 3))
    partial, whole = (share > 0) & (share < 1), share == 1
    for grid, counts, indices in zip((partial, whole, partial.T, whole.T), tiles[::2], tiles[1::2], strict=True):
        listed = [row[:count].tolist() for row, count in zip(indices[0, 0], counts[0, 0], strict=True)]
        assert listed == [row.nonzero()[:, 0].tolist() for row in grid]


@pytest.mark.parametrize(("biased", "top_k"), [(False, 1), (True, 1), (False, 5)])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_fused_head_equals_the_plain_one(monkeypatch, loss, biased, top_k):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1000)
    torch.manual_seed(0)
    hidden, weight, scale = torch.randn(37, 16, requires_grad=True), torch.randn(90, 16) / 2, torch.rand(37)
    teacher = torch.randn(37, 16) if loss.needs_distribution else torch.randint(90, (37,))
    bias = head.LowRankBias(*(torch.randn(rows, 3, requires_grad=True) for rows in (37, 90))) if biased else None
    rows = []

    def kernel(logits, wanted):
        rows.append(len(logits))
        return head.loss_kernel(loss)(logits, wanted)

    results = []
    for apply in (head.FusedHead(weight, loss, kernel), head.PlainHead(weight, loss)):
        scores = apply(hidden, teacher, bias, top_k)
        results.append((scores, torch.autograd.grad((scores.losses * scale).sum(), [hidden, *(bias or ())])))
    torch.testing.assert_close(*results)
    assert rows == [10, 9, 9, 9]


@pytest.mark.parametrize("columns", [20, 97, 4096])
def test_the_search_by_groups_finds_the_largest_logits(columns):
    logits = torch.randn(50, columns, generator=torch.Generator().manual_seed(0))
    logits[0, :16] += 100  # All of this row's winners are in one group.
    assert torch.equal(head.top_tokens(logits, 16), logits.topk(16).indices)


@pytest.mark.parametrize("loss", ["kl", "tv", "lk"])
def test_a_slot_s_acceptance_is_the_chance_that_speculative_sampling_accepts_it(loss):
    q, p = torch.tensor([[0.7, 0.2, 0.1]]), torch.tensor([[0.1, 0.5, 0.4]])
    assert head.PlainHead(torch.eye(3), LOSSES[loss])(q.log(), p.log(), None, 1).acceptance.item() == pytest.approx(0.4)


def test_the_chain_skips_the_anchors_that_a_round_accepts():
    # Two turns. Rounds start at 10 (takes 3 tokens), 13 (1), 14 (1), and then 30 (2).
    assert visit_chain([10, 11, 12, 13, 14, 30, 31], [2, 3, 2, 0, 0, 1, 0].__getitem__) == [2, 0, 0, 1]
