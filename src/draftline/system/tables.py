"""Lays out tables as plain text."""

import io
import shutil
import sys
from collections.abc import Container, Sequence

_NARROWEST_COLUMN = 16  # Given less room than it needs for the gaps, rich would leave columns out.


def table(rows: Sequence[Sequence[str]], *, right: Container[int] = (), markdown: bool = False) -> str:
    """Lines up the rows, the first of which may be a heading. The columns whose indices are in `right` align right.

    A long cell is wrapped only if the output goes to a terminal, and never in Markdown. No cell is read as markup.
    """
    # `draftline status` imports this module, and must start quickly.
    from rich.box import MARKDOWN
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    count, width = max(map(len, rows), default=0), sys.maxsize
    if sys.stdout.isatty() and not markdown:
        width = max(shutil.get_terminal_size().columns, _NARROWEST_COLUMN * count)
    columns = [Column(justify="right" if index in right else "left", overflow="fold") for index in range(count)]
    layout = Table(*columns, box=MARKDOWN if markdown else None, show_header=False, pad_edge=markdown)
    for index, row in enumerate(rows):
        layout.add_row(*map(Text, row), end_section=index == 0)  # In Markdown, a rule follows the heading.
    Console(file=(text := io.StringIO()), width=width, color_system=None, force_jupyter=False).print(layout)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")
