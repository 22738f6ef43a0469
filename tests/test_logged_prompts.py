"""A logged request gives the very tokens that real vLLM makes of it. vLLM's render server loads no weights."""

import json
import os
from importlib import metadata

import httpx
import pytest

import targets
from commands import started, wait_until
from draftline.data.forms import read_row
from draftline.data.render import Renderer
from draftline.hidden_states.client import Client
from draftline.system.machine import free_port
from preloaded import SMALL_VLLM

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


def turn(role, *texts, **more):
    content = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    return {"role": role, "content": content} | more


SYSTEM, ASKED, ANSWERED = turn("system", "Be brief."), turn("user", "Tide?"), turn("assistant", "At six.")
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
TOOLS = [
    {"type": "function", "function": {"strict": True, "parameters": SCHEMA, "name": "tide", "returns": "time"}},
    {"type": "function", "function": {"name": "moon", "description": "Its phase."}},
]
BILLING = turn("system", "x-anthropic-billing-header: cch=1a2b3;", "You fix boats.", "Be brief.")["content"]
ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]},
    {"type": "function_call", "call_id": "c1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": "06:00"},
]
BLOCKS = [
    {"type": "thinking", "thinking": "Look.", "signature": "x"},
    {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Oban"}},
]
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": turn("tool", "06:00", "18:00")["content"]}

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions/render", "/v1/messages/render", "/v1/responses/render"
REQUESTS = {
    "plain": ("/tokenize", {"messages": [SYSTEM, ASKED, ANSWERED, ASKED]}),
    "thinking off": ("/tokenize", {"messages": [ASKED], "chat_template_kwargs": {"enable_thinking": False}}),
    "thoughts kept": (
        "/tokenize",
        {
            "messages": [ASKED, ANSWERED | {"reasoning": "Look."}, ASKED],
            "chat_template_kwargs": {"preserve_thinking": True},
        },
    ),
    "parts": ("/tokenize", {"messages": [turn(role, "a", "b") for role in ("system", "user", "assistant", "user")]}),
    "developer": ("/tokenize", {"messages": [SYSTEM, ASKED, ANSWERED, turn("developer", "In metres."), ASKED]}),
    "tools": (
        "/tokenize",
        {
            "tools": TOOLS,
            "messages": [
                ASKED,
                turn("assistant", reasoning="Look.", tool_calls=[CALL]),
                turn("tool", "06:00", "18:00", tool_call_id="c1"),
            ],
        },
    ),
    "tags": (
        "/tokenize",
        {"messages": [ASKED, turn("assistant", f"<tool_call>{json.dumps(CALL['function'])}</tool_call>"), ASKED]},
    ),
    "after an answer": ("/tokenize", {"messages": [ASKED, ANSWERED]}),
    "prefill": (
        "/tokenize",
        {"messages": [ASKED, ANSWERED], "continue_final_message": True, "add_generation_prompt": False},
    ),
    "completion": ("/tokenize", {"prompt": "def tide(port):\n"}),
    "no effort": (CHAT, {"messages": [ASKED], "reasoning_effort": "none"}),
    "Claude Code": (
        MESSAGES,
        {
            "max_tokens": 9,
            "system": BILLING,
            "tools": [{"name": "tide", "input_schema": SCHEMA}],
            "messages": [
                turn("user", "a", "b"),
                {"role": "assistant", "content": BLOCKS},
                {"role": "user", "content": [RESULT, {"type": "text", "text": "Go on."}]},
                turn("system", "A reminder.", "Another."),
            ],
        },
    ),
    "Responses": (
        RESPONSES,
        {
            "instructions": "Be brief.",
            "reasoning": {"effort": "none"},
            "tools": [{"type": "function", "name": "tide", "parameters": SCHEMA}, {"type": "web_search"}],
            "input": [turn("developer", "In metres."), ASKED, *ITEMS],
        },
    ),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    template = metadata.distribution("trl").locate_file("trl/chat_templates/qwen3_6.jinja").read_text()
    folder, port = tmp_path_factory.mktemp("render"), free_port()
    target, log = targets.save_dense(folder / "target", template=template), folder / "vllm.log"
    arguments = ["launch", "render", target, "--host=127.0.0.1", f"--port={port}", "--served-model-name=m"]
    arguments += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    with started(*arguments, log=log, env=os.environ | SMALL_VLLM, module="vllm.entrypoints.cli.main") as vllm:
        client = Client(f"http://127.0.0.1:{port}", 60)
        wait_until(client.is_ready, vllm, log)
        yield client.url, Renderer(str(target))


@pytest.mark.parametrize("name", REQUESTS)
def test_a_logged_request_is_rendered_as_vllm_renders_it(served, name):
    (url, renderer), (route, request) = served, REQUESTS[name]
    reply = httpx.post(url + route, json=request | {"model": "m"}, timeout=60)
    assert reply.is_success, reply.text
    expected = reply.json()["tokens" if route == "/tokenize" else "token_ids"]

    choice = {"index": 0, "text": "Noon."} if "prompt" in request else {"message": {"content": "Noon."}}
    prompt = renderer.turns(read_row({"request": request, "response": {"choices": [choice]}}, "here"))[-1].prompt
    assert renderer.tokenizer.decode(prompt) == renderer.tokenizer.decode(expected)
    assert prompt == expected
