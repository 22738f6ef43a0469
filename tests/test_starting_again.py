"""A run is started again, or read, when it has finished, has diverged, or has a damaged file."""

import json
import random
import re
import shlex
import shutil
import time
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

import targets
from commands import admitted, assert_same_bits, draftline, read_metrics, read_status, write_config, write_rows
from drafters import save_random_drafter
from draftline.config import load_config
from draftline.data.trained_prompts import trained_prompts
from draftline.errors import BadInput, Diverged, DraftlineError, RunFailed
from draftline.jobs.resume import check_settings
from draftline.launch.admission import admit
from draftline.launch.continuation import continued_config
from draftline.launch.divergence import recovering_from_divergence
from draftline.launch.prepare import prepare_without_server
from draftline.launch.restart import Restart
from draftline.launch.stop import stop
from draftline.monitor.compare import compare
from draftline.monitor.next_steps import next_steps
from draftline.monitor.prometheus import exposition
from draftline.monitor.snapshot import Snapshot
from draftline.monitor.status import show_logs, show_status
from draftline.monitor.web import Monitor
from draftline.planning.measured import measure
from draftline.publishing.export import export
from draftline.runs.checkpoints import Manifest, step_of
from draftline.runs.folder import RunFolder
from draftline.runs.status import State
from draftline.target.config import read_target

pytestmark = pytest.mark.slow


def contents(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory, dense):
    """A finished warm start on regenerated data, which stores every kind of file that a run can."""
    folder, model = tmp_path_factory.mktemp("restart"), targets.sharpen(dense, tmp_path_factory.mktemp("t") / "target")
    start = save_random_drafter(tmp_path_factory.mktemp("start") / "drafter", read_target(str(model)))
    prompts = write_rows(tmp_path_factory.mktemp("data") / "a.jsonl", [{"prompt": f"Sing {n}."} for n in range(40)])
    data = {"files": [str(prompts)], "max_samples": None, "regenerate": True, "max_new_tokens": 12}
    train = {"batch_tokens": 160, "checkpoint_every": 6, "validate_every": 6}
    config = write_config(folder, model, drafter={"init": start}, data=data | {"validation_share": 0.2}, train=train)
    draftline("run", config)
    return config, shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "all")


@pytest.fixture
def config(original):
    """The run's files name their own folder, so each test gets them back in the same place."""
    restore(*original)
    return original[0]


@pytest.fixture
def run(config):
    return RunFolder(config.parent / "run")


def restore(config, copy):
    shutil.rmtree(config.parent)
    shutil.copytree(copy, config.parent)


def test_a_start_that_finds_the_run_finished_or_is_refused_changes_nothing(config, run):
    before, steps, began = contents(run.path), read_status(run.path)["step"], time.time()
    refused = draftline("run", config, "data.files=[sample:code]", "--detach", status=2).stderr
    assert all(words in refused for words in ("the prepared data is not the same", "draftline continue"))
    assert not run.has_started_since(began)
    done = draftline("run", config, f"train.max_steps={steps + 19}")
    assert "Verdict: " in done.stdout
    assert f"has already finished, at step {steps}," in done.stderr
    assert f"draftline continue {run.path} {run.path}-more --steps 19" in done.stderr
    assert run.has_started_since(began)
    assert contents(run.path) == before


def test_a_run_is_continued_with_more_steps_and_new_data_and_replays_the_old(config, run, tmp_path):
    before, new = contents(run.path), write_rows(tmp_path / "b.jsonl", [{"prompt": f"Add {n}."} for n in range(12)])
    said = draftline("continue", run.path, tmp_path / "more", "--steps=9", f"data.files=[{new}]").stdout
    assert re.search(r"A verdict needs 10 held-out .*\n.*Replay gives \d+% of the training documents", said)
    old, more = load_config(run.config), load_config(tmp_path / "more/config.yaml")
    assert (more.drafter.init, more.data.replay_files) == (str(run.trained_drafter()), old.data.files)
    assert (read_status(tmp_path / "more")["state"], len(read_metrics(tmp_path / "more"))) == ("DONE", 9)
    assert more.train.lr < old.train.lr
    assert contents(run.path) == before
    again = admitted(continued_config(run.path, tmp_path / "more", 9, [f"data.files=[{new}]"]))
    assert Restart.check(again).is_finished
    with pytest.raises(BadInput, match="needs a folder of its own"):
        continued_config(run.path, run.path, None, [])


def test_a_run_with_a_larger_share_is_not_judged_on_what_its_start_was_trained_on(run, tmp_path):
    more = RunFolder(tmp_path / "more")
    said = draftline("continue", run.path, more.path, "--steps=2", "data.validation_share=0.7").stdout
    grouping = prepare_without_server(admitted(load_config(more.config))).corpus.grouping
    groups, known = grouping.groups, grouping.known(trained_prompts(str(run.drafter)))
    judged = {groups[line["document"]] for line in more.comparison.read()}
    assert re.search(r"held-out conversations of data.files\. .* The verdict leaves those conversations out", said)
    assert (bool(judged), judged & set(known)) == (True, set())


def test_runs_that_differ_only_in_replay_can_be_ranked(run, tmp_path):
    new = write_rows(tmp_path / "b.jsonl", [{"prompt": f"Add {n}."} for n in range(12)])
    for name, share in (("some", 0.25), ("none", 0)):
        overrides = [f"data.files=[{new}]", f"data.replay_share={share}"]
        draftline("continue", run.path, tmp_path / name, "--steps=2", *overrides)
    comparison = compare([tmp_path / "some", tmp_path / "none"])
    assert len({compared.data_fingerprint for compared in comparison.runs}) == 2
    assert comparison.best
    assert not compare([run.path, tmp_path / "some"]).best


def test_the_advice_for_a_run_that_was_moved_names_its_new_place(run, tmp_path):
    moved = RunFolder(run.path.rename(tmp_path / "moved"))
    moved.status.update(state=State.STOPPED)
    assert "was moved or copied" in draftline("run", moved.config, status=2).stderr
    (step,) = next_steps(moved, moved.observe(), None)
    assert "Resuming after" in draftline(*shlex.split(step.command)[1:]).stdout
    assert (moved.observe().state, run.path.exists()) == (State.DONE, False)


def zero_a_page(content, rng):
    start = rng.randrange(len(content))
    return content[:start] + bytes(len(content[start : start + 4096])) + content[start + 4096 :]


def change_a_digit(content, rng):
    at = rng.choice([match.start() for match in re.finditer(rb"[1-8]", content)] or [0])
    return content[:at] + bytes([content[at] ^ 1 if content[at] != ord("1") else ord("2")]) + content[at + 1 :]


def tear_a_line(content, rng):
    at = rng.randrange(len(content))
    return content[:at] + b"\n\n\xff" + content[at:]


DAMAGE = {
    "deleted": lambda content, rng: None,
    "emptied": lambda content, rng: b"",
    "cut": lambda content, rng: content[: rng.randrange(len(content))],
    "zeroed": zero_a_page,
    "digit": change_a_digit,
    "torn": tear_a_line,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_whichever_file_is_damaged_each_command_is_right_or_says_why_not(original, config, run, kind):
    loaded = load_config(config)
    documents, last = prepare_without_server(admitted(loaded)).corpus.table.to_pylist(), run.checkpoints()[-1]
    best = run.checkpoint(run.step_in(run.trained_drafter()))
    weights = {name: weight.clone() for name, weight in load_file(run.trained_drafter() / "model.safetensors").items()}
    stored = {path: content for path, content in contents(config.parent).items() if content and path != config}
    assert len(stored) > 20

    def check_start():
        restart = Restart.check(admitted(loaded))
        assert not restart.data or restart.data.corpus.table.to_pylist() == documents
        is_needed = last in path.parents or run.drafter / "model.safetensors" == path
        assert not (is_needed and restart.is_finished)
        assert (restart.progress["step"] == step_of(last)) == (last not in path.parents)

    def check_export():
        export(run.path, out := config.parent / "out")
        assert best not in path.parents
        torch.testing.assert_close(load_file(out / "model.safetensors"), weights, rtol=0, atol=0)

    def check_page(run):
        json.dumps(Monitor(run).state(), allow_nan=False)
        exposition(Snapshot.of(run))

    # Each command is listed with the files that it needs. Only damage to those may make it refuse.
    readers = (
        (check_export, [*best.iterdir(), *run.path.glob("checkpoints/*/manifest.json")]),
        (lambda: check_page(RunFolder.find(run.path)), [run.status.path]),
        (lambda: show_status(RunFolder.find(run.path), as_json=False), [run.status.path]),
        (lambda: show_logs(RunFolder.find(run.path), follow=False), [run.status.path]),
        (lambda: str(compare([run.path, original[1] / "run"])), [run.status.path]),
        (run.trained_drafter, [run.drafter_checksums, *run.trained_drafter().iterdir()]),
        (lambda: measure(RunFolder.find(run.path)), stored),  # The run may have too few steps for a plan.
    )
    for path, content in stored.items():
        damaged = DAMAGE[kind](content, random.Random(f"{kind} {path.name}"))
        path.unlink() if damaged is None else path.write_bytes(damaged)
        print(path)
        check_start()
        stop(run)
        trained_prompts(str(run.drafter))
        for command, needs in readers if run.path in path.parents else ():  # Only a start reads the cache.
            with suppress(*[DraftlineError] * (path in needs)):
                command()
        restore(*original)


def test_with_every_other_file_damaged_a_run_resumes_to_the_same_bits(original, config, run):
    shutil.rmtree(run.checkpoints()[-1])
    metrics = run.metrics.path.read_bytes()
    for path, content in contents(config.parent).items():
        if content and path != config and "checkpoints" not in path.parts:
            damage = change_a_digit if "regenerated" in path.parts else zero_a_page
            path.write_bytes(damage(content, random.Random(path.name)))
    run.metrics.path.write_bytes(b"\n" + metrics.replace(b"\n", b'\n{"step": 2, "lo\0\0\n', 1))
    said = draftline("run", config).stdout
    warnings = (
        "was damaged, so the data was prepared again",
        "damaged lines, which are left out: 1.",
        "drafter is damaged",
    )
    assert [words for words in (*warnings, "Resuming after step") if words not in said] == []
    assert_same_bits(run.path, original[1] / "run")
    assert run.verdict.read_text() == (original[1] / "run/verdict.json").read_text()


def test_a_manifest_with_any_value_changed_is_not_believed(run):
    file = (last := run.checkpoints()[-1]) / "manifest.json"
    values = json.loads(file.read_text())
    changes = {"step": 1, "acceptance_length": 9, "skipped_steps": 1, "settings": values["settings"] | {"train.lr": 1}}
    for key, value in changes.items():
        file.write_text(json.dumps(values | {key: value}))
        assert Manifest.read(last) is None
    with pytest.raises(BadInput, match="that may be the best checkpoint"):
        export(run.path, run.path.with_name("best"), checkpoint="best")
    assert f"{last} has a damaged manifest.json" in draftline("status", run.path).stdout
    file.write_text(json.dumps(values))
    assert Manifest.read(last).step == step_of(last)


def test_a_resumed_run_shows_its_checkpoint_s_figures_while_it_loads(config, run):
    shutil.rmtree(run.checkpoints()[-1])
    step = step_of(run.checkpoints()[-1])
    run.start(**Restart.check(admitted(load_config(config))).progress)
    status = run.status.read()
    assert (status.state, status.step, status.steps) == ("LOADING", step, read_metrics(run.path)[-1]["step"])
    assert status.loss == read_metrics(run.path)[step - 1]["loss"]
    assert status.acceptance_length == run.metrics.validations()[step]["acceptance_length"]


def test_after_a_divergence_the_advice_resumes_from_the_last_sound_checkpoint(config, run):
    job, _ = admit(load_config(config), "own")
    *_, sound, spoilt = run.checkpoints()
    lines = run.metrics.read()  # The loss blows up once, and then looks ordinary again, as that of a dead network does.
    next(line for line in lines if line["step"] == step_of(sound) + 2)["loss"] = 1e9
    write_rows(run.metrics.path, lines)
    with pytest.raises(BadInput, match=r"train\.lr was"):
        check_settings(job.with_values({"train.lr": 1e-4}), run.latest_checkpoint())
    with pytest.raises(RunFailed, match=f"from step {step_of(spoilt)} on") as failure, recovering_from_divergence(job):
        raise Diverged("The held-out loss is not finite.", step=step_of(spoilt) + 9)
    with pytest.raises(BadInput, match=r"train\.lr was"):
        check_settings(job.with_values({"train.lr": 1}), run.latest_checkpoint())

    run.metrics.path.unlink()  # The verdict of a warm start does not need it either.
    run.status.fail(failure.value)
    _, *advice = shlex.split(Snapshot.of(run).next_steps[0].command)
    assert f"What to do: Add {re.search(r'train.lr=[^ ]+', ' '.join(advice))[0]} to" in str(failure.value)
    assert f"Resuming after step {step_of(sound)}." in draftline(*advice).stdout
    assert (read_status(run.path)["state"], run.latest_checkpoint().settings.train.lr) == ("DONE", 0.00033)
    assert (len(list(run.path.glob("checkpoints/diverged-*"))), run.diverged.exists()) == (1, False)
