"""`draftline status`, and the page in a real browser."""

import json
import re
import shutil
import signal
import socket
import threading
import time
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from commands import (
    DRAFTLINE,
    background,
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
from draftline.monitor.history import POINTS, History
from draftline.monitor.status import show_status, wait_for
from draftline.runs.checkpoints import Manifest
from draftline.runs.folder import RunFolder
from draftline.runs.gauges import Gauges, GpuReading
from draftline.runs.heartbeat import gpu_labels
from draftline.runs.status import Phase, Stage, State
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
    assert "waiting 38%: the server is the bottleneck over the whole run" in stopped
    assert "acceptance length 2.92, in the checkpoint of step 275" in stopped
    assert "fault    The server was killed" in stopped
    assert f"Resume it: draftline run '{folder.config}'" in stopped
    assert f"draftline export '{folder.path}' '{folder.path}-drafter'" in said(state=State.DONE)
    assert "Do not serve it" in said(verdict="worse")
    assert "50 tokens/s, in its own turns\n" in said(takes_turns=True)
    monkeypatch.setenv("DRAFTLINE_VOLUME", "/states")
    assert f"Resume it: make train CONFIG='{folder.config}'" in said(state=State.STOPPED)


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


@contextmanager
def monitoring(folder, *others, host="127.0.0.1", ending=signal.SIGTERM):
    """Yields the URL of a real monitor, which must say only where it is, and end cleanly."""
    command = [*DRAFTLINE, "monitor", *(run.path for run in (folder, *others)), "--port=0", f"--host={host}"]
    with background(command, log := folder.path.with_suffix(".log")) as monitor:
        wait_until(lambda: "Showing" in log.read_text(), monitor, log)
        yield re.search(r"http://\S+\d", log.read_text())[0]
        monitor.send_signal(ending)
        assert (monitor.wait(30), log.read_text().splitlines()[1:]) == (0, [])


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


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


# A canvas keeps no text, so each label is noted as it is drawn, with its box on the page.
NOTE_LABELS = """{
    const { clearRect, fillText } = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.clearRect = function (...area) {
        this.canvas.labels = [];
        clearRect.apply(this, area);
    };
    CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
        const [size, place] = [this.measureText(text), this.canvas.getBoundingClientRect()];
        const [left, right] = [-size.actualBoundingBoxLeft, size.actualBoundingBoxRight].map(d => place.x + x + d);
        const [top, bottom] = [-size.actualBoundingBoxAscent, size.actualBoundingBoxDescent].map(d => place.y + y + d);
        this.canvas.labels.push([text, { left, right, top, bottom, beside: this.textAlign === "right" }]);
        fillText.call(this, text, x, y);
    };
}"""


def labels_of(page, chart):
    return page.locator(f"{chart} canvas").evaluate_all("all => all.flatMap(canvas => canvas.labels)")


def pixels_of(page, chart, ink):
    """Counts a chart's pixels that have one of the page's colours."""
    return page.locator(f"{chart} canvas").evaluate(
        """(canvas, ink) => {
            const wanted = getComputedStyle(document.body).getPropertyValue(`--${ink}`).match(/\\w\\w/g);
            const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            const has = at => wanted.every((hex, channel) => Math.abs(data[at + channel] - parseInt(hex, 16)) < 4);
            return data.filter((_, at) => at % 4 === 0 && data[at + 3] > 128 && has(at)).length;
        }""",
        ink,
    )


@contextmanager
def opened(browser, url, **device):
    """A page that may raise no error, break no rule of its security policy, and ask nothing of any other address."""
    page, errors, asked = browser.new_page(**device), [], []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
    page.add_init_script(NOTE_LABELS)
    page.goto(url)
    yield page
    page.close()
    assert (errors, [other for other in asked if not other.startswith(url)]) == ([], [])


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
            expect(page.locator("#remedy")).to_contain_text(re.compile(r"dmesg.*resumes after step \d+"))
            expect(page.locator("[aria-current]")).to_have_text("Train")

    (events := EventAccumulator(str(run / "tensorboard"), tensor_size_guidance={"scalars": 0})).Reload()
    assert [event.step for event in events.Tensors("loss")] == [line["step"] for line in read_metrics(run)]
    (sent,) = Path(tmp_path, "cache/wandb").glob("offline-run-*/*.wandb")
    assert sent.read_bytes().count(b"validation_loss") >= len(read_metrics(run, "validation_loss")) - 1
    assert "WARNING" not in log.read_text()
