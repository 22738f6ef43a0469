"""Tables in the terminal."""

import sys

from draftline.system.tables import table


def test_columns_line_up_and_a_cell_stays_text():
    rows = [["", "GPUs"], ["[bold]a[/x] :smile:", "8"], [], ["  日本語", "16"]]
    assert table(rows, right=[1]).splitlines() == [
        "                     GPUs",
        "[bold]a[/x] :smile:     8",
        "",
        "  日本語               16",
    ]
    assert table([]) == ""


def test_a_long_cell_is_whole_in_a_pipe_and_in_markdown_and_is_wrapped_in_a_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("FORCE_COLOR", "1")
    rows = [["name", "files"], ["a", long := "x" * 5000]]
    assert table(rows) == f"name  files\na     {long}"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert (max(map(len, table(rows).splitlines())), table(rows).count("x")) == (40, 5000)
    assert table([["y" * 30] * 50]).count("y") == 1500
    assert table(rows, markdown=True).splitlines() == [
        f"| name | {'files':5000} |",
        f"|------|{'-' * 5002}|",
        f"| a    | {long} |",
    ]
