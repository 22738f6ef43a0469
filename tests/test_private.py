"""Users' text, tokens and states are readable only by their owner. Drafters and a run's progress follow the umask."""

import json
import os
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from commands import admitted, draftline, read_status, small_config, small_request, write_config, write_rows
from draftline import api
from draftline.config.schema import Source
from draftline.data import sources
from draftline.data.trained_prompts import trained_prompts
from draftline.launch.prepare import prepare_without_server
from draftline.monitor.status import show_logs, show_status
from draftline.monitor.web import Monitor
from draftline.runs.folder import RunFolder
from draftline.serving.report import Report
from draftline.system.command import run_command
from draftline.system.liveness import LivenessLock

pytestmark = pytest.mark.slow

MARKER = "Quixotic zebra 4711 jumps"
ROWS = [{"prompt": f"{number}\n{MARKER}\nCount to {number}.", "response": f"I count {number}."} for number in range(12)]
BAD_ROW = {"messages": [{"role": MARKER, "content": "Its refusal quotes the role."}]}
DATA = {"max_samples": None, "max_new_tokens": 8, "regenerate": True}


@contextmanager
def open_folder():
    """pytest's own folders are closed to other users."""
    umask = os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory() as name:
            Path(name).chmod(0o755)
            yield Path(name)
    finally:
        os.umask(umask)


@pytest.fixture
def folder():
    with open_folder() as folder:
        yield folder


@contextmanager
def as_another_user():
    if os.geteuid():
        pytest.skip("becoming another user needs root")
    os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(0)


def open_to_others(folder):
    """Yields each file in it that others can reach and read, with its contents."""
    with suppress(FileNotFoundError):
        for path in list(folder.iterdir()):
            with suppress(FileNotFoundError):  # A live run has just deleted it.
                if path.stat().st_mode & 0o044:
                    yield from open_to_others(path) if path.is_dir() else [(path, path.read_bytes())]


@pytest.fixture(scope="module")
def holds_marker(dense):
    tokens = AutoTokenizer.from_pretrained(dense).encode(f"\n{MARKER}\n", add_special_tokens=False)[2:-2]
    forms = [MARKER.encode(), json.dumps(tokens)[1:-1].encode(), *(np.array(tokens, t).tobytes() for t in "Hiq")]
    return lambda contents: any(form in contents for form in forms)


@contextmanager
def never_exposed(folder, holds_marker):
    """Looks at every file while the block runs, which catches drafts and the volume too, and once more afterwards."""
    exposed, finished = set(), threading.Event()

    def watch():
        is_last = False
        while not is_last:
            is_last = finished.wait(0.1)
            exposed.update(path for path, contents in open_to_others(folder) if holds_marker(contents))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
    assert exposed == set()


def modes_with_marker(folder, holds_marker):
    files = [path for path in folder.rglob("*") if path.is_file() and holds_marker(path.read_bytes())]
    return {path.name: path.stat().st_mode & 0o777 for path in files}


@pytest.fixture(scope="module")
def finished(dense, holds_marker):
    with open_folder() as folder, never_exposed(folder, holds_marker):
        (folder / "states").mkdir()  # Its own mode then protects nothing.
        api.run(small_config(folder, dense, data=DATA), prompts=[*ROWS, BAD_ROW])
        assert os.umask(0o022) == 0o022
        yield folder


def test_a_run_keeps_text_and_tokens_private_and_its_drafter_open(finished, holds_marker):
    modes = modes_with_marker(finished, holds_marker)
    assert {"documents.arrow", "rejects.jsonl"} < modes.keys() and len(modes) >= 4  # with the prompts and the responses
    private = [finished / "run/trained_prompts.npy", finished / "run/held_out.jsonl", *finished.glob("run/logs/*.log")]
    assert {*modes.values(), *(path.stat().st_mode & 0o777 for path in private)} == {0o600}
    api.export(finished / "run", finished / "exports/out")
    drafters = {*finished.glob("run/drafter/*"), *finished.glob("exports/out/*")}
    assert len(drafters) == 5 and drafters <= dict(open_to_others(finished)).keys()
    assert (finished / "states").stat().st_mode & 0o777 == 0o755


def test_another_user_can_watch_a_run_but_not_read_its_log(finished, capsys):
    run = RunFolder(finished / "run")
    Monitor(run).state()  # Another user may be unable to import what this needs.
    with as_another_user():
        show_status(run, as_json=False)
        state, known = Monitor(run).state(), trained_prompts(str(run.drafter))
        with pytest.raises(SystemExit, match="2"):
            run_command(lambda: show_logs(run, follow=False))
    printed = capsys.readouterr()
    assert ": DONE" in printed.out and f"may not use {run.log('run')}" in printed.err
    assert (state["state"], state["logs"], len(known)) == ("DONE", {"run": "", "server": ""}, 0)


def test_the_cause_of_a_failure_is_for_the_owner_alone(folder, dense, holds_marker, capsys):
    (rows := write_rows(folder / "rows.jsonl", [*ROWS, BAD_ROW])).chmod(0o600)
    config = write_config(folder, dense, data=DATA | {"files": [str(rows)], "max_bad_share": 0, "regenerate": False})
    with never_exposed(folder, holds_marker):
        draftline("train", config, status=2)
    assert MARKER in read_status(folder / "run")["error"]
    with as_another_user():
        show_status(RunFolder(folder / "run"), as_json=True)
    seen = json.loads(capsys.readouterr().out)
    assert (seen["state"], seen["exit_status"]) == ("FAILED", 2) and MARKER not in str(seen)


def test_regenerated_rows_and_offline_states_are_private_in_a_folder_that_stays_open(folder, dense, holds_marker):
    (rows := write_rows(folder / "rows.jsonl", [*ROWS, BAD_ROW])).chmod(0o600)
    config = write_config(folder, dense, data=DATA | {"files": [str(rows)], "regenerate": False})
    for name in ("out", "offline"):
        (folder / name).mkdir()
    with never_exposed(folder, holds_marker):
        draftline("regenerate", config, "--out", folder / "out/rows.jsonl")
        draftline("extract", config, f"handoff.offline={folder}/offline")
    assert {"hs_0.safetensors", "data-00000-of-00001.arrow"} <= modes_with_marker(folder, holds_marker).keys()
    assert {path.stat().st_mode & 0o777 for path in (folder / "out").iterdir()} == {0o600}
    assert [path.name for path, _ in open_to_others(folder / "offline")] == ["draftline.json"]
    assert {(folder / name).stat().st_mode & 0o777 for name in ("out", "offline")} == {0o755}


def test_a_cache_that_was_left_open_is_closed_when_it_is_next_used(folder, dense, holds_marker):
    (folder / "set").mkdir(0o700)
    write_rows(folder / "set/train.jsonl", ROWS)
    config = small_request(folder, dense, data=DATA | {"files": [{"hub": str(folder / "set")}], "regenerate": False})
    with never_exposed(folder, holds_marker):
        prepare_without_server(admitted(config))
    (folder / "cache/regenerated").mkdir()
    write_rows(folder / "cache/regenerated/any.jsonl", ROWS)
    for path in (folder / "cache").rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    prepare_without_server(admitted(config))
    modes = modes_with_marker(folder / "cache", holds_marker)
    assert (len(modes), {*modes.values()}) == (3, {0o600})


@pytest.mark.parametrize(("is_public", "mode"), [(True, 0o755), (False, 0o700)])
def test_in_the_model_cache_only_a_private_data_set_is_closed(folder, monkeypatch, is_public, mode):
    for name in ("hub/datasets--my--set", "hub/models--my--model", "my/set"):
        (folder / name).mkdir(parents=True)
    write_rows(folder / "my/set/train.jsonl", ROWS)
    monkeypatch.chdir(folder)  # `datasets` reads a folder as a repository.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr(sources, "public_among", lambda asked: {*asked} if is_public else set())
    sources.locate(Source(hub="my/set"), folder)  # data.cache_dir may be HF_HOME.
    names = ("hub", "hub/models--my--model", "hub/datasets--my--set")
    assert [(folder / name).stat().st_mode & 0o777 for name in names] == [0o755, 0o755, mode]


def test_a_new_volume_and_messages_that_quote_a_log_are_private(folder):
    lock = LivenessLock(folder / "states", "server")
    with lock.held():
        lock.write_message(MARKER)
    Report(target="any", setting="", failures={"an arm": MARKER}).write(folder)
    assert (lock.path.stat().st_mode & 0o777, list(open_to_others(folder))) == (0o600, [])
