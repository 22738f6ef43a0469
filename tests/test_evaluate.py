"""`draftline evaluate`, and DDTree."""

import json
import math
from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import targets
from commands import draftline, write_rows
from drafters import save_random_drafter, save_trained_drafter
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.errors import BadInput
from draftline.evaluation import table
from draftline.evaluation.evaluate import evaluate
from draftline.evaluation.results import Estimate, Options
from draftline.evaluation.tree import Candidates, Tree
from draftline.evaluation.trials import chain_rounds, run_trials, tree_rounds
from draftline.runs.drafters import read_spec
from draftline.target.config import read_target
from draftline.target.decoding import choose
from draftline.target.serving import Sampling, ServingSettings

NEW_TOKENS = 40


def random_candidates(seed, slots, ranks, anchors=()):
    rng = np.random.default_rng(seed)
    probabilities = -np.sort(-rng.dirichlet([0.7] * ranks, (*anchors, slots)))
    return Candidates(rng.random(probabilities.shape).argsort(), np.log(probabilities))


@given(st.integers(0, 10**6), st.sampled_from([(1, 4), (2, 3), (3, 2)]), st.integers(1, 5))
def test_no_tree_of_the_same_budget_expects_more(seed, shape, budget):
    candidates = random_candidates(seed, *shape)
    chance = [dict(zip(tokens, np.exp(scores), strict=True)) for tokens, scores in zip(*candidates, strict=True)]

    def expected_length(paths):
        return sum(math.prod(chance[slot][token] for slot, token in enumerate(path)) for path in paths)

    every = [path for depth in range(shape[0]) for path in product(range(shape[1]), repeat=depth + 1)]
    trees = [
        paths for paths in combinations(every, min(budget, len(every))) if all(p[:-1] in ((), *paths) for p in paths)
    ]
    tree, paths = Tree.grow(99, candidates, budget), [()]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    assert len({*paths[1:]}) == len(trees[0])
    assert expected_length(paths[1:]) == pytest.approx(max(map(expected_length, trees)))


def test_a_tree_with_one_rank_is_the_chain_and_a_complete_one_accepts_everything():
    candidates, response = (
        random_candidates(0, 3, 2, anchors=(41,)),
        np.random.default_rng(1).integers(2, size=41).tolist(),
    )
    firsts = Candidates(*(its[..., :1] for its in candidates))
    assert tree_rounds(response, firsts, 3) == chain_rounds(response, candidates.tokens[..., 0])
    assert len(set(chain_rounds(response, candidates.tokens[..., 0]))) > 2
    assert tree_rounds(response, candidates, 14) == [3] * 10


def test_intervals_cover_the_truth_as_often_as_they_claim():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(40):
        rounds = rng.integers(10, 40, 60)
        low, high = Estimate.ratio(rng.poisson(rounds * rng.uniform(1, 3, 60)).tolist(), rounds.tolist()).interval
        covered += low < 2 < high
        assert high - low < 0.6
    assert covered >= 35
    assert Estimate.ratio([5, 0], [2, 0]) == Estimate(2.5, None)


def test_sampling_follows_the_temperature():
    torch.manual_seed(0)
    logits = torch.tensor([0.0, 1.0, 2.0])
    shares = choose(logits.expand(20_000, 3), Sampling(2.0)).flatten().bincount() / 20_000
    torch.testing.assert_close(shares, (logits / 2).softmax(0), rtol=0, atol=0.01)
    assert choose(logits[None], Sampling(1e-30)).item() == choose(logits[None], Sampling()).item() == 2


def trained_for(folder, model):
    target = read_target(str(targets.sharpen(model, folder / "target")))
    prompts = [prompt for _, prompt in read_prompts(["sample:code"], Renderer(target.name), 999, 6)]
    return target, prompts, save_trained_drafter(folder / "trained", target, prompts, NEW_TOKENS, steps=60)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, dense):
    return trained_for(tmp_path_factory.mktemp("evaluate"), dense)


@pytest.mark.parametrize("nodes", [1, 7, 40])
def test_decoding_with_trees_gives_the_greedy_text_in_the_rounds_that_are_counted(trained, nodes):
    target, prompts, drafter = trained
    arguments = {drafter: read_spec(drafter, target)}, target, [("", prompt) for prompt in prompts[:3]]
    counted, decoded = (
        run_trials(*arguments, Options(NEW_TOKENS, tree_nodes=nodes, decode=its), ServingSettings(), print)
        for its in (False, True)
    )
    for (count,), (decoding,) in ((a.attempts, b.attempts) for a, b in zip(counted, decoded, strict=True)):
        assert decoding.is_exact
        assert (decoding.tree[:-1], len(decoding.tree)) == (count.tree[:-1], len(count.tree))
        assert max(decoding.tree) == min(nodes, 3)


def test_drafters_stand_side_by_side_by_source_and_by_position(tmp_path, trained):
    target, _, drafter = trained
    other = save_random_drafter(tmp_path / "other", target, taps=(0, 2, 4), block_size=6)
    mine = write_rows(tmp_path / "mine.jsonl", [{"prompt": f"Count to {n}."} for n in range(30)])
    options = ["--target", target.name, "--prompts=sample:code", "--prompts", mine, "--max-samples=12"]
    said = json.loads(
        draftline("evaluate", drafter, other, *options, "--max-new-tokens=40", "--tree-nodes=16", "--json").stdout
    )
    good, bad = said["drafters"]
    assert said == good | {"drafters": [good, bad]}
    assert 1.1 < good["interval"][0] < good["acceptance_length"] < good["interval"][1]
    assert good["acceptance_length"] == pytest.approx(1 + sum(good["by_position"]), abs=12 / good["rounds"])
    assert (list(good["by_source"]), len(bad["by_position"])) == ([str(mine), "sample:code"], 5)
    assert bad["over_first"]["value"] == pytest.approx(bad["acceptance_length"] / good["acceptance_length"])
    assert good["tree"]["acceptance_length"] > good["acceptance_length"]


def test_a_hybrid_is_scored_greedily_at_a_temperature_and_with_trees(tmp_path, hybrid):
    target, _, drafter = trained_for(tmp_path, hybrid)

    def score(**options):
        return evaluate(drafter, target.name, "sample:code", Options(NEW_TOKENS, 6, **options))[0]

    greedy, hot = score(tree_nodes=16), score(temperature=16)
    assert hot == score(temperature=16)
    assert hot.acceptance_length < 1.05 < greedy.acceptance_length < greedy.tree.acceptance_length
    assert all(words in table.as_text([greedy, hot]) for words in ("With a tree of 16 nodes", "Accepted at position 3"))
    with pytest.raises(BadInput, match="recurrent layers"):
        score(tree_nodes=4, decode=True)


def test_a_bad_row_is_left_out_and_counted(tmp_path, dense):
    (file := tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}\n{broken\n{"prompt": "Name a colour."}\n')
    drafter = save_random_drafter(tmp_path / "drafter", read_target(str(dense)))
    (result,) = evaluate([drafter], str(dense), [file], Options(max_new_tokens=4))
    assert (result.prompts, result.bad_rows) == (2, 1)
    assert "Bad rows that were left out: 1." in table.as_text([result])
