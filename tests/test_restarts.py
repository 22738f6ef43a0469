"""A server of the run's own that hangs is killed, with all that it has started, and started again."""

import os
import time

import psutil
import pytest

from commands import child_of, read_status, started, wait_until, write_config
from draftline.system.processes import Child, Service


@pytest.mark.slow
def test_a_run_goes_on_after_its_server_has_hung(tmp_path, dense):
    handoff = {"quota": "8MiB", "timeout_seconds": 3}
    config = write_config(tmp_path, dense, train={"epochs": 5000, "window_tokens": 300}, handoff=handoff)
    run, log = tmp_path / "run", tmp_path / "log"
    with started("run", config, log=log) as command:
        wait_until(lambda: read_status(run).get("step"), command, log)
        (hung := child_of(command, "server")).suspend()
        wait_until(lambda: "has passed the probe" in log.read_text(), command, log)
        goal = read_status(run)["step"] + 10
        wait_until(lambda: read_status(run)["step"] > goal, command, log)
        assert not hung.is_running()
    assert log.read_text().count("left a request unanswered for its whole time limit, and was killed") == 1
    assert read_status(run)["skipped_documents"] == 0


def test_a_restart_ends_the_server_s_other_process_groups_and_is_not_repeated(tmp_path):
    """vLLM runs in a group of its own, and would keep the GPU's memory and the port."""
    (tmp_path / "stuck.py").write_text(
        "import subprocess, time\nsubprocess.Popen(['sleep', '20'], start_new_session=True)\ntime.sleep(20)"
    )
    report, said, env = tmp_path / "report", [], os.environ | {"PYTHONPATH": str(tmp_path)}
    report.touch()  # An earlier run has left it.
    service = Service(lambda: Child("It", ["stuck"], env), lambda: True, 2, said.append, report)
    first = psutil.Process(service.child.process.pid)
    try:
        while not (descendants := first.children()):
            time.sleep(0.02)
        assert not any(service.has_ended() for _ in range(3)) and not said
        report.touch()
        assert not any(service.has_ended() for _ in range(3)) and len(said) == 1
        survivors = psutil.wait_procs([first, *descendants], timeout=2)[1]
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in survivors)
    finally:
        service.child.stop(grace_seconds=0)
