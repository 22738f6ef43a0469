"""Decides which documents are trained on, which are validated, and which give the verdict."""

import numpy as np
from numpy.typing import ArrayLike

from draftline.data.corpus import MAIN, REPLAY, Corpus, Split
from draftline.errors import BadInput
from draftline.runs.settings import DataSettings


def split_corpus(corpus: Corpus, data: DataSettings, seed: int, known_to_start: ArrayLike = ()) -> Split:
    """A conversation is held out if the hash of its first user message lies in the lowest `data.validation_share`.

    So its side depends neither on the other data nor on the seed, and adding data never holds out what was trained on.
    A larger share may, so the verdict leaves out `known_to_start`, the hashes that the starting drafter was trained on.
    """
    groups, own = corpus.groups, corpus.parts[MAIN]
    if len(np.unique(groups[own])) < 2:
        raise BadInput("Training needs at least two different conversations, because one is held out for validation.")
    if data.split == "seeded":
        held_out = np.isin(groups, _seeded_held_out(corpus, data.validation_share, data.validation_tokens, seed))
    else:
        # Small data has at least one conversation on each side.
        threshold = min(max(int(data.validation_share * 2**64), int(groups[own].min()) + 1), int(groups[own].max()))
        held_out = groups < np.uint64(threshold)
    others = {name: part for name, part in corpus.parts.items() if name not in (MAIN, REPLAY)}
    in_a_validation_file = np.isin(groups, groups[np.concatenate([own[:0], *others.values()])])
    if not len(training := np.flatnonzero(~held_out & ~in_a_validation_file)):
        raise BadInput("Every conversation to train on is also in data.validation_files. Give other files there.")
    if len(replayed := corpus.parts.get(REPLAY, own[:0])) and held_out[replayed].any():
        others[REPLAY] = replayed[held_out[replayed]]

    own = own[held_out[own]]
    validation = own if data.split == "seeded" else _first_conversations(corpus, own, data.validation_tokens)
    # Validation chooses the best step, so its score is a little too high. The verdict prefers other conversations.
    fair = {name: _not_known(corpus, part, known_to_start) for name, part in ({MAIN: own} | others).items()}
    if len(unseen := np.setdiff1d(fair[MAIN], validation)) >= len(validation):
        fair[MAIN] = unseen
    return Split(
        training,
        validation,
        {
            name: _first_conversations(corpus, part, data.validation_tokens // len(others))
            for name, part in others.items()
        },
        {name: _first_conversations(corpus, part, data.comparison_tokens) for name, part in fair.items()},
    )


def _seeded_held_out(corpus: Corpus, share: float, max_tokens: int, seed: int) -> np.ndarray:
    """Returns the groups that the seeded split holds out. They change whenever conversations are added."""
    own = corpus.parts[MAIN]
    names, groups = np.unique(corpus.groups[own], return_inverse=True)
    order = np.random.default_rng([seed, len(names)]).permutation(len(names))
    fitting = np.searchsorted(np.bincount(groups, corpus.lengths[own])[order].cumsum(), max_tokens, side="right")
    return names[order[: max(1, min(round(share * len(names)), int(fitting), len(names) - 1))]]


def _not_known(corpus: Corpus, documents: np.ndarray, known: ArrayLike) -> np.ndarray:
    """If all the conversations are known, one is kept. The set is then still reported, with no outcome."""
    others = documents[~np.isin(corpus.groups[documents], np.asarray(known, np.uint64))]
    return others if len(others) else _first_conversations(corpus, documents, max_tokens=0)


def _first_conversations(corpus: Corpus, documents: np.ndarray, max_tokens: int) -> np.ndarray:
    """Returns whole conversations in the order of their hashes: as many as fit, and at least one."""
    _, groups = np.unique(corpus.groups[documents], return_inverse=True)
    fitting = np.searchsorted(np.bincount(groups, corpus.lengths[documents]).cumsum(), max_tokens, side="right")
    return documents[groups < max(1, int(fitting))]
