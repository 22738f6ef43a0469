"""The rounds of verification that a server would take for a response that is already known.

Whatever is drafted, the text is the target's own: its greedy one, or at a temperature a sample, as vLLM drafts greedily
and accepts a token just when the target's sample equals it. So no cache is ever rolled back, and hybrids work too.
"""

from collections.abc import Sequence

from draftline.drafter.acceptance import visit_chain
from draftline.evaluate.tree import Candidates, Tree


def chain_rounds(response: Sequence[int], candidates: Candidates) -> list[int]:
    """The drafted tokens accepted in each round. `candidates` are from each token of the response but the last."""

    def accepted(anchor: int) -> int:
        right = [*map(int.__eq__, candidates.tokens[anchor, :, 0].tolist(), response[anchor + 1 :]), False]
        return right.index(False)

    return visit_chain(range(len(response) - 1), accepted)


def tree_rounds(response: Sequence[int], candidates: Candidates, nodes: int) -> list[int]:
    def accepted(anchor: int) -> int:
        tree, ahead = Tree.grow(response[anchor], candidates.at(anchor), nodes), [*response[anchor + 1 :], -1]
        return len(tree.walk(lambda node: ahead[tree.depths[node]])) - 1

    return visit_chain(range(len(response) - 1), accepted)
