"""Real runs are watched on the page, and every command that it advises is run as it is shown."""

import re
import shlex
from contextlib import ExitStack

import pytest
from pages import monitoring, opened
from playwright.sync_api import expect

import targets
from commands import (
    draftline,
    in_each_process,
    kill_outright,
    read_metrics,
    read_status,
    started,
    wait_until,
    write_config,
    write_rows,
)
from draftline import api
from draftline.runs.folder import RunFolder

pytestmark = pytest.mark.slow

ROWS, NEW_TOKENS = 150, 16
# The target writes three tokens of each response, and then waits.
BRAKE = """
import itertools, time, torch
calls = itertools.count(1)
def brake(module, _inputs):
    if type(module).__name__.endswith("ForCausalLM") and next(calls) > 3:
        time.sleep(600)
torch.nn.modules.module.register_module_forward_pre_hook(brake)
"""


def advised(page, purpose):
    """Returns the arguments of the command that the page shows under these words."""
    program, *arguments = shlex.split(page.locator(f".commands dt:has-text('{purpose}') + dd").inner_text())
    assert program == "draftline"
    return arguments


@pytest.fixture
def config(tmp_path, dense):
    rows = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Count to {n}."} for n in range(ROWS)])
    data = {"files": [str(rows)], "max_samples": None, "regenerate": True, "max_new_tokens": NEW_TOKENS}
    run = {"dir": str(tmp_path / "my run"), "skip_checks": ["states"]}
    train = {"passes": 4, "lr": 3e-3, "anchors_per_token": 0.5, "validate_every": 1000}
    model = targets.sharpen(dense, tmp_path / "target")
    return write_config(tmp_path, model, run=run, data=data | {"validation_share": 0.3}, train=train)


def test_a_run_is_killed_stopped_and_made_worse_and_each_time_the_page_s_advice_works(
    tmp_path, config, browser, monkeypatch
):
    run, log = tmp_path / "my run", tmp_path / "log"
    in_each_process(tmp_path, monkeypatch, BRAKE)
    with ExitStack() as watching:
        with started("run", config, log=log) as command:
            monkeypatch.undo()
            wait_until(lambda: read_status(run), command, log)
            page = watching.enter_context(opened(browser, watching.enter_context(monitoring(RunFolder(run)))))
            check_regeneration_moves_before_any_row_is_finished(page, run)
            kill_outright([command, *command.children(recursive=True)], run)
        expect(page.locator("#resume")).to_contain_text("goes on with the next row")
        expect(page.locator("#failure, #figures").filter(has_text="checkpoint")).to_have_count(0)

        with started(*advised(page, "Resume it"), log=log) as command:
            wait_until(lambda: read_status(run)["step"] > 1, command, log)
            command.terminate()
            assert command.wait(60) == 75
        step = read_status(run)["step"]
        expect(page.locator("#next")).to_contain_text(f"goes on after step {step}.")
        draftline(*advised(page, "Resume it"))
        assert [line["step"] for line in read_metrics(run) if line["steps_since_start"] == 1] == [1, step + 1]

        expect(page.locator("#verdict")).to_contain_text("Verdict: better")
        draftline(*advised(page, "Export it"))
        assert (tmp_path / "my run-drafter/model.safetensors").exists()
    check_a_worse_drafter(tmp_path, config, browser, run)


def check_regeneration_moves_before_any_row_is_finished(page, run):
    moving = re.compile(rf"rows0 of {ROWS}Tokens written in this start[1-9]\d*Time left in this stage\d+ (s|min)$")
    expect(page.locator("#figures")).to_have_text(moving, timeout=200_000)
    expect(page.locator("#state")).to_have_text("REGENERATING")
    said = draftline("status", run).stdout
    assert re.search(rf"REGENERATING, .* 0 of {ROWS} rows, [1-9]\d* tokens, about \d+ (s|min) left", said)
    progress = read_status(run)["stage_progress"]
    assert progress["in_flight"] == pytest.approx(progress["tokens"] / NEW_TOKENS)


def check_a_worse_drafter(tmp_path, config, browser, start):
    """A learning rate that is far too high ruins the first run's drafter."""
    run, log, activities = tmp_path / "ruined", tmp_path / "log", {}
    ruinous = [f"run.dir={run}", f"drafter.init={start}", "train.lr=0.9", "train.max_steps=3", "data.replay_share=0"]

    def note_activity():
        status = read_status(run)
        activities.setdefault(status.get("stage"), set()).add(status.get("activity"))
        return status.get("state") == "DONE"

    with started("run", config, *ruinous, log=log) as command:
        wait_until(note_activity, command, log)
        assert command.wait(60) == 0
    assert activities["export"] == {"starting the export stage", "done"}
    assert "vllm serve" not in log.read_text()

    comparison = api.compare([run, start])
    with monitoring(RunFolder(run), RunFolder(start)) as url, opened(browser, url) as page:
        expect(page.locator("#verdict")).to_contain_text("Verdict: worse")
        expect(page.locator("#next")).not_to_contain_text("serve-drafter")
        expect(page.locator("#ranking")).to_have_text("my run scores best, and its 95% interval lies above the others.")
        for compared in comparison.runs:
            expect(page.locator("#scores")).to_contain_text(f"{compared.name}{compared.best} at step")
        draftline(*advised(page, "Train again"))
    again = RunFolder(tmp_path / "ruined-again")
    assert (again.observe().state, again.read_settings().train.lr) == ("DONE", 0.3)
