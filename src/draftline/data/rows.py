"""Checks the first rows of each file, before a command does anything slow."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from draftline.config.schema import Source
from draftline.data.conversation import BadRow
from draftline.data.forms import read_row
from draftline.data.printable import printable
from draftline.data.sources import Located, locate, source_at
from draftline.errors import BadInput

_FIRST_ROWS = 100


def check_sources(sources: Sequence[Source]) -> None:
    """Looks for a good row at the start of each local file, so that a wrong path or form is found at once."""
    if not sources:
        raise BadInput("data.files is empty. Name files, folders or Hub data sets, such as data.files=[train.jsonl].")
    for source in sources:
        for path in () if source.hub else locate(source).files:
            refusals = []
            for origin, row in islice(Located(source, (path,)).records(), _FIRST_ROWS):
                try:
                    read_row(row, origin, source.columns)
                    break
                except BadRow as refusal:
                    refusals.append(refusal)
            else:
                raise refusals[0] if refusals else BadInput(printable(f"{path} has no rows."))


def check_files(paths: Sequence[Path]) -> None:
    check_sources(list(map(source_at, paths)))
