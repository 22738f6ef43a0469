"""Says whether more passes or more data would help a finished run, by how far it has learnt its own documents.

The limits come from the curve of data and passes in docs/performance.md.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

_FEWEST_STEPS = 60  # No shorter run has been measured, and its last steps' loss is too noisy.
_LAST_SHARE = 0.05  # of the steps
_ADVICE = (
    (1.2, "More passes would help: raise train.passes, and train.max_steps if it is set. More data would help too."),
    (2.0, "More data would help the most. More passes would add only a little."),
    (float("inf"), "Only more data would help. More passes would not."),
)


def what_would_help(metrics: Sequence[dict[str, Any]]) -> str | None:
    """Takes the lines of a run whose training and held-out documents are of one kind."""
    steps = [line for line in metrics if line.get("loss") is not None]
    held_out = next((line.get("validation_loss") for line in reversed(metrics) if "acceptance_length" in line), None)
    if len(steps) < _FEWEST_STEPS or not held_out:
        return None
    if (trained := fmean(line["loss"] for line in steps[-round(_LAST_SHARE * len(steps)) :])) <= 0:
        return None
    advice = next(text for limit, text in _ADVICE if held_out / trained < limit)
    return f"The held-out loss is {held_out / trained:.2f} times the last steps' loss. {advice}"
