"""Writes and reads the rows of a file of recorded traffic. Each line is one response, with its prompt.

A row stores only the tokens that follow the longest prefix that it shares with an earlier row of its file. So a system
prompt, or a conversation's history, is stored once in each file.
"""

import hashlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt

FILES = "traffic-*.jsonl"  # Their names sort by the time at which they were begun.
MAGIC = b'{"draftline_traffic":'  # Every row starts so.

_TOKEN = np.dtype("<i4")


class About(BaseModel, frozen=True):
    """Says how a response came to be."""

    time: float
    target: tuple[str, ...]  # the identities of its weights, or its name if they could not be read
    sampling: dict[str, float]
    finish_reason: str


class Row(BaseModel):
    draftline_traffic: Literal[1] = 1  # the version of the format
    id: str  # a hash of all the tokens, and so their checksum too
    about: About
    prompt_tokens: PositiveInt  # The tokens after so many are the response.
    after: str | None  # the id of an earlier row
    shared: NonNegativeInt  # how many tokens it has in common with that row
    tokens: list[int]  # those that follow


class Response(NamedTuple):
    tokens: np.ndarray  # of the prompt and the response
    prompt_tokens: int
    about: About


@dataclass(frozen=True, eq=False)
class Branch:
    """A row in memory. The rows of a file form a radix tree of tokens."""

    id: str
    after: "Branch | None"
    shared: int
    own: np.ndarray

    @property
    def length(self) -> int:
        return self.shared + len(self.own)

    def tokens(self) -> np.ndarray:
        tokens, end = np.empty(self.length, _TOKEN), self.length
        branch: Branch | None = self
        while branch:
            if branch.shared < end:
                tokens[branch.shared : end] = branch.own[: end - branch.shared]
                end = branch.shared
            branch = branch.after
        return tokens


class Encoder:
    """Makes the lines of one file."""

    def __init__(self) -> None:
        # The key is the branch that a row leaves, the position at which it does, and its token there.
        self._forks: dict[tuple[Branch | None, int, int], Branch] = {}

    def line(self, response: Response) -> bytes:
        tokens = response.tokens.astype(_TOKEN, copy=False)
        after, shared = self._longest_prefix(tokens)
        branch = Branch(_id_of(tokens), after, shared, tokens[shared:].copy())
        if len(branch.own):
            self._forks[after, shared, int(branch.own[0])] = branch
        row = Row.model_construct(
            id=branch.id,
            about=response.about,
            prompt_tokens=response.prompt_tokens,
            after=after and after.id,
            shared=shared,
            tokens=branch.own.tolist(),
        )
        return row.model_dump_json().encode() + b"\n"

    def _longest_prefix(self, tokens: np.ndarray) -> tuple[Branch | None, int]:
        after, shared = None, 0
        while shared < len(tokens) and (fork := self._forks.get((after, shared, int(tokens[shared])))):
            rest = tokens[shared : fork.length]
            differences = np.flatnonzero(rest != fork.own[: len(rest)])
            after, shared = fork, shared + int(differences[0] if len(differences) else len(rest))
        return after, shared


class Decoder:
    """Reads the lines of one file, in their order."""

    def __init__(self) -> None:
        self._branches: dict[str, Branch] = {}

    def read(self, line: bytes) -> tuple[Row, Branch]:
        """Raises ValueError or OverflowError for a damaged line, and for one that builds on such a line."""
        row = Row.model_validate_json(line)
        after = self._branches.get(row.after or "")
        if row.shared > (after.length if after else 0):
            raise ValueError("The earlier line that holds its first tokens is missing or damaged.")
        branch = Branch(row.id, after, row.shared, np.array(row.tokens, _TOKEN))
        if _id_of(branch.tokens()) != row.id or row.prompt_tokens >= branch.length:
            raise ValueError("Its tokens don't match their checksum.")
        return row, self._branches.setdefault(row.id, branch)


def _id_of(tokens: np.ndarray) -> str:
    return hashlib.sha256(tokens.tobytes()).hexdigest()[:16]
