"""What release 95ea0d6 offered and stored keeps working. tests/released/record.py made the files that are read here."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from commands import draftline, read_metrics
from draftline import api
from draftline.config.load import KEYS
from draftline.jobs.resume import HARMLESS_KEYS, check_settings
from draftline.launch.admission import admit
from draftline.launch.continuation import continued_config
from draftline.launch.restart import Restart
from draftline.optimizers import OPTIMIZERS
from draftline.runs.checkpoints import BEHAVIOUR_BEFORE_KEY

RELEASED = Path(__file__).with_name("released")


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
    (original,) = api.evaluate(["run/drafter"], target="./target", **options)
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
