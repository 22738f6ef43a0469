"""An error keeps its class and its parts on its way to another process."""

import json
import os
import pickle

import pytest

from commands import write_config
from draftline import api
from draftline.data.conversation import BadRow
from draftline.errors import BadInput, Diverged, DraftlineError, Killed, RetryableError, RunFailed, ServerFault, Stopped
from draftline.system.known_failures import explain
from draftline.system.processes import Child


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (BadInput("Two\nlines.", "Do this.", "Evidence"), BadInput),
        (Diverged("It is NaN.", step=7), Diverged),
        (Stopped("It was asked to."), Stopped),
        (RetryableError("No answer."), ServerFault),
        (BadRow("It is empty", ": []", "a.jsonl:3"), BadInput),
    ],
)
def test_an_error_survives_json_and_pickle(error, kind):
    received = DraftlineError.from_json(json.loads(json.dumps(error.as_json())))
    assert (type(received), str(received), received.as_json()) == (kind, str(error), error.as_json())
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_an_error_that_is_passed_on_keeps_its_step_and_is_no_longer_bad_input():
    diverged = Diverged("It is NaN.", step=7).passed_on("On node-1:")
    assert (type(diverged), diverged.cause, diverged.step) == (Diverged, "On node-1: It is NaN.", 7)
    assert type(BadInput("No such folder.").passed_on()) is RunFailed


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("It broke.\nBadly.", ("It broke.\nBadly.", None, "")),
        ("It ended. From /a.log:\n  KeyError", ("It ended.", None, "From /a.log:\n  KeyError")),
        ("It is full.\nWhat to do: Free space.\n\nNo space\nleft", ("It is full.", "Free space.", "No space\nleft")),
    ],
)
def test_an_earlier_release_s_error_gets_its_parts(tmp_path, text, parts):
    (tmp_path / "status.json").write_text(json.dumps({"state": "FAILED", "error": text, "exit_status": 2}))
    status = api.status(tmp_path)
    error = status.exception
    assert (status.error, type(error), (error.cause, error.remedy, error.details)) == (text, BadInput, parts)


def test_a_grandchild_s_death_reaches_the_launcher_as_its_class(tmp_path):
    (tmp_path / "dying.py").write_text("import signal; signal.raise_signal(signal.SIGKILL)")
    (tmp_path / "middle.py").write_text("""
import os
from draftline.system.command import run_command
from draftline.system.processes import Child
def main():
    (child := Child("vLLM", ["dying"], os.environ)).process.wait()
    raise child.failure()
run_command(main)
""")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    server = Child("The server", ["middle"], os.environ | {"PYTHONPATH": path}, tmp_path / "log")
    server.process.wait()
    error = server.failure()
    assert (type(error), error.cause) == (Killed, "The server ended with status 1. vLLM was killed by SIGKILL.")
    assert "dmesg" in explain(error).remedy


def test_the_api_raises_the_command_s_error_and_not_its_output(tmp_path, dense):
    config = write_config(tmp_path, dense)
    with pytest.raises(BadInput) as refusal:
        api.prepare(config, {"data.files": [str(tmp_path / "missing.jsonl")]})
    assert "missing.jsonl" in refusal.value.cause
    assert "draftline:" not in str(refusal.value)
    with pytest.raises(BadInput, match="ended with status 2") as refusal:
        api.regenerate(config, concurrency=0)
    assert "concurrency" in refusal.value.details
