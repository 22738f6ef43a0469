"""Traffic logs, prompts alone, and the other rows in which text could be lost."""

import json
import re

import pytest
from reading import conversations

from draftline.data.conversation import BadRow
from draftline.data.forms import read_row
from draftline.errors import BadInput

S, Q, A = ({"role": role, "content": role[0].upper()} for role in ("system", "user", "assistant"))
CHAT = {"id": "c", "object": "chat.completion", "choices": [{"index": 0, "message": A, "finish_reason": "stop"}]}
ANTHROPIC = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "A"}], "usage": {}}
ITEM = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}
RESPONSES = {"object": "response", "status": "completed", "instructions": "S", "output": [ITEM]}
OTEL = {"role": "assistant", "parts": [{"type": "text", "content": "A"}], "finish_reason": "stop"}
GEMINI = {"candidates": [{"content": {"role": "model", "parts": [{"text": "A"}]}, "finishReason": "STOP"}]}
REQUEST = {"model": "m", "messages": [S, Q]}


def read(row, **columns):
    return list(read_row(row, "here", columns).messages)


@pytest.mark.parametrize(
    "row",
    [
        REQUEST | {"response": "A"},
        REQUEST | {"completion": A},
        REQUEST | {"response": CHAT},
        REQUEST | {"response": json.dumps(CHAT)},
        REQUEST | CHAT,
        {"request": REQUEST, "response": CHAT, "query": "api-version=1"},
        {"request_body": json.dumps(REQUEST), "response_body": json.dumps(CHAT)},
        {"request": repr(REQUEST), "response": repr(CHAT)},
        {"request.messages": repr([S, Q]), "response.choices": repr(CHAT["choices"])},
        {"custom_id": "1", "body": REQUEST, "response": {"status_code": 200, "body": CHAT}, "error": None},
        {"span": {"request": {"body": REQUEST}, "response": "A"}},
        {"input": [S, Q], "output": CHAT},
        {"input": REQUEST, "preferred_output": [A], "non_preferred_output": [A | {"content": "B"}]},
        {"request": REQUEST, "response": {"message": A, "done": True}},
        {"messages": [S, Q, A], "response": CHAT},
        {"messages": [S, Q, A], "response": ANTHROPIC | {"content": []}},
        {"system": "S", "prompt": "U", "response": "A", "status": "incomplete"},
        {"instructions": "S", "input": "U", "output": [ITEM]},
        {"request": {"instructions": "S", "input": "U", "reasoning": {"effort": "low"}}, "response": RESPONSES},
        {"request": {"input": [S, Q | {"content": [{"type": "input_text", "text": "U"}]}]}, "response": RESPONSES},
        {"params": {"system": "S", "messages": [Q]}, "result": {"type": "succeeded", "message": ANTHROPIC}},
        {"modelInput": {"system": [{"type": "text", "text": "S"}], "messages": [Q]}, "modelOutput": ANTHROPIC},
        {"prompt": repr([S, Q]), "completion": repr([A])},
        {"messages": repr([S, Q, A]).replace("}, {", "}\n {")},
        {"system": "S", "conversations": [{"from": "human", "value": "U"}], "response": "A"},
        REQUEST | {"response": [CHAT]},
        REQUEST | {"response": json.dumps(json.dumps(CHAT))},
        REQUEST | {"response": json.dumps(ANTHROPIC["content"])},
        REQUEST | {"response": {"object": "chat.completion.chunk", "choices": [{"delta": A, "message": A}]}},
        {"request": {"system": "S", "prompt": "U"}, "response": {"response": "A", "done": True}},
        {"attributes.input.value": json.dumps(REQUEST), "attributes.output.value": json.dumps(CHAT)},
        {"attributes": {"input": {"value": json.dumps(REQUEST)}, "output": {"value": json.dumps(CHAT)}}},
        {"type": "GENERATION", "input": json.dumps([S, Q], sort_keys=True), "output": json.dumps([OTEL])},
        {"input": json.dumps([S, {"type": "human", "content": "U"}]), "output": '{"content": "A", "type": "ai"}'},
        {"gen_ai.system_instructions": '[{"type": "text", "content": "S"}]', "gen_ai.input.messages": [Q], "output": A},
        {"chat": {"params": {"system": "S"}, "messages": [Q, A], "history": {"messages": {"1": Q, "2": A}}}},
        {"type": "AGENT", "messages": [S, Q, A]},
        {
            "request": {
                "systemInstruction": {"parts": [{"text": "S"}]},
                "contents": [{"role": "user", "parts": [{"text": "U"}]}],
            },
            "response": GEMINI,
        },
    ],
)
def test_a_request_is_read_beside_its_response(row):
    assert read(row) == [S, Q, A]


@pytest.mark.parametrize("path", ["got.list.0.text", "Got.list[0].text", "got.list.-1.text"])
def test_columns_take_dotted_paths(path):
    row = {"sent": {"chat": [S, Q]}, "got": json.dumps({"list": [{"text": "A"}]})}
    assert read(row, messages="sent.chat", response=path) == [S, Q, A]
    with pytest.raises(BadRow, match=re.escape("no column 'got.list.1'")):
        read(row, messages="sent.chat", response="got.list.1")


SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "D", "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "7"}}}
TRACE = [
    Q,
    {"role": "assistant", "content": "", "reasoning_content": "R", "tool_calls": [{"id": "c1"} | CALL]},
    {"role": "tool", "content": "", "tool_call_id": "c1"},
    A,
]


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [{"type": "function", "name": "tide", "description": "D", "parameters": SCHEMA}, {"type": "mcp"}],
            "input": [
                Q,
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
                {"type": "function_call", "id": "fc", "call_id": "c1", "name": "tide", "arguments": '{"port": "7"}'},
                {"type": "function_call_output", "call_id": "c1", "output": ""},
            ],
            "output": [{"type": "reasoning", "summary": [], "encrypted_content": "x"}, ITEM],
        },
        {
            "tools": [{"input_schema": SCHEMA, "name": "tide", "description": "D", "cache_control": {}}],
            "messages": [
                Q,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "redacted_thinking", "data": "x"},
                        {"type": "thinking", "thinking": "R", "signature": "x"},
                        {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "7"}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1"}]},
            ],
            "response": ANTHROPIC,
        },
        {
            "toolConfig": {
                "tools": [{"toolSpec": {"name": "tide", "description": "D", "inputSchema": {"json": SCHEMA}}}]
            },
            "messages": [
                Q | {"content": [{"text": "U"}, {"cachePoint": {"type": "default"}}]},
                {
                    "role": "assistant",
                    "content": [
                        {"reasoningContent": {"reasoningText": {"text": "R", "signature": "x"}}},
                        {"toolUse": {"toolUseId": "c1", "name": "tide", "input": {"port": "7"}}},
                    ],
                },
                Q | {"content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": ""}]}}]},
            ],
            "response": {"output": {"message": A | {"content": [{"text": "A"}]}}, "stopReason": "end_turn"},
        },
        {
            "gen_ai.tool.definitions": json.dumps([TOOLS[0]["function"]]),
            "gen_ai.input.messages": [
                {"role": "user", "parts": [{"type": "text", "content": "U"}]},
                {
                    "role": "assistant",
                    "parts": [
                        {"type": "reasoning", "content": "R"},
                        {"type": "tool_call", "id": "c1", "name": "tide", "arguments": {"port": "7"}},
                    ],
                },
                {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": ""}]},
            ],
            "gen_ai.output.messages": json.dumps([OTEL, OTEL]),
        },
    ],
)
def test_each_api_s_tools_and_reasoning(row):
    conversation = read_row(row, "here")
    assert (list(conversation.messages), conversation.tools) == (TRACE, TOOLS)


JSON_TAG = '<tool_call>\n{"name": "tide", "arguments": {"port": "7"}}\n</tool_call>'
XML_TAG = "<tool_call>\n<function=tide>\n<parameter=port>\n7\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("role", ["tool", "user"])
@pytest.mark.parametrize("tag", [JSON_TAG, XML_TAG, JSON_TAG.replace('"', "'")])
def test_tags_in_the_text_become_calls_and_results(tag, role):
    results = "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    turns = [S | {"content": f"S\n<tools>\n{json.dumps(TOOLS)}\n</tools>"}, Q, A | {"content": f"A\n{tag}\n{tag}"}]
    assert read({"tools": TOOLS, "messages": [*turns, {"role": role, "content": results}]}) == [
        *(S, Q, A | {"tool_calls": [CALL, CALL]}),
        *({"role": "tool", "content": text} for text in "12"),
    ]


def test_tags_that_are_explained_or_that_the_target_wrote_stay_text():
    for text, more in ((f"Write {JSON_TAG} to call it.", {}), (JSON_TAG, {"regenerated": {"cut_off": False}})):
        assert read({"tools": TOOLS, "messages": [Q, A | {"content": text}]} | more)[1] == A | {"content": text}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"content": "R\n</think>\n\nA"}, {"reasoning_content": "R"}),
        ({"content": "R</think>A", "reasoning_content": ""}, {"reasoning_content": "R"}),
        ({"content": "<think>R</think>A", "reasoning": "R"}, {"reasoning_content": "R"}),
        ({"content": "\n</think>\n\nA"}, {}),
        ({"reasoning_details": [{"type": "reasoning.text", "text": "R"}]}, {"reasoning_content": "R"}),
        ({"content": "<think>\nR"}, {"content": "", "reasoning_content": "R", "cut_off": True}),
        ({"content": "Use `</think>`."}, {"content": "Use `</think>`.", "reasoning_content": ""}),
        ({"content": None, "refusal": "A"}, {}),
        ({"weight": 0}, {"weight": 0}),
        ({"loss_weight": "0.0"}, {"weight": 0}),
        ({"weight": 0.5}, {}),
    ],
)
def test_an_answer_s_reasoning_and_weight(answer, expected):
    assert read({"messages": [Q, A | answer]}) == [Q, A | expected]


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": A, "finish_reason": "length"}]},
        ANTHROPIC | {"stop_reason": "max_tokens"},
        RESPONSES | {"status": "incomplete"},
        {"choices": [{"message": A, "finish_reason": "stop", "stop_reason": "\nResult:"}]},
        {"choices": [{"message": A, "finish_reason": "stop", "matched_stop": "###"}]},
        {"choices": [{"message": A, "finish_reason": "repetition"}]},
        ANTHROPIC | {"stop_reason": "stop_sequence"},
        {"output": {"message": A}, "stopReason": "guardrail_intervened"},
        {"message": A, "done": True, "done_reason": "length"},
        {"candidates": [GEMINI["candidates"][0] | {"finishReason": "MAX_TOKENS"}]},
        [OTEL | {"finish_reason": "length"}],
    ],
)
def test_a_log_says_when_an_answer_was_cut_off(response):
    assert read(REQUEST | {"response": response})[-1] == A | {"cut_off": True}


@pytest.mark.parametrize(
    ("row", "texts", "used", "unused"),
    [
        ({"problem": "P", "solution": "It is 5.", "answer": "5"}, ["P", "It is 5."], "problem solution", "answer"),
        ({"question": "P", "context": "C", "answer": "A", "n": 1}, ["P\n\nC", "A"], "question answer context", ""),
        ({"Prompt": "P", "input": "C", "response": "A", "hint": "H"}, ["P\n\nC", "A"], "Prompt response input", "hint"),
        ({"prompt": "Do a b", "input": "a b", "response": "A"}, ["Do a b", "A"], "prompt response input", ""),
        ({"request": REQUEST, "response": CHAT}, ["S", "U", "A"], "request.messages response", "request.model"),
        ({"messages": [Q], "response": {"error": "busy"}}, ["U"], "messages", "response.error"),
        ({"prompt": "P", "response": '{"role": "cook"}'}, ["P", '{"role": "cook"}'], "prompt response", ""),
        *(
            ({"prompt": text, "response": text}, [text, text], "prompt response", "")
            for text in (
                '{"choices": [{"text": "Oban"}], "model": "Civic", "done": false}',
                '[{"name": "Al", "role": "user"}]',
                '{"error": "no such port"}',
                f"{json.dumps(REQUEST)} Why does this fail?",
                "data: the plural of datum",
                'Message(content="Hi") raises a TypeError.',
            )
        ),
        ({"prompt": "P", "response": "A", "turns": 2}, ["P", "A"], "prompt response", ""),
        ({"messages": [Q, A | {"content": "B"}], "response": ANTHROPIC}, ["U", "B", "A"], "messages response", ""),
        ({"messages": [A, Q, A]}, ["U", "A"], "messages", ""),
        ({"messages": [Q | {"content": [{"text": "a"}, {"text": "b"}]}]}, ["a\nb"], "messages", ""),
    ],
)  # fmt: skip
def test_text_is_used_or_its_column_is_named(row, texts, used, unused):
    conversation = read_row(row, "here")
    assert [message["content"] for message in conversation.messages] == texts
    assert (" ".join(conversation.used_columns), " ".join(conversation.unused_columns)) == (used, unused)


PROMPTS = ["When is high water, and where?", "Given a, input, and b, add them.", '[Urgent] Say "hi".']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n\r\n".join(PROMPTS)),
        ("a.json", json.dumps(PROMPTS)),
        ("a.json", json.dumps({"prompts": PROMPTS}, indent=1)),
        ("a.jsonl", "\n".join(map(json.dumps, PROMPTS))),
        ("a.jsonl", "\n".join(json.dumps({"turns": [text], "id": 1}) for text in PROMPTS)),
        ("a.jsonl", "\n".join(json.dumps({"turns": [{"content": text}]}) for text in PROMPTS)),
    ],
)
def test_prompts_alone(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [c.messages for c in conversations(tmp_path / name)] == [(Q | {"content": text},) for text in PROMPTS]


def test_later_prompts_wait_for_the_answers_before_them():
    expected = [Q, {"role": "assistant", "content": "", "unanswered": True}, Q | {"content": "V"}]
    assert read({"turns": ["U", "V"]}) == read({"asked": ["U", "V"]}, prompt="asked") == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"custom_id": "1", "response": {"body": CHAT}}, "a response but no prompt"),
        ({"prompt": {"0": "a"}, "response": {"0": "b"}}, 'orient="records"'),
        ({"0": {"prompt": "a"}, "1": {"prompt": "b"}}, 'orient="records"'),
        ({"columns": ["prompt"], "index": [0], "data": [["a"]]}, 'orient="records"'),
        ({"span": {"asked": "U"}, "response": CHAT}, "no prompt in a known place"),
        ({"request": json.dumps(REQUEST)[:-9], "response": CHAT}, "the prompt is raw JSON that is cut short"),
        ({"request": '{"ask": "U"}', "response": CHAT}, "must be text, turns or a logged request"),
        ({"request": REQUEST | {"chat_template": "{{ 1 }}"}, "response": CHAT}, "its own `chat_template`"),
        ({"request": {"prompt": "U", "echo": True}, "response": "UA"}, "its own `echo`"),
        ({"request": REQUEST | {"tools": [{"type": "custom", "name": "patch"}]}}, "a tool of type `custom`"),
        ({"messages": [Q | {"content": "default-message-value"}], "response": CHAT}, "a stand-in for its prompt"),
        (REQUEST | {"response": {"text": "A"}}, "Give the answer's path"),
        ({"input": "U", "previous_response_id": "r", "output": [ITEM]}, "earlier turns are not in the row"),
        ({"prompt": "[{'role': 'user', 'content': 'Ti...", "completion": "A"}, "Python's quoting"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, row, cause):
    (tmp_path / "rows.json").write_text(json.dumps(row))
    with pytest.raises(BadInput, match=re.escape(cause)):
        conversations(tmp_path / "rows.json")


def test_only_a_file_named_as_text_is_read_as_lines_of_prompts(tmp_path):
    (tmp_path / "notes.yaml").write_text("name: the tides\nkind: a note\n")
    with pytest.raises(BadInput, match=re.escape("end its name with .txt")):
        conversations(tmp_path / "notes.yaml")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [S, Q], "response": "RateLimitError: busy", "status": "failure"},
        {"request": REQUEST, "response": "Internal Server Error", "status_code": 500},
        {"request": REQUEST, "response": {"status_code": 429, "body": "Too Many Requests"}},
        {"request": REQUEST, "response": json.dumps({"error": {"message": "busy"}})},
        {"input": json.dumps([S, Q]), "output": "Timed out", "level": "ERROR"},
        *(
            {"request": REQUEST, "response": error}
            for error in (
                {"message": "Too long.", "object": "error", "code": 400},
                '{"object": "error", "message": "Too long."}',
                '{"error": "model not found"}',
                {"message": A | {"content": ""}, "done": True},
                {"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]},
                '{"detail": "Not Found"}',
                "Error code: 429 - {'error': 'busy'}",
                "<html>\r\n<head><title>502 Bad Gateway</title></head></html>",
                'data: {"choices": [{"delta": {"content": "A"}}]}\n\ndata: {"error": {"code": 500}}\n\ndata: [DONE]',
                RESPONSES | {"status": "failed", "error": {"code": "server_error"}},
            )
        ),
    ],
)
def test_an_error_is_not_an_answer(row):
    assert read(row) == [S, Q]


@pytest.mark.parametrize(
    "step",
    [
        {"type": "SPAN"},
        {"type": "EVENT", "input": None, "output": None},
        {"attributes": {"openinference.span.kind": "RETRIEVER"}},
        {"span_kind": "CHAIN"},
        {"run_type": "tool"},
        {"attributes": {"gen_ai.operation.name": "execute_tool"}},
        {"call_type": "aembedding"},
    ],
)
def test_a_step_that_no_model_wrote_is_refused_but_is_not_bad(step):
    with pytest.raises(BadRow, match="another step than a call of a language model") as raised:
        read({"input": "U", "output": "A"} | step)
    assert not raised.value.is_bad


NAN = float("nan")
SHOWN = '<details type="reasoning" done="true">\n<summary>Thought for 1 second</summary>\n{}\n</details>\nA'
CUT = "... (litellm_truncated skipped 4120 chars) ..."


@pytest.mark.parametrize(
    "row",
    [
        {"input": json.dumps(REQUEST), "output": "A"},
        {"messages": "{}", "proxy_server_request": json.dumps(REQUEST), "response": json.dumps(CHAT)},
        {"input": "U", "response": RESPONSES},
        {"request": REQUEST, "response": "A", "status": 200},
        {"system": "S", "prompt": "U", "response": "A", "status_code": 404},
        {"messages": [S, Q, A | {"tool_calls": NAN}], "tools": NAN},
    ],
)
def test_more_gateways_and_exports(row):
    assert read(row) == [S, Q, A]


def test_a_request_beside_an_instruction_is_its_context():
    text = json.dumps(REQUEST)
    assert read({"instruction": "U", "input": text, "output": "A"}) == [Q | {"content": f"U\n\n{text}"}, A]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q], "model_parameters": {"tools": TOOLS}, "response": CHAT},
        {"kwargs": {"messages": [Q], "optional_params": {"tools": TOOLS}}, "response_obj": CHAT},
        {"input": [Q, {"role": "tool", "content": TOOLS[0]}], "output": A},
    ],
)
def test_a_gateway_s_tools_are_found(row):
    conversation = read_row(row, "here")
    assert (list(conversation.messages), conversation.tools) == ([Q, A], TOOLS)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"choices": [{"delta": A}]}, "only one chunk of a stream"),
        (json.dumps({"message": A, "done": False}), "only one chunk of a stream"),
        ('event: message_start\ndata: {"type": "message_start"}', "a stream with no whole answer"),
        ('data: {"token": "A"}\n\ndata: {"token": "B"}', "not text, turns or a known API's response"),
        ([{"text": "A"}, {"text": "B"}], "not text, turns or a known API's response"),
        ('{"lc": 1, "kwargs": {"content": "A"}}', "not text, turns or a known API's response"),
        ({"object": "list", "data": [{"object": "embedding"}]}, "not text, turns or a known API's response"),
        ('[{"generated_text": "A"}]', "unknown type: 'generated_text'"),
        ('{"reply": "A", "usage": {"prompt_tokens": 9}}', "not text, turns or a known API's response"),
        ({"type": "message_start", "message": A}, "only one chunk of a stream"),
        ('{"choices": [{"index": 0, "mess', "the response is raw JSON that is cut short"),
        (json.dumps(CHAT)[:-30], "the response is raw JSON that is cut short"),
        (json.dumps(ANTHROPIC)[:-20], "the response is raw JSON that is cut short"),
        ('data: {"choices": [{"delta": {"content": "A"}}]}\n\ndata: {"cho', "stream is raw JSON that is cut short"),
        ("ChatCompletion(id='c', choices=[])", "a printed Python object"),
        ("<openai.Stream object at 0x7f>", "a printed Python object"),
        (str(json.dumps(CHAT).encode()), "a printed Python object"),
        ("redacted-by-litellm", "redacted its text"),
        ("__REDACTED__", "redacted its text"),
        ("<truncated due to size exceeding limit>", "Langfuse left out its text"),
        (A | {"reasoning": f"R{CUT}R"}, "MAX_STRING_LENGTH_PROMPT_IN_DB"),
        (A | {"tool_calls": [{"name": "f", "arguments": f'{{"a": {CUT}'}]}, "MAX_STRING_LENGTH_PROMPT_IN_DB"),
        (A | {"content": '<details type="tool_calls" name="f">\n</details>'}, "Open WebUI wrote a tool's call"),
        (A | {"content": [{"text": "A"}, {"document": {"name": "tide"}}]}, "unknown type: 'document'"),
    ],
)
def test_what_only_stands_for_an_answer_is_refused(response, cause):
    with pytest.raises(BadRow, match=cause):
        read(REQUEST | {"response": response})


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (A | {"content": "So it is. </think> A"}, {"reasoning_content": "So it is."}),
        (A | {"provider_specific_fields": {"reasoning_content": "R"}}, {"reasoning_content": "R"}),
        (A | {"content": SHOWN.format("> R\n> \n> a &lt; b")}, {"reasoning_content": "R\n\na &lt; b"}),
        (A | {"content": SHOWN.format("&gt; a &lt; b")}, {"reasoning_content": "a < b"}),
        (A | {"content": SHOWN.format("> R").replace("true", "false")}, {"reasoning_content": "R", "cut_off": True}),
        (A | {"loss_mask": 0}, {"weight": 0}),
        (A | {"masked": True}, {"weight": 0}),
        ({"choices": [{"message": A, "finish_reason": "content_filter"}]}, {"cut_off": True}),
    ],
)
def test_a_logged_answer_keeps_what_is_said_about_it(answer, expected):
    assert read({"messages": [Q], "response": answer}) == [Q, A | expected]


@pytest.mark.parametrize("result", [[{"text": "hit", "url": "u"}], [{"type": "function", "name": "f"}], True])
def test_a_tool_s_records_stay_whole(result):
    assert read({"messages": [*TRACE[:2], {"role": "tool", "content": result}]})[2]["content"] == json.dumps(result)


def test_numpy_s_arrays_are_read_from_a_table():
    assert read({"turns": "['U' \"it's ] [ nan\"]"}) == read({"turns": ["U", "it's ] [ nan"]})
    assert read({"prompt": "U", "history": "[array(['U', 'A'], dtype=object)\n ['U' 'A']]"}) == [Q, A, Q, A, Q]
    turns = f"[{Q}\n {{'role': 'assistant', 'content': nan, 'tool_calls': array([{CALL}],\n  dtype=object)}}]"
    assert read({"messages": turns}) == [Q, A | {"content": "", "tool_calls": [CALL]}]


def test_a_prompt_that_already_has_a_template_is_counted():
    (note,) = read_row({"prompt": "<|im_start|>user\nU<|im_end|>\n", "response": "A"}, "here").notes
    assert "applied to it twice" in note


def test_one_word_among_lines_of_prompts_is_not_a_header(tmp_path):
    (tmp_path / "a.txt").write_text("Write a poem.\nquestion\nSay hi\n")
    texts = [conversation.messages[0]["content"] for conversation in conversations(tmp_path / "a.txt")]
    assert texts == ["Write a poem.", "question", "Say hi"]
