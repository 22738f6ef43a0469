"""Recognises the rows that need no regeneration, because this target has written them under these settings."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

from draftline import migrations
from draftline.data.conversation import BadRow, Conversation, Row
from draftline.data.generated import recorded_documents, response_spans
from draftline.data.render import Renderer
from draftline.data.traffic import is_from, is_recorded
from draftline.jobs.job import Job
from draftline.jobs.writer import NOT_OF_THE_WRITER, generation_settings, writer_of
from draftline.regeneration.settings_file import differences, read_settings
from draftline.target.files import read_json

_NO_PROMPT = "are tokens with no prompt before them, so they can't be regenerated and are used as they are"
_UNSIGNED = "don't say which weights regenerated them, and are taken to be this target's"


class OwnRows:
    def __init__(self, job: Job) -> None:
        self._job, self._settings = job, generation_settings(job)
        self._writer = writer_of(self._settings)
        self._file_fits, self._folder_fits = cache(self._read_file_s_settings), cache(self._read_folder_s_writer)
        self._is_from_target = cache(partial(is_from, job.target))

    def mark(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yields every row. Those that are to stay as they are have `is_kept`."""
        return (row if isinstance(row, BadRow) else self._marked(row) for row in rows)

    def _marked(self, row: Conversation) -> Conversation:
        file, record, notes = Path(row.origin.rpartition(", ")[0]), row.record, row.notes
        if record and is_recorded(row):  # A replay may have rows from before the target was fine-tuned.
            return replace(row, is_kept=self._is_from_target(tuple(record["target"])))
        if record is None:
            is_own = bool(row.tokenised) and self._folder_fits(file.parent)
        elif "writer" in record:
            is_own = record["writer"] == self._writer and not self._was_cut_too_early(row)
        else:
            is_own = self._file_fits(file) and self._has_this_rendering(row) and not self._was_cut_too_early(row)
            notes += (_UNSIGNED,)
        if is_own:
            return replace(row, is_kept=True, record=(record or {}) | {"writer": self._writer}, notes=notes)
        if row.tokenised and not any(start for start, _ in response_spans(row.tokenised)):
            return replace(row, is_kept=True, notes=(*row.notes, _NO_PROMPT))
        return row

    def _was_cut_too_early(self, row: Conversation) -> bool:
        """Returns whether today's limits would let the last answer go on."""
        data, record = self._job.data, row.record or {}
        if not row.is_cut_off:
            return False
        if not record.get("documents"):
            return bool(record.get("max_new_tokens", data.max_new_tokens) < data.max_new_tokens)
        start, end = response_spans(recorded_documents(record, row.origin)[-1])[-1]
        return end - start < data.max_new_tokens and end < data.max_tokens

    def _has_this_rendering(self, row: Conversation) -> bool:
        return not (digest := (row.record or {}).get("renderer")) or digest == self._renderer_digest

    @cached_property
    def _renderer_digest(self) -> str:
        return Renderer.of(self._job.target, self._job.serving).digest

    def _read_file_s_settings(self, file: Path) -> bool:
        stored = read_settings(file, self._settings, self._job.target.name) or migrations.lost_settings(self._settings)
        return differences(stored, self._settings) <= {*NOT_OF_THE_WRITER}

    def _read_folder_s_writer(self, folder: Path) -> bool:
        """The documents in a folder of offline states have one writer, which that folder records."""
        return folder.is_absolute() and read_json(str(folder), "draftline.json").get("writer") == self._writer
