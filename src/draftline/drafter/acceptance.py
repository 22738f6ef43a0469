"""The acceptance length of greedy speculative decoding, without running it.

Greedy decoding gives the target's own text whatever is drafted. So drafting from every token of that
text, and then following the chain of anchors that a server would visit, gives the server's count.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch

from draftline.drafter.anchors import label_mask
from draftline.drafter.head import best_tokens
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Step
from draftline.target.shared import SharedWeights


@dataclass(frozen=True)
class AcceptanceStats:
    """Sums, which add up over documents and workers, and are divided once."""

    tokens: int = 0
    rounds: int = 0
    loss: float = 0.0
    slots: int = 0
    reached: tuple[int, ...] = ()  # for each slot of a block, the rounds in which it was accepted

    def __add__(self, other: "AcceptanceStats") -> "AcceptanceStats":
        reached = tuple(map(sum, zip_longest(self.reached, other.reached, fillvalue=0)))
        return AcceptanceStats(
            self.tokens + other.tokens,
            self.rounds + other.rounds,
            self.loss + other.loss,
            self.slots + other.slots,
            reached,
        )

    @property
    def acceptance_length(self) -> float:
        """Tokens a verification round, the target's own included: 1.0 means no help."""
        return self.tokens / self.rounds

    @property
    def by_position(self) -> list[float]:
        """For each slot, the share of the rounds in which it was accepted."""
        return [count / self.rounds for count in self.reached]


def visit_chain(anchors: Sequence[int], accepted: Callable[[int], int]) -> list[int]:
    """Returns the accepted tokens of each round that a server would take. `accepted` is given an anchor's index."""
    rounds, reached = [], 0
    for index, anchor in enumerate(anchors):
        if anchor >= reached:
            rounds.append(accepted(index))
            reached = anchor + rounds[-1] + 1
    return rounds


@torch.no_grad()
def measure(step: Step, packer: Packer, examples: Iterable[Example]) -> AcceptanceStats:
    """Each example must have all its anchors."""
    step.eval()
    seen: list[tuple[np.ndarray, int]] = []  # each example's anchors and labelled slots, but not its states

    def noted(example: Example) -> Example:
        slots = label_mask(example.loss_mask, example.anchors, packer.spec.speculative_tokens).sum()
        seen.append((example.anchors, int(slots)))
        return example

    loss, accepted = 0.0, []
    for pack in packer.packs(map(noted, examples)):
        scores = step(pack.to(step.head.device))
        loss += scores.loss.item()
        accepted += scores.accepted.cpu()[pack.labelled[:, 0]].tolist()  # padding has no labels
    step.train()
    by_example = np.split(np.array(accepted), np.cumsum([len(anchors) for anchors, _ in seen], dtype=int))
    rounds = [
        count
        for (anchors, _), its in zip(seen, by_example, strict=False)
        for count in visit_chain(anchors.tolist(), its.item)
    ]
    reached = tuple(sum(count > slot for count in rounds) for slot in range(packer.spec.speculative_tokens))
    return AcceptanceStats(len(accepted), len(rounds), loss, sum(slots for _, slots in seen), reached)


@torch.no_grad()
def agreement(shared: SharedWeights, examples: Iterable[Example]) -> tuple[int, int]:
    """How many of the tokens after the anchors are the target's own greedy choice, and how many there are."""
    agreeing = tokens = 0
    for example in examples:
        final = shared.final_norm(example.states[example.anchors, -1].to(shared.head.device))
        agreeing += int((best_tokens(final, shared.head).cpu().numpy() == example.input_ids[example.anchors + 1]).sum())
        tokens += len(example.anchors)
    return agreeing, tokens
