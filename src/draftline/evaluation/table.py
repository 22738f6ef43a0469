"""Formats evaluations side by side, as text for a terminal or as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from draftline.drafter.estimate import Estimate
from draftline.evaluation.results import Evaluation
from draftline.evaluation.verdict import outcome_of
from draftline.system.tables import table
from draftline.target.serving import ServingSettings


def as_json(evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """Returns every drafter's figures under "drafters". The first drafter's are repeated at the top level."""
    drafters = [asdict(evaluation) for evaluation in evaluations]
    return drafters[0] | {"drafters": drafters}


def as_text(evaluations: Sequence[Evaluation]) -> str:
    first, columns = evaluations[0], list(map(_column, evaluations))
    serving = ServingSettings(top_p=first.top_p, top_k=first.top_k, extra_sampling=first.extra_sampling)
    drafts = ", with sampled drafts" * (first.draft_sample_method == "probabilistic")
    sampling = f"{serving.sampling_at(first.temperature)}{drafts}"
    names = []
    if len(columns) > 1:
        names = [f"{number}: {evaluation.drafter}" for number, evaluation in enumerate(evaluations, 1)]
    labels = list(dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column))
    rows = [["", *map(str, range(1, len(names) + 1))]] if names else []
    rows += [[label, *(column.get(label, "") for column in columns)] for label in labels]
    heading = f"{first.tokens:,} tokens over {first.prompts:,} prompts, {sampling}. The intervals are of 95%."
    heading += f" Bad rows that were left out: {first.bad_rows:,}." * bool(first.bad_rows)
    return "\n".join([heading, *names, "", table(rows)])


def _column(evaluation: Evaluation) -> dict[str, str]:
    cells = {"Acceptance length": str(Estimate(evaluation.acceptance_length, evaluation.interval))}
    if evaluation.over_first:
        cells["  as a multiple of the first"] = str(evaluation.over_first)
        cells["  outcome against the first"] = outcome_of(evaluation.over_first, evaluation.prompts)
    for prefix, lengths, ratios in (
        ("on", evaluation.by_source, evaluation.over_first_by_source),
        ("with a context of", evaluation.by_context, evaluation.over_first_by_context),
    ):
        for name, length in lengths.items() if len(lengths) > 1 else ():
            cells[f"  {prefix} {name}"] = str(length) + (f", {ratios[name]} times the first" if name in ratios else "")
    if tree := evaluation.tree:
        cells[f"With a tree of {tree.nodes} nodes"] = str(Estimate(tree.acceptance_length, tree.interval))
        cells["  as a multiple of the chain"] = str(tree.over_chain)
        if tree.exact_responses is not None:
            cells["  decoded to the greedy text"] = f"{tree.exact_responses:,} of {evaluation.prompts:,}"
    return cells | {
        f"Accepted at position {slot}": f"{share:.1%}" for slot, share in enumerate(evaluation.by_position, 1)
    }
