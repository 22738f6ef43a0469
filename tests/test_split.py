"""The validation split: a conversation's side depends on its own content alone."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import some_settings
from draftline.data.conversation import Document
from draftline.data.corpus import MAIN, REPLAY, Corpus, write_corpus
from draftline.data.signature import Signature
from draftline.data.split import split_corpus
from draftline.errors import BadInput
from draftline.launch.train import _warm_start_notes

HASHES = np.random.default_rng(0).integers(2**64, size=2000, dtype=np.uint64).tolist()
DOCUMENT = Document(np.arange(10), np.ones(10, bool))


@pytest.fixture(scope="module")
def corpus_of(tmp_path_factory):
    def folder(groups):
        write_corpus(
            (path := tmp_path_factory.mktemp("part")) / "documents.arrow", [[(DOCUMENT, Signature(g)) for g in groups]]
        )
        return path

    return lambda groups, more={}: Corpus(folder(groups), {name: folder(part) for name, part in more.items()})


def trained_on(corpus, seed=0, **settings):
    data = some_settings(data={"split": "content", "fewest_held_out": 0} | settings).data
    return set(corpus.groups[split_corpus(corpus, data, seed).training].tolist())


@given(st.integers(2, 300), st.integers(1, 300), st.integers(10, 500))
def test_adding_data_never_holds_out_what_was_trained_on(corpus_of, before, added, cap):
    earlier = trained_on(corpus_of(HASHES[:before]), validation_tokens=cap)
    later = trained_on(corpus_of(HASHES[: before + added][::-1]), seed=7, validation_tokens=cap)
    assert 0 < len(earlier) < before
    assert earlier <= later


def test_the_verdict_gets_held_out_conversations_that_did_not_choose_the_best_step(corpus_of):
    corpus = corpus_of(HASHES * 2)  # Each conversation has two documents.
    split = split_corpus(
        corpus, some_settings(data={"split": "content", "validation_tokens": 400, "comparison_tokens": 1000}).data, 0
    )
    training, validation, verdict = (
        set(corpus.groups[part]) for part in (split.training, split.validation, split.comparison[MAIN])
    )
    assert (len(validation), len(split.validation), len(verdict)) == (20, 40, 50)
    assert len(training) == sum(value >= 0.05 * 2**64 for value in HASHES)
    assert len(training | validation | verdict) == len(training) + 70


@given(st.integers(20, 600), st.integers(10, 500))
def test_a_larger_share_gives_the_verdict_nothing_that_the_start_was_trained_on(corpus_of, count, cap):
    old = HASHES[:count]
    known = sorted(trained_on(corpus_of(old)))
    data = some_settings(data={"validation_share": 0.5, "fewest_held_out": 0, "validation_tokens": cap}).data
    for corpus, name in ((corpus_of(old), MAIN), (corpus_of(HASHES[1000:], {REPLAY: old}), REPLAY)):
        plain, split = split_corpus(corpus, data, 0), split_corpus(corpus, data, 0, known)
        judged = set(corpus.groups[split.comparison[name]].tolist())
        assert set() < judged <= set(old) - set(known)
        assert np.array_equal(split.training, plain.training)


def test_a_set_that_the_start_was_wholly_trained_on_is_too_small_for_an_outcome(corpus_of):
    corpus = corpus_of(HASHES[:400], {"mine.jsonl": HASHES[400:450]})
    sets = split_corpus(corpus, some_settings(data={"split": "content"}).data, 0, HASHES[:450]).comparison
    assert {name: len(part) for name, part in sets.items()} == {MAIN: 1, "mine.jsonl": 1}


def test_validation_files_are_never_trained_on_and_replayed_data_is_split_alike(corpus_of):
    own, replayed, listed = HASHES[:200], HASHES[200:600], HASHES[190:210]
    corpus = corpus_of(own, {"mine.jsonl": listed, REPLAY: replayed})
    assert trained_on(corpus) == trained_on(corpus_of(own + replayed)) - set(listed)
    data = some_settings(data={"split": "content", "fewest_held_out": 0}).data
    others = split_corpus(corpus, data, 0).other_validation
    assert set(corpus.groups[others["mine.jsonl"]].tolist()) == set(listed)
    assert set(corpus.groups[others[REPLAY]].tolist()) == set(replayed) - trained_on(corpus_of(own + replayed))
    with pytest.raises(BadInput, match=r"also in data\.validation_files"):
        trained_on(corpus_of(own, {"same": own}))


def test_a_warm_start_names_the_data_whose_scores_are_too_high_and_says_why_replay_falls_short(corpus_of):
    hashes = [n * 2**64 // 30 for n in range(30)]
    corpus = corpus_of(hashes, {REPLAY: [value + 1 for value in hashes[5:15]]})
    job = some_settings(data={"replay_share": 0.8, "validation_share": 0.32, "fewest_held_out": 0})
    plan = SimpleNamespace(corpus=corpus, split=split_corpus(corpus, job.data, 0), job=job)
    plan.known_to_start = corpus.groups[32:]
    known, replay = _warm_start_notes(plan)
    assert "trained on 3 of the held-out conversations of replayed data." in known
    assert "Replay gives 20% of the training documents, for a data.replay_share of 0.8. The old data is too" in replay
