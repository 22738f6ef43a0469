"""Sources, their mix, the report and the cache."""

import fcntl
import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import MERGING_TEMPLATE, marked, regenerating

import targets
from commands import save_manifest, small_job, small_request, write_rows
from draftline.config import parse_config
from draftline.config.schema import Source
from draftline.data import prepare as preparing
from draftline.data import sources as locating
from draftline.data import tokenising
from draftline.data.inputs import Reader
from draftline.data.inspect import inspect
from draftline.data.mixing import choose_rows, shares
from draftline.data.prepare import prepare_corpus
from draftline.data.render import Renderer
from draftline.data.sources import is_here
from draftline.errors import BadInput
from draftline.launch.prepare import prepare_without_server

SAMPLES = ["sample:instructions", "sample:code", "sample:tools"]


def pairs(name, count):
    return [{"prompt": f"{name} {n}", "response": f"It is {n}."} for n in range(count)]


@pytest.fixture
def prepared(tmp_path, hybrid):
    def run(*files, **data):
        entries = [file if isinstance(file, dict) else str(file) for file in files]
        return prepare_corpus(
            small_job(tmp_path, hybrid, data={"files": entries, "max_samples": None} | data), None, lambda _: None
        )

    return run


def test_the_report_accounts_for_every_row_and_the_rejects_name_each_bad_one(tmp_path, prepared):
    rows = [*pairs("a", 40), {"question": "a 3", "answer": "It is 3."}, {"prompt": "b", "response": "c " * 999}]
    rows += [{"prompt": "long " * 999, "response": "b"}, {"input_ids": [5, 512], "loss_mask": [1, 1]}, {"x": 1}]
    path = write_rows(tmp_path / "rows", rows)
    path.write_bytes(path.read_bytes() + b'{"prompt": \n')
    corpus, report = prepared(path)
    (source,) = report.sources
    assert (source.read, source.kept, source.truncated, source.duplicated) == (46, 41, 1, 1)
    assert source.lengths["longest"] == corpus.lengths.max() == 256
    assert sum(dropped.rows for dropped in source.dropped.values()) == 4
    rejects = {row["row"][-2:]: row["reason"] for row in map(json.loads, Path(report.rejects).read_text().splitlines())}
    expected = {"43": "under two tokens", "44": "vocabulary: 512", "45": "unknown columns ['x']", "46": "not JSON"}
    assert rejects.keys() == expected.keys()
    assert all(words in rejects[line] for line, words in expected.items())
    assert "1 dropped, as the row is not JSON: line 46" in str(report)
    with pytest.raises(
        BadInput, match=re.escape("line 44: a token id is outside the target's vocabulary: 512")
    ) as stop:
        prepared(path, max_bad_share=0.05)
    assert "line 44" in Path(str(stop.value).rpartition("They are listed in ")[2]).read_text()


def test_a_folder_a_glob_and_a_hub_data_set_give_the_files_own_rows(tmp_path, prepared, hybrid):
    (folder := tmp_path / "set" / "deep").mkdir(parents=True)
    files = [write_rows(folder / f"{name}.jsonl", pairs(name, 3)) for name in "ab"]
    card = "---\nconfigs:\n- config_name: small\n  data_files:\n  - {split: sft, path: deep/*.jsonl}\n---\n"
    (tmp_path / "set/README.md").write_text(card)
    (tmp_path / "set/.DS_Store").write_bytes(b"\0")
    hub = {"hub": str(tmp_path / "set"), "config": "small", "split": "sft"}  # `datasets` reads a folder as a repository
    data = small_job(tmp_path, hybrid, data={"files": [hub]}).data
    assert not is_here(data)
    assert (
        len(
            {
                prepared(*entries)[1].fingerprint
                for entries in (files, [folder.parent], [tmp_path / "**/?.jsonl"], [hub])
            }
        )
        == 1
    )
    with pytest.raises(BadInput, match=r"Can't load .*sft"):
        prepared(hub | {"split": "train"})
    with pytest.raises(BadInput, match="No data file is in, or matches"):
        prepared(tmp_path / "*.csv")
    shutil.rmtree(folder.parent)
    assert is_here(data)
    assert prepared(hub)[1].documents == 6


@given(
    st.lists(st.tuples(st.integers(1, 500), st.sampled_from([None, 0.2, 1, 3])), min_size=1, max_size=4),
    st.none() | st.integers(1, 900),
)
def test_a_mix_keeps_its_weights_within_a_row_and_never_repeats_one(entries, limit):
    rows, sources = [n for n, _ in entries], [Source(path="a", weight=weight) for _, weight in entries]
    taken = [int(flags.sum()) for flags in choose_rows(sources, rows, limit, 0)]
    assert sum(taken) == min(limit or np.inf, sum(shares(sources, rows, None)))
    bounds = [((n - 1) / s.weight, (n + 1) / s.weight) for n, s in zip(taken, sources, strict=True) if s.weight]
    assert all(low <= high for low, _ in bounds for _, high in bounds)


@pytest.fixture
def parsed(monkeypatch):
    """Lists the origin of each row that is parsed."""
    seen, real = [], locating.read_row
    monkeypatch.setattr(locating, "read_row", lambda row, origin, columns: seen.append(origin) or real(row, origin))
    return seen


def test_a_row_that_is_regenerated_is_parsed_once(tmp_path, hybrid, parsed):
    path = write_rows(tmp_path / "rows", [*pairs("a", 20), {"x": 1}])
    job = small_job(tmp_path, hybrid, data={"files": [str(path)], "max_samples": None, "regenerate": True})
    report = prepare_corpus(job, regenerating(tmp_path, hybrid, lambda *_: [7, 8]), lambda _: None)[1]
    assert parsed == [f"{path}, line {number}" for number in range(1, 22)]
    assert (report.documents, report.sources[0].dropped["unknown columns ['x']"].first) == (20, ["line 21"])


def test_a_run_waits_for_another_that_regenerates_with_the_same_settings(tmp_path, dense):
    regenerate, row = regenerating(tmp_path, dense, lambda *_: [7, 8]), locating.read_row({"prompt": "a"}, "here")
    context, first = regenerate.__self__._context, regenerate([row])
    next(first)
    (lock,) = context.job.data.cache_dir.glob("regenerated/.*.lock")
    with lock.open() as file, pytest.raises(BlockingIOError):  # It is the kernel's lock, which ends with its process.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    context.report.side_effect = lambda *_, **__: first.close()
    (second,) = regenerate([row])
    assert "waiting for another run" in context.report.call_args.args[0]
    assert second.documents[0].input_ids[-2:].tolist() == [7, 8]


def test_only_the_chosen_rows_are_tokenised_and_they_come_from_all_over(tmp_path, prepared, parsed):
    big, small = (write_rows(tmp_path / name, pairs(name, n)) for name, n in (("big", 5000), ("small", 50)))
    report = prepared({"path": str(big), "count": 150}, small, max_samples=40)[1]
    assert [source.kept for source in report.sources] == [30, 10]
    assert len(parsed) == 40
    assert np.ptp([int(origin.rpartition(" ")[2]) for origin in parsed[:30]]) > 3000
    with pytest.raises(BadInput, match="has 50 rows, and its count is 51"):
        prepared({"path": str(small), "count": 51})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"pth": "a"}, "Did you mean path?"),
        ({"path": "a", "hub": "b"}, "either a path or a hub"),
        ({"path": "a", "split": "test"}, "are for a hub name"),
        ({"path": "a", "columns": {"ask": "prompt"}}, "got ask"),
    ],
)
def test_a_bad_source_is_refused(entry, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        parse_config({"target": {"model": "m"}, "data": {"files": [entry]}})


def test_each_setting_that_shapes_the_documents_has_its_own_cache(tmp_path, prepared):
    path = write_rows(tmp_path / "rows", [row | {"other": "b c", "reasoning": "R"} for row in pairs("a", 5) * 2])
    variants = [prepared(path, **data) for data in ({}, {"thinking": False}, {"deduplicate": False})]
    variants += [prepared({"path": str(path)} | more) for more in ({"count": 2}, {"columns": {"response": "other"}})]
    assert len({report.fingerprint for _, report in variants}) == 5
    assert prepared(shutil.copy(path, tmp_path / "moved"))[0].folder == variants[0][0].folder


@pytest.mark.slow
def test_several_processes_give_the_same_corpus(tmp_path, prepared, monkeypatch):
    path = write_rows(tmp_path / "rows", [*pairs("a", 1100), {"x": 1}, *pairs("a", 3)])
    alone = prepared(path)[1]
    monkeypatch.setattr(preparing, "_ROWS_A_PROCESS", 500)
    monkeypatch.setattr(preparing.machine, "cores", lambda: 2)
    together = prepared(path, cache_dir=str(tmp_path / "other"))[1]
    assert (together.fingerprint, together.sources) == (alone.fingerprint, alone.sources)


def test_the_shipped_samples_keep_their_fingerprint(tmp_path, hybrid):
    job = small_job(tmp_path, hybrid, data={"files": SAMPLES, "max_samples": 100}).with_values({"data.split": "seeded"})
    assert prepare_corpus(job, None, lambda _: None)[1].fingerprint.startswith(
        "dd1114cb0bcf5f0b"
    )  # as version 0.1 gave


def growing_log(exchanges):
    history, rows = [], []
    for n in range(exchanges):
        history = [*history, {"role": "user", "content": f"Q{n}"}]
        rows.append({"request": {"messages": history}, "response": f"<think>R</think>Answer {n}."})
        history = [*history, {"role": "assistant", "content": f"Answer {n}."}]
    return rows


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [1, 3, 0, 2], [2, 3]])
@pytest.mark.parametrize("target", ["dense", "hybrid"])
def test_a_growing_log_trains_on_each_answer_once(tmp_path, request, target, order):
    target, log = request.getfixturevalue(target), growing_log(4)
    path = write_rows(tmp_path / "log", [log[n] for n in order])
    corpus, report = prepare_corpus(small_job(tmp_path, target, data={"files": [str(path)]}), None, lambda _: None)
    text = "".join(marked(Renderer(str(target)), corpus[index]) for index in range(len(corpus)))
    # The history has lost its reasoning, so a target that thinks is trained only on the logged responses.
    expected = range(4) if "dense" in target.name else sorted(order)
    assert sorted(map(int, re.findall(r"Answer (\d)\.<\|im_end\|>⟧", text))) == list(expected)
    assert len(corpus) == (1 if "dense" in target.name else len(order))
    assert "no reasoning" not in str(report)
    assert "dense" in target.name or text.count("⟦R\n</think>") == len(order)
    assert report.sources[0].kept + report.sources[0].duplicated == len(order)


def test_a_row_that_is_too_long_is_counted_once(tmp_path, prepared):
    rows = [{"prompt": word * 99, "response": "Yes, so."} for word in ("one ", "two ")]
    rows.append({"history": [["a", "Yes, so."]], "prompt": "word " * 99, "response": "Yes, so."})
    path = write_rows(tmp_path / "rows", rows)
    report = prepared(path, max_tokens=64)[1]
    assert (report.sources[0].kept, "2 dropped, as under two tokens" in str(report)) == (1, True)
    assert report.left_out == [f"{path}, line 3"]


@pytest.mark.parametrize("regenerate", [False, True])
def test_the_other_steps_of_a_trace_are_counted_and_do_not_stop_the_work(tmp_path, dense, regenerate):
    rows = [{"type": kind, "input": "Tide?", "output": "High at six."} for kind in ["TOOL"] * 120 + ["GENERATION"]]
    data = {"files": [str(write_rows(tmp_path / "rows", rows))], "max_samples": None, "regenerate": regenerate}
    writer = regenerating(tmp_path, dense, lambda *_: [7, 8, 9])
    _, report = prepare_corpus(small_job(tmp_path, dense, data=data), writer, lambda _: None)
    assert (report.documents, report.sources[0].bad) == (1, 0)
    assert "120 dropped, as it logs another step" in str(report)


def test_conversations_that_only_open_alike_are_kept_whole(tmp_path, prepared):
    rows = [{"history": [["Hi", "Hello there."]], "prompt": name, "response": "Yes, so."} for name in "ab"]
    assert prepared(write_rows(tmp_path / "rows", rows))[1].documents == 4


def test_the_report_says_what_was_not_trained_on_and_what_it_costs(tmp_path, prepared):
    rows = [row | {"label": n > 3, "note\x1b[2J": "text"} for n, row in enumerate(pairs("a", 6))]
    rows.append({"history": [["word " * 5, "Yes, so."]] * 5, "prompt": "b", "response": "Yes, so."})
    write_rows(tmp_path / os.fsdecode(b"caf\xe9\x07.jsonl"), rows)
    text = str(prepared(tmp_path / "*.jsonl")[1])
    assert "4 dropped, as it is labelled bad" in text
    assert "caf\\udce9\\x07.jsonl, line 1" in text
    assert "columns used: prompt, response, label, history\n" in text
    assert "columns with text that is not used: note\\x1b[2J\n" in text
    assert "3 have a response with no reasoning" in text
    assert re.search(r"WARNING: .* They take 2\.\d times the tokens", text)


def test_inspect_shows_prompts_alone_and_no_control_characters(tmp_path, dense, capsys):
    path = write_rows(tmp_path / os.fsdecode(b"caf\xe9"), [{"turns": ["First\x1b[2J", "Second"], "topic": "sea"}])
    inspect(path, str(dense), 256, 5, as_json=False)
    shown, remarks = capsys.readouterr()
    assert "First\\x1b[2J<|im_end|>" in shown
    assert "the user says: Second" in shown
    assert "not used: topic" in remarks


def test_inspect_supervises_a_log_s_answers_once_and_names_each_row_that_it_drops(tmp_path, dense, capsys):
    log = growing_log(3)
    rows = [log[1], log[2], log[0], {"prompt": "long " * 999, "response": "b"}, {"x": 1}]
    inspect(write_rows(tmp_path / "rows", rows), str(dense), 256, None, as_json=False)
    shown, remarks = capsys.readouterr()
    assert re.findall(r"Answer (\d)\.<\|im_end\|>⟧", shown) == list("012")
    assert re.findall(r"Dropped .*(line \d): (\w+)", remarks) == [("line 4", "under"), ("line 5", "unknown")]
    assert "gave 1 documents" in remarks
    assert "2 repeat the answers of another row" in remarks


def test_a_few_long_rows_use_several_processes(tmp_path, prepared, monkeypatch):
    asked = []
    monkeypatch.setattr(preparing, "_BYTES_A_PROCESS", 50)
    monkeypatch.setattr(preparing.machine, "cores", lambda: 8)
    monkeypatch.setattr(
        preparing,
        "tokenise_records",
        lambda *given: asked.append(given[2]) or tokenising.tokenise_records(*given[:2], 1),
    )
    prepared(write_rows(tmp_path / "rows", pairs("a long row " * 9, 3)))
    assert asked == [3]


@pytest.mark.parametrize("regenerate", [False, True])
def test_a_folder_of_the_first_reader_serves_only_its_own_run_or_its_responses(tmp_path, hybrid, regenerate):
    path = write_rows(tmp_path / "rows", pairs("a", 3))
    job = small_job(tmp_path, hybrid, data={"files": [str(path)], "regenerate": regenerate})
    data = job.data

    def folder():
        return prepare_corpus(job, regenerating(tmp_path, hybrid, lambda *_: [7, 8]), lambda _: None)[0].folder

    parts = [1, Renderer(str(hybrid)).identity, 256, 12, preparing.digest(path), 0]
    weights = [("model.safetensors", (hybrid / "model.safetensors").stat().st_mtime_ns)]
    parts += [job.target.name, weights, data.max_new_tokens] * regenerate
    parts += [[(1, None, None, {})], False, None, True, data.max_bad_share, 512]
    old = folder().rename(data.cache_dir / hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24])
    assert (folder() == old) == regenerate
    save_manifest(job, data_fingerprint=preparing.digest(old / "documents.arrow"))
    assert folder() == old


def without_server(job):
    return prepare_without_server(Reader(small_request(job.run.dir.parent, job.target.name)).read(job))


def test_a_run_whose_first_cache_is_gone_gets_its_documents_split_as_they_were(tmp_path, dense):
    targets.save_tokenizer(target := shutil.copytree(dense, tmp_path / "target"), MERGING_TEMPLATE)
    job = small_job(tmp_path, target, data={"files": ["sample:tools"], "max_tokens": 2000})
    job = job.with_values({"data.split": "seeded"})
    now = prepare_corpus(job, None, lambda _: None)[1]
    released = "a0058cfaa21fee76feb280211be5356b6f6dbdb8441de3d41b828756feafb391"  # what the first reader prepared
    save_manifest(job, data_fingerprint=released)
    resumed = without_server(job)
    assert (resumed.fingerprint, len(resumed.corpus) > now.documents) == (released, True)


@pytest.mark.parametrize("others", [[], ["sample:code"]])
@pytest.mark.parametrize("has_cache", [True, False])
def test_only_the_run_that_trained_on_a_misread_file_gets_it_so_again(tmp_path, dense, has_cache, others):
    """Commit 38ead91 took this file for cp1252."""
    text = "prompt,response\nKiedy będzie przypływ?,Przypływ będzie jutro o świcie więc weź łódź.\n"
    (path := tmp_path / "rows.csv").write_bytes(text.encode("cp1250"))
    job = small_job(tmp_path, dense, data={"files": [str(path)], "validation_files": others})
    data, renderer = job.data, Renderer(str(dense))
    (garbled := tmp_path / "garbled.csv").write_text(text.encode("cp1250").decode("cp1252"))
    earlier = without_server(job.with_values({"data.files": (Source(path=str(garbled)),)}))
    parts = [1, renderer.identity, 256, 12, preparing.digest(path), 0, [(1, None, None, {})], False, None, True]
    parts += [data.max_bad_share, 512, 3, sorted(renderer.stop_tokens)]
    old = earlier.corpus.folder.rename(data.cache_dir / hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24])
    assert "weź łódź" in marked(renderer, without_server(job).corpus[0])

    if not has_cache:
        shutil.rmtree(data.cache_dir)
    save_manifest(job, data_fingerprint=earlier.fingerprint)
    resumed = without_server(job)
    assert resumed.fingerprint == earlier.fingerprint
    assert others or (resumed.corpus.folder == old) == has_cache
