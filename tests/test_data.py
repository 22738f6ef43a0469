import re

import pytest
import reading
from hypothesis import given
from hypothesis import strategies as st
from reading import regenerating

import targets
from commands import small_job, some_settings, write_rows
from draftline.data.conversation import Conversation
from draftline.data.prepare import prepare_corpus
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer, join_turns
from draftline.data.split import split_corpus
from draftline.errors import BadInput
from draftline.system.node import data_path


@pytest.fixture(scope="module")
def plain(dense):
    return Renderer(str(dense))


@pytest.fixture(scope="module")
def thinking(hybrid):
    return Renderer(str(hybrid))


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def marked(renderer, messages, tools=None):
    """Each document as text, with its supervised parts in ⟦ ⟧."""
    documents = join_turns(renderer.turns(Conversation(tuple(messages), tools, "here")))
    return [reading.marked(renderer, document) for document in documents]


def prepared(tmp_path, target, rows, generate=None, **data):
    data = {"files": [str(write_rows(tmp_path / "rows.jsonl", rows))], "max_samples": None} | data
    return prepare_corpus(small_job(tmp_path, target, data=data), generate, lambda _: None)


texts = st.lists(st.sampled_from(["a", " the", "\n", "é", "<|im_end|>", "<|im_start|>assistant\n"])).map("".join)


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
def test_the_mask_is_the_responses_and_their_end_tokens_whatever_they_hold(plain, exchanges):
    expected = "\n".join(
        f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n⟦{answered}<|im_end|>⟧"
        for asked, answered in exchanges
    )
    assert marked(plain, chat(*(text for exchange in exchanges for text in exchange))) == [expected]


def test_a_template_that_rewrites_history_gives_each_turn_as_it_was_served(thinking):
    messages = chat("Q1", "A1", "Q2", "A2")
    messages[1]["reasoning_content"] = "R1"
    opening = "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n"
    assert marked(thinking, messages) == [
        opening + "<think>\n⟦R1\n</think>\n\nA1<|im_end|>⟧",
        opening
        + "A1<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n<think>\n⟦\n</think>\n\nA2<|im_end|>⟧",
    ]


def test_tool_calls_are_supervised_and_their_results_are_not(thinking, plain):
    conversation = reading.conversations(data_path("sample:tools"))[0]
    supervised = "".join(
        re.findall("⟦.*?⟧", "".join(marked(thinking, conversation.messages, conversation.tools)), re.S)
    )
    assert "<call>" in supervised
    assert next(m["content"] for m in conversation.messages if m["role"] == "tool") not in supervised
    with pytest.raises(BadInput, match="would lose its `tools`"):
        plain.turns(conversation)


def test_max_samples_is_a_seeded_sample_of_all_the_files(thinking):
    files = [f"sample:{name}" for name in ("instructions", "code", "tools")]
    first, again, other = (read_prompts(files, thinking, 10**6, 100, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert len({tuple(prompt) for _, prompt in first}) == 100
    assert {source for source, _ in first} == set(files)


def test_what_is_cut_or_left_out_is_reported(tmp_path, dense):
    rows = [
        {"prompt": "a", "response": "b c"},
        {"prompt": "a", "response": "b " * 99},
        {"prompt": "a " * 99, "response": "b"},
    ]
    corpus, report = prepared(tmp_path, dense, rows, max_tokens=32)
    assert (report.conversations, report.documents, report.truncated) == (3, 2, 1)
    assert [dropped.first for dropped in report.sources[0].dropped.values()] == [["line 3"]]
    assert report.left_out == []  # A dropped row is counted only once.
    assert corpus.lengths[1] == 32
    assert corpus[0].input_ids[-1] == targets.END
    with pytest.raises(BadInput, match=r"No row is usable\. Raise data\.max_tokens"):
        prepared(tmp_path, dense, rows[2:], max_tokens=32)
    with pytest.raises(BadInput, match="line 1: there is no response"):
        prepared(tmp_path, dense, [{"prompt": "a"}])


def test_regenerated_responses_are_the_target_s_tokens_and_only_new_prompts_are_asked(tmp_path, dense):
    asked = []

    def generate(prompt, limit):
        asked.append(limit)
        return [len(prompt), 7, targets.END]

    def regenerated(rows, **data):
        return prepared(tmp_path, dense, rows, regenerating(tmp_path, dense, generate), regenerate=True, **data)

    rows = [{"prompt": "a b c d e f g"}, {"prompt": "a", "response": "not used"}, {"prompt": "a"}]
    corpus, report = regenerated(rows)
    assert (asked, report.sources[0].duplicated) == ([9, 9], 1)
    assert corpus.lengths[0] > corpus.lengths[1]
    for document in (corpus[0], corpus[1]):
        assert document.input_ids[document.loss_mask].tolist() == [len(document.input_ids) - 3, 7, targets.END]
    growing = [{"messages": chat(*["Q1", "A1", "Q2", "A2", "Q3", "A3"][:turns])} for turns in (4, 6, 2)]
    tokenised = {"input_ids": [5, 6, 7, 8, 9], "loss_mask": [0, 1, 0, 1, 1]}
    corpus, report = regenerated([*growing, tokenised, {"prompt": "too long " * 300}, *rows])
    assert len(asked) == 2 + 3 + 2
    assert [5, 1, 7, targets.END, 7, 5, 7, targets.END] in [
        corpus[index].input_ids.tolist() for index in range(len(corpus))
    ]
    assert [dropped.first for dropped in report.sources[0].dropped.values()] == [["line 5"]]


def test_validation_takes_whole_conversations(tmp_path, hybrid):
    """Each conversation is two documents here, and stands in the file twice."""
    rows = [{"messages": chat(f"Q{i}", "A1", "more", "A2")} for i in range(20)] * 2
    corpus, _ = prepared(tmp_path, hybrid, rows, deduplicate=False)
    split = split_corpus(corpus, some_settings(data={"split": "seeded", "validation_share": 0.25}).data, seed=0)
    training, validation = ({index // 2 % 20 for index in side} for side in (split.training, split.validation))
    assert (len(corpus), len(validation), len(training)) == (80, 5, 15)
    assert not training & validation
    assert (
        len(
            split_corpus(
                corpus, some_settings(data={"split": "seeded", "validation_tokens": 1}).data, seed=0
            ).validation
        )
        == 4
    )
