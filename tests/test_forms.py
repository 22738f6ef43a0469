"""The same conversation, in each form and each kind of file."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from reading import conversations

from draftline.data.conversation import MAX_ROW_CHARACTERS, BadRow
from draftline.data.forms import read_row
from draftline.data.rows import check_files
from draftline.errors import BadInput

Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


def read(row, **columns):
    conversation = read_row(row, "here", columns)
    return list(conversation.messages), conversation.tools


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, A], "prompt": "not this", "tools": "[]", "images": None},
        {"Conversation": [{"Role": "USER", "Content": "Q", "tool_calls": None}, A | {"reasoning_content": None}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": ""},
        {"conversations": json.dumps([Q, A])},
        {"messages": [json.dumps(Q), json.dumps(A)]},
        {"messages": [Q | {"content": [{"type": "text", "text": "Q", "image": None}]}, A | {"content": ["A"]}]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"input": [Q], "output": "A", "reasoning": "off"},
        {"prompt": "Q", "completion": "A", "response": None},
        {" Question": "Q", "ANSWER ": "A"},
        {"prompt": [Q], "completion": [A]},
        {"prompt": json.dumps([Q]), "response": A},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q]},
        {"chosen": [Q, A], "rejected": [Q]},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}},
        {"id": 3, "row": {"prompt": "Q", "response": "A"}},
        [Q, A],
        json.dumps(json.dumps({"messages": [Q, A]})),
    ],
)
def test_a_plain_exchange(row):
    assert read(row) == ([Q, A], None)


def test_alpaca_s_input_history_and_system_and_a_prompt_alone():
    row = {"instruction": "Do", "input": "this", "output": 42, "history": [["Q", "A"]], "system": "S"}
    assert [m["content"] for m in read(row)[0]] == ["S", "Q", "A", "Do\n\nthis", "42"]
    assert read({"prompt": "Q"})[0] == [Q]


def test_a_mapping_wins_over_the_usual_names():
    row = {"Ask": "Q", "say": "A", "prompt": "no", "answer": "no", "messages": "no"}
    assert read(row, prompt="ask", response="say")[0] == [Q, A]
    assert read({"prompt": "Q", "response": "no", "say": "A"}, response="say")[0] == [Q, A]
    with pytest.raises(BadRow, match="no column 'typo'"):
        read(row, prompt="typo")


@pytest.mark.parametrize(
    "answer",
    [
        A | {"reasoning_content": "R"},
        A | {"reasoning": "R"},
        A | {"Thinking": "R\n"},
        A | {"content": "<think>\nR\n</think>\n\nA"},
        A | {"content": [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]},
        A | {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]},
    ],
)
def test_reasoning(answer):
    assert read({"messages": [Q, answer]})[0] == [Q, A | {"reasoning_content": "R"}]


TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "string", "default": None}}}}
CALL = {"name": "f", "arguments": {"x": "é"}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}] * 2}
RESULT = {"role": "tool", "content": '{"y": 1}'}


@pytest.mark.parametrize(
    ("tools", "turns"),
    [
        ([{"type": "function", "function": TOOL}], [CALLING, RESULT]),
        (
            json.dumps([TOOL]),
            [*[{"from": "function_call", "value": json.dumps(CALL)}] * 2, RESULT | {"role": "function"}],
        ),
        (
            TOOL,
            [{"from": "Function-Call", "value": json.dumps([CALL] * 2)}, {"from": "observation", "value": {"y": 1}}],
        ),
        (
            [TOOL | {"description": None, "parameters": json.dumps(TOOL["parameters"])}],
            [CALLING | {"content": None, "tool_calls": [{"function": CALL | {"arguments": '{"x": "é"}'}}] * 2}, RESULT],
        ),
        ([TOOL], [A | {"content": [{"type": "tool_call", "value": json.dumps(CALL)}] * 2}, RESULT]),
        (
            [TOOL],
            [
                A | {"content": [{"type": "tool_use", "name": "f", "input": {"x": "é"}}] * 2},
                Q | {"content": [{"type": "tool_result", "content": '{"y": 1}'}]},
            ],
        ),
    ],
)
def test_tools(tools, turns):
    system = [{"role": "developer", "content": "S"}, {"role": "system", "content": "T"}]
    assert read({"messages": [*system, Q, *turns, A], "tools": tools}) == (
        [{"role": "system", "content": "S\n\nT"}, Q, CALLING, RESULT, A],
        [{"type": "function", "function": TOOL}],
    )


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1], "seq_len": 3, "messages": [Q]},
        {"input_ids": "[5, 6, 7]", "loss_mask": [False, True, True]},
        {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 1, 0]},
    ],
)
def test_tokens(row):
    document = read_row(row, "here").tokenised
    assert (document.input_ids.tolist(), document.loss_mask.tolist()) == ([5, 6, 7], [False, True, True])


ROWS = [{"prompt": f"Café {n}, “quoted”;", "response": f'a "b"\n\tc, d; {n}'} for n in range(3)]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def table(separator, above=""):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [["Prompt", "RESPONSE"], [], *(row.values() for row in ROWS), ["", ""]]
    )
    return above + text.getvalue()


def binary(write):
    write(pa.Table.from_pylist(ROWS), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def stream(rows, sink):
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)


FILES = {
    "lines": b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n\r\n").encode(),
    "bare-cr": LINES.replace("\n", "\r").encode(),
    "utf-16": LINES.encode("utf-16"),
    "utf-16-unmarked": LINES.encode("utf-16-le"),
    "windows": LINES.encode("cp1252"),
    "array": json.dumps(ROWS).encode(),
    "array-pretty": json.dumps(ROWS, indent=2).encode("utf-16"),
    "array-by-line": ("[\n" + LINES.replace("\n", ",\n") + "\n]").encode(),
    "wrapped": json.dumps({"version": [1], "data": ROWS}).encode(),
    "wrapped-pretty": json.dumps({"meta": {"a": {"b": 1}}, "data": ROWS}, indent=1).encode(),
    "wrapped-as-conversations": json.dumps({"conversations": ROWS}).encode(),
    "objects-pretty": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "gzip": gzip.compress(LINES.encode()),
    "zstd": pa.compress(table(",").encode(), "zstd", asbytes=True),
    "csv": table(",").encode("utf-8-sig"),
    "semicolons": table(";", "sep=;\r\nMy data\r\n").encode("cp1252"),
    "tsv": table("\t").encode("utf-16"),
    "parquet": binary(parquet.write_table),
    "arrow": binary(feather.write_feather),
    "arrow-stream": binary(stream),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_the_same_rows_whatever_its_name(tmp_path, kind):
    (tmp_path / "data.json").write_bytes(FILES[kind])
    texts = [[m["content"] for m in c.messages] for c in conversations(tmp_path / "data.json")]
    assert texts == [list(row.values()) for row in ROWS]


def test_parquet_s_nulls_reach_neither_tools_nor_calls(tmp_path):
    rows = [
        {
            "messages": [Q, CALLING | {"tool_calls": [{"type": "function", "function": CALL | {"arguments": {x: 1}}}]}],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": {x: {"type": "integer"}}}}],
        }
        for x in "ab"
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows")
    assert [(list(c.messages), c.tools) for c in conversations(tmp_path / "rows")] == list(map(read, rows))


def test_a_row_s_origin_is_its_line(tmp_path):
    for kind, lines in (("lines", [1, 3, 5]), ("semicolons", [5, 7, 9])):
        (tmp_path / kind).write_bytes(FILES[kind])
        assert [c.origin for c in conversations(tmp_path / kind)] == [f"{tmp_path / kind}, line {n}" for n in lines]


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "has no rows"),
        ("[]", "has no rows"),
        ("prompt,response\n", "has no rows"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00", "git lfs pull"),
        ("<!DOCTYPE html><html>", "a web page"),
        (b"PK\x03\x04", "spreadsheet"),
        pytest.param(FILES["gzip"][:-20], "cut short", id="gzip"),
        pytest.param(FILES["parquet"][:-20], "cut short", id="parquet"),
        ('[{"prompt": ', "is not JSON, or is cut short"),
        ('{"prompt": ', "line 1: the row is not JSON"),
        ("[1]", "one JSON object"),
        ('{\n"a\\u001b": [{}],\n"b": [{}]}', "several lists of rows: a\\x1b, b"),
        pytest.param(json.dumps({"prompt": dict.fromkeys(range(5), "a" * 2**20)}), 'orient="records"', id="columns"),
        (r'{"prompt": "\ud800"}', "not valid UTF-8"),
        ('{"text": "a", "id": 1}', "unknown columns ['id', 'text']"),
        ("text;id\na;1", "unknown columns ['id', 'text']"),
        ('prompt,response\n"a"b,c', "line 2: not a row of a table"),
        ("prompt,response\na,b,c", "3 against 2"),
        ("prompt,Prompt\na,b", "two columns named"),
        (json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows: train, test"),
        ('{"prompt": {"a": 1}}', "must be text"),
        ('{"messages": [{"role": "user", "body": "a"}]}', "no `content`, only ['body', 'role']"),
        (f"```json\n{json.dumps(ROWS, indent=1)}\n```", "starts with a line that is not JSON"),
        ('{"prompt": ["a", "b"], "response": ["c", "d"]}', "must be text"),
        ('{"input_ids": [], "labels": []}', "must be a list of numbers"),
        ('{"messages": []}', "must be a list of turns"),
        ('{"messages": [{"from": "narrator"}]}', "got 'narrator'"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "speaks first"),
        ('{"prompt": "a", "tools": "[{}]"}', "`tools` must be a list"),
        ('{"prompt": [{"type": "image_url", "image_url": {"url": "a"}}]}', "images, audio or video"),
        ('{"prompt": "a", "audios": ["a.wav"]}', "images, audio or video"),
        ('{"input_ids": [1, 2]}', "needs a `loss_mask` or `labels`"),
        ('{"input_ids": [1, 2], "labels": [1]}', "differ in length"),
        ('{"input_ids": [1.5], "labels": [1]}', "whole numbers"),
        ('{"input_ids": [99999999999999999999999], "labels": [1]}', "whole numbers"),
        pytest.param(json.dumps({"prompt": "a" * MAX_ROW_CHARACTERS}), "over the limit of 4,194,304", id="long"),
        pytest.param(json.dumps({"messages": [Q, A] * 1001}), "over the limit of 2,000 turns", id="turns"),
        pytest.param(f'{{"prompt": "a", "tools": [{nested(40)}]}}', "nested deeper", id="deep"),
        pytest.param(f'{{"prompt": {nested(100_000)}}}', "nested deeper", id="deeper"),
        (json.dumps({"messages": [Q, A | {"reasoning": json.loads(nested(33))}]}), "nested deeper"),
        pytest.param("[" * 100_000 + "]" * 100_000, "nested deeper", id="deep-list"),
        pytest.param(json.dumps([{"prompt": "a" * (MAX_ROW_CHARACTERS + 1)}]), "over the limit", id="long-in-a-list"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, content, message):
    (tmp_path / "rows").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(BadInput, match=re.escape(message)):
        check_files([tmp_path / "rows"])
