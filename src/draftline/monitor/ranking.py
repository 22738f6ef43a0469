"""Ranks runs by their best checkpoints. `draftline compare` and the page both say what this module decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from draftline.drafter.estimate import Estimate
from draftline.evaluation.verdict import Outcome, SetComparison
from draftline.runs.checkpoints import Manifest, best_of, scored_alike
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import estimate_in

NOT_RANKED = "The runs were scored on different held-out data, so their scores can't be ranked."


@dataclass(frozen=True)
class Score:
    step: int
    acceptance_length: float
    interval: tuple[float, float] | None  # at 95%
    conversations: int | None  # None if the metrics do not have it

    @classmethod
    def of(cls, line: dict[str, Any] | None) -> Self | None:
        if not line:
            return None
        return cls(
            line["step"], line["acceptance_length"], estimate_in(line).interval, line.get("validated_conversations")
        )

    @classmethod
    def best_in(cls, folder: RunFolder, validations: Mapping[int, dict[str, Any]]) -> Self | None:
        """Returns the score of the best checkpoint. If the metrics have lost its line, it has no interval."""
        if not (best := best_of(folder.checkpoints())):
            return None
        return cls.of(validations.get(best.step, {"step": best.step, "acceptance_length": best.acceptance_length}))

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.acceptance_length, self.interval)

    def against(self, other: Self) -> Outcome:
        conversations = min(self.conversations or 0, other.conversations or 0)
        return SetComparison.unpaired(other.estimate, self.estimate, conversations).outcome

    def __str__(self) -> str:
        return str(self.estimate)


@dataclass(frozen=True)
class RankedRun:
    name: str
    best: Score | None  # of the best checkpoint, which is the one that can be exported
    checkpoint: Manifest | None  # the latest one


Run = TypeVar("Run", bound=RankedRun)


@dataclass(frozen=True)
class Ranking(Generic[Run]):
    runs: Sequence[Run]

    @property
    def same_held_out(self) -> bool:
        """Whether the runs were scored on the same documents, in the same way."""
        return scored_alike([run.checkpoint for run, _ in self._in_order() if run.checkpoint])

    @property
    def best(self) -> Run | None:
        """The run with the highest score, if at least two have scores that can be compared."""
        return order[0][0] if len(order := self._in_order()) > 1 and self.same_held_out else None

    @property
    def is_clear(self) -> bool:
        """Whether the best run is better than each of the others."""
        scores = [score for _, score in self._in_order()]
        return bool(self.best) and all(scores[0].against(other) == "better" for other in scores[1:])

    @property
    def conclusion(self) -> str:
        if len(self._in_order()) < 2:
            return "Fewer than two of the runs have a validated checkpoint, so there is nothing to rank yet."
        if not self.best:
            return f"WARNING: {NOT_RANKED}"
        if self.is_clear:
            return f"{self.best.name} scores best, and its 95% interval lies above the others."
        return f"{self.best.name} scores best, but these held-out conversations do not show that the lead is real."

    def _in_order(self) -> list[tuple[Run, Score]]:
        return sorted(((run, run.best) for run in self.runs if run.best), key=lambda pair: -pair[1].acceptance_length)
