"""The whole loop against real vLLM: record, tune, swap, watch and roll back, while requests keep coming."""

import json
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from commands import draftline, read_status, started, wait_until, write_config
from drafters import FULL, save_random_drafter
from draftline import api
from draftline.hidden_states.client import Client
from draftline.runs.tuning import Outcome, Round, TuningFolder
from draftline.serving.swap import server_status
from draftline.system.machine import free_port
from draftline.target.config import read_target
from preloaded import SMALL_VLLM

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

SHAPE = {"layers": (FULL, FULL)}


class Deployment:
    """Has a config, and the server that `serve-drafter` starts from it."""

    def __init__(self, folder, target):
        self.path, self.target, port = folder, read_target(str(target)), free_port()
        self.config = write_config(
            folder,
            target,
            data={"max_samples": None},
            server={"port": port, "env": SMALL_VLLM},
            train={"passes": 8, "anchors_per_token": 0.25, "lr": 3e-3, "checkpoint_every": 10},
        )
        self.url, self.traffic, self.folder = (
            f"http://127.0.0.1:{port}",
            folder / "traffic",
            TuningFolder.of(folder / "run"),
        )
        self.tune = ["tune", self.config, "--url", self.url, "--traffic", self.traffic]
        self._seeds = count()

    @contextmanager
    def serving(self, *overrides):
        log = self.path / "vllm.log"
        with started("serve-drafter", self.config, *overrides, "--record", self.traffic, log=log) as server:
            wait_until(Client(self.url, 60).is_ready, server, log)
            yield

    def ask(self, requests):
        """Sends prompts that the server has not had before. It raises if a request fails."""
        prompts = np.random.default_rng(next(self._seeds)).integers(100, 108, (requests, 8)).tolist()
        body = {"prompt": prompts, "max_tokens": 64, "temperature": 0}
        httpx.post(f"{self.url}/v1/completions", json=body, timeout=120).raise_for_status()

    def record(self, requests):
        wanted = self._recorded() + requests
        self.ask(requests)
        while self._recorded() < wanted:
            time.sleep(0.1)

    def _recorded(self):
        return sum(path.read_bytes().count(b"\n") for path in self.traffic.glob("*.jsonl"))

    @contextmanager
    def busy(self):
        def send():
            while not done.wait(0.5):
                self.ask(8)

        done = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(send)
            try:
                yield
            finally:
                done.set()
            sending.result()

    def status(self):
        return json.loads(draftline("status", "--url", self.url, "--json").stdout)

    def outcomes(self):
        return [one.outcome for one in self.folder.read().rounds]


def test_the_loop_survives_kills_improves_the_drafter_and_rolls_a_bad_one_back(tmp_path, dense):
    here = Deployment(tmp_path, dense)
    weak, bad = (save_random_drafter(tmp_path / name, here.target, **SHAPE) for name in ("weak", "bad"))
    log, run = tmp_path / "tune.log", here.folder.run(1)
    with here.serving(f"bench.drafters=[{weak}]"):
        here.record(10)
        assert api.tune(here.config, url=here.url, traffic=here.traffic) is None
        here.record(70)
        before = here.status()
        assert before["drafter"] == weak

        with started(*here.tune, "data.replay_share=0", log=log) as tuning:
            wait_until(run.checkpoints, tuning, log)
            tuning.send_signal(signal.SIGSTOP)
            assert "Another `draftline tune`" in draftline(*here.tune, status=2).stderr
            tuning.kill()
        with started(*here.tune, "data.replay_share=0", log=log) as tuning:
            wait_until(lambda: here.outcomes() == [Outcome.ON_TRIAL], tuning, log)
            tuning.kill()
        assert read_status(run.path)["state"] == "DONE"
        here.ask(24)
        draftline(*here.tune, "data.replay_share=0")
        (first,), after = here.folder.read().rounds, here.status()
        print(f"{before['acceptance_length']=:.3f} {after['acceptance_length']=:.3f}")
        assert (first.outcome, first.requests, after["drafter"]) == (Outcome.KEPT, 80, first.drafter)
        assert after["acceptance_length"] > 1.1 * before["acceptance_length"]
        assert after["promoted_acceptance_length"] == pytest.approx(after["acceptance_length"])
        assert not list((tmp_path / "cache").glob("*/documents.arrow"))

        # This drafter is bad on purpose, and is given to the loop as if its verdict had been `better`.
        served, history = server_status(here.url).drafter, here.folder.read()
        previous = {"previous": served.source, "previous_copy": served.path}
        previous["previous_promoted_with"] = served.promoted_acceptance_length
        history.rounds.append(
            Round(number=2, outcome=Outcome.PASSED, started_at=0, cursor={}, requests=0, drafter=bad, **previous)
        )
        here.folder.write(history)
        with here.busy():
            second = api.tune(here.config, url=here.url, traffic=here.traffic)
        assert second.outcome == Outcome.ROLLED_BACK
        status = here.status()
        assert [swap["source"] for swap in status["swaps"]] == [weak, first.drafter, bad, first.drafter]
        assert status["promoted_acceptance_length"] == after["promoted_acceptance_length"]
        assert f"with {after['acceptance_length']:.2f}" in draftline("status", "--url", here.url).stdout
        check_the_page(here, status)


def check_the_page(here, status):
    port, log = free_port(), here.path / "monitor.log"
    with started("monitor", "--url", here.url, "--port", port, log=log) as monitor:
        wait_until(lambda: "Showing" in log.read_text(), monitor, log)
        line = f"draftline:acceptance_length {status['acceptance_length']}"
        assert line in httpx.get(f"http://127.0.0.1:{port}/metrics").text
        if not (chromium := shutil.which("chromium")):
            pytest.skip("the page needs chromium")
        with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
            (page := browser.new_page()).goto(f"http://127.0.0.1:{port}")
            expect(page.locator("#figures")).to_contain_text(f"{status['acceptance_length']:.2f}")
            expect(page.get_by_role("img", name="with 3 swaps")).to_be_visible()
            expect(page.locator("#offline")).to_be_hidden()
            page.screenshot(path="/tmp/tune-page.png")


@pytest.mark.long
def test_a_server_gets_its_first_drafter_with_one_restart_and_its_second_with_none(tmp_path, dense):
    here = Deployment(tmp_path, dense)
    with here.serving():
        here.record(60)
        for _ in range(2):
            said = draftline(*here.tune).stdout
            assert "The server has no drafter" in said and "vllm serve" not in said
    with here.serving(f"bench.drafters=[{here.folder.drafter_to_start_with()}]"):  # A toy drafter does not pay.
        assert here.status()["drafter"] == here.folder.read().rounds[0].drafter
        here.record(240)
        with here.busy():
            draftline(*here.tune)
        assert here.outcomes() == [Outcome.FIRST, Outcome.KEPT]
        assert "replayed data" in read_status(here.folder.run(2).path)["other_verdicts"]
