"""A node's own limits and faults: open files, ports, GPUs that are taken away, and full disks."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pynvml
import pytest

import targets
from commands import draftline, in_each_process, small_disk, small_job, small_request, write_config, write_rows
from draftline.errors import BadInput, DraftlineError
from draftline.hidden_states.sources import ChildServer
from draftline.jobs.placement import Placement
from draftline.launch.context import open_context
from draftline.launch.pipeline import prepare_only
from draftline.launch.regenerate import Options, regenerate
from draftline.launch.stop import clean_up_killed_run
from draftline.system import machine
from draftline.system.storage import atomic


class Crowded(ThreadingHTTPServer):
    """A server that answers nobody until `crowd` requests are waiting at once."""

    request_queue_size = 256

    def __init__(self, model, crowd):
        super().__init__(("127.0.0.1", 0), Answer)
        self.model, self.url = str(model), f"http://127.0.0.1:{self.server_port}"
        self.all_here, self.crowd, self.arrived = threading.Event(), crowd, []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"data": [{"id": self.server.model}]})

    def do_POST(self):
        self.server.arrived.append(self.rfile.read(int(self.headers["Content-Length"])))
        if len(self.server.arrived) >= self.server.crowd:
            self.server.all_here.set()
        reason = "stop" if self.server.all_here.wait(120) else "abort"
        self.answer({"choices": [{"finish_reason": reason, "token_ids": [70] * 50 + [targets.END]}]})

    def answer(self, body):
        with suppress(ConnectionError):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def prompts(folder, count):
    rows = write_rows(folder / "prompts.jsonl", [{"prompt": f"Count to {n}."} for n in range(count)])
    return {"files": [str(rows)], "max_samples": None}


@pytest.mark.slow
@pytest.mark.parametrize(("soft", "hard", "asked", "at_once"), [(128, 1024, 200, 200), (140, 140, 200, 12)])
def test_regeneration_takes_as_many_sockets_as_the_hard_limit_allows(
    tmp_path, dense, monkeypatch, soft, hard, asked, at_once
):
    in_each_process(tmp_path, monkeypatch, f"import resource as r; r.setrlimit(r.RLIMIT_NOFILE, ({soft}, {hard}))")
    with Crowded(dense, at_once) as server:
        config = write_config(tmp_path, dense, data=prompts(tmp_path, asked), server={"urls": [server.url]})
        said = draftline("regenerate", config, f"--concurrency={asked}").stdout
    assert (f"{asked:,} rows are in" in said, len(server.arrived)) == (True, asked)
    assert (f"allows {at_once} requests at once" in said) == (at_once < asked)


def test_a_chosen_port_is_none_that_an_outgoing_connection_could_get(monkeypatch):
    assert all(20_000 <= machine.free_port(8) <= 32_768 - 8 for _ in range(50))
    with socket.create_server(("127.0.0.1", taken := machine.free_port(4) + 1)):
        monkeypatch.setattr(machine, "_PORTS", range(taken - 1, taken + 4))
        assert {machine.free_port(2) for _ in range(20)} == {taken + 1}


POLL_AND_LISTEN = """
import pathlib, socket
from draftline.hidden_states.client import Client
pathlib.Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40000")
assert not Client("http://127.0.0.1:40000", 5).is_ready()
assert "0100007F:9C40 0100007F:9C40" in pathlib.Path("/proc/net/tcp").read_text(), "It did not connect to itself."
socket.create_server(("127.0.0.1", 40000))
"""


def test_a_poll_that_has_connected_to_itself_leaves_the_port_to_the_server():
    """The test has a network of its own, in which every outgoing connection gets the server's port."""
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("a network namespace needs root and iproute2")
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$0" -c "$1"', sys.executable]
    ended = subprocess.run([*command, POLL_AND_LISTEN], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        (pynvml.NVML_ERROR_UNKNOWN, "Start the container again"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "Reboot"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, None),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, None),
    ],
)
def test_only_a_machine_without_gpus_moves_a_job_to_the_cpu(tmp_path, dense, monkeypatch, code, remedy):
    monkeypatch.setattr(machine, "installed", lambda _: "1")
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(code)))
    assert Placement.of(small_request(tmp_path, dense), together=True) == Placement((), ())
    with pytest.raises(BadInput, match=remedy) if remedy else nullcontext():
        assert Placement.of(small_request(tmp_path, dense, run={"device": None}), together=True) == Placement((), ())


LOSE_THE_GPUS = """
import pynvml, draftline.system.machine as machine
def refuse():
    raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
pynvml.nvmlInit, machine.installed = refuse, lambda _: "1"
"""


@pytest.mark.slow
def test_a_server_that_starts_after_its_container_has_lost_the_gpus_says_so(tmp_path, dense, monkeypatch):
    in_each_process(tmp_path, monkeypatch, LOSE_THE_GPUS)
    values = {"run.device": "cuda", "server.tensor_parallel": 2, "server.port": machine.free_port()}
    job = small_job(tmp_path, dense).with_values(values)
    with pytest.raises(DraftlineError), open_context(job, ChildServer(job, ("0", "1"))) as context:
        context.await_server()
    error = job.folder.observe().exception
    assert ("systemctl daemon-reload" in error.cause, "tensor_parallel" in str(error)) == (True, False)


def drafts_in(folder):
    return list(folder.rglob("*.draft"))


@pytest.mark.parametrize("size", ["4k", "40k", "64k"])  # It fills while the rows are copied, or at a later point.
@pytest.mark.parametrize("command", ["prepare", "regenerate"])
def test_a_full_disk_is_named_and_keeps_no_draft(tmp_path, dense, command, size):
    with small_disk(tmp_path / "disk", size) as disk, Crowded(dense, 1) as server:
        data = prompts(tmp_path, 600) | {"regenerate": True}
        data |= {"cache_dir": str(disk)} if command == "prepare" else {}
        config = small_request(tmp_path, dense, data=data, server={"urls": [server.url], "text_sequences": 4})
        with pytest.raises(OSError, match=f"No space left on device: '{disk}"):
            prepare_only(config) if command == "prepare" else regenerate(config, Options(disk / "out"))
        assert drafts_in(disk) == []


@pytest.mark.parametrize(("size", "has_begun"), [("12k", False), ("48k", False), ("72k", True)])
def test_a_disk_that_is_full_at_the_start_is_never_taken_for_a_kill(tmp_path, dense, size, has_begun):
    with small_disk(tmp_path / "run", size) as run:
        job = small_job(tmp_path, dense, server={"port": machine.free_port()})
        with pytest.raises(OSError, match=f"No space left on device: '{run}/"), open_context(job, ChildServer(job)):
            pass
        assert (job.folder.status.path.exists(), drafts_in(run)) == (has_begun, [])
        assert not has_begun or job.folder.observe().exception.cause == "A disk or the shared volume is full."


def test_what_killed_processes_were_writing_is_removed_when_the_run_ends(tmp_path, dense):
    job = small_job(tmp_path, dense, server={"port": machine.free_port()})
    folder = job.folder

    def leave_drafts():
        for path in (folder.checkpoint(3), folder.drafter, folder.best, folder.rows / "corpus"):
            (draft := atomic(path)).__enter__().mkdir(parents=True)
            unfinished.append(draft)
        assert len(drafts_in(folder.path)) == 4

    unfinished = []
    with pytest.raises(KeyboardInterrupt), open_context(job, ChildServer(job)):
        leave_drafts()
        raise KeyboardInterrupt
    assert drafts_in(folder.path) == []
    folder.start()
    leave_drafts()
    clean_up_killed_run(folder)
    assert drafts_in(folder.path) == []
