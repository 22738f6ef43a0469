"""`draftline regenerate`: the rules of a rewrite, an API of our own making, and the real engine."""

import json
import shutil
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat
from unittest.mock import Mock

import numpy as np
import pytest
import tenacity
import torch

import targets
from commands import draftline, small_config, small_job, write_config, write_rows
from draftline.config import parse_config
from draftline.data.forms import read_row
from draftline.data.render import Renderer
from draftline.data.tokenising import Settings, tokenise
from draftline.drafter.acceptance import agreement
from draftline.drafter.anchors import all_anchors
from draftline.drafter.pack import Example
from draftline.errors import BadInput, RetryableError, RunFailed
from draftline.extraction import vllm_engine
from draftline.hidden_states.client import Client
from draftline.hidden_states.sources import ChildServer, PairedServer
from draftline.jobs import memory
from draftline.launch import context
from draftline.launch.regenerate import Options, regenerate
from draftline.regeneration import generators
from draftline.regeneration.counting import TokenCounter
from draftline.regeneration.generators import GeneratedTurn, TokenGenerator
from draftline.regeneration.rewriting import rewrite
from draftline.regeneration.store import turn_keys
from draftline.runs.status import ProgressMeter
from draftline.system import machine
from draftline.system.node import data_path
from draftline.target.config import read_target
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling
from draftline.target.shared import load_shared

KEY = "sk-" + "hush" * 6

TOOL_CHAT = read_row(data_path("sample:tools").read_text().splitlines()[0], "here")


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def scripted(*turns):
    histories = []

    def generator(history):
        histories.append([message["content"] for message in history.messages])
        turn = turns[len(histories) - 1]
        return GeneratedTurn(turn, cut_off=turn["content"].endswith("..."))

    return generator, histories


CHAT = read_row({"prompt": "Q2", "response": "A2", "history": [["Q1", "A1"]]}, "here")


def test_each_turn_follows_the_new_ones_and_nothing_follows_one_that_was_cut_off():
    generator, histories = scripted(said("N1"), said("N2"))
    assert [m["content"] for m in rewrite(CHAT, generator)["messages"]] == ["Q1", "N1", "Q2", "N2"]
    assert histories == [["Q1"], ["Q1", "N1", "Q2"]]
    row = rewrite(CHAT, scripted(said("N1..."))[0])
    assert (len(row["messages"]), row["regenerated"]["cut_off"], row["regenerated"]["turns_left_out"]) == (2, True, 2)


@pytest.mark.parametrize(
    ("new", "stays"),
    [
        (said("", tool_calls=[{"function": {"name": "get_weather", "arguments": {}}}]), True),
        (said("<tool_call>\n<function=get_weather>"), True),
        (said("", tool_calls=[{"function": {"name": "get_time", "arguments": {}}}]), False),
        (said("I can't get_weather."), False),
    ],
)
def test_a_tool_s_result_always_follows_a_call_of_that_tool(new, stays):
    conversation = TOOL_CHAT
    row = rewrite(conversation, scripted(new, said("N"))[0])
    assert row["messages"][1:] == [new if stays else conversation.messages[1], conversation.messages[2], said("N")]
    assert (row["tools"], row["regenerated"]["original_turns"]) == (conversation.tools, [] if stays else [1])


def supervised(row, target, **settings):
    """Returns the tokens that a row is trained on."""
    settings = Settings(str(target), **{"thinking": None, "max_tokens": 999, "vocab_size": 512} | settings)
    tokens = tokenise(read_row(json.dumps(row), "here"), settings)
    return [token for document in tokens.documents for token in document.input_ids[document.loss_mask].tolist()]


@pytest.mark.parametrize(
    "text", ["R\n</think>\n\nA<|im_end|>", "R</think>  A \n<|im_end|>", "A thought that is cut of"]
)
def test_a_row_is_trained_on_exactly_the_tokens_that_the_target_wrote(hybrid, text):
    """The tokens are single letters, which tokenising the text again would merge."""
    renderer, (words, end, _) = Renderer(str(hybrid)), text.partition("<|im_end|>")
    tokens = [token for piece in (*words, end) for token in renderer.tokenizer.encode(piece)]
    row = rewrite(read_row({"prompt": "Q"}, "here"), TokenGenerator(renderer, lambda *_: tokens, 999, len(tokens)))
    assert supervised(row, hybrid) == tokens
    assert row["regenerated"]["cut_off"] == (not end)


def test_a_logged_request_is_regenerated_with_its_own_template_arguments(tmp_path):
    targets.save_tokenizer(tmp_path, "{{ tone }}" + targets.PLAIN_TEMPLATE)
    renderer, request = Renderer(str(tmp_path)), {"messages": [{"role": "user", "content": "Q"}]}
    rows = [read_row({"request": request | {"chat_template_kwargs": {"tone": tone}}}, "here") for tone in ("x", "y")]
    written = [rewrite(row, TokenGenerator(renderer, lambda *_: [7, 8], 999, 2)) for row in rows]
    firsts = [row["draftline"]["documents"][0]["input_ids"][0] for row in written]
    assert renderer.tokenizer.decode(firsts) == "xy"
    assert turn_keys(rows[0]) != turn_keys(rows[1])
    assert read_row(written[1], "here").request == rows[1].request


def test_a_row_s_text_is_used_if_it_was_edited_or_is_for_another_template(dense, hybrid):
    renderer = Renderer(str(dense))
    tokens = [*renderer.tokenizer.encode("t"), *renderer.tokenizer.encode("he secret"), targets.END]
    row = rewrite(read_row({"prompt": "Q"}, "here"), TokenGenerator(renderer, lambda *_: tokens, 999, 99))
    assert renderer.tokenizer.decode(supervised(row, hybrid)) == "\n</think>\n\nthe secret<|im_end|>"
    row["messages"][1]["content"] = "the ..."
    assert renderer.tokenizer.decode(supervised(row, dense)) == "the ...<|im_end|>"


@pytest.mark.parametrize("checksum", [None, 1])
def test_a_row_s_text_is_used_if_its_tokens_do_not_match_a_checksum(dense, checksum):
    renderer = Renderer(str(dense))
    tokens = [*(renderer.tokenizer.encode(letter)[0] for letter in "the"), targets.END]
    row = rewrite(read_row({"prompt": "Q"}, "here"), TokenGenerator(renderer, lambda *_: tokens, 999, 99))
    row["draftline"]["checksum"] = checksum
    assert supervised(row, dense) == renderer.tokenizer.encode("the<|im_end|>") != tokens


def test_a_cut_off_row_without_tokens_gets_no_ending(hybrid):
    messages = [{"role": "user", "content": "Q"}, said("", reasoning_content="The moon is")]
    tokens = supervised({"messages": messages, "regenerated": {"cut_off": True}}, hybrid)
    assert Renderer(str(hybrid)).tokenizer.decode(tokens) == "The moon is"


@pytest.fixture
def api(monkeypatch):
    """Answers with the last turn in capitals. `faults` gives a prompt its next answers: statuses, or choices."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            text = body["messages"][-1]["content"]
            fault = next(server.faults.get(text, iter(())), 200)
            status, changes = (200, fault) if isinstance(fault, dict) else (fault, {})
            choice = {
                "message": said(text.upper(), reasoning="R"),
                "finish_reason": "length" if text == "q3" else "stop",
            } | changes
            self.send_response(status if self.path == "/v1/chat/completions" else 404)
            if server.retry_after:
                self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice], "key": self.headers["Authorization"]}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(generators, "_ATTEMPTS", 2)
    monkeypatch.setattr(generators, "_PAUSE", tenacity.wait_none())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.faults, server.url = [], {}, f"http://127.0.0.1:{server.server_port}/v1"
        server.retry_after = None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_through_an_api_it_retries_rejects_marks_and_resumes(tmp_path, dense, api):
    files = [str(write_rows(tmp_path / "in", [{"prompt": f"q{n}"} for n in range(20)]))]
    config = parse_config(small_config(tmp_path, dense, data={"files": files, "max_samples": None}))
    options, out = Options(url=api.url, concurrency=4), tmp_path / "run/regenerated.jsonl"
    api.faults = {"q1": iter([429]), "q5": repeat(400), "q9": iter([500, 500])}
    with pytest.raises(RunFailed, match="answered 500") as failure:
        regenerate(config, options)
    out.write_bytes(out.read_bytes() + b'{"messages": [{"ro')
    api.bodies.clear()
    regenerate(config, options)

    rows = list(map(json.loads, out.read_text().splitlines()))
    assert [row["messages"][1] for row in rows] == [said(f"Q{n}", reasoning_content="R") for n in range(20) if n != 5]
    assert [row["regenerated"]["cut_off"] for row in rows].index(True) == 3
    assert "'q0'" not in str(api.bodies)
    rejects = out.with_name(f".{out.name}.rejects").read_text()
    assert "line 6" in rejects
    assert KEY not in rejects + str(failure.value)
    with pytest.raises(BadInput, match=r"another value of data\.max_new_tokens"):
        regenerate(config.with_values({"data.max_new_tokens": 9}), options)
    with pytest.raises(BadInput, match="regenerate did not write it"):
        regenerate(config, Options(out=tmp_path / "in", url=api.url))


UNFINISHED = [
    *({"finish_reason": reason} for reason in ("abort", "content_filter", "error", None)),
    *({"message": said(text)} for text in ("", " \n", None)),
    {"message": said("", reasoning="R")},
    400,
]


@pytest.mark.parametrize("turn", ["first", "second"])
def test_no_unfinished_reply_is_stored_and_the_same_command_fills_its_row_in(tmp_path, dense, api, turn):
    rows = [{"turns": [f"first {n}", f"second {n}"]} for n in range(len(UNFINISHED) + 1)]
    data = {"files": [str(write_rows(tmp_path / "in", rows))], "max_bad_share": 0.95}
    config, out = parse_config(small_config(tmp_path, dense, data=data)), tmp_path / "out"
    api.faults = {f"{turn} {n}": iter([fault]) for n, fault in enumerate(UNFINISHED)}
    for stored in (1, len(rows)):
        regenerate(config, Options(out, api.url))
        assert [len(json.loads(line)["messages"]) for line in out.open()] == [4] * stored
        assert len((tmp_path / ".out.rejects").read_text().splitlines()) == len(rows) - stored


def test_a_burst_of_refusals_stops_the_command_but_rejects_nothing_for_good(tmp_path, dense, api):
    files = [str(write_rows(tmp_path / "in", [{"prompt": f"p{n}"} for n in range(10)]))]
    config, out = parse_config(small_config(tmp_path, dense, data={"files": files})), tmp_path / "out"
    api.faults = {f"p{n}": repeat(400) for n in range(5)}
    with pytest.raises(BadInput, match=r"2 bad rows of 10, more than data\.max_bad_share"):
        regenerate(config, Options(out, api.url, concurrency=1))
    api.faults = {"p0": repeat(400)}
    regenerate(config, Options(out, api.url))
    assert len(out.read_text().splitlines()) == 9
    assert [json.loads(line)["row"] for line in (tmp_path / ".out.rejects").open()] == [f"{files[0]}, line 1"]


def test_a_conversation_that_outgrows_the_api_s_context_ends_early(api):
    api.faults = {"Q2": repeat(413)}
    assert rewrite(CHAT, generators.ChatGenerator(api.url, "m", {}, 20))["regenerated"]["turns_left_out"] == 2


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("date", 30), ("86400", 120), ("soon", 0), ("-1", 0)])
def test_retry_after_is_honoured_within_a_limit(api, monkeypatch, header, seconds):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    monkeypatch.setattr(tenacity.nap, "time", clock := Mock())
    api.faults, api.retry_after = {"Q1": iter([429])}, formatdate(1e9 + 30, usegmt=True) if header == "date" else header
    rewrite(CHAT, generators.ChatGenerator(api.url, "m", {}, 20))
    clock.sleep.assert_called_once_with(seconds)


@pytest.mark.parametrize(
    "choice", [{"finish_reason": "abort", "token_ids": [7]}, {"finish_reason": "stop", "token_ids": []}]
)
def test_our_own_server_s_unfinished_reply_is_a_failed_request(choice):
    client = Client("http://127.0.0.1", 1)
    client._call = lambda *_, **__: {"choices": [choice]}
    with pytest.raises(RetryableError, match="broke off a response"):
        client.generate([5], 9, Sampling())


def test_tokens_are_counted_from_the_start_and_through_a_server_s_restart(monkeypatch):
    readings = iter([700, 710, None, 4, 9])  # It had served before, is away for a moment, and begins again.
    monkeypatch.setattr(Client, "generated_tokens", lambda _: next(readings))
    counter, counts = TokenCounter(["http://127.0.0.1"]), []
    for _ in range(5):
        counter._read()
        counts.append(counter.tokens)
    assert counts == [0, 10, 10, 14, 19]


def test_the_time_left_follows_the_tokens_until_the_finished_rows_say_more(monkeypatch):
    monkeypatch.setattr("draftline.runs.status.time", clock := Mock(**{"monotonic.return_value": 0}))
    meter, clock.monotonic.return_value = ProgressMeter(50, 150, "rows"), 60
    assert (meter.read().seconds_left, meter.read(0.25).seconds_left, meter.read(0.25).in_flight) == (None, 180, 25)
    meter.done += 50
    assert (meter.read(0.25).seconds_left, meter.read(0.25).in_flight) == (60, 0)


def test_our_own_server_s_empty_reply_is_a_bad_row(dense):
    with pytest.raises(BadInput, match="here: the target's response is empty"):
        rewrite(CHAT, TokenGenerator(Renderer(str(dense)), lambda *_: [targets.END], 999, 99))


def test_models_of_an_api_whose_names_end_alike_share_no_rows(tmp_path, dense, api):
    config = parse_config(small_config(tmp_path, dense, data={"max_samples": 1}))
    regenerate(config, Options(url=api.url, model="a/final"))
    with pytest.raises(BadInput, match="another value of --model"):
        regenerate(config, Options(url=api.url, model="b/final"))


def test_an_api_that_is_gone_is_named(api):
    api.shutdown()
    api.server_close()
    with pytest.raises(RunFailed, match=f"Can't reach {api.url}: .*refused"):
        rewrite(CHAT, generators.ChatGenerator(api.url, "m", {}, 20))


def test_only_added_and_deleted_rows_are_regenerated_and_removed_ones_are_kept_aside(tmp_path, dense, api):
    out = tmp_path / "run/regenerated.jsonl"

    def regenerated(*prompts):
        """Returns the prompts that were sent, once the output has the right rows in the right order."""
        files = [str(write_rows(tmp_path / "in", [{"prompt": prompt} for prompt in prompts]))]
        api.bodies.clear()
        regenerate(parse_config(small_config(tmp_path, dense, data={"files": files})), Options(url=api.url))
        assert [json.loads(line)["messages"][1]["content"] for line in out.open()] == [p.upper() for p in prompts]
        return sorted(body["messages"][0]["content"] for body in api.bodies)

    assert regenerated("a", "b", "b", "c") == ["a", "b", "b", "c"]
    assert regenerated("new", "a", "b", "b", "c") == ["new"]
    first, _, *rest = out.read_text().splitlines()
    out.write_text("\ufeff" + "\r\n".join([first, "", *rest]))  # as an editor may save it, with the second row deleted
    assert regenerated("new", "a", "b", "b", "c") == ["a"]
    assert regenerated("a", "c") == []
    assert regenerated("c", "new", "a") == []


def test_an_output_of_format_1_is_continued(tmp_path, dense, api):
    files = [str(write_rows(tmp_path / "in", [{"prompt": prompt} for prompt in "abc"]))]
    rows = [
        {"messages": [{"role": "user", "content": p}, said("old")], "regenerated": {"cut_off": False}} for p in "ac"
    ]
    out = write_rows(tmp_path / "out", rows)
    settings = {"format": 1, "the data": [], "the model": dense.name, "--temperature": 0, "data.thinking": None}
    (tmp_path / ".out.settings").write_text(
        json.dumps(settings | {"data.max_tokens": 256, "data.max_new_tokens": 2048})
    )
    regenerate(parse_config(small_config(tmp_path, dense, data={"files": files})), Options(out, api.url))
    assert [json.loads(line)["messages"][1]["content"] for line in out.open()] == ["old", "B", "old"]


def test_an_api_is_asked_as_the_target_will_be_served(tmp_path, dense, api):
    data = {"max_samples": 1, "temperature": 0.6, "top_p": 0.9, "top_k": 20, "thinking": False}
    config = small_config(tmp_path, dense, data=data, target={"template_kwargs": {"style": "terse"}})
    regenerate(parse_config(config), Options(url=api.url))
    assert [api.bodies[0][key] for key in ("temperature", "top_p", "top_k")] == [0.6, 0.9, 20]
    assert api.bodies[0]["chat_template_kwargs"] == {"style": "terse", "enable_thinking": False}


def test_an_api_is_told_whatever_its_own_copy_of_the_target_would_otherwise_choose(tmp_path, dense, api):
    model = shutil.copytree(dense, tmp_path / "model")
    (model / "generation_config.json").write_text('{"top_k": 20, "repetition_penalty": 1.1}')
    config = small_config(tmp_path, model, data={"max_samples": 1, "temperature": 0.6, "top_k": 0})
    regenerate(parse_config(config), Options(url=api.url))
    assert [api.bodies[0].get(key) for key in ("top_k", "repetition_penalty", "top_p", "min_p")] == [0, 1.1, None, None]


def test_an_api_gets_tools_in_its_own_form(api):
    conversation = TOOL_CHAT
    rewrite(conversation, generators.ChatGenerator(api.url, "m", {}, 20))
    _, call, result = api.bodies[1]["messages"]
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"city": "Dublin"}
    assert (result["tool_call_id"], api.bodies[1]["tools"]) == (call["tool_calls"][0]["id"], conversation.tools)


@pytest.mark.parametrize(("lists", "expected"), [((None, None), 8), (([0, 1], [4, 5, 6]), 5)])
def test_every_gpu_gets_a_server_and_vllm_writes_no_states(tmp_path, dense, monkeypatch, lists, expected):
    monkeypatch.setattr(machine, "visible_gpus", lambda: tuple("01234567"))
    server = {"engine": "vllm", "text_only": True, "gpus": lists[0], "tensor_parallel": 1}
    sections = {"run": {"device": "cuda"}, "server": server, "train": {"gpus": lists[1]}}
    assert context.on_every_gpu(parse_config(small_config(tmp_path, dense, **sections))).server.replicas == expected
    arguments = vllm_engine.arguments(small_job(tmp_path, dense, **sections))
    assert "--kv-transfer-config" not in arguments
    assert "--enable-prefix-caching" in arguments


def test_only_the_servers_that_write_text_get_their_own_flags(tmp_path, dense):
    server = {"engine": "vllm", "extra_args": ["--both"], "text_extra_args": ["--kv-cache-memory-bytes=3G"]}
    job = small_job(tmp_path, dense, server=server)
    assert (vllm_engine.arguments(job)[-1], memory.fixed_cache_bytes(job)) == ("--both", None)
    assert vllm_engine.arguments(job.with_values(context.TEXT_ONLY))[-2:] == ["--both", "--kv-cache-memory-bytes=3G"]
    assert memory.text_cache_bytes(job, 80 * 2**30) == 3 * 2**30


def test_in_a_run_both_services_gpus_regenerate(tmp_path, dense):
    server = {"engine": "vllm", "gpus": [0, 1]}
    job = small_job(tmp_path, dense, run={"device": "cuda"}, server=server, train={"gpus": [2, 3, 4]})
    layout = {"server.engine": "vllm", "server.text_only": True, "server.tensor_parallel": 1}
    (local,) = ChildServer(job, ("0", "1")).text_servers(layout, ("2", "3", "4"))
    assert (local.gpus, len(local.clients), local.job.server.text_only) == (tuple("01234"), 5, True)
    other, own = PairedServer(job).text_servers(layout, ("0", "1", "2"))  # A container numbers its GPUs from 0.
    assert (type(other), len(other.clients), type(own), len(own.clients)) == (PairedServer, 2, ChildServer, 3)


def test_the_target_agrees_with_its_own_text_up_to_a_token_that_was_changed(dense):
    target, cpu = read_target(str(dense)), torch.device("cpu")
    model, prompt = TargetModel(target, cpu, torch.float32), list(range(20, 30))
    ids = np.array(prompt + model.generate([prompt], [9], Sampling())[0])
    mask, states = np.arange(19) >= 10, model.states([ids.tolist()], (1, target.layers - 1))[0]
    ids[-1] += 1
    example = Example(ids, mask, states, all_anchors(mask))
    assert agreement(load_shared(target, cpu, torch.float32), [example]) == (7, 8)


@pytest.mark.slow
def test_the_real_engine_s_responses_are_the_target_s_own(tmp_path, dense):
    config = write_config(tmp_path, dense, data={"max_samples": 4, "max_new_tokens": 6})
    assert "4 rows are in" in draftline("regenerate", config).stdout
    renderer, model = Renderer(str(dense)), TargetModel(read_target(str(dense)), torch.device("cpu"), torch.float32)
    for row in map(json.loads, (tmp_path / "run/regenerated.jsonl").open()):
        (tokens,) = model.generate(renderer.prompts(read_row(row, "here"))[:1], [6], Sampling())
        assert (supervised(row, dense), row["messages"][-1]["content"]) == (tokens, renderer.tokenizer.decode(tokens))
