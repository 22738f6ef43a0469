"""A request to stop is never lost. Each test is a real process, which signals itself at the worst moment."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, time, weakref
from pathlib import Path
from draftline.system.command import run_command
from draftline.runs.folder import RunFolder

folder = RunFolder(Path(sys.argv[1]))

def request(name):
    signal.raise_signal(signal.Signals[name])

class Finalized:
    def __init__(self, name):
        self.name = name
    def __del__(self):
        request(self.name)

def in_a_callback(name):
    weakref.finalize(set(), request, name)

def caught(name):
    try:
        request(name)
    except BaseException:
        pass

def stoppable(work, save=lambda: None):
    try:
        work()
        time.sleep(30)
        print("never stopped")
    except KeyboardInterrupt:
        save()
        print("saved")
        sys.exit(7)

def repeat_sigterm():
    for _ in range(4):  # This outlasts several reminders.
        request("SIGTERM")
        try:
            raise FileNotFoundError
        except OSError:
            time.sleep(0.2)
"""


def outcome(folder, main):
    script = f"{PROGRAM}\n{main}\nrun_command(main)"
    ended = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, timeout=120)
    return ended.returncode, ended.stdout + ended.stderr


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("swallow", ["Finalized", "in_a_callback", "caught"])
def test_a_swallowed_request_still_stops_and_sigterm_does_not_interrupt_the_saving(tmp_path, swallow, name):
    main = f"def main(): stoppable(lambda: bool({swallow}({name!r})), repeat_sigterm)"
    assert outcome(tmp_path, main) == (7, "saved\n")


@pytest.mark.parametrize("send", ["request", "Finalized"])
def test_a_second_ctrl_c_does_not_wait_for_the_saving(tmp_path, send):
    main = f"""
def main():
    try:
        stoppable(lambda: request("SIGTERM"), lambda: (bool({send}("SIGINT")), time.sleep(30)))
    except KeyboardInterrupt:
        sys.exit("cut short")
"""
    assert outcome(tmp_path, main) == (1, "cut short\n")


def test_a_stop_file_is_heeded_though_a_library_ignored_signals_for_a_while(tmp_path):
    main = """
from draftline.launch.context import _watching_stop_requests
def ignoring():
    seen = []
    ours = signal.signal(signal.SIGTERM, lambda *_: seen.append(True))
    folder.stop_request.touch()
    while not seen:
        time.sleep(0.01)
    signal.signal(signal.SIGTERM, ours)
def main():
    with _watching_stop_requests(folder):
        stoppable(ignoring, repeat_sigterm)
"""
    assert outcome(tmp_path, main) == (7, "saved\n")


@pytest.mark.parametrize("moment", ["before", "after_in_parent", "after_in_child", None])
def test_a_request_around_the_supervisor_s_fork_stops_the_launcher(tmp_path, moment):
    """Python ignores an exception in a fork's hooks. With no moment, the request was swallowed before the fork."""
    prepare = f"os.register_at_fork({moment}=lambda: request('SIGTERM'))" if moment else "caught('SIGTERM')"
    main = f"""
from draftline.launch.supervisor import supervise
def work():
    {prepare}
    supervise(folder)
def main(): stoppable(work)
"""
    assert outcome(tmp_path, main) == (7, "saved\n")


def test_a_request_while_detaching_also_stops_the_background_process(tmp_path):
    main = """
from draftline.launch.supervisor import detach
def work():
    os.register_at_fork(after_in_parent=lambda: request("SIGINT"))
    detach(folder)
def main():
    foreground = os.getpid()
    stoppable(work, lambda: os.getpid() == foreground and print(os.waitstatus_to_exitcode(os.wait()[1])))
"""
    assert outcome(tmp_path, main) == (7, "7\nsaved\n")
