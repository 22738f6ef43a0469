"""Evaluations side by side, for a terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from draftline.evaluation.results import Evaluation
from draftline.runs.scores import Estimate
from draftline.target.serving import Sampling


def as_json(evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """The first drafter's figures are at the top too."""
    drafters = [asdict(evaluation) for evaluation in evaluations]
    return drafters[0] | {"drafters": drafters}


def as_text(evaluations: Sequence[Evaluation]) -> str:
    first, columns = evaluations[0], list(map(_column, evaluations))
    how = Sampling(first.temperature, first.top_p, first.top_k)
    names = [f"{number}: {its.drafter}" for number, its in enumerate(evaluations, 1)] if len(columns) > 1 else []
    labels = list(dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column))
    rows = [["", *map(str, range(1, len(names) + 1))]] * bool(names)
    rows += [[label, *(column.get(label, "") for column in columns)] for label in labels]
    widths = [max(map(len, cells)) + 3 for cells in zip(*rows, strict=True)]
    heading = f"{first.tokens:,} tokens over {first.prompts:,} prompts, {how}. The intervals are of 95%."
    return "\n".join([heading, *names, "", *("".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def _column(its: Evaluation) -> dict[str, str]:
    cells = {"Acceptance length": str(Estimate(its.acceptance_length, its.interval))}
    if its.over_first:
        cells["  as a multiple of the first"] = str(its.over_first)
    for words, lengths, ratios in (
        ("on", its.by_source, its.over_first_by_source),
        ("with a context of", its.by_context, its.over_first_by_context),
    ):
        for name, length in lengths.items() if len(lengths) > 1 else ():
            cells[f"  {words} {name}"] = str(length) + (f", {ratios[name]} times the first" if name in ratios else "")
    if tree := its.tree:
        cells[f"With a tree of {tree.nodes} nodes"] = str(Estimate(tree.acceptance_length, tree.interval))
        cells["  as a multiple of the chain"] = str(tree.over_chain)
        if tree.exact_responses is not None:
            cells["  decoded to the greedy text"] = f"{tree.exact_responses:,} of {its.prompts:,}"
    return cells | {f"Accepted at position {slot}": f"{share:.1%}" for slot, share in enumerate(its.by_position, 1)}
