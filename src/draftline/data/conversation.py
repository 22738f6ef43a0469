"""A row in the one form that all others are turned into, and the limits on any row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from draftline.data.printable import printable
from draftline.errors import BadInput

MAX_ROW_CHARACTERS = 4 * 2**20
MAX_TURNS = 2000
MAX_DEPTH = 32  # of a tool's definition, or a call's arguments

Message = dict[str, Any]  # as chat templates take it


@dataclass(frozen=True)
class Document:
    input_ids: np.ndarray  # [tokens], int
    loss_mask: np.ndarray  # [tokens], bool


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: list[Any] | None
    origin: str  # file and line, for errors
    tokenised: Document | None = None  # in place of messages


class BadRow(BadInput):
    """One row can't be used, though the others may. Rows are counted by `reason`; `detail` is this row's own."""

    def __init__(self, reason: str, detail: str = "", origin: str = "") -> None:
        super().__init__(reason, detail, origin)
        self.reason, self.detail, self.origin = map(printable, (reason, detail, origin))

    def at(self, origin: str) -> "BadRow":
        return BadRow(self.reason, self.detail, origin)

    def as_reject(self) -> dict[str, str]:
        """Returns the row's line in a file of rejects."""
        return {"row": self.origin, "reason": self.reason + self.detail}

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}{self.detail or '.'}"


def too_large() -> BadRow:
    return BadRow(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")


def too_deep() -> BadRow:
    return BadRow(f"the row is nested deeper than the limit of {MAX_DEPTH}")


def not_utf8() -> BadRow:
    return BadRow("the row is not valid UTF-8 text")
