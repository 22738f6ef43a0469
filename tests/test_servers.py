"""Several servers: how they are laid out, how requests are shared, and a real run on two."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

from commands import (
    draftline,
    read_metrics,
    small_config,
    small_job,
    started,
    wait_until,
    write_config,
)
from draftline.config import load_config, parse_config
from draftline.errors import BadInput, RetryableError
from draftline.hidden_states.client import Client
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.sources import choose_source
from draftline.jobs import preflight
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.system import machine


class Held:
    """Stands for a server, and answers when it is let."""

    def __init__(self):
        self.asked, self.gate = [], threading.Semaphore(0)

    def request_states(self, input_ids, _excerpt=None):
        self.asked.append(len(input_ids))
        assert self.gate.acquire(timeout=20)


def test_requests_go_to_the_fewest_tokens_in_flight_and_first_ones_are_not_counted(tmp_path, dense):
    a, b = Held(), Held()
    pool = Pool(small_job(tmp_path, dense), [a, b], probe=lambda _: None)

    def until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)

    with ThreadPoolExecutor(8) as threads:

        def ask(tokens):
            before = len(a.asked + b.asked)
            reply = threads.submit(pool.send, lambda server: server.request_states([0] * tokens), tokens)
            until(lambda: len(a.asked + b.asked) > before)
            return reply

        for server, reply in zip((a, b), [ask(1), ask(2)], strict=True):
            server.gate.release()
            reply.result()
        assert pool.served() == (0, 0)
        for tokens in (100, 30, 40, 50, 10):
            ask(tokens)
        a.gate.release(2), b.gate.release(3)
    assert (a.asked, b.asked) == ([1, 100, 10], [2, 30, 40, 50])
    assert pool.served().served_tokens == 230
    assert pool.served() == pool.served()  # at rest, the clock stands still


def test_a_retry_goes_to_another_server_and_a_closed_pool_stops_probing(tmp_path, dense):
    lost, good = Mock(url="lost"), Mock(url="good")
    lost.request_states.side_effect = RetryableError("It fell over.")
    pool = Pool(small_job(tmp_path, dense), [lost, good], probe=lambda server: server.request_states([1]))
    earlier_threads = {*threading.enumerate()}
    assert pool.send(lambda server: server.request_states([2]), 1) == good.request_states.return_value
    assert pool.awaited() == ["lost"]
    (probing,) = {*threading.enumerate()} - earlier_threads
    pool.close()
    probing.join(20)
    assert not probing.is_alive()


def test_a_fault_of_a_server_that_is_already_quarantined_is_reported_too_and_its_repeats_are_not(tmp_path, dense):
    server, mended, job = Mock(url="It"), threading.Event(), small_job(tmp_path, dense)
    (log := job.folder.log("faults")).parent.mkdir(parents=True)
    pool = Pool(job, [server], probe=lambda _: mended.wait(20))
    for cause in ("Crashed.", "Stalled.", "Crashed.", "Stalled."):
        pool.quarantine(server, cause)
    mended.set()
    pool.send(lambda _: None, 1)
    pool.close()
    pool.quarantine(server, "Stalled.")
    assert [line.split()[0] for line in log.open()] == ["Crashed.", "Stalled.", "It", "Stalled."]


@pytest.fixture
def laid_out(tmp_path, dense, monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", lambda: tuple("01234567"))
    monkeypatch.setattr(preflight, "require", lambda *_: None)

    def lay_out(**server):
        config = parse_config(small_config(tmp_path, dense, run={"device": "cuda"}, server={"engine": "vllm"} | server))
        placement = choose_source(config).place(config, "own")
        if placement.server:
            preflight.check_server_machine(config, placement)
        return resolve(config, placement)

    return lay_out


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ({"gpus": [0, 1]}, (1, 2, 6)),
        ({"gpus": [0, 1, 2], "replicas": 3}, (3, 1, 5)),
        ({"gpus": [0, 1, 2], "tensor_parallel": 1}, (3, 1, 5)),
        ({"gpus": [0, 1, 2, 3], "replicas": 2}, (2, 2, 4)),
        ({"replicas": 3, "tensor_parallel": 2}, (3, 2, 2)),
        ({"gpus": [0, 1], "engine": "transformers"}, (2, 1, 6)),
    ],
)
def test_replicas_and_tensor_parallelism_take_up_the_server_s_gpus(laid_out, server, expected):
    job = laid_out(**server)
    assert (job.server.replicas, job.server.tensor_parallel, job.train.workers) == expected
    assert job.server_urls == tuple(f"http://127.0.0.1:{8000 + i}" for i in range(expected[0]))


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"gpus": [0, 1, 2], "replicas": 2}, "lists more than"),
        ({"gpus": [0, 1], "replicas": 2, "tensor_parallel": 2}, "takes 4 GPUs, and the server has 2"),
        ({"urls": ["box:8000"]}, "should be like http://host:8000"),
        ({"urls": ["http://me:hush@box:8000"]}, "no password"),
    ],
)
def test_a_layout_that_can_t_be_is_refused(laid_out, server, message):
    with pytest.raises(BadInput, match=message) as refusal:
        laid_out(**server)
    assert "hush" not in str(refusal.value)


def test_with_servers_elsewhere_the_trainer_has_every_gpu(laid_out):
    job = laid_out(urls=["http://a:1/v1/", "http://b:2"])
    assert (job.train.workers, job.server_urls) == (8, ("http://a:1", "http://b:2"))


@pytest.mark.slow
def test_two_replicas_feed_a_run_on_fp8_states_and_it_outlives_one(tmp_path, dense):
    port, log = machine.free_port(2), tmp_path / "log"
    # In fp32 these states would not fit the quota.
    config = write_config(
        tmp_path,
        dense,
        handoff={"fp8": True, "quota": "3MiB"},
        train={"min_steps": 24, "epochs": 4},
        server={"restarts": 0},
    )
    with started("serve", config, "server.replicas=2", f"server.port={port}", log=log) as parent:
        clients = [Client(f"http://127.0.0.1:{port + i}", 5) for i in range(2)]
        wait_until(lambda: all(client.is_ready() for client in clients), parent, log)
        replicas = parent.children()
        written = [replica.io_counters().write_chars for replica in replicas]
        urls = f"server.urls=[{','.join(client.url for client in clients)}]"

        def both_have_written():
            return all(r.io_counters().write_chars > before + 2e6 for r, before in zip(replicas, written, strict=True))

        with started("run", config, urls, log=tmp_path / "run.log") as trainer:
            wait_until(both_have_written, trainer, tmp_path / "run.log")
            replicas[0].kill()
            assert trainer.wait(120) == 0
        output = (tmp_path / "run.log").read_text()
        assert "Lost the server" in output
        assert "The others go on" in log.read_text()
        replicas[1].kill()
        assert parent.wait(30) == 1
    assert "was killed by SIGKILL" in log.read_text()
    assert not psutil.wait_procs(replicas, timeout=10)[1]

    run, job = tmp_path / "run", resolve(load_config(config), Placement((), ()))
    assert read_metrics(run)[-1]["target_tokens"] * job.bytes_per_token > job.handoff.quota
    before, *_, after = (line["validation_loss"] for line in read_metrics(run, "validation_loss"))
    assert after < before
    assert all(words in output for words in ("tokens/s while it has work", "useful TFLOP/s", "of the time"))
    assert not (run / "logs/server.log").exists()
    assert not list((tmp_path / "states").iterdir())
    assert "as configured" in draftline("plan", config).stdout
