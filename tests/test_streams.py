"""A streamed response gives the same conversation as the whole one, however the logger has stored its chunks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.data.forms import read_row

ASKED = {"role": "user", "content": "Tide?"}
ARGUMENTS = {"port": "Oban"}
CALL = {"type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
ARGUMENT_PIECES = ['{"port": ', '"Oban"}']


def chat(thoughts, texts):
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning": thought} for thought in thoughts] + [{"content": text} for text in texts]
    deltas += [{"tool_calls": [{"index": n, "function": {"name": "tide"}}]} for n in range(2)]
    deltas += [{"tool_calls": [{"index": n, "function": {"arguments": a}}]} for a in ARGUMENT_PIECES for n in range(2)]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices += [
        {"index": 1, "delta": {"content": "another sample"}},
        {"index": 0, "delta": {}, "finish_reason": "stop"},
    ]
    return [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": {}}]


def anthropic(thoughts, texts):
    blocks = [("thinking", {}, "thinking", thoughts), ("text", {}, "text", texts)]
    blocks += [("tool_use", {"name": "tide", "input": {}}, "partial_json", ARGUMENT_PIECES)] * 2
    events = [{"type": "message_start", "message": {"role": "assistant", "content": []}}, {"type": "ping"}]
    for index, (kind, fields, key, pieces) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": {"type": kind} | fields})
        events += [{"type": "content_block_delta", "index": index, "delta": {"type": "delta", key: p}} for p in pieces]
    return [*events, {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}, {"type": "message_stop"}]


def responses(thoughts, texts):
    output = [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "".join(thoughts)}]}]
    output.append(
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "".join(texts)}]}
    )
    output += [{"type": "function_call", "name": "tide", "arguments": json.dumps(ARGUMENTS)}] * 2
    return [
        {"type": "response.created", "response": {"object": "response", "output": []}},
        *({"type": "response.output_text.delta", "delta": text} for text in texts),
        {"type": "response.completed", "response": {"status": "completed", "output": output}},
    ]


def ollama(thoughts, texts):
    turns = [{"thinking": thought} for thought in thoughts] + [{"content": text} for text in texts]
    turns += [{"tool_calls": [{"function": CALL["function"]}]}] * 2
    chunks = [{"message": {"role": "assistant", "content": ""} | turn, "done": False} for turn in turns]
    return [*chunks, {"message": {"role": "assistant", "content": ""}, "done": True, "done_reason": "stop"}]


def gemini(thoughts, texts):
    parts = [{"text": thought, "thought": True} for thought in thoughts] + [{"text": text} for text in texts]
    parts += [{"functionCall": {"name": "tide", "args": ARGUMENTS}}] * 2
    candidates = [{"content": {"role": "model", "parts": [part]}} for part in parts]
    candidates[-1]["finishReason"] = "STOP"
    return [{"candidates": [candidate]} for candidate in candidates]


def events(chunks):
    return [f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks]


STORED = [
    lambda chunks: chunks,
    json.dumps,
    repr,
    events,
    lambda chunks: list(map(json.dumps, chunks)),
    lambda chunks: "\n".join(map(json.dumps, chunks)) + "\n",
    lambda chunks: ": keep-alive\n\n" + "\n\n".join(events(chunks)) + "\n\ndata: [DONE]\n\n",
    lambda chunks: "".join(f"event: chunk\r\n{event}\r\n\r\n" for event in events(chunks)),
    lambda chunks: {"status_code": 200, "body": "\n\n".join(events(chunks))},
]
pieces = st.lists(st.sampled_from(["a", " b", "\n\ndata: c", "é\u2028.", '"}', "[DONE]"]), min_size=1, max_size=4)


def answer(response):
    return read_row({"request": {"messages": [ASKED]}, "response": response}, "here").messages[1:]


@pytest.mark.parametrize("api", [chat, anthropic, responses, ollama, gemini])
@settings(max_examples=15)
@given(pieces, pieces)
def test_a_stream_is_joined(api, thoughts, texts):
    expected = {"role": "assistant", "content": "".join(texts), "reasoning_content": "".join(thoughts).strip()}
    for store in STORED:
        assert answer(store(api(thoughts, texts))) == (expected | {"tool_calls": [CALL, CALL]},)


@pytest.mark.parametrize(("api", "count"), [(chat, 3), (anthropic, 6), (ollama, 2), (gemini, 2)])
def test_a_stream_that_breaks_off_is_cut_off(api, count):
    assert answer(api([], ["High", " at"])[:count]) == ({"role": "assistant", "content": "High at", "cut_off": True},)


@pytest.mark.parametrize(
    ("more", "chunks"),
    [
        ({}, [{"choices": [{"text": "a"}]}, {"choices": [{"text": " b", "finish_reason": "stop"}]}]),
        ({"raw": True}, [{"response": "a", "done": False}, {"response": " b", "done": True}]),
    ],
)
def test_a_streamed_completion_stays_a_completion(more, chunks):
    row = read_row({"request": {"prompt": "P"} | more, "response": chunks}, "here")
    assert (row.request.is_completion, row.messages[1]["content"], "cut_off" in row.messages[1]) == (True, "a b", False)
