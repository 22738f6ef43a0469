"""Defines the one form into which every row is turned, and the limits on any row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from draftline.errors import BadInput
from draftline.system.printable import printable

MAX_ROW_CHARACTERS = 4 * 2**20
MAX_TURNS = 2000
MAX_DEPTH = 32  # of a tool's definition, or a call's arguments
NO_MODEL_CALL = "it logs another step than a call of a language model"

# A turn as chat templates take it. An assistant's turn may also have one of these keys:
#   "weight": 0          The turn is context only, and is not supervised.
#   "cut_off": True      The turn ends before the model finished it, so it has no stop token.
#   "stop_token": id     The server stopped at this token. If it is not one of the target's own, the turn is cut off.
#   "prefill": text      The request began the turn with this text, which is therefore a part of the prompt.
#   "unanswered": True   The turn only holds the place of a response between two prompts.
Message = dict[str, Any]


class TextParts(str):
    """Text that came in several parts. vLLM joins them with line breaks, unless the template takes them as a list."""

    parts: list[str]

    @classmethod
    def of(cls, parts: list[str]) -> str:
        if len(parts) < 2:
            return "".join(parts)
        joined = cls("\n".join(parts))
        joined.parts = parts
        return joined


@dataclass(frozen=True)
class Document:
    input_ids: np.ndarray  # [tokens], int
    loss_mask: np.ndarray  # [tokens], bool


@dataclass(frozen=True)
class Request:
    """What a logged request says about its rendering, apart from its turns and tools."""

    template_kwargs: dict[str, Any]
    is_completion: bool = False  # whether the server applied no chat template
    has_developer: bool = False  # If so, vLLM joins all system turns, even where the template would take them apart.
    system_separator: str = "\n\n"  # what it puts between them


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: list[Any] | None
    origin: str  # file and line, for errors
    tokenised: Document | None = None  # in place of messages
    # A row with no `tools` keeps its tool tags as text. These are its turns for a template that can render calls.
    with_parsed_tags: tuple[Message, ...] | None = None
    used_columns: tuple[str, ...] = ()
    unused_columns: tuple[str, ...] = ()  # only those that hold text
    notes: tuple[str, ...] = ()  # what the report says about the row
    request: Request | None = None  # only for a row of a log
    record: dict[str, Any] | None = None  # what a regenerated row has recorded, unless it was edited or damaged
    is_cut_off: bool = False  # whether a regenerated row says that its last answer reached the limit
    documents: list[Document] | None = None  # If regeneration has just made these, nothing is rendered.
    is_kept: bool = False  # whether regeneration leaves it as it is


class BadRow(BadInput):
    """One row can't be used, though the others may. Rows are counted by `reason`; `detail` is this row's own."""

    def __init__(self, reason: str, detail: str = "", origin: str = "") -> None:
        self.reason, self.detail, self.origin = map(printable, (reason, detail, origin))
        super().__init__(f"{self.origin}: {self.reason}{self.detail or '.'}")

    @property
    def is_bad(self) -> bool:
        """Whether it counts towards data.max_bad_share. Every trace has steps that are not for training."""
        return self.reason != NO_MODEL_CALL

    def at(self, origin: str) -> "BadRow":
        return BadRow(self.reason, self.detail, origin)

    def as_reject(self) -> dict[str, str]:
        """Returns the row's line in a file of rejects."""
        return {"row": self.origin, "reason": self.reason + self.detail}


Row = Conversation | BadRow


def too_large() -> BadRow:
    return BadRow(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")


def too_deep() -> BadRow:
    return BadRow(f"the row is nested deeper than the limit of {MAX_DEPTH}")


def not_utf8() -> BadRow:
    return BadRow("the row is not valid UTF-8 text")
