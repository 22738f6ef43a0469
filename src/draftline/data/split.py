"""Decides which documents are trained on, which are validated, and which give the verdict."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from draftline.data.corpus import MAIN, REPLAY, Corpus, Split
from draftline.data.grouping import COMMON
from draftline.errors import BadInput
from draftline.runs.settings import DataSettings

MOST_HELD_OUT = 1 / 3  # Smaller data does not give up enough conversations for a verdict.
# A long document counts as its responses with this much context. It is fixed, so that any drafter has the same sets.
_COUNTED_CONTEXT = 512


def split_corpus(
    corpus: Corpus, data: DataSettings, seed: int, known_to_start: ArrayLike = (), fewest: int = 1
) -> Split:
    """A conversation is held out if its hash lies in the lowest `data.validation_share`.

    So its side depends neither on the other data nor on the seed, and adding data never holds out what was trained on.
    A larger share may, so the verdict leaves out `known_to_start`, the record of what the start was trained on.
    The verdict takes `fewest` conversations of each set, even if they exceed `data.comparison_tokens`.
    """
    groups, own = corpus.groups, corpus.parts[MAIN]
    if len(np.unique(groups[own])) < 2:
        raise BadInput("Training needs at least two different conversations, because one is held out for validation.")
    if data.split == "seeded":
        held_out = np.isin(groups, _seeded_held_out(corpus, data.validation_share, data.validation_tokens, seed))
    else:
        held_out = _held_out_by_hash(corpus, data)
    sets = {name: part for name, part in corpus.parts.items() if name not in (MAIN, REPLAY)}
    in_a_validation_file = np.isin(groups, groups[np.concatenate([own[:0], *sets.values()])])
    is_trained = ~held_out & ~in_a_validation_file
    if not is_trained.any():
        raise BadInput("Every conversation to train on is also in data.validation_files. Give other files there.")
    if len(replayed := corpus.parts.get(REPLAY, own[:0])) and held_out[replayed].any():
        sets[REPLAY] = replayed[held_out[replayed]]
    sets[MAIN] = own[held_out[own]]

    left_out = _overlap(corpus, is_trained, in_a_validation_file)
    responses = corpus.grouping.responses
    is_empty = np.bincount(responses.document, left_out, len(corpus)) == np.maximum(responses.lengths, 1)
    if is_empty[is_trained].all():
        raise BadInput("Every response to train on is also held out. Give data with more different responses.")
    # A set with no response of its own is still scored, and the run says that its score is too high.
    repeated = tuple(name for name, part in sets.items() if is_empty[part].all())
    for name, part in sets.items():
        if name in repeated:
            left_out[np.isin(responses.document, part)] = False
        else:
            sets[name] = part[~is_empty[part]]
    training = np.flatnonzero(is_trained & ~is_empty)
    if data.split == "linked" and len(replayed):
        training = _within_replay_share(corpus, training, data.replay_share)

    own = sets.pop(MAIN)
    first = partial(_first_conversations, corpus, corpus.excerpts(_COUNTED_CONTEXT, data.short_tokens).lengths)
    validation = own if data.split == "seeded" else first(own, data.validation_tokens)
    known = corpus.grouping.known(known_to_start)
    fair = {name: _not_known(corpus, part, known) for name, part in ({MAIN: own} | sets).items()}
    # Validation chooses the best step, so its score is a little too high. The verdict prefers other conversations.
    unseen = np.setdiff1d(fair[MAIN], validation)
    if len(unseen) >= len(validation) and corpus.conversations(unseen) >= fewest:
        fair[MAIN] = unseen
    return Split(
        training,
        np.flatnonzero(~is_trained),
        validation,
        {name: first(part, data.validation_tokens // len(sets)) for name, part in sets.items()},
        {name: first(part, data.comparison_tokens, fewest) for name, part in fair.items()},
        left_out,
        repeated,
    )


def for_a_verdict(corpus: Corpus, data: DataSettings, known_to_start: ArrayLike = ()) -> tuple[int, ...]:
    """Returns `data.fewest_held_out` conversations of the new data and of the old, if each can spare them.

    They have the lowest hashes, so more data only ever gives some of them back to training. Each is given as its rank
    among the corpus's conversations, because a run's settings go to its trackers, and the hash of a prompt must not.
    """
    groups, grouping, fewest, chosen = corpus.groups, corpus.grouping, data.fewest_held_out, list[int]()
    is_unique = np.zeros(len(corpus), bool)  # whether a document has a response that is scored whatever is trained on
    is_unique[grouping.responses.document[grouping.sharing <= 1]] = True
    for name in (MAIN, REPLAY):
        part = corpus.parts.get(name, np.arange(0))
        if fewest <= MOST_HELD_OUT * corpus.conversations(part):
            candidates = groups[part[is_unique[part]] if is_unique[part].any() else part]
            unknown = np.setdiff1d(candidates, grouping.known(known_to_start))
            spare = len(unknown) * (MOST_HELD_OUT if name == MAIN else 1)  # Most of what is new must be trained on.
            chosen += (unknown if spare >= fewest else np.unique(candidates))[:fewest].tolist()
    return tuple(np.searchsorted(np.unique(groups), np.array(chosen, np.uint64)).tolist())


def _held_out_by_hash(corpus: Corpus, data: DataSettings) -> np.ndarray:
    """Small data has at least one conversation on each side."""
    groups, own = corpus.groups, corpus.groups[corpus.parts[MAIN]]
    threshold = min(max(int(data.validation_share * 2**64), int(own.min()) + 1), int(own.max()))
    _, ranks = np.unique(groups, return_inverse=True)
    return (groups < np.uint64(threshold)) | np.isin(ranks, data.held_out_for_verdict or for_a_verdict(corpus, data))


def _seeded_held_out(corpus: Corpus, share: float, max_tokens: int, seed: int) -> np.ndarray:
    """Returns the groups that the seeded split holds out. They change whenever conversations are added."""
    own = corpus.parts[MAIN]
    names, groups = np.unique(corpus.groups[own], return_inverse=True)
    order = np.random.default_rng([seed, len(names)]).permutation(len(names))
    fitting = np.searchsorted(np.bincount(groups, corpus.lengths[own])[order].cumsum(), max_tokens, side="right")
    return names[order[: max(1, min(round(share * len(names)), int(fitting), len(names) - 1))]]


def _overlap(corpus: Corpus, is_trained: np.ndarray, in_a_validation_file: np.ndarray) -> np.ndarray:
    """Returns for each response whether it is left out, because it stays on the other side.

    A common response, such as a refusal, stays in training. Any other stays in a validation file, or else where it
    first stood. The replayed data counts as the oldest.
    """
    responses, is_new = corpus.grouping.responses, np.arange(len(corpus)) < len(corpus.parts[MAIN])
    conversations, trained = corpus.grouping.sharing, is_trained[responses.document]
    shared = np.flatnonzero(conversations > 1)
    documents, is_common = responses.document[shared], conversations[shared] > COMMON
    has_priority = np.where(is_common, trained[shared], in_a_validation_file[documents])
    shared = shared[np.lexsort((corpus.grouping.arrivals()[shared], is_new[documents], ~has_priority))]
    _, owner, response = np.unique(responses.values[shared], return_index=True, return_inverse=True)
    left_out = np.zeros(len(trained), bool)
    left_out[shared] = trained[shared] != trained[shared][owner][response]
    return left_out


def _within_replay_share(corpus: Corpus, training: np.ndarray, share: float) -> np.ndarray:
    """More old data than the share may have been read, to find enough of its held-out conversations."""
    own, old = training[training < len(corpus.parts[MAIN])], np.intersect1d(training, corpus.parts[REPLAY])
    kept = old[np.argsort(corpus.groups[old], kind="stable")[: max(1, round(len(own) * share / (1 - share)))]]
    return np.union1d(own, kept)


def _not_known(corpus: Corpus, documents: np.ndarray, known: np.ndarray) -> np.ndarray:
    """If all the conversations are known, one is kept. The set is then still reported, with no outcome."""
    others = documents[~np.isin(corpus.groups[documents], known)]
    return others if len(others) else _first_conversations(corpus, corpus.lengths, documents, max_tokens=0)


def _first_conversations(
    corpus: Corpus, lengths: np.ndarray, documents: np.ndarray, max_tokens: int, fewest: int = 1
) -> np.ndarray:
    """Returns whole conversations in the order of their hashes: as many as fit, and at least `fewest`."""
    _, groups = np.unique(corpus.groups[documents], return_inverse=True)
    fitting = np.searchsorted(np.bincount(groups, lengths[documents]).cumsum(), max_tokens, side="right")
    return documents[groups < max(fewest, int(fitting))]
