"""Checks the first rows of some sources, before any long work begins."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from draftline.config.schema import Source
from draftline.data.conversation import BadRow
from draftline.data.files import HalfWritten
from draftline.data.sources import Located, Record, locate, source_at
from draftline.errors import BadInput
from draftline.system.printable import printable

_FIRST_ROWS = 100


def check_sources(sources: Sequence[Source]) -> None:
    """Looks for a good row at the start of each local file, so that a wrong path or form is found at once."""
    if not sources:
        raise BadInput("data.files is empty. Name files, folders or Hub data sets, such as data.files=[train.jsonl].")
    for source in sources:
        files = () if source.hub else locate(source).files
        has_rows = [_has_rows(Located(source, (path,))) for path in files]  # A log is empty just after its rotation.
        if files and not any(has_rows):
            for place, half in Located(source, files).read(files[0]):  # The file may have been cut short.
                if isinstance(half, HalfWritten):
                    raise Record(f"{files[0]}, {place}", half.content, {}).parse()  # type: ignore[misc]
            raise BadInput(printable(f"{files[0]} has no rows."))


def _has_rows(located: Located) -> bool:
    """Raises the first row's fault if none of the first rows is good."""
    refusals = []
    for record in islice(located.records(), _FIRST_ROWS):
        if not isinstance(row := record.parse(), BadRow) or not row.is_bad:
            return True
        refusals.append(row)
    if refusals:
        raise refusals[0]
    return False


def check_files(paths: Sequence[Path]) -> None:
    for path in paths:
        check_sources([source_at(path)])
