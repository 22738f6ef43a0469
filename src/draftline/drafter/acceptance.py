"""Computes the acceptance length of speculative decoding without running it.

Speculative decoding gives the target's own text, whatever is drafted. So this module drafts from every token of that
text, and then follows the chain of anchors that a server would visit. That gives the same count as the server.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np
import torch

from draftline.drafter.anchors import label_mask
from draftline.drafter.estimate import Estimate, context_band, sum_by_conversation
from draftline.drafter.head import best_tokens
from draftline.drafter.pack import Example, Packer
from draftline.drafter.rejection import thresholds
from draftline.drafter.step import Step
from draftline.target.serving import Sampling, ServingSettings
from draftline.target.shared import SharedWeights

_GREEDY = ServingSettings()


@dataclass(frozen=True)
class AcceptanceStats:
    """Holds sums, so that they can be added over documents and workers before they are divided."""

    tokens: int = 0
    rounds: int = 0
    loss: float = 0.0
    slots: int = 0
    reached: tuple[int, ...] = ()  # for each slot of a block, the rounds in which it was accepted
    documents: tuple[tuple[int, int, int], ...] = ()  # each one's conversation, tokens and rounds
    rounds_by_length: tuple[int, ...] = ()  # the rounds with 1, 2, ... speculative tokens
    by_context: Mapping[int, "AcceptanceStats"] = field(default_factory=dict)  # for the anchors in each `context_band`

    def __add__(self, other: "AcceptanceStats") -> "AcceptanceStats":
        ours, theirs = self.by_context, other.by_context
        return AcceptanceStats(
            self.tokens + other.tokens,
            self.rounds + other.rounds,
            self.loss + other.loss,
            self.slots + other.slots,
            _added(self.reached, other.reached),
            self.documents + other.documents,
            _added(self.rounds_by_length, other.rounds_by_length),
            {**ours, **theirs, **{band: ours[band] + theirs[band] for band in ours.keys() & theirs.keys()}},
        )

    @property
    def acceptance_length(self) -> float:
        """The mean number of tokens in a verification round, including the target's own.

        A value of 1.0 means that the drafter does not help.
        """
        return self.tokens / self.rounds

    @property
    def estimate(self) -> Estimate:
        return Estimate.ratio(*sum_by_conversation(*zip(*self.documents, strict=True)))

    @property
    def conversations(self) -> int:
        return len({group for group, _, _ in self.documents})

    @property
    def by_position(self) -> list[float]:
        """The share of the rounds in which each slot was accepted."""
        return [count / self.rounds for count in self.reached]

    @property
    def by_length(self) -> list[float]:
        """The acceptance length if only the first 1, 2, ... drafts of a block are verified."""
        return [self.tokens / rounds for rounds in self.rounds_by_length]

    def rounds_with(self, speculative_tokens: int) -> int:
        return self.rounds_by_length[:speculative_tokens][-1]


def _added(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, zip_longest(first, second, fillvalue=0)))


def visit_chain(anchors: Sequence[int], accepted: Callable[[int], int]) -> list[int]:
    """Returns the accepted tokens of each round that a server would take. `accepted` is given an anchor's index."""
    rounds, reached = [], 0
    for index, anchor in enumerate(anchors):
        if anchor >= reached:
            rounds.append(accepted(index))
            reached = anchor + rounds[-1] + 1
    return rounds


@torch.no_grad()
def measure(
    step: Step, packer: Packer, examples: Iterable[Example], serving: ServingSettings = _GREEDY
) -> AcceptanceStats:
    """Scores the drafter as it will be served. Each example must have all its anchors."""
    step.eval()
    recorded: list[tuple[np.ndarray, int, int]] = []  # each example's anchors, labelled slots and group

    def record(example: Example) -> Example:
        slots = label_mask(example.loss_mask, example.anchors, packer.spec.speculative_tokens).sum()
        recorded.append((example.whole.positions[example.anchors], int(slots), example.group))
        if serving.draft_temperature:
            example = replace(example, thresholds=thresholds(example, step.shared, serving.sampling))
        return replace(example, is_sampled=serving.sampling != Sampling())

    loss, accepted = 0.0, []
    for pack in packer.packs(map(record, examples)):
        scores = step(pack.to(step.head.device), serving.draft_temperature)
        loss += scores.loss.item()
        accepted += scores.accepted.cpu()[pack.labelled[:, 0]].tolist()  # Padding has no labels.
    step.train()
    total, first, most = AcceptanceStats(loss=loss), 0, packer.spec.speculative_tokens
    for anchors, slots, group in recorded:
        own = np.array(accepted[first : first + len(anchors)], int)
        bands = np.array([context_band(position) for position in anchors.tolist()])
        parts = {band: _visit(anchors[bands == band], own[bands == band], group, most) for band in {*bands.tolist()}}
        total += replace(_visit(anchors, own, group, most), slots=slots, by_context=parts)
        first += len(anchors)
    return total


def _visit(anchors: np.ndarray, accepted: np.ndarray, group: int, most: int) -> AcceptanceStats:
    """With fewer tokens, a server visits other anchors. So each length up to `most` has a chain of its own."""
    positions = anchors.tolist()
    chains = [visit_chain(positions, accepted.clip(max=tokens).tolist().__getitem__) for tokens in range(1, most + 1)]
    return AcceptanceStats(
        tokens=len(anchors),
        rounds=len(chains[-1]),
        reached=tuple(sum(count > slot for count in chains[-1]) for slot in range(most)),
        documents=((group, len(anchors), len(chains[-1])),),
        rounds_by_length=tuple(map(len, chains)),
    )


@torch.no_grad()
def agreement(shared: SharedWeights, examples: Iterable[Example]) -> tuple[int, int]:
    """Returns how many of the tokens after the anchors are the target's greedy choice, and how many there are."""
    agreeing = tokens = 0
    for example in examples:
        final = shared.final_norm(example.states[example.anchors, -1].to(shared.head.device))
        agreeing += int((best_tokens(final, shared.head).cpu().numpy() == example.input_ids[example.anchors + 1]).sum())
        tokens += len(example.anchors)
    return agreeing, tokens
