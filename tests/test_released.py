"""What release 95ea0d6 offered and stored keeps working. tests/released/record.py made the files that are read here."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import warnings
from dataclasses import replace
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from commands import draftline, read_metrics, small_job
from drafters import small_spec
from draftline import api
from draftline.commands.continue_run import continued_config
from draftline.config.load import KEYS
from draftline.jobs.resume import HARMLESS_KEYS, check_settings
from draftline.launch.admission import admit
from draftline.launch.restart import Restart
from draftline.runs.checkpoints import BEHAVIOUR_BEFORE_KEY
from draftline.target.config import read_target
from draftline.train.optimizers import OPTIMIZERS
from targets import END

RELEASED = Path(__file__).with_name("released")
# These were internal, and their work is now done in another way.
DELETED = {
    "train.launch": "Launcher.prepare Launcher.train",
    "train.verdict": "better_drafters",
    "batch.output": "Output.done Output.add",
    "train.server": "Server.states Server.respond Server.generate NoServer.respond",
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(RELEASED / "95ea0d6.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")):
        path.write_text(path.read_text().replace("/RELEASED", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_a_released_run_resumes_on_its_prepared_data_and_offline_states_to_the_same_weights(stored):
    run, prepared = stored / "run", sorted(stored.glob("cache/*/documents.arrow"))
    weights, losses = load_file(run / "drafter/model.safetensors"), [line["loss"] for line in read_metrics(run)]
    weights = {name: weight.clone() for name, weight in weights.items()}
    for folder in (max(run.glob("checkpoints/step-*")), run / "drafter"):
        shutil.rmtree(folder)
    assert "Resuming after step 4" in draftline("run", run / "config.yaml").stdout
    torch.testing.assert_close(load_file(run / "drafter/model.safetensors"), weights, rtol=0, atol=1e-5)
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx(losses, rel=1e-5)
    assert sorted(stored.glob("cache/*/documents.arrow")) == prepared


def test_a_released_run_is_shown_exported_and_evaluated_on_its_regenerated_file(stored):
    assert api.status("run").state == "DONE"
    api.export("run", "out")
    weights = (load_file(stored / name / "model.safetensors") for name in ("out", "run/drafter"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    options = {"prompt_files": ["regenerated.jsonl"], "options": api.Options(8)}
    (exported,) = api.evaluate(["out"], target="./target", **options)
    (original,) = api.evaluate(["run/drafter"], model="./target", **options)
    assert exported.prompts == 8
    assert (exported.tokens, exported.rounds) == (original.tokens, original.rounds)


def test_a_released_run_that_has_finished_is_left_alone_and_continues_with_its_own_split(stored):
    assert Restart.check(admit(api.load_config("job.yaml"), "own")[0]).is_finished
    assert continued_config(Path("run"), Path("more"), None, []).data.split == "seeded"


def test_a_key_that_a_checkpoint_lacks_means_the_behaviour_of_its_release(stored, monkeypatch):
    job, _ = admit(api.load_config("job.yaml"), "own")
    checkpoint = job.folder.latest_checkpoint()
    added = {key for key in KEYS if key not in checkpoint.settings and not key.startswith(HARMLESS_KEYS)}
    assert {"train.optimizer"} <= added <= BEHAVIOUR_BEFORE_KEY.keys()
    monkeypatch.setitem(OPTIMIZERS, "other", OPTIMIZERS["adamw"])
    with pytest.raises(api.BadInput, match=r"train\.optimizer was adamw and is other"):
        check_settings(job.with_values({"train.optimizer": "other"}), checkpoint)


def test_every_released_name_resolves():
    missing = {}
    for line in (RELEASED / "95ea0d6.txt").read_text().splitlines():
        path, *names = line.split()
        if path.endswith(("fp8_kernel", "cpu_connector")):  # They import Triton and vLLM, which may not be installed.
            continue
        with warnings.catch_warnings(action="ignore"):
            module = import_module(path)
            absent = [name for name in names if reduce(lambda o, n: getattr(o, n, ...), name.split("."), module) is ...]
        if absent:
            missing[path.removeprefix("draftline.")] = " ".join(absent)
    assert missing == DELETED


def test_an_old_name_gives_the_same_object_and_warns_at_the_caller_s_line(tmp_path):
    script = """
from draftline.run.folder import RunFolder
from draftline.batch.threads import *
from draftline.errors import Setback, RetryableError
import draftline.runs.folder, draftline.system.threads
assert (RunFolder, Setback) == (draftline.runs.folder.RunFolder, RetryableError)
assert in_order is draftline.system.threads.in_order
"""
    (tmp_path / "old.py").write_text(script)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONWARNINGS"}
    done = subprocess.run([sys.executable, tmp_path / "old.py"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "old.py:2: DeprecationWarning: draftline.run.folder is deprecated. Use draftline.runs.folder." in done.stderr
    assert "old.py:4: DeprecationWarning: draftline.errors.Setback is deprecated" in done.stderr


def test_renamed_members_and_stand_ins_work(stored):
    with pytest.warns(DeprecationWarning):
        from draftline.data.rows import read_conversations
        from draftline.drafter.formats import from_config
        from draftline.evaluate.greedy import evaluate_greedy

        target = read_target("./target")
        assert replace(small_spec(target), width=7).hidden_size == 7
        assert (target.width, api.load_config("job.yaml").has_own_server) == (16, False)
    spec = from_config(json.loads(Path("run/drafter/config.json").read_text()))
    assert evaluate_greedy(str(stored / "run/drafter"), spec, target, [[5, 6, 7]], 6).tokens == 5
    assert len(list(read_conversations([stored / "regenerated.jsonl"], limit=3))) == 3


def test_data_is_still_regenerated_through_a_caller_s_own_function(tmp_path, dense):
    with pytest.warns(DeprecationWarning):
        from draftline.data.prepare import prepare
    job = small_job(tmp_path, dense, data={"regenerate": True, "max_new_tokens": 9})
    corpus, _ = prepare(job, generate=lambda prompts, limits: [[limit, 7, END] for limit in limits], on_progress=print)
    assert len(corpus) == 12
    assert corpus[0].input_ids[corpus[0].loss_mask].tolist() == [9, 7, END]
