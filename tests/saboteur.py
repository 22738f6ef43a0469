"""A server in front of a real one, which spoils its answers and its files as a test asks."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import torch
from safetensors.torch import load_file, save_file

from commands import in_each_process, started, wait_until
from draftline.hidden_states.client import Client


@contextmanager
def serving(config, port, log, *overrides, env=None):
    with started("serve", config, f"server.port={port}", *overrides, log=log, env=env) as process:
        wait_until(Client(f"http://127.0.0.1:{port}", 5).is_ready, process, log)
        yield process


class Saboteur(ThreadingHTTPServer):
    """`choose(number, prompt)` gives a request's fault, or None. A fault is a function of the request."""

    request_queue_size = 256

    def __init__(self, port, choose=lambda *_: None):
        super().__init__(("127.0.0.1", 0), Request)
        self.url, self.choose, self.healthy = f"http://127.0.0.1:{self.server_port}", choose, True
        self.real = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        self.lock, self.count = threading.Lock(), 0
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        body = None if self.path == "/metrics" else self.server.real.get(self.path).json()
        self.answer(200 if self.server.healthy else 503, body)

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.count += 1
            fault = self.server.choose(self.server.count, self.body["prompt"])
        (fault or spoil_file(lambda _: None))(self)

    def forward(self):
        reply = self.server.real.post(self.path, json=self.body)
        return reply.status_code, reply.json()

    def answer(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", len(text := json.dumps(body).encode()))
            self.end_headers()
            self.wfile.write(text)

    def log_message(self, *_):
        pass


def refuse(status):
    return lambda request: request.answer(status, {"detail": "sabotaged"})


def crash(request):
    """The file is written, and its name is never told."""
    request.forward()


def stall(seconds):
    """The file comes when nobody waits for it any more."""

    def fault(request):
        time.sleep(seconds)
        request.answer(*request.forward())

    return fault


def spoil_file(change):
    def fault(request):
        status, reply = request.forward()
        if status == 200:
            change(Path(reply["kv_transfer_params"]["hidden_states_path"]))
        request.answer(status, reply)

    return fault


def spoil_states(change):
    def rewrite(path):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        tensors["hidden_states"] = change(tensors["hidden_states"]).contiguous()
        path.unlink()
        save_file(tensors, path)

    return spoil_file(rewrite)


missing = spoil_file(Path.unlink)
cut_short = spoil_file(lambda path: path.write_bytes(path.read_bytes()[:-100]))
nan = spoil_states(lambda states: states.index_fill(0, torch.tensor(len(states) // 2), torch.nan))
blank = spoil_states(lambda states: states.index_fill(0, torch.tensor(len(states) - 1), 0))

_SPOILER = """
import itertools, os
if os.environ.get("RANK") == "{rank}":
    import torch
    calls = itertools.count()
    def spoil(module, _inputs, output):
        if type(module).__name__ == "Drafter" and module.training and next(calls) in {passes}:
            return output * torch.nan
    torch.nn.modules.module.register_module_forward_hook(spoil)
"""


def spoil_steps(folder, monkeypatch, rank, passes):
    """These forward passes give NaN on this one worker. Those of its start count too."""
    in_each_process(folder, monkeypatch, _SPOILER.format(rank=rank, passes=passes))
