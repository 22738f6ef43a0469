"""What `bench` sends, and what it makes of the answers. A scripted server stands in for vLLM, to fail on demand."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from commands import draftline, small_job, write_config
from draftline.data.prompts import read_signed_prompts
from draftline.data.render import Renderer
from draftline.errors import BadInput, ServerFault
from draftline.hidden_states.client import Client
from draftline.recorded.rows import About, Encoder, Response
from draftline.serving.bench import choose_trace
from draftline.serving.load import measure
from draftline.serving.trace import Request
from draftline.target.config import read_target

REFUSED, ABORTED, SILENT = 100, 101, 102  # A prompt that ends in one of these tokens meets that fault.


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        models = {"data": [{"id": "alias", "root": self.server.model, "max_model_len": 64}]}
        self.begin(404 if self.path == "/metrics" else 200, json.dumps(models))

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if (last := body["prompt"][-1]) == REFUSED:
            return self.begin(400, f"Refused {self.headers['Authorization']}")
        time.sleep(last == SILENT)
        with suppress(ConnectionError):
            self.begin(200, ": keep-alive\n\n")
            for left in reversed(range(body["max_tokens"])):
                reason = None if left else "abort" if last == ABORTED else "length"
                event = {"choices": [{"token_ids": [last], "finish_reason": reason}]}
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
                time.sleep(0.001)
            self.wfile.write(b"data: [DONE]\n\n")
        return None

    def begin(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(dense):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.bodies, server.model, server.url = [], str(dense), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def session(name, turns=1, tokens=3):
    return [Request(np.array([1, 2] + [name] * (turn + 1)), tokens) for turn in range(turns)]


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return str(path)


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


@pytest.mark.parametrize("concurrency", [1, 2, 5])
def test_turns_come_in_order_and_no_prompt_comes_twice_under_one_salt(server, concurrency):
    sessions = [session(10, 3), session(11, 2), session(12, 40)]
    for _ in range(2):
        measured = measure(Client(server.url, 5), sessions, concurrency, 7, None)
    assert [len(response) for response in measured.responses] == [3] * 7 * concurrency
    visits = {}
    for body in server.bodies:
        if len(body["prompt"]) > 2:  # The others only put the shared opening into the cache.
            visits.setdefault((body["cache_salt"], body["prompt"][-1]), []).append(len(body["prompt"]))
    measured_visits = [lengths for (salt, _), lengths in visits.items() if salt.count("-") == 3]
    assert measured_visits
    assert all(lengths == list(range(lengths[0], lengths[-1] + 1)) for lengths in measured_visits)
    assert "temperature" not in server.bodies[0]


def test_a_long_conversation_is_joined_midway_with_its_history_in_the_cache(server):
    measure(Client(server.url, 5), [session(10, 1000)], 1, 2, None)
    warm_up, history, first, second = server.bodies
    assert [len(body["prompt"]) - len(first["prompt"]) for body in (history, second)] == [-1, 1]
    assert len(first["prompt"]) > 10
    assert warm_up["cache_salt"] != history["cache_salt"] == first["cache_salt"] == second["cache_salt"]


def test_the_load_is_held_until_the_slowest_stream_is_done(server):
    sessions = [session(10, tokens=300), *(session(name) for name in range(11, 60))]
    held = measure(Client(server.url, 5), sessions, 2, 1, None)
    sent = len(server.bodies)
    exact = measure(Client(server.url, 5), sessions, 2, 1, None, holds_load=False)
    assert held.responses == exact.responses == [[10] * 300, [11] * 3]
    assert sent > len(server.bodies) - sent == 2 * 3  # Each stream also sends two requests to warm up.


def test_a_failed_request_is_counted_and_a_failing_server_is_an_error_without_the_key(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-secret-key")
    client, good = Client(server.url, 5), [session(name) for name in (10, 11, 12)]
    assert measure(client, [session(REFUSED), session(ABORTED), *good], 1, 5, None).failed_requests == 2
    with pytest.raises(ServerFault, match=r"failed 2 requests. The first: It answered 400: Refused Bearer \.\.\.$"):
        measure(client, [session(REFUSED)], 1, 2, None)
    with pytest.raises(ServerFault, match="gave no answer in"):
        measure(Client(server.url, 0.05), [session(SILENT)], 2, 2, None)


def test_a_log_s_rows_become_conversations_with_their_own_lengths(tmp_path, dense):
    turns = ["What is a cat?", "A small animal.", "And a dog?", "A larger one that barks at night.", "Thanks a lot."]
    rows = [chat(*turns[:4]), chat("Name a colour.", "Red " * 50), chat(*turns[:2]), chat(*turns)]
    job = small_job(
        tmp_path, dense, bench={"prompts": [write_rows(tmp_path / "log.jsonl", rows)], "max_new_tokens": 40}
    )
    (colour,), animals = sorted(choose_trace(job).sessions, key=len)
    renderer = Renderer(str(dense))
    texts = [renderer.tokenizer.decode(turn.prompt) for turn in animals]
    assert [[question in text for question in turns[::2]].count(True) for text in texts] == [1, 2, 3]
    own = [len(renderer.tokenizer.encode(answer, add_special_tokens=False)) + 1 for answer in turns[1::2]]
    assert [turn.max_tokens for turn in (*animals, colour)] == [*own, 40, 40]


def test_a_template_that_drops_earlier_thoughts_keeps_its_conversation_together(tmp_path, dense):
    opening, thought = list(range(20, 40)), [7, 8]
    first = {"input_ids": [*opening, *thought, 50, 51, 52], "loss_mask": [0] * 22 + [1] * 3}
    second = {"input_ids": [*opening, 52, 60, 61, *thought, 53, 54], "loss_mask": [0] * 25 + [1] * 2}
    job = small_job(tmp_path, dense, bench={"prompts": [write_rows(tmp_path / "log.jsonl", [second, first])]})
    assert [[(len(t.prompt), t.max_tokens) for t in s] for s in choose_trace(job).sessions] == [[(22, 3), (25, 2)]]


def test_a_large_log_is_read_in_stretches_from_all_over_it(tmp_path, dense):
    rows = [{"input_ids": [n // 100 + 1, n % 100 + 1, *[5] * 6], "loss_mask": [0] * 7 + [1]} for n in range(4000)]
    load = {"prompts": [write_rows(tmp_path / "log.jsonl", rows)], "concurrency": [1]}
    sessions = choose_trace(small_job(tmp_path, dense, bench=load)).sessions
    numbers = sorted((turn.prompt[0] - 1) * 100 + turn.prompt[1] - 1 for (turn,) in sessions)
    assert numbers == [start + offset for start in range(0, 4000, 1000) for offset in range(256)]


def test_the_newest_recorded_traffic_is_replayed_unless_it_is_another_target_s(tmp_path, dense, monkeypatch):
    def record(name, target, tokens):
        about, encoder = About(time=0, target=(target,), sampling={}, finish_reason="stop"), Encoder()
        turns = [Response(np.array(tokens[:end], np.int32), start, about) for start, end in ((10, 14), (20, 30))]
        (folder / f"traffic-{name}.jsonl").write_bytes(b"".join(map(encoder.line, turns)))

    (folder := tmp_path / "traffic").mkdir()
    job = small_job(tmp_path, dense, bench={"prompts": [str(folder)]})
    record("1", "another/model", range(10, 40))
    record("2", job.target.name, range(50, 80))
    with pytest.raises(BadInput, match="recorded from another target"):
        choose_trace(job)
    with pytest.raises(BadInput, match="recorded from another target"):
        read_signed_prompts([str(folder)], Renderer(str(dense)), 999, target=job.target)
    monkeypatch.setattr("draftline.serving.trace._NEWEST_BYTES", 1)
    (turns,) = choose_trace(job).sessions
    assert [(turn.prompt.tolist(), turn.max_tokens) for turn in turns] == [
        ([*range(50, 60)], 4),
        ([*range(50, 70)], 10),
    ]


def test_the_default_is_what_the_run_or_the_drafter_s_run_held_out_and_else_the_samples(tmp_path, dense, capsys):
    job = small_job(tmp_path, dense)
    assert choose_trace(job).files == ("sample:instructions", "sample:code")
    assert "has no held-out conversations" in capsys.readouterr().out
    for run in (tmp_path / "other", job.folder.path, *(job.folder.path / f"tuning/round-000{n}" for n in (1, 2))):
        run.mkdir(parents=True)
        (run / "config.yaml").touch()
        file = write_rows(run / "held_out.jsonl", [{"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}])
        assert choose_trace(job, [str(tmp_path / "other/drafter")]).files == [file]


BAD_ROWS = ["{broken", {"input_ids": [5, 10**8, 6], "loss_mask": [0, 0, 1]}, chat("word " * 9000), {"prompt": ""}]


def test_bad_rows_are_left_out_and_counted_unless_there_are_no_others(tmp_path, dense, capsys):
    file, renderer = write_rows(tmp_path / "rows.jsonl", [chat("Hello"), *BAD_ROWS, chat("Bye")]), Renderer(str(dense))
    trace = choose_trace(small_job(tmp_path, dense, bench={"prompts": [file]}))
    prompts, bad_rows = read_signed_prompts([file], renderer, 999, target=read_target(str(dense)))
    assert (len(trace.sessions), trace.bad_rows) == (len(prompts), bad_rows) == (2, 4)
    assert capsys.readouterr().err.count(f"Leaving out 4 of the 6 rows. The first is {file}, line 2: ") == 2
    with pytest.raises(BadInput, match="exceed the target's context"):
        read_signed_prompts([file], renderer, 1)


@pytest.mark.slow
def test_the_command_times_a_server_from_a_machine_without_its_gpus(tmp_path, dense, server):
    rows = [chat("Hello", "Good day."), "{broken", chat("word " * 100), chat("Bye", "So long.")]
    load = {"prompts": [write_rows(tmp_path / "rows.jsonl", rows)], "concurrency": [1, 2], "requests_per_stream": 2}
    config = write_config(tmp_path, dense, run={"device": "cuda"}, server={"tensor_parallel": 2}, bench=load)
    said = draftline("bench", config, f"--url={server.url}/v1").stdout
    assert all(words in said for words in ("Bad rows that were left out: 2.", "## 2 at a time", "TPOT p99"))
    refusal = draftline("bench", config, f"--url={server.url.replace('//', '//me:hush@')}", status=2).stderr
    assert "VLLM_API_KEY" in refusal
    assert "hush" not in refusal
