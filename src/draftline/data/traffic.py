"""Reads the files that the plugin has recorded. Their rows are the target's own tokens, so nothing is rendered."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from draftline.data.conversation import BadRow, Conversation, Document
from draftline.data.encoding import open_bytes
from draftline.errors import BadInput
from draftline.recorded.rows import FILES, MAGIC, About, Branch, Decoder, Encoder, Response
from draftline.system.printable import printable
from draftline.system.private import open_private
from draftline.system.storage import atomic
from draftline.target.config import Target

Cursor = dict[str, int]  # how many lines of each file have been read

RECORDED = "draftline_traffic"  # This key marks a row in a snapshot, and is the writer of its responses.


@dataclass(frozen=True)
class _Line:
    number: int
    branch: Branch
    prompt_tokens: int
    about: About


def recorded_target(path: Path) -> tuple[str, ...] | None:
    """Returns the identities of the weights from which a file was recorded, or None if it is not such a file."""
    with suppress(FileNotFoundError), open_bytes(path) as file:  # The server deletes its oldest files.
        if file.read(len(MAGIC)) == MAGIC:
            return next((line.about.target for _, line in _lines(path) if isinstance(line, _Line)), ())
    return None


def is_from(target: Target, identities: Sequence[str]) -> bool:
    return not {target.name, target.weights}.isdisjoint(identities) or not {*target.identities()}.isdisjoint(identities)


def check_target(recorded: Mapping[str, Sequence[str]], target: Target) -> None:
    """Refuses the files that were recorded from other weights. `recorded` has each file's `recorded_target`."""
    for path, identities in recorded.items():
        if identities and not is_from(target, identities):
            raise BadInput(
                printable(
                    f"{path} was recorded from another target: the server's weights were not those of {target.name}. "
                    "Set target.model to the model that was served, or leave that file out."
                )
            )


def recorded_rows(path: Path, contents: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields each row with its place. A request that goes on from all the tokens of an earlier one takes it in.

    So a conversation is one document, for as long as its template leaves the earlier turns as they were written.
    """
    rows: dict[int, tuple[_Line, list[list[int]]] | BadRow] = {}
    ends: dict[Branch, int] = {}  # the line number of each row that nothing has gone on from
    target = recorded_target(path)
    for number, line in _lines(path):
        if isinstance(line, BadRow):
            rows[number] = line
            continue
        if line.about.target != target:
            rows[number] = BadRow("it was recorded from another target than the first row of its file")
            continue
        branch, responses = line.branch, [[line.prompt_tokens, line.branch.length]]
        if branch.after in ends and branch.after.length == branch.shared <= line.prompt_tokens:
            responses = rows.pop(ends.pop(branch.after))[1] + responses  # type: ignore[index]
        rows[number], ends[branch] = (line, responses), number
    for number, row in rows.items():
        yield f"line {number}", _as_fields(*row) if contents and not isinstance(row, BadRow) else row


def _as_fields(line: _Line, responses: list[list[int]]) -> dict[str, Any]:
    return {RECORDED: {"target": line.about.target, "tokens": line.branch.tokens().tolist(), "responses": responses}}


def as_conversation(fields: dict[str, Any], origin: str) -> Conversation:
    """Parses a row that `recorded_rows` has given."""
    if not isinstance(row := fields[RECORDED], dict):
        raise BadRow("it is a recorded row among other rows", ". Leave recorded files as they were written.", origin)
    mask = np.zeros(len(row["tokens"]), bool)
    for start, end in row["responses"]:
        mask[start:end] = True
    document = Document(np.array(row["tokens"], np.int32), mask)
    return Conversation((), None, origin, document, record={"writer": RECORDED, "target": row["target"]})


def is_recorded(row: Conversation) -> bool:
    return (row.record or {}).get("writer") == RECORDED


@dataclass
class NewTraffic:
    cursor: Cursor = field(default_factory=dict)  # With this, the next call takes only what has been recorded since.
    requests: int = 0
    output_tokens: int = 0
    left_out: int = 0  # the requests that are damaged, are another target's, or were passed over
    sampling: dict[str, float] = field(default_factory=dict)  # that of the most requests


def copy_new(
    folder: Path, since: Cursor, out: Path | None, target: Target, max_tokens: int | None = None
) -> NewTraffic:
    """Writes the requests that are new since a cursor to one recorded file. With no `out`, it only counts them.

    The newest are taken first, until their responses have `max_tokens`.
    """
    new, encoder, samplings = NewTraffic(), Encoder(), Counter[str]()
    with ExitStack() as stack:
        copy = stack.enter_context(open_private(stack.enter_context(atomic(out)), "wb")) if out else None
        for path in sorted(folder.glob(FILES), reverse=True):
            taken = []
            for line in reversed(_new_lines(path, since.get(path.name, 0), target, new)):
                if max_tokens is not None and new.output_tokens >= max_tokens:
                    new.left_out += 1
                    continue
                taken.append(line)
                new.requests += 1
                new.output_tokens += line.branch.length - line.prompt_tokens
                samplings[json.dumps(line.about.sampling)] += 1
            if copy:
                copy.writelines(encoder.line(_response(line, target)) for line in reversed(taken))
    new.sampling = json.loads(samplings.most_common(1)[0][0]) if samplings else {}
    return new


def _response(line: _Line, target: Target) -> Response:
    """Servers may know one target by several identities, and the rows of a file must agree."""
    about = line.about.model_copy(update={"target": (target.weights or target.name,)})
    return Response(line.branch.tokens(), line.prompt_tokens, about)


def _new_lines(path: Path, known: int, target: Target, new: NewTraffic) -> list[_Line]:
    """Returns the usable lines after the first `known` ones. It moves the cursor, and counts the others."""
    try:
        with path.open("rb") as file:
            new.cursor[path.name] = count = sum(line.endswith(b"\n") for line in file)
        if count <= known:
            return []
        lines = [line for number, line in _lines(path) if known < number <= count]
    except FileNotFoundError:  # The server has just deleted it, to stay within its quota.
        return []
    except OSError as error:
        raise BadInput(printable(f"Can't read the recorded file {path}: {error.strerror}.")) from error
    whole = [line for line in lines if isinstance(line, _Line)]
    targets = {identities for identities in {line.about.target for line in whole} if is_from(target, identities)}
    usable = [line for line in whole if line.about.target in targets]
    new.left_out += len(lines) - len(usable)
    return usable


def _lines(path: Path) -> Iterator[tuple[int, _Line | BadRow]]:
    """A last line that is unfinished is still being written, or was cut short by a kill. It is not a row."""
    decoder = Decoder()
    with open_bytes(path) as file:
        for number, text in enumerate(file, start=1):
            try:
                row, branch = decoder.read(text)
                yield number, _Line(number, branch, row.prompt_tokens, row.about)
            except (ValueError, OverflowError) as error:
                if text.endswith(b"\n") and text.strip():
                    yield number, _damage(error)
            if not text.endswith(b"\n"):  # Whatever has been written since is the rest of this line.
                return


def _damage(error: Exception) -> BadRow:
    if not isinstance(error, ValidationError):
        return BadRow("the recorded row is damaged", f". {error}")
    if error.errors()[0]["loc"] == (RECORDED,):
        return BadRow("the row was recorded by a later version of draftline", ". Upgrade to read it.")
    return BadRow("the recorded row is damaged", f": {error.errors()[0]['msg']}.")
