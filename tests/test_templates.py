"""Tests the mask under the real chat templates that trl ships."""

import json
import re
from importlib import metadata
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import MERGING_TEMPLATE, marked

import targets
from draftline.data.conversation import BadRow
from draftline.data.forms import read_row
from draftline.data.render import Renderer, join_turns
from draftline.data.template import WITHOUT_REASONING

WITH_TOOLS = ["qwen3_6", "qwen3_5_nothink", "qwen3", "qwen2_5", "llama3_1", "glm4moe", "nemotron_3_nano"]
WITHOUT = ["smollm2", "llama3", "gemma3", "phi4", "deepseek_r1_distill"]


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    made = {}

    def under(name, thinking=None):
        if (name, thinking) not in made:
            template = metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
            tokenizer = targets.save_tokenizer(folder := tmp_path_factory.mktemp(name), template)
            tokenizer.bos_token = "<|spare|>"
            tokenizer.save_pretrained(folder)
            made[name, thinking] = Renderer(str(folder), thinking)
        return made[name, thinking]

    return under


def pieces(renderer, row):
    """Each supervised run as text, with all the text before it in its document."""
    found = []
    for document in join_turns(renderer.turns(read_row(row, "here"))):
        before = ""
        for supervised, run in groupby(zip(document.input_ids, document.loss_mask, strict=True), lambda pair: pair[1]):
            text = renderer.tokenizer.decode([token for token, _ in run])
            found += [(before, text)] * bool(supervised)
            before += text
    return found


MARKERS = ["<|im_end|>", "<|im_start|>assistant\n", "<|eot_id|>", "<end_of_turn>", "<|assistant|>", "\n\n", "é", " a"]
filler = st.lists(st.sampled_from(MARKERS), max_size=3).map("".join)


@pytest.mark.parametrize("name", WITH_TOOLS + WITHOUT)
@given(st.lists(st.tuples(filler, filler), min_size=1, max_size=3))
def test_each_response_is_supervised_once_after_exactly_its_served_prompt(renderer, name, fillers):
    renderer, messages = renderer(name), []
    for n, (asked, answered) in enumerate(fillers):
        messages += [{"role": "user", "content": f"Q{n}{asked}?"}, {"role": "assistant", "content": f"A{n}{answered}!"}]
    found = pieces(renderer, {"messages": messages})
    assert len(found) == len(fillers)
    for n, (before, response) in enumerate(found):
        served = renderer.tokenizer.apply_chat_template(
            messages[: 2 * n + 1], add_generation_prompt=True, tokenize=False
        )
        assert before == served
        assert messages[2 * n + 1]["content"] in response
        assert re.findall(r"[QA]\d", response) == [f"A{n}"]


CALLING = {
    "tools": '[{"name": "lookup", "description": "D", "parameters": {"type": "object", "properties": {}}}]',
    "conversations": [
        {"from": "human", "value": "ASKED"},
        {"from": "function_call", "value": '{"name": "lookup", "arguments": "{\\"key\\": \\"WANTED\\"}"}'},
        {"from": "observation", "value": "FOUND"},
        {"from": "gpt", "value": "ANSWERED"},
    ],
}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_is_supervised_and_its_result_is_only_seen(renderer, name):
    (_, call), (before, answer) = pieces(renderer(name), CALLING)
    assert ("lookup" in call, "WANTED" in call, "\\" in call) == (True, True, False)
    assert ("FOUND" in before, "FOUND" in call + answer, "ANSWERED" in answer) == (True, False, True)


@pytest.mark.parametrize("name", WITHOUT)
def test_a_template_that_would_lose_tools_says_so(renderer, name):
    with pytest.raises(BadRow, match="would lose its `tools`"):
        pieces(renderer(name), CALLING)


THOUGHT = {"prompt": "Q", "response": "<think>R</think>A"}


def loses_reasoning(renderer):
    return WITHOUT_REASONING in renderer.render(read_row(THOUGHT, "here")).notes


@pytest.mark.parametrize(
    ("name", "thinking", "prompt_ends", "response_starts"),
    [
        ("qwen3_6", None, "assistant\n<think>\n", "R\n</think>\n\nA<|im_end|>"),
        ("qwen3_6", False, "<think>\n\n</think>\n\n", "A<|im_end|>"),
        ("qwen3_5_nothink", True, "assistant\n<think>\n", "R\n</think>\n\nA<|im_end|>"),
        ("qwen3", None, "assistant\n", "<think>\nR\n</think>\n\nA<|im_end|>"),
        ("deepseek_r1_distill", None, "<think>\n", "R\n</think>\n\nA<"),
        ("smollm2", None, "assistant\n", "A<|im_end|>"),
    ],
)
def test_thinking_follows_the_setting(renderer, name, thinking, prompt_ends, response_starts):
    ((before, response),) = pieces(renderer(name, thinking), THOUGHT)
    assert (before[-len(prompt_ends) :], response[: len(response_starts)]) == (prompt_ends, response_starts)
    assert loses_reasoning(renderer(name, thinking)) == ("R" not in response)


def test_a_thought_s_marker_in_an_answer_stays_in_the_answer(renderer):
    ((_, response),) = pieces(renderer("qwen3_6"), {"prompt": "Q", "response": "Close it with </think> and go."})
    assert response == "\n</think>\n\nClose it with </think> and go.<|im_end|>"


@pytest.fixture
def under(tmp_path):
    """Makes a renderer whose template's markers are tokens, as they are in a real model."""

    def make(template, thinking=None, stops=()):
        if "{" not in template:
            template = metadata.distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()
        tokenizer = targets.save_tokenizer(tmp_path, template)
        tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>|</?think>", template))))
        tokenizer.bos_token = "<|spare|>"
        tokenizer.save_pretrained(tmp_path)
        (tmp_path / "generation_config.json").write_text(
            json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(list(stops))})
        )
        return Renderer(str(tmp_path), thinking)

    return make


def documents(renderer, row):
    return [marked(renderer, document) for document in renderer.render(read_row(row, "here")).documents]


PLAIN = {"system": "S", "prompt": "Q", "response": "A"}
SYSTEM_MOVES = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
PROMPT_CLOSES_A_THOUGHT = (
    "{% for m in messages %}{{ '<|bot|></think>' if m.role == 'assistant' }}{{ m.content }}"
    "{{ '<|im_end|>' if m.role == 'assistant' }}{% endfor %}{{ '<|bot|><think></think>' if add_generation_prompt }}"
)
TEXT_AFTER_THE_STOP = "{% for m in messages %}{{ m.content }}<|stop|><|rule|>{% endfor %}"


@pytest.mark.parametrize(
    ("template", "row", "ending"),
    [
        ("gemma4_v10", PLAIN, "<|turn>model\n<|channel>thought\n<channel|>⟦A<turn|>⟧"),
        ("glm4moe", PLAIN, "<|assistant|>⟦\n<think></think>\nA<|user|>⟧"),
        ("phi3", PLAIN, "<|assistant|>\n⟦A<|end|>⟧"),
        ("phi4_mini", PLAIN | {"response": "A<|end|>B"}, "⟦A<|end|>B<|end|>⟧"),
        ("gptoss", PLAIN, "assistant⟦<|channel|>final<|message|>A<|return|>⟧"),
        ("qwen3_6", PLAIN | {"response": "R\n</think>\n\nA"}, "<think>\n⟦R\n</think>\n\nA<|im_end|>⟧"),
        ("qwen3_6", PLAIN | {"response": "<think>\nR, so"}, "<think>\n⟦R, so⟧"),
        ("qwen3", PLAIN | {"response": "<think>\nR, so"}, "assistant\n⟦<think>\nR, so⟧"),
        ("qwen2_5", PLAIN | {"finish_reason": "length"}, "assistant\n⟦A⟧"),
        pytest.param(SYSTEM_MOVES, PLAIN, "[SQ]⟦A<|im_end|>⟧", id="system-moves"),
        pytest.param(PROMPT_CLOSES_A_THOUGHT, PLAIN, "<|bot|><think></think>⟦A<|im_end|>⟧", id="closed-thought"),
    ],
)
def test_the_response_follows_the_served_prompt_and_ends_at_the_stop_token(under, template, row, ending):
    (document,) = documents(under(template), row)
    assert document[-len(ending) :] == ending


def logged(ending="stop", stop_reason=None, **request):
    choice = {"message": {"content": "A"}, "finish_reason": ending, "stop_reason": stop_reason}
    return {"request": {"messages": [{"role": "user", "content": "Q"}]} | request, "response": {"choices": [choice]}}


BEGUN = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So:"}]
CUT_CALL = {"role": "assistant", "tool_calls": [{"name": "f"}], "finish_reason": "length"}


@pytest.mark.parametrize(
    ("thinking", "row", "ending"),
    [
        (True, logged(chat_template_kwargs={"enable_thinking": False}), "</think>\n\n⟦A<|im_end|>⟧"),
        (True, logged(extra_body={"chat_template_kwargs": '{"enable_thinking": false}'}), "</think>\n\n⟦A<|im_end|>⟧"),
        (True, logged(think=False), "</think>\n\n⟦A<|im_end|>⟧"),
        (False, logged(reasoning_effort="high") | {"response": "R</think>A"}, "<think>\n⟦R\n</think>\n\nA<|im_end|>⟧"),
        (False, logged(chat_template_kwargs={"tokenize": True, "chat_template": "x"}), "</think>\n\n⟦A<|im_end|>⟧"),
        (False, logged(stop_reason=targets.END), "⟦A<|im_end|>⟧"),
        (False, logged(stop_reason=77), "⟦A⟧"),
        (False, logged() | {"response": CUT_CALL}, "</tool_call>⟧"),
        (None, logged(messages=BEGUN, continue_final_message=True), "</think>\n\nSo:⟦A<|im_end|>⟧"),
    ],
)
def test_a_logged_request_decides_its_own_prompt_and_ending(under, thinking, row, ending):
    (document,) = documents(under("qwen3_6", thinking), row)
    assert document[-len(ending) :] == ending


@pytest.mark.parametrize(("ending", "stop"), [("stop", "<|im_end|>"), ("length", "")])
def test_a_request_for_a_completion_gets_no_template(under, ending, stop):
    choice = {"index": 0, "text": "  a</think> b", "finish_reason": ending}
    row = {"request": {"prompt": "def f():\n"}, "response": {"choices": [choice]}}
    assert documents(under("qwen3_6"), row) == [f"def f():\n⟦  a</think> b{stop}⟧"]


def test_the_generation_config_names_stop_tokens(under):
    renderer = under(TEXT_AFTER_THE_STOP, stops=["<|stop|>"])
    assert renderer.stop_tokens == {targets.END, renderer.tokenizer.convert_tokens_to_ids("<|stop|>")}
    assert documents(renderer, PLAIN) == ["S<|stop|><|rule|>Q<|stop|><|rule|>⟦A<|stop|>⟧"]


def trace(calls, **more):
    turns = [{"role": "user", "content": "Q"}]
    for n in range(calls):
        turns += [{"role": "assistant", "tool_calls": [{"name": "lookup", "arguments": {"n": n}}]} | more]
        turns += [{"role": "tool", "content": f"found {n}"}]
    return {"tools": CALLING["tools"], "messages": [*turns, {"role": "assistant", "content": "A"} | more]}


def test_a_call_ends_at_the_token_that_opens_its_result(under):
    assert "</tool_call><|observation|>⟧" in documents(under("glm4moe"), trace(1))[0]


def test_an_answer_keeps_its_header_when_the_finished_history_differs(under):
    answer = "⟦<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>⟧"
    assert documents(under("gptoss"), trace(1, reasoning="R"))[-1].endswith(answer)


@pytest.mark.parametrize("given", [{}, {"id": "toolu_0123456789"}])
def test_calls_get_ids_that_the_template_takes(under, given):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls or [] %}"
        "{{ raise_exception('nine') if c.id | length != 9 }}{{ c.function.name }}#{{ c.id }}{% endfor %}"
        "{{ m.tool_call_id }}{{ m.content }};{% endfor %}"
    )
    row = trace(1)
    row["messages"][1]["tool_calls"][0] |= given
    assert documents(under(template), row)[0].endswith("Q;⟦lookup#call00100;⟧call00100found 0;⟦A;⟧")


def test_reasoning_is_counted_where_the_template_reads_it_but_does_not_show_it(under):
    assert loses_reasoning(under("gemma4_v10"))
    assert not loses_reasoning(under("gemma4_v10", thinking=True))


def test_tags_with_no_tools_are_calls_only_for_a_template_that_has_them(renderer):
    row = {"prompt": "Q", "response": '<tool_call>{"name": "f", "arguments": {}}</tool_call>'}
    assert pieces(renderer("smollm2"), row)[0][1] == row["response"] + "<|im_end|>"
    assert "<function=f>" in pieces(renderer("qwen3_6"), row)[0][1]


def test_text_parts_are_joined_as_vllm_joins_them(renderer):
    row = {"prompt": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}], "response": "A"}
    assert "one\ntwo" in pieces(renderer("smollm2"), row)[0][0]
    assert "onetwo" in pieces(renderer("qwen3_6"), row)[0][0]  # this template takes the parts themselves


def test_a_greeting_that_the_template_refuses_is_left_out(renderer):
    turns = [("system", "S"), ("assistant", "Hello"), ("user", "Q"), ("assistant", "A")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    assert [len(pieces(renderer(name), row)) for name in ("smollm2", "qwen3_6")] == [2, 1]


def test_tokens_that_merge_at_a_turn_s_border_do_not_split_a_trace(under):
    renderer = under(MERGING_TEMPLATE)
    conversation = read_row(trace(20), "here")
    turns, prompts = renderer.turns(conversation), renderer.prompts(conversation)
    assert turns[1].prompt != prompts[1]
    assert [renderer.tokenizer.decode(turn.prompt) for turn in turns] == renderer.tokenizer.batch_decode(prompts)
    assert len(renderer.render(conversation).documents) == 1


def test_the_work_on_a_long_trace_follows_its_tokens(under, monkeypatch):
    renderer, rendered = under(targets.THINKING_TEMPLATE), []
    real = renderer.tokenizer.apply_chat_template
    monkeypatch.setattr(
        renderer.tokenizer,
        "apply_chat_template",
        lambda turns, **more: rendered.append(len(turns)) or real(turns, **more),
    )
    work = []
    for calls in (30, 120):
        rendered.clear()
        renderer.render(read_row(trace(calls), "here"))
        work.append(sum(rendered))
    assert work[1] < 5 * work[0]  # rendering the whole history for each turn would make it 15 times as much


def test_a_template_that_numbers_its_turns_still_gives_the_served_prompts(under):
    renderer = under(
        targets.THINKING_TEMPLATE.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'tool' }}")
    )
    conversation = read_row(trace(20, reasoning="R"), "here")
    assert [turn.prompt for turn in renderer.turns(conversation)] == renderer.prompts(conversation)


@pytest.mark.parametrize(
    "text", ["[THINK]R[/THINK]A", "<seed:think>R</seed:think>A", "<|channel>thought\nR\n<channel|>A"]
)
def test_another_family_s_thought_is_reasoning(renderer, text):
    ((_, response),) = pieces(renderer("qwen3_6"), {"prompt": "Q", "response": text})
    assert response == "R\n</think>\n\nA<|im_end|>"
