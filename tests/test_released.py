"""What releases 95ea0d6 and 38ead91 stored still opens, resumes, continues, compares and exports.

tests/released/record.py made the archives by running those releases, and says what is in 38ead91's. That of 95ea0d6 has
`run`, which job.yaml trained from offline states, and `benched/run`. These tests use only the public interface.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import pytest
import torch
from released.relocation import PLACEHOLDER, relocate
from safetensors.torch import load_file

from commands import DRAFTLINE, background, draftline, read_metrics, wait_until, write_rows
from draftline import api
from engine import copy_project

FIRST, SECOND = "95ea0d6", "38ead91"
RUNS = [(FIRST, "run"), *((SECOND, f"runs/{name}") for name in ("adamw", "base", "tuned", "api"))]
TUNING = (
    "continue runs/base runs/tuned data.files=[traffic.jsonl] drafter.architecture=dflash2 --steps=8 "
    "'drafter.options={selector_rank: 2}' train.lr=0.3 train.checkpoint_every=4 train.validate_every=4"
)


@pytest.fixture
def release():
    return SECOND


@pytest.fixture(autouse=True)
def stored(release, tmp_path, monkeypatch):
    """Each test works in its own copy of a release's files."""
    with tarfile.open(Path(__file__).with_name("released") / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    relocate(tmp_path, PLACEHOLDER, str(tmp_path))
    monkeypatch.chdir(tmp_path)


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def weights_of(*parts):
    """They are copied, because a loaded tensor maps its file."""
    return {name: weight.clone() for name, weight in load_file(Path(*parts, "model.safetensors")).items()}


def results_of(run):
    """Returns a run's weights and curves, in a form that `torch.testing.assert_close` takes."""
    curves = {
        key: [(line["step"], line[key]) for line in read_metrics(Path(run), key)]
        for key in ("loss", "lr", "validation_loss", "acceptance_length")
    }
    return weights_of(run, "drafter"), curves


def steady_rate(run, key="tokens"):
    """A rate is derived and not stored. Today's leaves out the first four steps, which that release counted."""
    steps = read_metrics(Path(run))[4:]
    return sum(line[key] for line in steps) / sum(line["seconds"] for line in steps)


def assert_same_results(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def contents_of(folder, pattern="**/[!.]*"):
    return {path: path.read_bytes() for path in Path(folder).glob(pattern) if path.is_file()}


def optimizer_of(run):
    tensors = load_file(max(Path(run).glob("checkpoints/step-*")) / "part-0.safetensors")
    return "muon" if any(name.startswith("momentum/") for name in tensors) else "adamw"


def interrupt(run):
    """Deletes what a run wrote after its first checkpoint, apart from its records. Returns that checkpoint's step."""
    first, last = sorted(Path(run).glob("checkpoints/step-*"))
    for folder in (last, Path(run, "drafter"), *Path(run).glob("best")):
        shutil.rmtree(folder)
    return read_json(first, "manifest.json")["step"]


def assert_holds(now, before, path=""):
    """Today's JSON has all that a release's had, with the same values. It may have more keys."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert_holds(now[key], value, f"{path}/{key}")
    elif isinstance(before, list):
        for index, pair in enumerate(zip(now, before, strict=True)):
            assert_holds(*pair, f"{path}/{index}")
    else:
        assert now == (pytest.approx(before) if isinstance(before, float) else before), path


@pytest.mark.parametrize(("release", "run"), RUNS)
def test_a_run_shows_its_status(release, run):
    before, now = read_json(run, "status.json"), json.loads(draftline("status", run, "--json").stdout)
    assert_holds(now, {key: value for key, value in before.items() if key != "format"})
    assert (api.status(run).state, api.status(run).step) == ("DONE", before["step"])
    said = draftline("status", run).stdout
    assert all(words in said for words in ("DONE", f"{before['acceptance_length']:.2f}"))
    if release == SECOND:
        printed = read_json(f"printed/status-{Path(run).name}.json")
        assert_holds(now, {key: printed[key] for key in ("best_checkpoint", "faults")})
        assert now["rates"].keys() >= printed["rates"].keys()
        assert now["rates"]["trainer"] == pytest.approx(steady_rate(run))


def test_make_finds_the_last_start(tmp_path):
    project = copy_project(tmp_path / "project")
    shutil.copytree(".draftline", project / ".draftline")
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    said = subprocess.run(["make", "status"], cwd=project, env=env, capture_output=True, text=True, check=True).stdout
    assert f"{tmp_path}/runs/adamw: DONE" in said


@pytest.mark.parametrize(
    ("release", "run", "other", "same_held_out"),
    [(FIRST, "run", "benched/run", False), (SECOND, "runs/tuned", "runs/base", False)],
)
def test_the_monitor_shows_a_run_beside_another(tmp_path, run, other, same_held_out):
    with background([*DRAFTLINE, "monitor", run, other, "--port=0"], log := tmp_path / "monitor.log") as monitor:
        wait_until(lambda: "Showing" in log.read_text(), monitor, log)
        url = re.search(r"http://[\d.:]+", log.read_text())[0]
        state = httpx.get(f"{url}/state.json", trust_env=False).raise_for_status().json()
    steps = read_json(run, "status.json")["step"]
    assert_holds(state, {"state": "DONE", "step": steps, "last_checkpoint": steps, "target": str(tmp_path / "target")})
    assert [shown["same_held_out"] for shown in state["others"]] == [same_held_out]
    for curves, folder in ((state["curves"], run), (state["others"][0]["curves"], other)):
        assert_holds(curves["loss"], [[line["step"], line["loss"]] for line in read_metrics(Path(folder))])


def test_runs_compare_as_they_did():
    now = json.loads(draftline("compare", "runs/base", "runs/tuned", "--json").stdout)
    before = read_json("printed/compare.json")
    for compared, run in zip(before["runs"], ("runs/base", "runs/tuned"), strict=True):
        compared |= {"tokens_per_second": steady_rate(run), "waiting": steady_rate(run, "waited")}
    assert_holds(now, before)


@pytest.mark.parametrize("release", [FIRST])
def test_runs_whose_checkpoints_have_no_validation_checksum_are_compared():
    shutil.copytree("run", "copy")
    comparison = json.loads(draftline("compare", "run", "copy", "--json").stdout)
    score = {"step": 7, "acceptance_length": read_json("run/status.json")["acceptance_length"]}
    assert_holds(comparison, {"same_held_out": True, "runs": [{"state": "DONE", "last": score, "best": score}] * 2})


def test_drafters_are_evaluated_as_they_were():
    arguments = ["runs/base", "runs/tuned", "--target=./target", "--prompts=prompts.jsonl", "--max-new-tokens=12"]
    now = json.loads(draftline("evaluate", *arguments, "--json").stdout)
    assert_holds(now, read_json("printed/evaluate.json"))
    assert all(drafter["trained_prompts"] > 0 for drafter in now["drafters"])


@pytest.mark.parametrize(
    ("release", "run", "same", "prompts"),
    [
        (FIRST, "run", [], "regenerated.jsonl"),
        (SECOND, "runs/base", ["exports/speculators", "exports/z-lab"], "prompts.jsonl"),
    ],
)
def test_old_and_new_exports_score_as_their_run_does(run, same, prompts):
    api.export(run, "out")
    original, *exports = api.evaluate([run, "out", *same], "./target", [prompts], api.Options(max_new_tokens=12))
    assert original.prompts == len(Path(prompts).read_text().splitlines())
    assert {(export.tokens, export.rounds) for export in exports} == {(original.tokens, original.rounds)}


@pytest.mark.parametrize(
    ("release", "run", "checkpoint", "drafter"),
    [*((release, run, "last", "drafter") for release, run in RUNS), (SECOND, "runs/tuned", "best", "best")],
)
def test_a_checkpoint_is_exported_as_its_run_exported_it(run, checkpoint, drafter):
    api.export(run, "out", checkpoint=checkpoint)
    torch.testing.assert_close(weights_of("out"), weights_of(run, drafter), rtol=0, atol=0)
    assert_holds(read_json("out/config.json"), read_json(run, drafter, "config.json"))


@pytest.mark.parametrize("form", ["speculators", "z-lab"])
def test_each_format_is_exported_as_it_was(form):
    api.export("runs/base", "out", form)
    torch.testing.assert_close(weights_of("out"), weights_of("exports", form), rtol=0, atol=0)
    assert_holds(read_json("out/config.json"), read_json("exports", form, "config.json"))
    assert [path.read_text() for path in Path("out").glob("*.jinja")] == [Path("template.jinja").read_text()]


def test_a_run_without_checkpoints_is_exported_only_while_its_drafter_fits_its_checksum():
    shutil.rmtree("runs/base/checkpoints")
    api.export("runs/base", "out")
    torch.testing.assert_close(weights_of("out"), weights_of("runs/base/drafter"), rtol=0, atol=0)
    weights = Path("runs/base/drafter/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(api.BadInput, match="runs/base/drafter"):
        api.export("runs/base", "damaged")


@pytest.mark.parametrize(("release", "run"), [(FIRST, "benched/run"), (SECOND, "runs/base")])
def test_the_model_card_has_the_benchmark(run):
    (report,) = map(read_json, Path(run).glob("bench/*/bench.json"))
    api.export(run, "out")
    card = Path("out/README.md").read_text()
    rows = [row for row in report["rows"] if row["speculative_tokens"]]
    assert [row["concurrency"] for row in rows] == [1, 2]
    for row in rows:
        assert f"| {row['acceptance_length']:.2f} | {row['speed_up']:.2f}x |" in " ".join(card.split())
    before, files, after = re.fullmatch(r"(.* prompts) from (.*)(, for up to .*)", report["setting"]).groups()
    assert before + after in card
    assert [name in card for name in files.split(", ")] == [name.startswith("sample:") for name in files.split(", ")]


def test_the_model_card_has_the_verdict_and_the_earlier_run():
    api.export("runs/tuned", "out", checkpoint="best")
    card, verdict = Path("out/README.md").read_text(), read_json("runs/tuned/verdict.json")
    assert all(words in card for words in (verdict["outcome"], f"{verdict['held_out']['ratio']['value']:.3f}"))
    assert "An earlier run: " in card and "`base`" not in card


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "run", "command"),
    [
        *((release, run, f"run {run}/config.yaml") for release, run in RUNS),
        (FIRST, "run", "run job.yaml"),
        (SECOND, "runs/adamw", "run adamw.yaml"),
        (SECOND, "runs/base", "run base.yaml"),
        pytest.param(SECOND, "runs/tuned", TUNING, id="continue"),
    ],
)
def test_a_run_resumes_on_its_cached_data_to_the_same_results(run, command):
    before, cache, verdicts = results_of(run), contents_of("cache"), [*map(read_json, Path(run).glob("verdict.json"))]
    step = interrupt(run)
    assert f"Resuming after step {step}" in draftline(*shlex.split(command)).stdout
    assert_same_results(results_of(run), before)
    assert contents_of("cache") == cache
    for verdict in verdicts:
        assert_holds(read_json(run, "verdict.json"), verdict)


def test_the_same_call_of_the_api_finds_its_finished_run():
    before = contents_of("runs/api")
    assert api.run("api.yaml", prompts=[f"Halve {n}." for n in range(12)]).state == "DONE"
    assert contents_of("runs/api") == before


@pytest.mark.parametrize(
    ("release", "run", "command"),
    [
        (FIRST, "run", "run job.yaml"),
        (SECOND, "runs/base", "run base.yaml"),
        pytest.param(SECOND, "runs/tuned", TUNING, id="continue"),
    ],
)
def test_a_finished_run_is_left_alone(run, command):
    before = contents_of(run)
    assert "has already finished" in draftline(*shlex.split(command)).stderr
    assert contents_of(run) == before


@pytest.mark.parametrize(("release", "job"), [(FIRST, "job.yaml"), (SECOND, "adamw.yaml")])
def test_a_run_does_not_resume_with_another_optimizer(job):
    """The first release had no such key, and in the second nobody gave it."""
    assert "train.optimizer was adamw and is muon" in draftline("run", job, "train.optimizer=muon", status=2).stderr


def test_a_run_that_has_lost_its_cache_notices_other_prompts_before_it_regenerates():
    shutil.rmtree("cache")
    shutil.copy("traffic.jsonl", "prompts.jsonl")
    assert "the prepared data is not the same" in draftline("run", "base.yaml", status=2).stderr
    assert not any(contents_of("cache", "regenerated/*.jsonl").values())


def test_data_is_prepared_again_from_the_cached_responses():
    responses = contents_of("cache/regenerated")
    for documents in list(Path("cache").glob("*/documents.arrow")):
        shutil.rmtree(documents.parent)
    prepared = json.loads(draftline("prepare", "base.yaml", "--json").stdout)
    assert (
        prepared["fingerprint"]
        == read_json(max(Path("runs/base").glob("checkpoints/*/manifest.json")))["data_fingerprint"]
    )
    assert contents_of("cache/regenerated") == responses


@pytest.mark.slow
@pytest.mark.parametrize(("run", "optimizer", "best"), [("runs/adamw", "adamw", 6), ("runs/tuned", "muon", 4)])
def test_a_run_continues_from_its_best_drafter_with_its_optimizer_and_its_held_out_conversations(run, optimizer, best):
    before = contents_of(run)
    draftline("continue", run, "more", "--steps=2")
    ours, theirs = (
        {line["step"]: line for line in read_metrics(Path(name), "validation_loss")} for name in ("more", run)
    )
    assert_holds(ours[0], {key: theirs[best][key] for key in ("acceptance_length", "validated_conversations")})
    assert ours[0]["validation_loss"] == pytest.approx(theirs[best]["validation_loss"], rel=1e-5)
    assert (api.status("more").step, optimizer_of("more")) == (2, optimizer)
    assert read_json("more/verdict.json")["is_paired"]
    assert api.compare([run, "more"]).same_held_out
    assert contents_of(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST])
def test_a_run_of_the_first_release_keeps_its_held_out_conversation_however_often_it_is_continued():
    """That release held out row 3 by a shuffle. A hash of the content would choose another."""
    for earlier, new in (("benched/run", "more"), ("more", "further")):
        draftline("continue", earlier, new, "--steps=2")
        compared = map(json.loads, Path(new, "comparison.jsonl").read_text().splitlines())
        assert [line["document"] for line in compared] == [3]
        assert (api.status(new).step, optimizer_of(new)) == (2, "muon")  # It could not be asked for another.


@pytest.mark.slow
@pytest.mark.parametrize(("release", "job"), [(FIRST, "job.yaml"), (SECOND, "adamw.yaml")])
def test_a_regenerated_file_is_continued(job):
    before = Path("regenerated.jsonl").read_text().splitlines()
    write_rows(Path("new.jsonl"), [{"prompt": "Name a colour."}])
    said = draftline("regenerate", job, "data.files=[prompts.jsonl,new.jsonl]", "--out=regenerated.jsonl").stdout
    assert f"{len(before)} of {len(before) + 1} rows are done already" in said
    *kept, added = Path("regenerated.jsonl").read_text().splitlines()
    assert kept == before
    assert json.loads(added)["messages"][0]["content"] == "Name a colour."


def test_a_regenerated_file_keeps_its_settings_its_refusals_and_its_unused_rows():
    rows = [Path(name).read_text() for name in ("regenerated.jsonl", ".regenerated.jsonl.unused")]
    command = [
        "regenerate",
        "adamw.yaml",
        "data.files=[prompts.jsonl,earlier.jsonl,long.jsonl]",
        "--out=regenerated.jsonl",
        "data.max_bad_share=1",  # The only row of long.jsonl is too long.
    ]
    assert "another value of data.max_new_tokens" in draftline(*command, "data.max_new_tokens=9", status=2).stderr
    said = draftline(*command).stdout
    assert "1 were dropped" in said
    assert "Regenerated at" not in said
    assert Path("regenerated.jsonl").read_text() == "".join(rows)


@pytest.mark.slow
def test_a_new_run_learns_from_offline_states_what_the_stored_run_learned_from_a_server():
    upgrade_steps = ["train.optimizer=adamw", "drafter.ffn_size=16", "drafter.windows=[null]"]  # from the changelog
    draftline("run", "adamw.yaml", "run.dir=again", "handoff.offline=offline", *upgrade_steps)
    assert not Path("again/logs/server.log").exists()
    assert_same_results(results_of("again"), results_of("runs/adamw"))


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST])
def test_a_new_run_trains_on_the_documents_of_the_first_release_s_offline_states():
    draftline("run", "job.yaml", "run.dir=again", "data.files=[offline]")
    assert not Path("again/logs/server.log").exists()
    assert_holds(read_json("again/status.json"), {"state": "DONE", "fetched_documents": 8, "skipped_documents": 0})


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST])
def test_an_offline_run_of_the_first_release_is_continued():
    """That release put a stop token after a response that was cut off, so its data file gives shorter documents now."""
    draftline("continue", "run", "more", "--steps=2")
    assert not Path("more/logs/server.log").exists()
    assert_holds(read_json("more/status.json"), {"state": "DONE", "step": 2, "skipped_documents": 0})


@pytest.mark.parametrize(("release", "job"), [(FIRST, "job.yaml"), (SECOND, "adamw.yaml")])
def test_the_rows_of_a_regenerated_file_are_kept_unless_its_settings_say_otherwise(job):
    def asks_the_target(*overrides):
        return "Regenerated at" in draftline("prepare", job, "handoff.offline=null", *overrides).stdout

    shutil.copy("regenerated.jsonl", "moved.jsonl")
    assert not asks_the_target()
    assert not asks_the_target("data.files=[moved.jsonl]", "data.cache_dir=other")
    settings = Path(".regenerated.jsonl.settings")
    settings.write_text(json.dumps(read_json(settings) | {"the model": "another"}))
    assert asks_the_target("data.cache_dir=third")
