"""A run works on the rows that were there when it began, and a warm start replays them."""

import datetime
import json
import shutil
from functools import partial

import pyarrow as pa
import pytest
from pyarrow import parquet

import targets
from commands import (
    admitted,
    assert_same_bits,
    draftline,
    save_manifest,
    small_job,
    small_request,
    write_config,
    write_rows,
)
from drafters import save_random_drafter
from draftline.config import load_config
from draftline.config.schema import Source
from draftline.data import prepare as preparing
from draftline.data import snapshot as snapshots
from draftline.data.conversation import BadRow
from draftline.data.corpus import MAIN, REPLAY
from draftline.data.prepare import prepare_corpus
from draftline.data.rows import check_sources
from draftline.data.snapshot import take
from draftline.data.sources import locate
from draftline.errors import BadInput
from draftline.launch.prepare import keep_data, prepare_without_server
from draftline.launch.restart import Restart
from draftline.planning.workload import estimate_workload
from draftline.runs.folder import RunFolder


def pairs(name, count):
    return [{"prompt": f"{name} {n}", "response": f"It is {name} {n}."} for n in range(count)]


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def prompts(snapshot):
    return [record.parse().messages[0]["content"] for record in snapshot.records()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def request(folder, target, files, init=None, **data):
    data = {"files": list(map(str, files)), "max_samples": None} | data
    return small_request(folder, target, data=data, drafter={"init": init and str(init)})


def begin(config):
    """Leaves in the run's folder what a start does, with a drafter in place of the training."""
    inputs = admitted(config)
    folder = inputs.job.folder
    folder.path.mkdir(parents=True)
    folder.write_config(inputs.job.settings, inputs.job.chosen)
    inputs.keep(folder.rows)
    save_random_drafter(folder.drafter, inputs.job.target)
    return inputs


CHANGES = {
    "grown": lambda path: append(path, json.dumps(pairs("new", 1)[0]) + '\n{"prompt": "ha'),
    "truncated": lambda path: path.write_text(""),
    "rotated": lambda path: (path.rename(path.with_name("log.1")), write_rows(path, pairs("new", 50))),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("has_checkpoint", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_run_keeps_its_rows_whatever_happens_to_the_files_and_the_cache(tmp_path, dense, change, has_checkpoint):
    log, checks = write_rows(tmp_path / "log", pairs("old", 60)), write_rows(tmp_path / "checks", pairs("check", 9))
    config = request(tmp_path, dense, [log], max_samples=40, validation_files=[str(checks)])
    first = prepare_without_server(inputs := begin(config))
    if has_checkpoint:
        save_manifest(inputs.job, data_fingerprint=first.fingerprint)
    assert admitted(config).notice is None
    for path in (log, checks):
        CHANGES[change](path)
    shutil.rmtree(tmp_path / "cache")
    again = admitted(config)
    assert prepare_without_server(again).fingerprint == first.fingerprint
    assert f"{log} has changed" in again.notice and "draftline continue" in again.notice
    assert next(again.parts[MAIN].records()).origin.startswith(f"{log}, line ")
    assert not any(path.stat().st_mode & 0o077 for path in inputs.job.folder.rows.iterdir())


def test_files_may_move_but_other_data_is_refused_and_changes_nothing(tmp_path, dense):
    log = write_rows(tmp_path / "log", pairs("old", 30))
    data = prepare_without_server(inputs := begin(request(tmp_path, dense, [log])))
    (checkpoint := inputs.job.folder.checkpoint(1)).mkdir(parents=True)
    (checkpoint / "weights.safetensors").write_text("Any part")
    save_manifest(inputs.job, data_fingerprint=data.fingerprint)
    before = contents(inputs.job.folder.path)
    for rows in (pairs("other", 30), pairs("old", 31)):
        with pytest.raises(BadInput, match="the prepared data is not the same"):
            Restart.check(admitted(request(tmp_path, dense, [write_rows(tmp_path / "other", rows)])))
    assert contents(inputs.job.folder.path) == before

    CHANGES["grown"](moved := log.rename(tmp_path / "moved"))
    inputs = admitted(request(tmp_path, dense, [moved]))
    keep_data(inputs, Restart.check(inputs).data)
    moved.unlink()
    assert Restart.check(admitted(request(tmp_path, dense, [moved]))).data.fingerprint == data.fingerprint


def test_a_link_to_the_current_log_may_be_pointed_elsewhere(tmp_path, dense):
    (link := tmp_path / "current").symlink_to(write_rows(tmp_path / "monday", pairs("old", 3)))
    begin(config := request(tmp_path, dense, [link]))
    link.unlink()
    link.symlink_to(write_rows(tmp_path / "tuesday", pairs("new", 3)))
    assert prompts(admitted(config).parts[MAIN]) == ["old 0", "old 1", "old 2"]


def test_data_that_was_refused_can_be_mended_in_place(tmp_path, dense):
    log = write_rows(tmp_path / "log", pairs("old", 2))
    folder = begin(config := request(tmp_path, dense, [log])).job.folder
    folder.status.fail(BadInput("Too many rows are bad."))
    write_rows(log, pairs("new", 2))
    assert prompts(admitted(config).parts[MAIN]) == ["new 0", "new 1"]


@pytest.mark.parametrize("change", ["truncated", "rotated", "gone", "grown"])
def test_a_file_that_changes_while_it_is_read_is_never_cached_in_part(tmp_path, dense, monkeypatch, change):
    log, real = write_rows(tmp_path / "log", pairs("old", 20)), snapshots.choose_rows
    whole, job = log.read_bytes(), small_job(tmp_path, dense, data={"files": [str(log)], "max_samples": None})

    def change_after_counting(*arguments):
        monkeypatch.undo()
        write_rows(log, pairs("old", 5)) if change == "truncated" else CHANGES[change](log)
        return real(*arguments)

    monkeypatch.setattr(snapshots, "choose_rows", change_after_counting)
    if change == "gone":
        with pytest.raises(BadInput, match="Can't read the data file"):
            prepare_corpus(job, None, lambda _: None)
    else:
        documents = prepare_corpus(job, None, lambda _: None)[1].documents
        assert documents == {"truncated": 5, "rotated": 50, "grown": 20}[change]
    log.write_bytes(whole)
    assert prepare_corpus(job, None, lambda _: None)[1].documents == 20


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "a", "response": "It is."}\n{"prompt": "b", "resp',
        "prompt,response\na,It is.\nb",
        'prompt,response\na,It is.\nb,"It',
    ],
)
def test_a_half_written_last_line_is_not_a_bad_row(tmp_path, dense, text):
    (log := tmp_path / "log").write_text(text)
    job = small_job(tmp_path, dense, data={"files": [str(log)], "max_bad_share": 0})
    report = prepare_corpus(job, None, lambda _: None)[1]
    assert (report.documents, report.sources[0].read, report.rejects) == (1, 1, None)
    assert "1 left out, as the last line" in str(report)
    append(log, "\n")
    with pytest.raises(BadInput, match=r"line \d"):
        prepare_corpus(job, None, lambda _: None)


def test_a_half_written_line_gives_the_bytes_that_a_bad_row_in_its_place_does(tmp_path, dense, monkeypatch):
    monkeypatch.setattr(preparing, "BATCH", 4)
    files = [write_rows(tmp_path / name, pairs(name, 10)) for name in "ab"]
    job = small_job(tmp_path, dense, data={"files": list(map(str, files)), "max_samples": None})
    fingerprints = []
    for text in ('{"prompt": "ha', "\n"):
        append(files[0], text)
        fingerprints.append(prepare_corpus(job, None, lambda _: None)[1].fingerprint)
    assert fingerprints[0] == fingerprints[1]


def test_a_folder_of_logs_may_hold_one_that_was_just_rotated(tmp_path):
    write_rows(tmp_path / "log.1", pairs("old", 2))
    (tmp_path / "log").touch()
    check_sources([source := Source(path=str(tmp_path))])
    assert prompts(take([source], None, 0)) == ["old 0", "old 1"]


def test_a_snapshot_gives_the_rows_that_the_files_do(tmp_path):
    call = {"function": {"name": "f", "arguments": {"day": datetime.date(2026, 1, 2)}}}
    turns = [{"role": "user", "content": "é\t\n"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    parquet.write_table(pa.Table.from_pylist([{"messages": turns, "blob": b"\xff"}]), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("prompt,response\nprompt,response\na,b\n")
    (tmp_path / "c.jsonl").write_bytes(b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xff"}\n')
    source = Source(path=str(tmp_path))
    ours, theirs = (
        [str(row) if isinstance(row := record.parse(), BadRow) else row for record in rows.records()]
        for rows in (take([source], None, 0), locate(source))
    )
    assert (ours, len(ours)) == (theirs, 5)


@pytest.mark.parametrize("change", CHANGES)
def test_a_warm_start_replays_the_old_rows_wherever_the_file_and_the_run_have_gone(tmp_path, dense, change):
    log = write_rows(tmp_path / "log", pairs("old", 10))
    earlier = begin(request(tmp_path / "a", dense, [log])).job.folder.path.rename(tmp_path / "moved")
    CHANGES[change](log)
    new = log if change == "rotated" else write_rows(tmp_path / "new", pairs("new", 50))
    inputs = admitted(request(tmp_path / "b", dense, [new], earlier))
    assert prompts(inputs.parts[REPLAY]) == [f"old {n}" for n in range(10)]
    assert inputs.job.data.replay_files == (Source(path=str(log)),)


def test_rows_that_the_new_data_has_too_are_not_replayed(tmp_path, dense):
    log = write_rows(tmp_path / "log", pairs("old", 10))
    earlier = begin(request(tmp_path / "a", dense, [log])).job.folder.path
    same = admitted(request(tmp_path / "b", dense, [log], earlier))
    assert (list(same.parts), same.job.data.replay_files, same.job.data.replay_share) == ([MAIN], (), 0)
    write_rows(log, pairs("old", 10)[2:] + pairs("new", 9))
    assert prompts(admitted(request(tmp_path / "b", dense, [log], earlier)).parts[REPLAY]) == ["old 0", "old 1"]
    log.unlink()
    assert len(admitted(request(tmp_path / "b", dense, [log], earlier)).parts[MAIN]) == 10


@pytest.mark.parametrize("regenerate", [False, True])
def test_a_chain_replays_every_run_and_regenerates_what_needs_it(tmp_path, dense, regenerate):
    log, earlier = tmp_path / "log", None
    for name, count, regenerates in (("a", 20, True), ("b", 6, False)):
        write_rows(log, pairs(name, count))
        earlier = begin(request(tmp_path / name, dense, [log], earlier, regenerate=regenerates)).job.folder.path
    config = request(tmp_path / "c", dense, [write_rows(log, pairs("c", 90))], earlier, regenerate=regenerate)

    def replayed():
        replay = admitted(config).parts[REPLAY]
        flags = [replay.sources[index].regenerate for index in replay.source_indexes()]
        return [(prompt[0], flag) for prompt, flag in zip(prompts(replay), flags, strict=True)]

    assert replayed() == [("b", regenerate)] * 6 + [("a", True)] * 20
    shutil.rmtree(tmp_path / "a")
    assert replayed() == [("b", regenerate)] * 6 + [("a", True)] * 2


def test_old_data_that_can_not_be_had_stops_a_warm_start(tmp_path, dense):
    old, new = (write_rows(tmp_path / name, pairs(name, 9)) for name in ("old", "new"))
    folder = begin(request(tmp_path / "a", dense, [old], regenerate=True)).job.folder
    start = partial(request, tmp_path / "b", dense, [new])
    next(folder.rows.glob("*.rows")).write_text("")
    with pytest.raises(BadInput, match=r"is damaged\. .*data\.replay_files.*data\.replay_share=0"):
        admitted(start(folder.path))
    shutil.rmtree(folder.rows)  # An earlier release kept none.
    assert admitted(start(folder.path)).parts[REPLAY].regenerates
    old.unlink()
    with pytest.raises(BadInput, match=rf"not here: {old}\. .*data\.replay_files.*data\.replay_share=0"):
        admitted(start(folder.path))
    assert list(admitted(start(folder.path, replay_share=0)).parts) == [MAIN]

    exported = shutil.copytree(folder.drafter, tmp_path / "exported")
    assert "no old data is replayed" in admitted(start(exported)).job.notice
    assert "replayed" not in (admitted(start(exported, replay_share=0)).job.notice or "")
    with pytest.raises(BadInput, match=r"data\.replay_files"):
        admitted(start(exported, replay_share=0.5))


@pytest.mark.slow
def test_a_run_that_sampled_its_responses_resumes_and_is_replayed_without_its_log_or_its_cache(tmp_path, dense):
    model, run = targets.sharpen(dense, tmp_path / "target"), RunFolder(tmp_path / "run")
    log = write_rows(tmp_path / "log", [{"prompt": f"Sing {n}."} for n in range(30)])
    data = {"files": [str(log)], "max_samples": None, "regenerate": True, "max_new_tokens": 12, "temperature": 1}
    train = {"batch_tokens": 160, "checkpoint_every": 6}
    config = write_config(tmp_path, model, data=data | {"validation_share": 0.2}, train=train)
    draftline("run", config)
    original = shutil.copytree(run.path, tmp_path / "original")
    log.unlink()
    shutil.rmtree(tmp_path / "cache")
    assert "has already finished" in draftline("run", config).stderr
    shutil.rmtree(run.checkpoints()[-1])
    shutil.rmtree(run.drafter)
    said = draftline("run", config).stdout
    assert ("Resuming after step" in said, said.count("newer rows are not")) == (True, 1)
    assert_same_bits(run.path, original)
    job = admitted(load_config(config)).job
    assert estimate_workload(job, job.settings, None)[0].supervised > 0

    write_rows(log, pairs("new", 30))
    said = draftline("continue", run.path, tmp_path / "more", "--steps=2", "data.regenerate=false").stdout
    assert f"For {REPLAY}: 10 conversations" in said


@pytest.mark.slow
def test_extract_goes_on_with_its_own_rows_and_a_run_trains_on_those(tmp_path, dense):
    log = write_rows(tmp_path / "log", pairs("old", 12))
    data, handoff = {"files": [str(log)], "max_samples": None}, {"offline": str(tmp_path / "offline")}
    draftline("extract", config := write_config(tmp_path, dense, data=data, handoff=handoff))
    CHANGES["rotated"](log)
    assert "0 documents to extract" in draftline("extract", config).stdout
    assert len(admitted(load_config(config)).parts[MAIN]) == 12
