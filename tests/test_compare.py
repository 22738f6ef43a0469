"""`draftline compare`, on made-up run folders."""

import json
import shutil

import pytest
from matplotlib.image import imread

from commands import draftline, small_job
from draftline import api
from draftline.monitor import compare_plot
from draftline.runs.checkpoints import Manifest
from draftline.runs.folder import RunFolder
from draftline.runs.status import State

STEP = {"waited": 0.5, "computing": 1, "tokens": 100, "flops": 1e9, "served_tokens": 9, "serving_seconds": 1}


def made_up_run(path, model, scores, seconds=2, fingerprint="same", margin=0.05, **sections):
    """It has ten steps for each score after the first, and a checkpoint at each of those."""
    job = small_job(model, model, run={"dir": str(path)}, **sections)
    (folder := job.folder).path.mkdir(parents=True)
    folder.start()
    folder.write_config(job.settings, job.chosen)
    for step in range(10 * len(scores) - 9):
        if step:
            folder.metrics.append(step=step, loss=9 / step, seconds=seconds, **STEP)
        if step % 10 == 0:
            score = scores[step // 10]
            interval = {"acceptance_low": score - margin, "acceptance_high": score + margin}
            folder.metrics.append(step=step, acceptance_length=score, validated_conversations=30, **interval)
        if step and step % 10 == 0:
            folder.checkpoint(step).mkdir(parents=True)
            values = {"data_fingerprint": fingerprint, "settings": job.settings.flat(), "acceptance_length": score}
            Manifest(step=step, **values).write(folder.checkpoint(step))
    folder.status.update(state=State.DONE, step=step, steps=step)
    return path


def test_it_shows_what_differs_the_scores_the_time_and_the_curves(tmp_path, dense):
    first = made_up_run(tmp_path / "a/run", dense, [1, 1.5, 1.6])
    second = made_up_run(tmp_path / "$b\x1b/run", dense, [1, 2.5, 2.25, 2], seconds=10, train={"lr": 0.5})
    RunFolder(second).status.update(other_verdicts={"replayed data": "worse"})
    said = draftline("compare", first, second).stdout
    rows = {" ".join(line.split()) for line in said.splitlines()}
    assert rows >= {
        "a/run $b\\x1b/run",
        "train.lr 0.001 0.5",
        "acceptance, best 1.600 (1.550 to 1.650) 2.500 (2.450 to 2.550)",
        "at step 20 10",
        "on other sets - replayed data: worse",
        "time in training steps 40 s 300 s",
        "$b\\x1b/run scores best, and its 95% interval lies above the others.",
    }
    assert ("train.passes" in said, "run.dir" in said) == (False, False)
    picture = imread(said.split("The curves are in ")[1].strip())
    assert all(
        (abs(picture[:, :, :3] * 255 - colour).max(-1) < 2).sum() > 500 for colour in ((31, 119, 180), (255, 127, 14))
    )

    data = json.loads(draftline("compare", first, second, "--json").stdout)
    assert (data["settings"], data["best"], data["is_clear"]) == ({"train.lr": [0.001, 0.5]}, str(second), True)
    assert data["runs"][1]["curves"]["acceptance_by_minute"][-1] == [5, 2]


def test_a_close_lead_is_not_called_clear_and_other_held_out_data_is_not_ranked(tmp_path, dense):
    first = made_up_run(tmp_path / "first", dense, [1, 1.5])
    close = api.compare([first, made_up_run(tmp_path / "close", dense, [1, 1.55])])
    assert (close.best.name, close.is_clear, "do not show that the lead is real" in str(close)) == (
        "close",
        False,
        True,
    )
    for other in (
        made_up_run(tmp_path / "data", dense, [1, 3], fingerprint="other"),
        made_up_run(tmp_path / "share", dense, [1, 3], data={"validation_share": 0.5}),
    ):
        comparison = api.compare([first, other])
        assert (comparison.best, "different held-out data" in str(comparison)) == (None, True)
    with (other / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 1\n')
    assert "damaged lines, which are left out: 1." in str(api.compare([first, other]))
    shutil.rmtree(other / "checkpoints")
    assert "nothing to rank yet" in str(api.compare([first, other]))


def test_the_picture_marks_each_best_checkpoint_and_says_if_the_runs_can_t_be_ranked(tmp_path, dense, monkeypatch):
    figures = []
    monkeypatch.setattr(compare_plot.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    first = made_up_run(tmp_path / "first", dense, [1, 2.5, 2], margin=0.25)
    for name in ("same", "other"):
        api.compare([first, made_up_run(tmp_path / name, dense, [1, 1.5, 1.75], fingerprint=name, margin=0.5)]).plot()
    marks = [line.get_xydata().tolist() for line in figures[0].axes[0].lines[2:]]
    assert marks == [[[10, 2.5]], [[10, 2.25], [10, 2.75]], [[20, 1.75]], [[20, 1.25], [20, 2.25]]]
    assert ["can't be ranked" in figure.get_suptitle() for figure in figures] == [False, True]


def test_bad_arguments_are_named(tmp_path, dense):
    first, second = (made_up_run(tmp_path / name, dense, [1, 2]) for name in "ab")
    for runs, message in (([first], "at least two"), ([first, first], "named twice"), ([first, tmp_path], "No run")):
        with pytest.raises(api.BadInput, match=message):
            api.compare(runs)
    with pytest.raises(api.BadInput, match="Choose another --plot"):
        api.compare([first, second]).plot(tmp_path / "absent/curves.png")
