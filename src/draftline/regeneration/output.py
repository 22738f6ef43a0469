"""Manages the file that `draftline regenerate` writes, and the hidden files beside it."""

import fcntl
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from draftline import migrations
from draftline.data.conversation import BadRow
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.regeneration.store import RowStore
from draftline.regeneration.work import Regeneration
from draftline.system.locks import try_lock
from draftline.system.private import open_private
from draftline.system.storage import atomic, make_folder, remove_drafts, write_atomically
from draftline.target.serving import Sampling

FORMAT = 2


def generation_settings(job: Job, model: str | None = None) -> dict[str, Any]:
    """Returns everything that decides a response, apart from the prompt. `model` is the target's name at an API."""
    data, serving = job.data, job.serving
    return {
        "the model": Path(model or job.target.name).name,
        "--temperature": serving.sampling.temperature,
        "data.top_p": serving.sampling.top_p,
        "data.top_k": serving.sampling.top_k,
        "data.max_tokens": data.max_tokens,
        "data.max_new_tokens": data.max_new_tokens,
        "data.thinking": serving.thinking,
        "target.revision": serving.revision,
        "target.chat_template": serving.chat_template,
        "target.template_kwargs": serving.template_kwargs,
    } | serving.sampling.extra


def has_settings(path: Path, settings: dict[str, Any]) -> bool:
    """Returns whether `draftline regenerate` wrote this file, with these settings."""
    with suppress(BadInput):
        return path.is_file() and not _changed_setting(path, settings)
    return False


def _changed_setting(path: Path, settings: dict[str, Any]) -> str | None:
    """Returns the name of a setting that was different when this file was begun, if there is one."""
    try:
        before = migrations.regeneration_settings(json.loads(_sidecar(path, "settings").read_bytes()))
        is_later = before["format"] > FORMAT
    except OSError as error:
        raise BadInput(f"{path} exists, and regenerate did not write it. Choose another --out.") from error
    except (ValueError, TypeError, KeyError) as error:
        raise BadInput(
            f"{_sidecar(path, 'settings')} is damaged, so it is not known how the rows of {path} were generated. "
            "You can still train on that file. To regenerate more, choose another --out."
        ) from error
    if is_later:
        raise BadInput(f"{path} is from a later version of draftline. Upgrade to continue it.")
    return next((key for key in (*settings, *Sampling._fields) if before.get(key) != settings.get(key)), None)


@dataclass(frozen=True)
class Output:
    path: Path
    rows: RowStore
    unused: RowStore  # rows that the data no longer has. They come back if it has them again.

    @classmethod
    @contextmanager
    def open(cls, path: Path, settings: dict[str, Any]) -> Iterator["Output"]:
        make_folder(path.parent, "--out")
        has_rows = path.exists() and path.stat().st_size > 0
        if has_rows and (changed := _changed_setting(path, settings)):
            raise BadInput(f"{path} was begun with another value of {changed}. Undo that, or choose another --out.")
        with ExitStack() as stack:
            rejects = stack.enter_context(
                open_private(_sidecar(path, "rejects"), "a+", buffering=1, encoding="utf-8", errors="replace")
            )
            if not try_lock(rejects.fileno(), fcntl.LOCK_EX):
                raise BadInput(f"Another process is writing {path}.")
            if not has_rows:
                _sidecar(path, "unused").unlink(missing_ok=True)
                rejects.truncate(0)
            write_atomically(_sidecar(path, "settings"), json.dumps({"format": FORMAT} | settings), private=True)
            rows, unused = (stack.enter_context(RowStore.open(file)) for file in (path, _sidecar(path, "unused")))
            _remember_refusals(rows, rejects)
            yield cls(path, rows, unused)

    def finish(self, work: Regeneration) -> str:
        """Puts the rows in the data's order, and lists the rejects. Returns a summary."""
        keys, refusals = [outcome for outcome in work.outcomes if isinstance(outcome, str)], work.refusals
        with _sidecar(self.path, "rejects").open("r+", encoding="utf-8", errors="replace") as rejects:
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
            _rewrite(_sidecar(self.path, "unused"), kept + [(self.rows, offset) for offset in moved])
            _rewrite(self.path, [(self.rows, offset) for offset in wanted])
        summary = (
            f"{len(keys):,} rows are in {self.path}: {counts['cut_off']:,} end in an answer that was cut off, "
            f"{counts['turns_left_out']:,} end early, and {counts['original_turns']:,} keep an original tool call."
        )
        if refusals:
            summary += f" {len(refusals):,} were dropped: see {_sidecar(self.path, 'rejects')}"
        if moved:
            summary += (
                f"\n{len(moved):,} lines are not from this data, and have moved to {_sidecar(self.path, 'unused')}"
            )
        return summary


def _remember_refusals(rows: RowStore, rejects: IO[str]) -> None:
    """A row that has been refused is not sent again, unless its line is deleted from the rejects."""
    rows.refused = {line["key"]: line["reason"] for line in _whole_lines(rejects) if line.get("key")}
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


def _sidecar(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")
