"""Says when one drafter is better than another, and holds the verdict on a run."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from draftline.drafter.estimate import FEWEST_CONVERSATIONS, Estimate, band_label, context_band
from draftline.errors import BadInput
from draftline.system.storage import write_atomically

VERDICT_FORMAT = 1

Outcome = Literal["better", "worse", "can't tell"]


def outcome_of(ratio: Estimate, conversations: int) -> Outcome:
    """Judges one drafter against another, by the ratio of their acceptance lengths."""
    if conversations < FEWEST_CONVERSATIONS or not ratio.interval:
        return "can't tell"
    low, high = ratio.interval
    return "better" if low > 1 else "worse" if high < 1 else "can't tell"


class SetComparison(BaseModel, frozen=True):
    """Compares a drafter with the one that it should beat, on one set of held-out conversations."""

    conversations: int
    start: Estimate
    best: Estimate
    ratio: Estimate  # the best drafter's acceptance length divided by the starting drafter's

    @classmethod
    def unpaired(cls, start: Estimate, best: Estimate, conversations: int) -> Self:
        """For scores that were measured apart, the ratio's interval comes from the far ends of their own."""
        interval = None
        if start.interval and best.interval:
            interval = (best.interval[0] / start.interval[1], best.interval[1] / start.interval[0])
        ratio = Estimate(best.value / start.value, interval)
        return cls(conversations=conversations, start=start, best=best, ratio=ratio)

    @property
    def is_too_small(self) -> bool:
        return self.conversations < FEWEST_CONVERSATIONS

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.ratio, self.conversations)


class Verdict(BaseModel, frozen=True):
    """The contents of verdict.json."""

    format: int = Field(default=VERDICT_FORMAT, le=VERDICT_FORMAT)
    outcome: Outcome | Literal["mixed"]
    step: int  # the step of the best drafter
    is_paired: bool
    held_out: SetComparison
    others: dict[str, SetComparison] = {}  # each of data.validation_files, and the replayed data
    speculative_tokens: int | None = None  # with which both drafters are scored. None is the whole block.
    by_context: dict[int, SetComparison] = {}  # `held_out` again, for each `context_band` that it reaches
    skipped: int = 0  # the documents that are not scored, because the server failed them in every try
    is_own_text: bool | None = None  # If the target did not write the held-out text, serving may score otherwise.

    @classmethod
    def of(cls, step: int, is_paired: bool, held_out: SetComparison, others: dict[str, SetComparison]) -> Self:
        """Forgetting counts. A drafter that is worse on another set is `mixed` at best."""
        outcome: Any = held_out.outcome
        if any(other.outcome == "worse" for other in others.values()):
            outcome = "mixed" if outcome == "better" else "worse"
        return cls(outcome=outcome, step=step, is_paired=is_paired, held_out=held_out, others=others)

    @classmethod
    def read(cls, path: Path) -> "Verdict":
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise BadInput(
                f"{path} is damaged, or was written by a newer draftline. Starting that run again writes a new one."
            ) from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n")

    def as_status(self) -> dict[str, Any]:
        """Returns the keys of status.json that describe it."""
        others = {name: other.outcome for name, other in self.others.items()}
        text = " ".join([str(self), *(f"On {name}: {outcome}." for name, outcome in others.items())])
        return {
            "verdict": self.outcome,
            "verdict_text": " ".join([text, *self.context_notes()[-1:]]),
            "other_verdicts": others,
            "is_own_text": self.is_own_text,
        }

    def context_notes(self) -> list[str]:
        """Gives the scores at each length of context, and says for which lengths there is no evidence."""
        if not self.by_context:  # An earlier release has scored this run.
            return []
        notes, missing, longest = [], [], max(self.by_context)
        for band in sorted({context_band(longest >> halvings) for halvings in range(1, longest.bit_length())}):
            if (scores := self.by_context.get(band)) and len(self.by_context) > 1:
                notes.append(
                    f"With a context of {band_label(band)} tokens: {scores.outcome}. It has {scores.best.value:.2f} "
                    f"against {scores.start.value:.2f}, on {scores.conversations:,} of the conversations."
                )
            if not scores or scores.is_too_small:
                missing.append(band_label(band))
        few = f", and too little for {' or '.join(missing)}" if missing else ""
        return [*notes, f"There is no evidence for contexts of {longest:,} tokens or more{few}."]

    @property
    def title(self) -> str:
        return "Score" if self.is_own_text is False else "Verdict"

    def __str__(self) -> str:
        scores = self.held_out
        return (
            f"{self.outcome}. Step {self.step:,} has {scores.ratio} times the start's acceptance length, on "
            f"{scores.conversations:,} held-out conversation{'s' * (scores.conversations != 1)}"
            + (f", and a verdict needs {FEWEST_CONVERSATIONS}." if scores.is_too_small else ".")
            + f" Documents that failed and were skipped: {self.skipped:,}." * bool(self.skipped)
            + " This is a score on another model's text, and not a verdict on serving." * (self.is_own_text is False)
        )
