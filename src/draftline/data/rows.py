"""Reads the rows of several sources: all that a job has chosen, or only the first ones, as a check."""

from collections.abc import Iterator, Sequence
from itertools import compress, islice
from pathlib import Path

from draftline.config.schema import Source
from draftline.data.conversation import BadRow
from draftline.data.mixing import choose_rows
from draftline.data.sources import Located, Record, locate, source_at
from draftline.errors import BadInput
from draftline.system.printable import printable

_FIRST_ROWS = 100


class Selection:
    """The rows that the mix and a limit take from the sources. They are chosen by number, before any is parsed."""

    def __init__(self, sources: Sequence[Located], limit: int | None, seed: int) -> None:
        self.sources, self.rows = sources, [located.count() for located in sources]
        if 0 in self.rows:
            raise BadInput(printable(f"{sources[self.rows.index(0)].source.name} has no rows."))
        self._chosen = choose_rows([located.source for located in sources], self.rows, limit, seed)
        self.taken = [int(flags.sum()) for flags in self._chosen]

    def records(self) -> Iterator[Record]:
        for located, flags in zip(self.sources, self._chosen, strict=True):
            yield from compress(located.records(), flags)

    def source_indexes(self) -> Iterator[int]:
        """Yields the index of each record's source."""
        return (index for index, count in enumerate(self.taken) for _ in range(count))


def check_sources(sources: Sequence[Source]) -> None:
    """Looks for a good row at the start of each local file, so that a wrong path or form is found at once."""
    if not sources:
        raise BadInput("data.files is empty. Name files, folders or Hub data sets, such as data.files=[train.jsonl].")
    for source in sources:
        for path in () if source.hub else locate(source).files:
            refusals = []
            for record in islice(Located(source, (path,)).records(), _FIRST_ROWS):
                if not isinstance(row := record.parse(), BadRow):
                    break
                refusals.append(row)
            else:
                raise refusals[0] if refusals else BadInput(printable(f"{path} has no rows."))


def check_files(paths: Sequence[Path]) -> None:
    check_sources(list(map(source_at, paths)))
