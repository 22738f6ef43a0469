"""`draftline status`, and the page in a real browser."""

import json
import re
import signal
import socket
import threading
import time
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import httpx
import pynvml
import pytest
import torch
from pages import labels_of, monitoring, opened, pixels_of
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from commands import (
    child_of,
    draftline,
    read_metrics,
    read_status,
    small_job,
    some_settings,
    started,
    wait_until,
    write_config,
)
from draftline.errors import BadInput, RunFailed
from draftline.launch.trackers import trackers
from draftline.monitor.compare import compare
from draftline.monitor.history import POINTS, History
from draftline.monitor.snapshot import Snapshot
from draftline.monitor.status import show_status, wait_for
from draftline.runs.checkpoints import Manifest
from draftline.runs.folder import RunFolder
from draftline.runs.gauges import Gauges, GpuReading
from draftline.runs.heartbeat import gpu_labels, heartbeat
from draftline.runs.rates import Rates
from draftline.runs.status import Phase, Stage, State
from draftline.system import machine
from draftline.system.known_failures import explain
from draftline.system.logs import error_excerpt

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
STEP = {
    "seconds": 2.0,
    "waited": 1.0,
    "computing": 0.5,
    "tokens": 100,
    "flops": 1e9,
    "served_tokens": 70,
    "serving_seconds": 1,
}
# A heartbeat wrote this while a small job's server and trainer shared a real GPU.
RECORDED_GAUGES = {
    "format": 1,
    "host": "vm",
    "gpus": [
        {
            "label": "0 (shared)",
            "name": "NVIDIA H100 80GB HBM3",
            "used_bytes": 20117454848,
            "total_bytes": 85017493504,
            "load": 0.14,
        }
    ],
    "volume_bytes": 95297520,
    "quota_bytes": 4294967296,
}


def made_up_run(path, steps=50, **status):
    (folder := RunFolder(path)).path.mkdir(exist_ok=True)
    folder.start()
    with folder.metrics.path.open("w") as file:
        for step in range(steps + 1):
            if step:
                file.write(json.dumps({"step": step, "loss": 1 + 9 / step, **STEP}) + "\n")
            if step % 25 == 0:
                scores = {"acceptance_length": 2 + step / steps, "validation_loss": 2.0, "accepted_at_1": 0.7}
                scores |= {f"accepted_at_{slot}": 0.7**slot for slot in range(2, 16) if steps < 1000}
                file.write(json.dumps({"step": step, **scores}) + "\n")
    known = {
        "state": State.TRAINING,
        "phase": Phase.STEPPING,
        "activity": "training",
        "step": steps,
        "steps": 2 * steps,
        "loss": 1.25,
    }
    folder.status.update(**known | {"startup_seconds": 9, "step_seconds": 1} | status)
    return folder


def save_best(folder, step, data=""):
    folder.checkpoint(step).mkdir(parents=True)
    score = folder.metrics.validations()[step]["acceptance_length"]
    Manifest(step=step, data_fingerprint=data, settings=some_settings().flat(), acceptance_length=score).write(
        folder.checkpoint(step)
    )


def beat(folder, age=0):
    gpu = GpuReading(label="2 (trainer)", name="A card", used_bytes=2**35, total_bytes=2**36, load=0.97)
    gauges = Gauges(time=time.time() - age, host="", gpus=[gpu], volume_bytes=2**30, quota_bytes=2**32)
    folder.gauges("trainer").parent.mkdir(exist_ok=True)
    folder.gauges("trainer").write_text(gauges.model_dump_json())


def test_status_has_the_rates_the_time_left_the_volume_and_the_gpus(tmp_path, capsys):
    beat(folder := made_up_run(tmp_path))
    with folder.owned():
        show_status(folder, as_json=False)
        folder.status.update(state=State.LOADING)
        folder.log("server").write_text("Starting\nLoading shards: 10%\r\x1b[1mLoading shards: 60%\x1b]0;title\x07")
        show_status(folder, as_json=False)
    said = capsys.readouterr().out
    assert "TRAINING, step 50 of 100, about 2 min left" in said
    assert "50 tokens/s, waiting 50%: the server is the bottleneck over the last 46 steps" in said
    assert all(words in said for words in ("1.0 GiB of 4.0 GiB", "2 (trainer): 32.0 GiB of 64.0 GiB, 97% busy"))
    assert ("loading  Loading shards: 60%" in said, "\x1b" in said) == (True, False)


def test_a_run_that_has_ended_is_judged_by_all_its_steps_and_says_what_to_do_next(tmp_path, capsys, monkeypatch):
    save_best(folder := made_up_run(tmp_path / "my run", steps=300, state=State.STOPPED), 275)
    for step in range(301, 401):  # The last steps replay states, and so never wait.
        folder.metrics.append(step=step, loss=1, **STEP | {"waited": 0})
    folder.report_fault("The server was killed by SIGKILL. Starting it again.")

    def said(**changes):
        folder.status.update(**changes)
        show_status(folder, as_json=False)
        return capsys.readouterr().out

    stopped = said()
    assert "waiting 37%: the server is the bottleneck over the whole run" in stopped
    assert "acceptance length 2.92, in the checkpoint of step 275" in stopped
    assert "fault    The server was killed" in stopped
    assert f"Resume it: draftline run '{folder.config}'" in stopped
    assert f"draftline export '{folder.path}' '{folder.path}-drafter'" in said(state=State.DONE)
    assert "Do not serve it" in said(verdict="worse")
    assert "50 tokens/s, in its own turns\n" in said(takes_turns=True)
    monkeypatch.setenv("DRAFTLINE_VOLUME", "/states")
    assert f"Resume it: make train CONFIG='{folder.config}'" in said(state=State.STOPPED)


@pytest.mark.parametrize("counts_its_steps", [True, False], ids=["today", "38ead91"])
def test_the_wait_for_the_window_at_each_start_does_not_make_the_server_the_bottleneck(tmp_path, counts_its_steps):
    folder = RunFolder(tmp_path)
    for step in range(60):
        since_start = 1 + step % 20
        waited = 50 if since_start == 1 else 0
        line = STEP | {"seconds": 2 + waited, "waited": waited, "serving_seconds": 50 + since_start}
        folder.metrics.append(step=step + 1, **line | ({"steps_since_start": since_start} if counts_its_steps else {}))
        folder.status.update(resumed_after=step // 20 * 20)
        assert (Rates.of(folder) is None) == (since_start == 1)
    for rates in (Rates.of(folder), Rates.of_whole_run(folder)):
        assert (rates.bottleneck, rates.waiting, rates.trainer) == ("trainer", 0, 50)


@pytest.mark.parametrize(
    ("stage", "saved", "words"),
    [
        (Stage.REGENERATE, None, "goes on with the next row"),
        (Stage.TRAIN, None, "regenerated rows are kept, and training begins at its first step"),
        (Stage.TRAIN, 25, "goes on after step 25"),
        (Stage.COMPARE, 50, "Training has finished, so the run goes on with the compare stage"),
        (Stage.EXPORT, 50, "Training has finished, so the run goes on with the export stage"),
    ],
)
def test_a_killed_run_says_where_it_resumes_and_with_which_command(tmp_path, stage, saved, words):
    folder = made_up_run(tmp_path, stages=tuple(Stage), stage=stage)
    if saved:
        save_best(folder, saved)
    for mode, start in (("own", "draftline run "), ("foreign", "draftline train "), ("paired", "make train CONFIG=")):
        folder.status.update(launch_mode=mode)
        (step,) = Snapshot.of(folder).next_steps
        assert (words in step.purpose, step.command) == (True, f"{start}{folder.config}")


@pytest.mark.parametrize(
    ("phase", "silent", "launcher_silent", "state"),
    [
        (Phase.STEPPING, 5, 0, "TRAINING"),
        (Phase.STEPPING, 30, 0, "STALLED"),
        (Phase.SAVING, 200, 0, "TRAINING"),
        (Phase.SAVING, 30, 30, "STALLED"),
    ],
)
def test_a_run_whose_heartbeat_has_stopped_is_not_training(tmp_path, phase, silent, launcher_silent, state):
    beat(folder := made_up_run(tmp_path, phase=phase), launcher_silent)
    folder.status.path.write_text(json.dumps(read_status(tmp_path) | {"updated": time.time() - silent}))
    with folder.owned():
        assert folder.observe().state == state
    assert folder.observe().state == "FAILED"


def test_waiting_ends_at_the_state_or_past_it_and_fails_with_the_run(tmp_path):
    with pytest.raises(BadInput, match="No run has started"):
        wait_for(tmp_path, State.DONE, 0.1)
    folder = made_up_run(tmp_path)
    with folder.owned():
        assert wait_for(tmp_path, State.SERVER_READY) == folder
        with pytest.raises(RunFailed, match="is TRAINING, and not yet DONE"):
            wait_for(tmp_path, State.DONE, 0.1)
        threading.Timer(0.3, folder.status.fail, [RunFailed("It broke.")]).start()
        with pytest.raises(RunFailed, match="It broke"):
            wait_for(tmp_path, State.DONE)
    assert "It broke" in draftline("status", tmp_path, "--wait=training", status=1).stderr
    assert json.loads(draftline("status", tmp_path, "--wait=FAILED", "--json").stdout)["error"] == "It broke."


def test_a_container_s_gpus_get_the_host_s_numbers():
    assert gpu_labels("trainer", ("0", "1"), (6, 7)) == {"0": "6 (trainer)", "1": "7 (trainer)"}
    assert gpu_labels("trainer", ("7", "6"), (7, 6)) == {"7": "7 (trainer)", "6": "6 (trainer)"}


def test_a_long_run_is_read_once_and_thinned_and_a_resumed_one_is_read_anew(tmp_path, monkeypatch):
    folder = made_up_run(tmp_path, steps=200_000)
    history, offsets, read = History(folder.metrics), [], folder.metrics.lines_from
    monkeypatch.setattr(history._metrics, "lines_from", lambda offset: offsets.append(offset) or read(offset))
    size, curves = folder.metrics.path.stat().st_size, history.curves(started=1)
    assert (len(curves["loss"]), curves["loss"][-1][0], curves["acceptance"][-1]) == (POINTS, 200_000, [200_000, 3])
    assert len(json.dumps(curves)) < 30_000
    assert (history.curves(started=1), offsets) == (curves, [0, size])
    assert 100 < len(folder.metrics.tail()) < 2000
    for step in (200_001, 200_002, 200_003):
        folder.metrics.append(step=step, acceptance_length=9 if step == 200_002 else 1)
    assert [200_002, 9] in history.curves(started=1)["acceptance"]
    folder.metrics.rewind(30)
    assert history.curves(started=1)["loss"][-1] == [30, 1.3]


@pytest.mark.slow
def test_the_monitor_only_reads_and_only_for_loopback_and_serves_prometheus(tmp_path):
    beat(folder := made_up_run(tmp_path / "run"))
    with folder.owned(), monitoring(folder) as url, httpx.Client(base_url=url, trust_env=False) as client:
        hosts = ("elsewhere.example", "localhost.example", "a_b!.example", "localhost:1", "[::1]:1")
        replies = [client.get("/state.json", headers={"Host": host}) for host in hosts]
        replies += map(client.get, ("/", "/uplot.js", "/status.json", "/%2e%2e/web.py", "/logs/run.log", "/index.html"))
        replies.append(client.post("/state.json"))
        assert [reply.status_code for reply in replies] == [403] * 3 + [200] * 4 + [404] * 4 + [405]
        names = ("Content-Security-Policy", "X-Content-Type-Options", "Cache-Control")
        assert {tuple(reply.headers[name] for name in names) for reply in replies} == {
            ("default-src 'self'; img-src data:; frame-ancestors 'none'", "nosniff", "no-store")
        }
        refusal = draftline("monitor", folder.path, f"--port={client.base_url.port}", status=BadInput.exit_status)
        assert f"{client.base_url.port}: Address already in use. Choose another --port." in refusal.stderr
        beat(folder)
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = {
            (s.name.removeprefix("draftline_"), *s.labels.values()): s.value for f in families for s in f.samples
        }
        folder.status.path.write_text("{")
        assert "is damaged" in client.get("/state.json").text
    expected = {
        ("state", "TRAINING"): 1,
        ("state", "FAILED"): 0,
        ("left_seconds",): 100,
        ("gpu_load_ratio", "2 (trainer)"): 0.97,
    }
    assert expected.items() <= samples.items()
    assert ("acceptance_length",) not in samples


@pytest.mark.slow
def test_the_monitor_listens_on_ipv6_and_ctrl_c_ends_it_with_a_connection_open(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    folder = made_up_run(tmp_path / "run")
    with httpx.Client(trust_env=False) as client, monitoring(folder, host="::1", ending=signal.SIGINT) as url:
        assert (url.startswith("http://[::1]:"), client.get(f"{url}/state.json").json()["step"]) == (True, 50)


def test_a_board_that_fails_is_reported_and_ends_nothing(tmp_path, dense):
    job = small_job(tmp_path, dense, monitor={"tensorboard": True})
    (made_up_run(job.folder.path).path / "tensorboard").write_text("in the way")
    with trackers(job, 0):
        pass
    assert "TensorBoard gets no more metrics" in job.folder.log("faults").read_text()


@pytest.mark.slow
def test_on_a_phone_in_the_dark_a_failure_has_its_remedy_and_logs_stay_text(tmp_path, browser):
    folder = made_up_run(tmp_path / "<b>run")
    folder.log("server").write_text(MARKUP + "x" * 500)
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    with monitoring(folder) as url, opened(browser, url, **phone) as page:
        with folder.owned():
            beat(folder)
            expect(page.locator("#gpus")).to_contain_text("32.0 of 64 GiB")
            folder.status.fail(explain(RunFailed(f"torch.OutOfMemoryError {MARKUP}")))
        expect(page.locator("#cause")).to_have_text("A GPU ran out of memory.")
        expect(page.locator("#remedy")).to_contain_text("lower train.pack_anchors")
        for shown in ("#details", "#server-log"):
            expect(page.locator(shown)).to_contain_text(MARKUP)
        assert (page.title(), page.locator("img, b").count()) == ("FAILED · <b>run", 0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert max(map(int, re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor")))) < 40
        assert pixels_of(page, "#loss", "first") > 100
        page.route("**/state.json", lambda route: route.abort())
        expect(page.locator("#state")).to_have_text("UNKNOWN")
        expect(page.locator("#offline")).to_contain_text("The monitor does not answer")
        page.unroute("**/state.json")
        folder.status.path.write_text('{"state": "FAILED", "failure": {"kind": "Other"}}')
        expect(page.locator("#offline")).to_have_text(re.compile("^The monitor can't read the run.*json is damaged"))


@pytest.mark.slow
def test_a_live_page_stays_still_keeps_a_selection_and_shows_a_gpu_and_another_run(tmp_path, dense, browser):
    job = small_job(tmp_path, dense)
    folder, other = made_up_run(job.folder.path, steps=300, acceptance_length=3), made_up_run(tmp_path / "<b>other")
    folder.write_config(job.settings, job.chosen)
    save_best(folder, 275)
    folder.log("run").write_text("The first line\n")
    with folder.owned(), monitoring(folder, other) as url, opened(browser, url) as page:
        expect(page.locator("#figures")).to_contain_text("Best checkpoint2.92 at step 275")
        expect(page.locator("#acceptance")).to_contain_text("best checkpoint2.917 at step 275")
        expect(page.get_by_role("img", name="Between 2 and 3, over 300 steps")).to_be_visible()
        for chart, inks in (("#acceptance", "first good other-0"), ("#loss", "first second other-0")):
            assert [ink for ink in (*inks.split(), "other-1") if pixels_of(page, chart, ink) > 40] == inks.split()
        assert (pixels_of(page, "#positions", "first") > 5000, pixels_of(page, "#positions", "text") > 100) == (
            True,
        ) * 2
        expect(page.locator("#acceptance .u-legend")).to_contain_text("<b>other")
        expect(page.locator("#span")).to_have_text("over the last 100 steps")
        expect(page.locator("#bottleneck")).to_have_text(re.compile(r"^The server: .* More passes would"))
        marks = [text for text, box in labels_of(page, "#loss") if box["beside"]]
        assert max(map(float, marks)) < 3  # The first loss is 10.
        expect(page.get_by_text("The first losses are above the scale")).to_be_visible()
        page.locator("#acceptance .u-over").hover()
        expect(page.locator("#acceptance")).to_contain_text("run2.500 at step 150")
        page.locator("#positions .u-over").hover(position={"x": 10, "y": 10})
        expect(page.locator("#positions")).to_contain_text("latest70% at position 1")
        page.locator("#positions").get_by_text("at the start").click()
        assert pixels_of(page, "#positions", "text") == 0

        page.evaluate("getSelection().selectAllChildren(document.querySelector('#figures div:nth-child(2) dd'))")
        top = page.locator("#acceptance").bounding_box()["y"]
        folder.status.update(step=301, phase=Phase.WAITING, activity="waiting for states " * 30)
        folder.report_fault("The server was killed by SIGKILL. Starting it again.")
        expect(page.locator("#figures")).to_contain_text("301")
        expect(page.locator("#faults")).to_contain_text("Starting it again")
        assert (page.evaluate("String(getSelection())"), page.locator("#acceptance").bounding_box()["y"]) == (
            "3.00 from 2.00",
            top,
        )

        page.evaluate("getSelection().selectAllChildren(document.querySelector('#run-log'))")
        folder.log("run").write_text("The first line\nThe second line\n")
        folder.gauges("trainer").parent.mkdir()
        folder.gauges("trainer").write_text(json.dumps(RECORDED_GAUGES | {"time": time.time()}))
        expect(page.locator("#gpus")).to_have_text("0 (shared) NVIDIA H100 80GB HBM3Load14%Memory18.7 of 79.2 GiB")
        expect(page.locator("#sides")).to_contain_text("91 MiB of 4 GiB")
        assert page.evaluate("String(getSelection())") == "The first line"

        expect(page.locator("#acceptance .u-legend")).not_to_contain_text("other data")
        save_best(other, 50, data="other")
        expect(page.locator("#acceptance .u-legend")).to_contain_text("<b>other (other data)")
        folder.status.update(takes_turns=True)
        expect(page.locator("#bottleneck")).to_contain_text("take turns")
        expect(page.locator("#sides")).not_to_contain_text("waiting")


@pytest.mark.slow
def test_at_320_pixels_no_labels_collide_and_a_crash_shows_its_cause(tmp_path, browser):
    save_best(folder := made_up_run(tmp_path / "run", steps=950, stages=tuple(Stage), stage=Stage.REGENERATE), 950)
    folder.log("server").write_text("Loading\nModuleNotFoundError: No module named 'flashinfer'\nShutting down\n")
    folder.status.fail(RunFailed("The server ended with status 1.", details=error_excerpt(folder.log("server"))))
    with monitoring(folder) as url, opened(browser, url, viewport={"width": 320, "height": 640}) as page:
        cause = "The server ended with status 1. Its log says: ModuleNotFoundError: No module named 'flashinfer'"
        expect(page.locator("#cause")).to_have_text(cause)
        boxes = page.locator("#phases li, .u-label:visible, .u-value:visible, .meter span, dt").evaluate_all(
            """labels => labels.map(label => {
                const range = document.createRange();
                range.selectNodeContents(label);
                return [label.textContent, range.getBoundingClientRect().toJSON()];
            })"""
        )
        boxes += labels_of(page, ".chart")
        assert (len(boxes) > 40, page.evaluate("document.documentElement.scrollWidth")) == (True, 320)
    assert [
        (one, other)
        for (one, a), (other, b) in combinations(boxes, 2)
        if min(a["right"], b["right"]) + 2 > max(a["left"], b["left"])
        and min(a["bottom"], b["bottom"]) - 2 > max(a["top"], b["top"])
    ] == []


@pytest.mark.slow
def test_the_page_and_the_boards_follow_a_real_run_until_it_fails(tmp_path, dense, browser, monkeypatch):
    for name, value in (("WANDB_MODE", "offline"), ("WANDB_ERROR_REPORTING", "false"), ("WANDB_CACHE_DIR", tmp_path)):
        monkeypatch.setenv(name, str(value))
    sections = {"train": {"epochs": 5000, "validate_every": 10}, "monitor": {"tensorboard": True, "wandb": "trial"}}
    config, run, log = write_config(tmp_path, dense, **sections), tmp_path / "run", tmp_path / "log"
    with started("run", config, log=log) as trainer:
        wait_until(lambda: child_of(trainer, "server"), trainer, log)
        (server := child_of(trainer, "server")).suspend()  # Or it would be ready before the page has opened.
        draftline("status", run, "--wait=LOADING")
        with monitoring(RunFolder(run)) as url, opened(browser, url) as page:
            expect(page.locator("#state")).to_have_text("LOADING")
            expect(page.locator("[aria-current]")).to_have_text("Train")
            server.resume()
            third_score = re.compile(r"this run[\d.]+ at step ([2-9]|\d\d+)0")
            expect(page.locator("#acceptance")).to_contain_text(third_score, timeout=200_000)
            expect(page.locator("#state")).to_have_text("TRAINING")
            expect(page.locator("#acceptance")).to_contain_text("untrained: 1.0")
            expect(page.locator("#positions canvas")).to_have_accessible_name(re.compile(r"^\d+%, \d+%, \d+%$"))
            expect(page.locator("#sides")).to_contain_text("of 64 MiB")
            expect(page.locator("#server-log")).to_contain_text("Uvicorn running")
            expect(page.locator("#run-log")).to_contain_text("held-out acceptance length")

            child_of(trainer, "worker-0").send_signal(signal.SIGKILL)
            assert trainer.wait(90) == 1
            expect(page.locator("#remedy")).to_contain_text("dmesg")
            expect(page.locator("#resume")).to_contain_text(re.compile(r"after step \d+.*draftline run"))
            expect(page.locator("[aria-current]")).to_have_text("Train")

    (events := EventAccumulator(str(run / "tensorboard"), tensor_size_guidance={"scalars": 0})).Reload()
    assert [event.step for event in events.Tensors("loss")] == [line["step"] for line in read_metrics(run)]
    (sent,) = Path(tmp_path, "cache/wandb").glob("offline-run-*/*.wandb")
    assert sent.read_bytes().count(b"validation_loss") >= len(read_metrics(run, "validation_loss")) - 1
    assert "WARNING" not in log.read_text()


@pytest.mark.slow
def test_an_overlay_shows_each_run_s_interval_and_claims_no_more_than_compare_does(tmp_path, browser):
    runs = [made_up_run(tmp_path / name, steps=24, state=State.DONE) for name in ("ahead", "behind")]
    for folder, score in zip(runs, (2.6, 2.5), strict=True):
        interval = {"acceptance_low": score - 0.3, "acceptance_high": score + 0.3, "validated_conversations": 30}
        folder.metrics.rewind(0)  # With a single score there is no line, so only the interval takes much ink.
        folder.metrics.append(step=25, acceptance_length=score, **interval)
        save_best(folder, 25)
    with monitoring(*runs) as url, opened(browser, url) as page:
        expect(page.locator("#ranking")).to_contain_text("do not show that the lead is real")
        assert page.locator("#ranking").inner_text() in str(compare([folder.path for folder in runs]))
        scores = "ahead2.600 (2.300 to 2.900) at step 25behind2.500 (2.200 to 2.800) at step 25"
        expect(page.locator("#scores")).to_have_text(scores)
        expect(page.get_by_role("img", name="Between 2.2 and 2.9")).to_be_visible()
        assert pixels_of(page, "#acceptance", "other-0") > 100
        page.locator("#acceptance").get_by_text("behind").click()
        assert (pixels_of(page, "#acceptance", "other-0"), pixels_of(page, "#acceptance", "first") > 100) == (0, True)


@pytest.fixture
def nvml(monkeypatch):
    """Eight cards, each with as many tens of GiB in use as its number. Card 6 reports no load, and card 7 is lost."""

    def checked(reading, failing, code):
        def read(card, **_):
            if card == failing:
                raise pynvml.NVMLError(code)
            return reading(card)

        return read

    def memory(card):
        return SimpleNamespace(used=card * 10 * 2**30, free=(96 - card * 10) * 2**30)

    cards = SimpleNamespace(load=50)
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetName": lambda _: "<b>Card",
        "nvmlDeviceGetMemoryInfo": checked(memory, 7, pynvml.NVML_ERROR_GPU_IS_LOST),
        "nvmlDeviceGetUtilizationRates": checked(
            lambda card: SimpleNamespace(gpu=cards.load + card), 6, pynvml.NVML_ERROR_NOT_SUPPORTED
        ),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    return cards


@pytest.mark.slow
def test_the_gpu_panel_follows_both_services_heartbeats(tmp_path, browser, nvml):
    folder = made_up_run(tmp_path / "run")
    server = heartbeat(folder.gauges("server"), gpu_labels("server", ("0", "1")))
    trainer = heartbeat(folder.gauges("trainer"), gpu_labels("trainer", tuple("234567")))
    with folder.owned(), server, trainer, monitoring(folder) as url, opened(browser, url) as page:
        cards = page.locator("#gpus > div")
        expect(cards).to_have_count(7)
        expect(cards.nth(1)).to_have_text("1 (server) <b>CardLoad51%Memory10.0 of 96 GiB")
        expect(cards.nth(6)).to_have_text("6 (trainer) <b>CardLoadnot reportedMemory60.0 of 96 GiB")
        nvml.load = 90
        expect(cards.nth(2)).to_have_text("2 (trainer) <b>CardLoad92%Memory20.0 of 96 GiB", timeout=20_000)
        assert 'gpu_load_ratio{gpu="2 (trainer)"} 0.92' in page.request.get(f"{url}/metrics").text()
        folder.status.update(state=State.DONE)
        expect(page.locator("#hardware")).to_be_hidden()


@pytest.mark.gpu
def test_the_gpu_panel_shows_this_machine_s_card(tmp_path, browser):
    folder, held = made_up_run(tmp_path / "run"), torch.ones(2**31, dtype=torch.uint8, device="cuda")
    trainer = heartbeat(folder.gauges("trainer"), gpu_labels("trainer", machine.visible_gpus()[:1]))
    with folder.owned(), trainer, monitoring(folder) as url, opened(browser, url) as page:
        expect(page.locator("#gpus")).to_contain_text(torch.cuda.get_device_name())
        assert float(re.search(r"([\d.]+) of", page.locator("#gpus").inner_text())[1]) * 2**30 >= held.nbytes
