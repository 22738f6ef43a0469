"""Implements DDTree, which picks a block's likeliest continuations within a budget of nodes.

A block's slots are predicted in parallel, so the probability of a continuation is the product of its tokens'
probabilities. The expected number of accepted tokens is the sum of these products over the tree's nodes. No node is
likelier than its parent, so the likeliest nodes always form a tree, and that tree is the best one.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class Candidates(NamedTuple):
    """Holds each slot's likeliest tokens, best first. Both arrays are [..., speculative tokens, ranks]."""

    tokens: np.ndarray
    log_probabilities: np.ndarray

    def at(self, anchor: int) -> "Candidates":
        return Candidates(self.tokens[anchor], self.log_probabilities[anchor])


@dataclass(frozen=True)
class Tree:
    """A tree of drafted tokens.

    Node 0 is the anchor, which does not count towards the budget. Parents come before their children.
    """

    tokens: list[int]
    parents: list[int]
    depths: list[int]

    @classmethod
    def grow(cls, anchor_token: int, candidates: Candidates, nodes: int) -> Self:
        """Builds the tree best first. Adding a node makes two more eligible: its next sibling and its first child."""
        tokens, scores = candidates.tokens.tolist(), candidates.log_probabilities.tolist()
        tree = cls([anchor_token], [-1], [0])
        frontier = [(-scores[0][0], 0, 0, 0.0)]  # cost, parent, rank among its children, and the parent's cost
        while frontier and len(tree.tokens) <= nodes:
            cost, parent, rank, parent_cost = heapq.heappop(frontier)
            slot, node = tree.depths[parent], len(tree.tokens)
            tree.tokens.append(tokens[slot][rank])
            tree.parents.append(parent)
            tree.depths.append(slot + 1)
            if rank + 1 < len(tokens[slot]):
                heapq.heappush(frontier, (parent_cost - scores[slot][rank + 1], parent, rank + 1, parent_cost))
            if slot + 1 < len(tokens):
                heapq.heappush(frontier, (cost - scores[slot + 1][0], node, 0, cost))
        return tree

    def walk(self, wanted_after: Callable[[int], int]) -> list[int]:
        """Returns the accepted nodes, starting with the anchor.

        `wanted_after` gives the target's token after a node.
        """
        child = {
            (parent, token): node for node, (parent, token) in enumerate(zip(self.parents, self.tokens, strict=True))
        }
        path = [0]
        while node := child.get((path[-1], wanted_after(path[-1]))):
            path.append(node)
        return path

    def ancestry(self) -> np.ndarray:
        """Returns the tree's attention mask: [nodes, nodes]. Each node attends to itself and to its ancestors."""
        mask = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents[1:], 1):
            mask[node] |= mask[parent]
        return mask
