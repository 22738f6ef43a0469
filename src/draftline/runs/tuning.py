"""Defines the folder in which `draftline tune` keeps its runs, and the history of what they have put into service."""

import shutil
from collections.abc import Container
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from draftline.errors import BadInput
from draftline.runs.folder import RunFolder
from draftline.system.storage import write_atomically

HISTORY_FORMAT = 1
KEPT_RUNS = 3
TRAFFIC = "traffic.jsonl"  # a round's copy of its requests


class Outcome(StrEnum):
    # A round in one of these three states is open, and the next `draftline tune` goes on with it.
    TRAINING = "training"
    PASSED = "passed"  # Its verdict allows a swap.
    ON_TRIAL = "on trial"  # It is being served, and the live counters have not yet judged it.

    KEPT = "kept"
    FIRST = "first"  # The server had no drafter, so it needs a restart to take this one.
    ROLLED_BACK = "rolled back"
    NOT_BETTER = "not better"
    TOO_BOLD = "too bold"  # It has forgotten old traffic, so a cautious round follows at once.
    REPLACED = "replaced"  # Somebody else has changed the server's drafter during the round.
    FAILED = "failed"


class Tally(BaseModel, frozen=True):
    """A live acceptance length, and the number of verification rounds that it rests on."""

    acceptance_length: float
    rounds: int


class Round(BaseModel):
    """One time round the loop."""

    number: int
    outcome: Outcome = Outcome.TRAINING
    started_at: float  # seconds since 1970
    cursor: dict[str, int]  # where its traffic ends in the recorded folder
    requests: int
    sampling: dict[str, float] = {}  # the commonest in its traffic
    previous: str | None = None  # the drafter that the server had when the round began
    previous_copy: str | None = None  # where the server read it, which is what a rollback swaps in
    previous_promoted_with: float | None = None
    speculative_tokens: int = 0  # how many the server drafts, which is the length that the verdict scores
    start: str | None = None  # the drafter that it trains further
    is_bold: bool = False  # whether it asks for the bold recipe, which its run takes if it replays enough
    drafter: str | None = None
    verdict: str | None = None
    swapped_at: float | None = None
    before: Tally | None = None  # of the previous drafter, just before the swap
    after: Tally | None = None
    error: str | None = None


class History(BaseModel):
    format: int = Field(default=HISTORY_FORMAT, le=HISTORY_FORMAT)
    rounds: list[Round] = []

    def last(self, *outcomes: Outcome) -> Round | None:
        return next((one for one in reversed(self.rounds) if one.outcome in outcomes), None)


def is_round(run: RunFolder) -> bool:
    return run.path.match("tuning/round-*") and (run.path / TRAFFIC).exists()


@dataclass(frozen=True)
class TuningFolder:
    path: Path

    @classmethod
    def of(cls, run_dir: Path) -> Self:
        return cls(run_dir / "tuning")

    @property
    def history(self) -> Path:
        return self.path / "history.json"

    def read(self) -> History:
        try:
            return History.model_validate_json(self.history.read_bytes())
        except FileNotFoundError:
            return History()
        except ValidationError:
            raise BadInput(
                f"{self.history} is damaged, or was written by a newer draftline. Restore it, or delete it to begin "
                "again from the drafter that is being served."
            ) from None

    def write(self, history: History) -> None:
        write_atomically(self.history, history.model_dump_json(indent=2) + "\n", private=True)

    def run(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"round-{number:04d}")

    def newest_first(self) -> list[RunFolder]:
        return [RunFolder(path) for path in sorted(self.path.glob("round-*"), reverse=True)]

    def traffic(self, number: int) -> Path:
        return self.run(number).path / TRAFFIC

    def next_number(self, history: History) -> int:
        """A run's folder is never used twice, even if the history has been lost."""
        numbers = [int(path.parent.name.removeprefix("round-")) for path in self.path.glob("round-[0-9]*/status.json")]
        return 1 + max([*numbers, *(one.number for one in history.rounds)], default=0)

    def drafter_to_start_with(self) -> str | None:
        """Returns the run's own drafter, or the one that was tuned for a server with none, whichever is newer."""
        first = self.read().last(Outcome.FIRST)
        runs = [RunFolder(self.path.parent), *([self.run(first.number)] if first else [])]
        drafters = [drafter for run in runs if (drafter := run.trained_drafter())]
        return str(max(drafters, key=lambda drafter: drafter.stat().st_mtime)) if drafters else None

    def delete_old_runs(self, history: History, in_use: Container[str]) -> None:
        """Keeps the last few runs, those whose drafters are in use, and the one that `serve-drafter` starts with."""
        for one in history.rounds[:-KEPT_RUNS]:
            is_needed = one.drafter in in_use or one is history.last(Outcome.FIRST)
            if not is_needed and (path := self.run(one.number).path).exists():
                shutil.rmtree(path)
