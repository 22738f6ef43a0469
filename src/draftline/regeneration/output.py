"""Manages the file that `draftline regenerate` writes, and the hidden files beside it."""

import fcntl
import json
from collections import Counter
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from draftline.data.conversation import BadRow
from draftline.errors import BadInput
from draftline.regeneration.generators import NO_ROOM
from draftline.regeneration.settings_file import check_can_continue, sidecar, write_settings
from draftline.regeneration.store import RowStore
from draftline.regeneration.work import Regeneration
from draftline.system.locks import try_lock
from draftline.system.private import open_private
from draftline.system.storage import atomic, make_folder, remove_drafts, writing_to


@dataclass(frozen=True)
class Output:
    path: Path
    rows: RowStore
    unused: RowStore  # rows that the data no longer has. They come back if it has them again.

    @classmethod
    @contextmanager
    def open(
        cls, path: Path, settings: dict[str, Any], target: str, free: Set[str] = frozenset()
    ) -> Iterator["Output"]:
        make_folder(path.parent, "--out")
        has_rows = path.exists() and path.stat().st_size > 0
        changed = has_rows and check_can_continue(path, settings, target, free)
        with writing_to(path), ExitStack() as stack:
            rejects = stack.enter_context(
                open_private(sidecar(path, "rejects"), "a+", buffering=1, encoding="utf-8", errors="replace")
            )
            if not try_lock(rejects.fileno(), fcntl.LOCK_EX):
                raise BadInput(f"Another process is writing {path}.")
            if not has_rows:
                sidecar(path, "unused").unlink(missing_ok=True)
            if changed or not has_rows:  # A prompt that was too long may fit now.
                rejects.truncate(0)
            write_settings(path, settings)
            rows = stack.enter_context(RowStore.open(path, settings))
            unused = stack.enter_context(RowStore.open(sidecar(path, "unused"), settings))
            _remember_refusals(rows, rejects)
            yield cls(path, rows, unused)

    def finish(self, work: Regeneration) -> str:
        """Puts the rows in the data's order, and lists the rejects. Returns a summary."""
        keys, refusals = [outcome for outcome in work.outcomes if isinstance(outcome, str)], work.refusals
        with sidecar(self.path, "rejects").open("r+", encoding="utf-8", errors="replace") as rejects:
            listed = {line["row"]: line.get("key") for line in _whole_lines(rejects)}
            rejects.truncate(rejects.seek(0))
            rejects.writelines(_reject_line(listed.get(row.origin), row) for row in refusals)
        counts = Counter(
            note for key in keys for note, value in self.rows.read(key).get("regenerated", {}).items() if value
        )
        wanted = [self.rows.offsets[key] for key in keys]
        moved = sorted({*self.rows.lines} - {*wanted})
        if wanted != self.rows.lines:
            restored = {self.unused.offsets.get(key) for key in keys}
            kept = [(self.unused, offset) for offset in self.unused.lines if offset not in restored]
            _rewrite(sidecar(self.path, "unused"), kept + [(self.rows, offset) for offset in moved])
            _rewrite(self.path, [(self.rows, offset) for offset in wanted])
        summary = (
            f"{len(keys):,} rows are in {self.path}: {counts['cut_off']:,} end in an answer that was cut off, "
            f"{counts['turns_left_out']:,} end early, and {counts['original_turns']:,} keep an original tool call."
        )
        if refusals:
            summary += f" {len(refusals):,} were dropped: see {sidecar(self.path, 'rejects')}"
        if work.bad_rows:
            summary += "\nThe same command asks again for any row that the server has refused or left unfinished."
        if moved:
            summary += (
                f"\n{len(moved):,} lines are not from this data, and have moved to {sidecar(self.path, 'unused')}"
            )
        return summary


def _remember_refusals(rows: RowStore, rejects: IO[str]) -> None:
    """Only a prompt that is too long is sure to be refused again. Every other reject gets another try."""
    lasting = [line for line in _whole_lines(rejects) if line.get("key") and line["reason"] == NO_ROOM]
    rejects.truncate(rejects.seek(0))
    rejects.writelines(json.dumps(line) + "\n" for line in lasting)
    rows.refused = {line["key"]: NO_ROOM for line in lasting}
    rows.on_refusal = lambda key, refusal: rejects.writelines([_reject_line(key, refusal)])


def _reject_line(key: str | None, refusal: BadRow) -> str:
    return json.dumps(refusal.as_reject() | {"key": key}) + "\n"


def _whole_lines(rejects: IO[str]) -> list[dict[str, Any]]:
    rejects.seek(0)
    lines = []
    for line in rejects:
        with suppress(ValueError, AttributeError):  # If a line is damaged or cut short, its row is tried again.
            if (reject := json.loads(line)).keys() >= {"row", "reason"}:
                lines.append(reject)
    return lines


def _rewrite(path: Path, lines: list[tuple[RowStore, int]]) -> None:
    remove_drafts(path)
    with atomic(path) as draft, open_private(draft, "wb") as file:
        file.writelines(store.line_at(offset) for store, offset in lines)
