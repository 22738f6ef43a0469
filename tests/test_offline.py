"""States on disk: one real extraction, trained from, and read by speculators."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import saboteur
from commands import (
    draftline,
    read_status,
    small_config,
    small_job,
    started,
    wait_until,
    write_config,
    write_rows,
)
from draftline import api
from draftline.config import load_config, parse_config
from draftline.data.prepare import prepare_corpus
from draftline.drafter.excerpt import Excerpt
from draftline.errors import BadInput, RunFailed
from draftline.hidden_states.client import Client
from draftline.hidden_states.offline import OfflineStore, Provenance, states_file
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch import extract as extracting
from draftline.runs.folder import RunFolder
from draftline.serving.advice import Advice
from draftline.system.machine import free_port
from targets import merge_lora

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory, dense):
    folder, port = tmp_path_factory.mktemp("offline"), free_port()
    config, url = write_config(folder, dense, data={"thinking": False}), f"http://127.0.0.1:{port}"
    with started("serve", config, f"server.port={port}", log=folder / "log") as server:
        wait_until(Client(url, 5).is_ready, server, folder / "log")
        yield config, url


@pytest.fixture(scope="module")
def extracted(served):
    folder = served[0].with_name("extracted")
    draftline("extract", served[0], f"handoff.offline={folder}")
    return folder


def assert_is_no_verdict_on_serving(run, output):
    verdict, status = json.loads((run / "verdict.json").read_text()), read_status(run)
    assert (verdict["is_own_text"], status["is_own_text"], status["verdict"]) == (False, False, verdict["outcome"])
    api.export(run, run / "out")
    for text in (output, draftline("status", run).stdout, (run / "out/README.md").read_text()):
        assert "a score on another model's text" in " ".join(text.split())
        assert "Verdict" not in text


def test_offline_and_online_training_give_the_same_weights(tmp_path, served, extracted):
    config, url = served
    # One of the two starts new interpreters, so the weights also cannot depend on the seed of Python's hashes.
    output = draftline("run", config, f"run.dir={tmp_path}/off", f"handoff.offline={extracted}", fresh=True).stdout
    draftline("run", config, f"run.dir={tmp_path}/on", f"server.urls={url}")
    off, on = (load_file(tmp_path / name / "drafter/model.safetensors") for name in ("off", "on"))
    torch.testing.assert_close(off, on, rtol=0, atol=0)
    assert not (tmp_path / "off/logs/server.log").exists()
    assert read_status(tmp_path / "off")["agreement"] < 0.1  # the target's weights are random
    assert_is_no_verdict_on_serving(tmp_path / "off", output)
    assert json.loads((tmp_path / "off/drafter/config.json").read_text())["draftline_thinking"] is False
    line = str(Advice.read(RunFolder(tmp_path / "off")).line)
    assert """--default-chat-template-kwargs '{"enable_thinking": false}'""" in line


def test_extraction_does_again_only_what_is_missing_or_cut_short(tmp_path, served, extracted):
    copy = shutil.copytree(extracted, tmp_path / "copy")
    states_file(copy, 1).unlink()
    states_file(copy, 2).write_bytes(b"cut")
    whole = states_file(copy, 0).stat().st_mtime_ns
    extracting.extract(load_config(served[0], [f"handoff.offline={copy}", f"server.urls={served[1]}"]))
    assert all(states_file(copy, row).read_bytes() == states_file(extracted, row).read_bytes() for row in range(12))
    assert states_file(copy, 0).stat().st_mtime_ns == whole


def test_extraction_retries_a_bad_file_and_never_skips_one(tmp_path, served, extracted, capsys):
    copy = shutil.copytree(extracted, tmp_path / "copy")
    shortest = min(range(12), key=lambda row: states_file(copy, row).stat().st_size)  # The probe is the longest.
    ids, faults = load_file(states_file(copy, shortest))["token_ids"].tolist(), []
    states_file(copy, shortest).unlink()

    def extract_after(*spoilers):
        faults.extend(spoilers)
        port = int(served[1].rpartition(":")[2])
        with saboteur.Saboteur(port, lambda _, prompt: faults.pop() if faults and prompt == ids else None) as server:
            extracting.extract(load_config(served[0], [f"handoff.offline={copy}", f"server.urls={server.url}"]))

    with pytest.raises(RunFailed, match="NaN or infinite"):
        extract_after(*[saboteur.nan] * 4)
    assert (faults, states_file(copy, shortest).exists()) == ([], False)
    capsys.readouterr()
    extract_after(saboteur.nan, saboteur.cut_short, saboteur.blank)
    said = capsys.readouterr().out
    assert (faults, said.count("has passed the probe"), said.count("match transformers'")) == ([], 3, 1)
    assert states_file(copy, shortest).read_bytes() == states_file(extracted, shortest).read_bytes()


def test_extraction_refuses_a_disk_too_small_and_a_folder_not_its_own(tmp_path, served, extracted, monkeypatch):
    def refused(folder, *overrides):
        with pytest.raises(BadInput) as refusal:
            extracting.extract(load_config(served[0], [f"handoff.offline={folder}", *overrides]))
        return str(refusal.value)

    assert "begun with other data" in refused(extracted, "data.max_samples=5")
    assert "which extract did not write" in refused(served[0].parent)
    usage = extracting.psutil.disk_usage("/")
    monkeypatch.setattr(extracting.psutil, "disk_usage", lambda _: usage._replace(free=1024))
    assert "has 1.0KiB free" in refused(tmp_path / "new")


def test_states_of_another_target_other_taps_or_other_data_are_refused(tmp_path, dense, extracted):
    provenance = Provenance.read(extracted)
    provenance.check(small_job(tmp_path, shutil.copytree(dense, tmp_path / "moved")), extracted)
    weights = load_file(dense / "model.safetensors")
    save_file({name: weight * 1.01 for name, weight in weights.items()}, tmp_path / "moved/model.safetensors")
    with pytest.raises(BadInput, match="whose weights are not"):
        provenance.check(small_job(tmp_path, tmp_path / "moved"), extracted)
    with pytest.raises(BadInput, match=r"target\.layers is \[0, 2, 3\]"):
        provenance.check(small_job(tmp_path, dense, target={"layers": [0, 2, 3]}), extracted)
    with pytest.raises(BadInput, match="extracted from other data: 1 of"):
        OfflineStore(small_job(tmp_path, dense), extracted).check_holds([np.array([5, 6, 7])])


def test_speculators_reads_our_folder_and_our_server_and_we_read_what_it_saves(tmp_path, dense, served, extracted):
    from datasets import load_from_disk
    from hs_connectors.transfer import FileTransfer
    from speculators.train.data import ArrowDataset

    def speculators_reader(transfer, **options):
        return ArrowDataset(256, extracted, transfer, hidden_states_dtype=torch.float32, **options)

    offline = speculators_reader(None, on_missing="raise")
    live = speculators_reader(FileTransfer(tmp_path), vllm_endpoint=f"{served[1]}/v1")
    assert len(offline) == 12
    torch.testing.assert_close(offline[3], live[3], rtol=0, atol=0)

    # Its own folders have other row numbers than ours, bf16 states and no word of their origin.
    theirs, rows = tmp_path / "theirs", [7, 2, 5]
    load_from_disk(extracted).select(rows).save_to_disk(theirs)
    states_file(theirs, 0).parent.mkdir()
    for new, old in enumerate(rows):
        tensors = load_file(states_file(extracted, old))
        save_file(tensors | {"hidden_states": tensors["hidden_states"].bfloat16()}, states_file(theirs, new))
    job = small_job(tmp_path, dense, data={"files": [str(theirs)], "max_samples": None})
    corpus, ours = prepare_corpus(job, None, lambda _: None)[0], OfflineStore(job, theirs)
    ours.check_holds(corpus[i].input_ids for i in range(3))
    job.handoff.dir.mkdir()
    got, expected = (
        load_file(ours.request_states(corpus[1].input_ids.tolist())),
        load_file(states_file(extracted, 2)),
    )
    torch.testing.assert_close(got, expected, rtol=0.01, atol=1e-3)
    part = load_file(ours.request_states(corpus[1].input_ids.tolist(), excerpt := Excerpt(((2, 5), (9, 20)))))
    torch.testing.assert_close(part, {name: rows[excerpt.positions] for name, rows in got.items()}, rtol=0, atol=0)
    assert corpus[1].loss_mask.tolist() == offline.data[2]["loss_mask"].bool().tolist()


def test_prompts_are_extracted_and_trained_on_by_default_even_without_the_cache(tmp_path, dense, served):
    data = {"files": [str(write_rows(tmp_path / "in", [{"prompt": f"Count to {n}."} for n in range(12)]))]}
    config = write_config(tmp_path, dense, data=data | {"max_new_tokens": 9}, handoff={"offline": f"{tmp_path}/off"})
    config.write_text(config.read_text().replace("  regenerate: false\n", ""))
    draftline("extract", config, f"server.urls={served[1]}", f"handoff.dir={served[0].parent}/states")
    shutil.rmtree(tmp_path / "cache")
    assert (
        "not regenerated with this job's settings" in draftline("run", config, "data.max_new_tokens=8", status=2).stderr
    )
    assert "Verdict: " in draftline("run", config).stdout
    run = RunFolder(tmp_path / "run")
    assert run.latest_checkpoint().data_fingerprint == Provenance.read(tmp_path / "off").data_fingerprint
    assert (read_status(run.path)["is_own_text"], run.log("server").exists()) == (True, False)
    for offline in ("null", tmp_path / "off"):  # Its documents are known as the target's own, so no server is asked.
        said = draftline("prepare", config, f"data.files=[{tmp_path}/off]", f"handoff.offline={offline}").stdout
        assert "Regenerated at" not in said
    assert len(list(tmp_path.glob("cache/regenerated/*.jsonl"))) == 1


def test_states_of_the_data_s_own_responses_are_used_by_default(tmp_path, dense, extracted):
    values = small_config(tmp_path, dense, handoff={"offline": extracted})
    del values["data"]["regenerate"]
    assert not resolve(parse_config(values), Placement((), ())).data.regenerate


def test_extraction_is_refused_after_a_lora_was_merged(tmp_path, dense):
    config = write_config(tmp_path, model := shutil.copytree(dense, tmp_path / "model"))
    (folder := tmp_path / "off").mkdir()
    (folder / "draftline.json").write_text(Provenance.of(small_job(tmp_path, model), "", False).model_dump_json())
    merge_lora(model)
    with pytest.raises(BadInput, match="whose weights have changed since"):
        extracting.extract(load_config(config, [f"handoff.offline={folder}"]))
