"""A file's bytes become the text that was saved."""

import json
import os

import pyarrow as pa
import pytest
from pyarrow import parquet

from draftline.data.conversation import BadRow
from draftline.data.sources import locate, source_at


def prompts(path, content):
    """Returns each row's prompt, or the reason for which the row is refused."""
    path.write_bytes(content)
    rows = [record.parse() for record in locate(source_at(path)).records()]
    return [row.reason if isinstance(row, BadRow) else row.messages[0]["content"] for row in rows]


@pytest.mark.parametrize("offset", range(-2, 2))
def test_a_character_on_the_border_of_a_block_is_still_utf_8(tmp_path, offset):
    filler = "a" * (2**20 + offset - len('{"prompt": ""}\n{"prompt": "caf'))
    content = f'{{"prompt": "{filler}"}}\n{{"prompt": "café"}}\n'.encode()
    assert prompts(tmp_path / "rows", content) == [filler, "café"]


@pytest.mark.parametrize("stray", [1, 5])
@pytest.mark.parametrize(
    "layout",
    [
        lambda texts: "\n".join(json.dumps({"prompt": text}, ensure_ascii=False) for text in texts),
        lambda texts: json.dumps([{"prompt": text} for text in texts], ensure_ascii=False),
        lambda texts: json.dumps(texts, ensure_ascii=False),
        lambda texts: "\n".join(["prompt", *texts]),
    ],
)
def test_a_stray_byte_costs_only_its_row(tmp_path, layout, stray):
    content = layout(["a#b"] * stray + ["plain", "café"]).encode().replace(b"#", b"\x92")
    assert prompts(tmp_path / "rows", content) == ["the row is not valid UTF-8 text"] * stray + ["plain", "café"]


@pytest.mark.parametrize("english_rows", [0, 200])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *((name, "Café 潮") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("cp1252", "It\u2019s high"),
        ("cp1252", "It costs 5 €"),
        ("cp1252", "Où est la crème brûlée ? “CAFÉ”"),
        ("mac-roman", "Où est la crème brûlée ? Elle est déjà sur la fenêtre."),
        ("cp1250", "Kiedy będzie przypływ? Przypływ będzie jutro o świcie więc weź łódź."),
        ("cp1250", "Kdy přijde příliv? Příliv přijde zítra ráno a loďka už čeká."),
        ("cp1254", "Deniz ne zaman yükselecek? Yar\u0131n sabah güneş doğarken yükselir."),
        ("cp1251", "Когда будет прилив? Прилив будет завтра утром."),
        ("gb18030", "什么时候涨潮。六点涨潮。请注意安全。"),
        ("cp950", "什麼時候漲潮。六點漲潮。請注意安全。"),
    ],
)
def test_a_spreadsheet_s_encodings(tmp_path, encoding, text, english_rows):
    """The English rows are more than chardet's own sample holds."""
    texts = ["When does the tide turn today?" * 40] * english_rows + [text]
    table = "prompt,response\r\n" + "".join(f"{prompt},Yes\r\n" for prompt in texts)
    assert prompts(tmp_path / "rows", table.encode(encoding)) == texts


def test_a_file_s_name_need_not_be_utf_8(tmp_path):
    parquet.write_table(pa.table({"prompt": ["a"]}), sink := pa.BufferOutputStream())
    for content in (sink.getvalue().to_pybytes(), pa.compress(b"prompt\na", "zstd", asbytes=True)):
        assert prompts(tmp_path / os.fsdecode(b"caf\xe9"), content) == ["a"]
