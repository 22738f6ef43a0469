"""One command takes a run's drafter and new prompts through every stage, and is killed once in each."""

import json
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file

import targets
from commands import (
    draftline,
    kill_outright,
    read_metrics,
    read_status,
    small_job,
    started,
    wait_until,
    write_config,
    write_rows,
)
from drafters import save_random_drafter
from draftline import api
from draftline.drafter.store import load_drafter
from draftline.evaluation import table
from draftline.monitor.status import show_status
from draftline.runs.checkpoints import Manifest
from draftline.runs.drafters import first_serving_settings, read_spec
from draftline.runs.folder import RunFolder
from draftline.serving.advice import Advice
from draftline.target.config import read_target

pytestmark = pytest.mark.slow

ROWS = 300  # The engine answers 128 at a time, so a kill can come between two batches.


def kill_when(condition, config, run):
    """Starts the run, and kills every one of its processes at once. Returns the status at that moment."""
    began, log = time.time(), run.with_suffix(".log")
    with started("run", config, log=log) as process:
        wait_until(lambda: (status := read_status(run)).get("started", 0) > began and condition(status), process, log)
        kill_outright([process, *process.children(recursive=True)], run)
    return read_status(run)


def test_a_warm_start_survives_a_kill_in_each_stage_and_ends_with_a_verdict(tmp_path, dense, capsys):
    model, run = targets.sharpen(dense, tmp_path / "target"), tmp_path / "run"
    files = {
        name: str(write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"{words} {n}."} for n in range(count)]))
        for name, words, count in (("old", "Spell", 60), ("new", "Count to", ROWS), ("mine", "Sing verse", 12))
    }
    earlier = small_job(tmp_path / "earlier", model, data={"files": [files["old"]], "regenerate": True})
    save_random_drafter(earlier.folder.drafter, earlier.target)
    earlier.folder.write_config(earlier.settings, earlier.chosen)
    data = {"files": [files["new"]], "validation_files": [files["mine"]], "max_samples": None, "regenerate": True}
    data |= {"max_new_tokens": 16, "temperature": 0.3, "top_k": 2, "validation_share": 0.5, "validation_tokens": 600}
    data |= {"replay_share": 0.1}
    train = {"passes": 2, "lr": 3e-3, "anchors_per_token": 0.5, "checkpoint_every": 2, "keep_checkpoints": 99}
    config = write_config(tmp_path, model, drafter={"init": str(earlier.folder.path)}, data=data, train=train)

    def cached_rows():
        return [
            line for path in tmp_path.glob("cache/regenerated/*.jsonl") for line in path.read_text().split("\n")[:-1]
        ]

    status = kill_when(
        lambda status: (status["stage_progress"] or {}).get("total") == ROWS and len(cached_rows()) > 50, config, run
    )
    assert (status["stage"], status["stages"]) == ("regenerate", ["regenerate", "train", "compare", "export"])
    show_status(RunFolder(run), as_json=False)
    assert "stage 1 of 4 (regenerate)" in capsys.readouterr().out
    before = cached_rows()

    assert kill_when(lambda status: status["checkpoint_step"], config, run)["stage"] == "train"
    assert cached_rows()[: len(before)] == before
    assert len(cached_rows()) == ROWS + 12 + round(ROWS / 9)

    kill_when(lambda status: status["stage"] == "compare" and status["stage_progress"], config, run)
    compared, steps = (run / "comparison.jsonl").read_text(), [line["step"] for line in read_metrics(run)]
    assert steps == list(range(1, len(steps) + 1))
    output = draftline("run", config).stdout
    assert not list(run.glob("logs/worker-*"))  # Training had finished, so no worker was started.
    documents = [json.loads(line)["document"] for line in (run / "comparison.jsonl").open()]
    assert (run / "comparison.jsonl").read_text().startswith(compared)
    assert len(documents) == len(set(documents)) > compared.count("\n")

    verdict = json.loads((run / "verdict.json").read_text())
    assert (verdict["outcome"], verdict["is_paired"], read_status(run)["verdict"]) == ("better", True, "better")
    assert list(verdict["others"]) == ["mine.jsonl", "replayed data"]
    assert list(read_status(run)["other_verdicts"]) == list(verdict["others"])
    assert f"On mine.jsonl: {read_status(run)['other_verdicts']['mine.jsonl']}." in draftline("status", run).stdout
    assert "acceptance_length/mine.jsonl" in read_metrics(run, "acceptance_length")[0]
    assert all(words in output for words in ("Verdict: better", "On mine.jsonl:"))
    assert '"temperature": 0.3' in str(Advice.read(RunFolder(run)).line)
    check_evaluate(run, model, files, verdict, capsys)
    check_an_earlier_best_step_is_exported(config, run, model)


def check_evaluate(run, model, files, verdict, capsys):
    """It takes the sampling from the drafter, scores as the verdict did, and knows what was trained on."""
    drafters, options = [run, run.parent / "earlier/run"], api.Options(16, max_samples=100)
    trained, start = api.evaluate(drafters, model, [files["new"], files["mine"]], options)
    assert (trained.temperature, trained.top_k) == (0.3, 2)
    unset = str(run.parent / "earlier/run/drafter")  # It has no settings, as a published drafter has none.
    assert first_serving_settings([unset, str(run / "drafter")]).top_k == 2
    assert trained.acceptance_length == pytest.approx(verdict["held_out"]["best"]["value"], rel=0.1)
    assert start.over_first_by_source[files["new"]].interval[1] < 1
    assert "outcome against the first worse" in " ".join(table.as_text([trained, start]).split())
    assert start.trained_prompts == 0 < 30 < trained.trained_prompts < 70
    assert f"was trained on {trained.trained_prompts} of these 100 prompts" in capsys.readouterr().err


def check_an_earlier_best_step_is_exported(config, run, model):
    """An earlier checkpoint is given the best score. The run is then killed while it exports that one."""
    earlier = sorted(run.glob("checkpoints/step-*"))[-2]
    Manifest.read(earlier).model_copy(update={"acceptance_length": 9.0}).write(earlier)
    kill_when(lambda status: status["stage"] == "export", config, run)
    shutil.rmtree(run.parent / "earlier")  # The comparison is complete, and no longer needs the starting drafter.
    assert f'"model": "{run}/best"' in draftline("run", config).stdout
    drafter, _ = load_drafter(str(earlier), read_spec(str(earlier), read_target(str(model))))
    torch.testing.assert_close(load_file(run / "best/model.safetensors"), drafter.state_dict(), rtol=0, atol=0)
