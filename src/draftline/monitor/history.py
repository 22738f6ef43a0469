"""Builds a run's curves. Each line of the metrics is read once, and a curve is reduced to a few hundred points."""

import math
from array import array
from operator import itemgetter
from typing import Any

import numpy as np

from draftline.runs.metrics import MetricsFile, by_position

POINTS = 300


class History:
    def __init__(self, metrics: MetricsFile) -> None:
        self._metrics, self._offset = metrics, 0
        self._identity: object = None
        self._steps = array("d")  # the number and the loss of each step, in turn
        self._validations: list[dict[str, Any]] = []

    @property
    def validations(self) -> dict[int, dict[str, Any]]:
        """The validation lines by step, as far as `curves` has read them."""
        return {line["step"]: line for line in self._validations}

    def curves(self, started: float) -> dict[str, Any]:
        """Returns the curves. `started` identifies the run's latest start, because each start rewrites the metrics."""
        path = self._metrics.path
        if (identity := (started, path.stat().st_ino if path.exists() else None)) != self._identity:
            self._identity, self._offset, self._steps, self._validations = identity, 0, array("d"), []
        lines, self._offset = self._metrics.lines_from(self._offset)
        for line in lines:
            if "acceptance_length" in line:
                self._validations.append(line)
            elif line.get("loss") is not None:
                self._steps.extend((line["step"], line["loss"]))
        steps = np.array(self._steps).reshape(-1, 2)
        spans = np.array_split(steps, min(POINTS, len(steps))) if len(steps) else []
        validations = _thinned(self._validations)
        return {
            "loss": [[span[-1, 0], span[:, 1].mean()] for span in spans],
            "validation_loss": [
                [line["step"], line["validation_loss"]] for line in validations if line.get("validation_loss")
            ],
            "acceptance": [[line["step"], line["acceptance_length"]] for line in validations],
            "by_position": by_position(validations[-1]) if validations else [],
            "by_position_at_start": by_position(validations[0]) if validations else [],
        }


def _thinned(validations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps the first line, the last one, and the best of each span between them, so that the curve keeps its peak."""
    if len(validations) <= POINTS:
        return validations
    first, *between, last = validations
    size = math.ceil(len(between) / (POINTS - 2))
    spans = (between[start : start + size] for start in range(0, len(between), size))
    return [first, *(max(span, key=itemgetter("acceptance_length", "step")) for span in spans), last]
