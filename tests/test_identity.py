"""Whatever is cached or resumed knows the target's weights, and a regenerated row knows who wrote it."""

import json
import os
import shutil
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from commands import save_manifest, small_job, small_request, write_rows
from drafters import save_random_drafter
from draftline.data.authorship import is_known_as_own
from draftline.data.prepare import prepare_corpus
from draftline.data.render import Renderer
from draftline.errors import BadInput
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.jobs.resume import check_settings
from draftline.launch import regenerate as launching
from draftline.launch.continuation import continued_config
from draftline.planning.workload import estimate_workload
from draftline.recorded import weights
from draftline.regeneration.generators import TokenGenerator
from draftline.target import identity
from draftline.target.identity import weights_identity
from targets import END, merge_lora


@pytest.fixture
def model(tmp_path, dense):
    return shutil.copytree(dense, tmp_path / "model")


def test_a_merged_lora_changes_the_identity_and_a_copy_or_a_touch_does_not(model, dense):
    os.utime(model / "model.safetensors")
    assert weights_identity(str(model)) == weights_identity(str(dense))
    merge_lora(model)
    assert weights_identity(str(model)) not in (None, weights_identity(str(dense)))


def test_large_tensors_are_sampled_throughout_and_shards_do_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_SAMPLE_BYTES", 2**12)
    monkeypatch.setattr(weights, "_MOST_READS", 16)
    tensors = {name: np.arange(300_000, dtype=np.float32).reshape(3, -1) for name in ("mlp", "qkv")}
    save_file(tensors, tmp_path / "model.safetensors")
    seen = [weights_identity(str(tmp_path))]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {n: n for n in tensors}}))
    for third in (None, 0, 1, 2):
        tensors["qkv"][third] += third is not None
        for name, tensor in tensors.items():
            save_file({name: tensor}, tmp_path / name)
        seen.append(weights_identity(str(tmp_path)))
    assert (seen[0] == seen[1], len(set(seen))) == (True, 4)


def test_a_hub_model_is_known_by_its_files_hashes_whether_or_not_they_are_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(identity.files, "shard_names", lambda _: ["model.safetensors"])
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda *_, **__: Mock(etag="old"))
    before, repository = weights_identity("owner/name"), tmp_path / "models--owner--name"
    for folder in ("refs", "blobs", "snapshots/old", "snapshots/new"):
        (repository / folder).mkdir(parents=True)
    for name in ("old", "new"):
        (repository / "blobs" / name).touch()
        (repository / "snapshots" / name / "model.safetensors").symlink_to(f"../../blobs/{name}")
        (repository / "refs/main").write_text(name)
        assert (weights_identity("owner/name") == before) == (name == "old")


def test_a_run_is_not_resumed_after_the_weights_have_changed(tmp_path, model):
    checkpoint = save_manifest(small_job(tmp_path, model))
    os.utime(model / "model.safetensors")
    check_settings(small_job(tmp_path, model), checkpoint)
    merge_lora(model)
    with pytest.raises(BadInput, match=r"the weights of .*model have changed.*draftline continue"):
        check_settings(small_job(tmp_path, model), checkpoint)
    check_settings(small_job(tmp_path, model), checkpoint.model_copy(update={"target_weights": None}))


def test_a_run_is_continued_for_a_new_fine_tune_of_its_target(tmp_path, model):
    earlier = small_job(tmp_path, model)
    earlier.folder.path.mkdir()
    earlier.folder.write_config(earlier.settings, earlier.chosen)
    drafter = save_random_drafter(earlier.folder.drafter, earlier.target)
    merge_lora(tuned := shutil.copytree(model, tmp_path / "tuned"))
    config = continued_config(earlier.folder.path, tmp_path / "next", None, [f"target.model={tuned}"])
    job = resolve(config, Placement((), ()))
    assert (job.drafter.init, job.target.name) == (drafter, str(tuned))
    assert config.drafter.block_size == earlier.drafter.block_size
    assert job.target.weights != earlier.target.weights


@pytest.fixture
def writing(tmp_path, model, monkeypatch):
    """The real regeneration, with a function in place of the server. The answer to "long" is always cut off."""
    renderer, asked = Renderer(str(model)), []

    def generate(prompt, limit):
        asked.append(prompt)
        return [70] * limit if "long" in renderer.tokenizer.decode(prompt) else [70, 71, END]

    def start(self):
        data = self._context.job.data
        return nullcontext(TokenGenerator(renderer, generate, data.max_tokens, data.max_new_tokens))

    monkeypatch.setattr(launching.Regenerator, "_start", start)
    monkeypatch.setattr(launching.Regenerator, "_capacity", lambda _: 1)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in ("a", "b", "long")])
    defaults = {"files": [str(prompts)], "regenerate": True, "max_new_tokens": 6}

    def job(target=model, **data):
        return small_job(tmp_path, target, data=defaults | data)

    def requests_of_prepare(**values):
        asked.clear()
        regenerator = launching.Regenerator(Mock(job=(one := job(**values))), [], one.folder)
        monkeypatch.setattr(type(one.folder.status), "update", lambda *_, **__: None)
        corpus, _ = prepare_corpus(one, regenerator.rows_for_training, lambda _: None)
        return len(asked), is_known_as_own(one, corpus.folder)

    def command():
        launching.regenerate(small_request(tmp_path, model, data=defaults), launching.Options())
        return tmp_path / "run/regenerated.jsonl"

    return Mock(job=job, prepare=requests_of_prepare, command=command)


def test_no_response_outlives_the_weights_that_wrote_it(tmp_path, model, writing):
    out = writing.command()
    assert writing.prepare() == (0, True)
    assert writing.prepare(target=shutil.copytree(model, tmp_path / "copy"), max_bad_share=0.2) == (0, True)
    merge_lora(model)
    with pytest.raises(BadInput, match="begun before a change of the target's weights"):
        writing.command()
    assert writing.prepare(files=[str(out)], regenerate=False) == (0, False)
    assert writing.prepare() == (3, True)
    assert writing.prepare(files=[str(out)], cache_dir=tmp_path / "other") == (3, True)


def test_the_target_s_own_rows_are_kept_wherever_their_file_is(tmp_path, writing):
    files = [str(moved := writing.command().rename(tmp_path / "moved.jsonl"))]
    assert writing.prepare(files=files) == (0, True)
    assert writing.prepare(files=files, regenerate=False) == (0, True)
    assert writing.prepare(files=files, max_tokens=200) == (0, True)
    assert writing.prepare(files=files, max_new_tokens=7) == (1, True)  # Only the answer that was cut off can go on.
    assert writing.prepare(files=files, temperature=0.5) == (3, True)
    assert estimate_workload(writing.job(files=files), None, None)[0].generated_tokens == 0
    assert estimate_workload(writing.job(), None, None)[0].generated_tokens > 0
    first, *rest = map(json.loads, moved.read_text().splitlines())
    first["messages"][1]["content"] = "Somebody's edit"
    write_rows(moved, [first, *rest, {"prompt": "new"}])
    assert writing.prepare(files=files) == (2, True)


def test_tokens_are_regenerated_only_if_they_have_a_prompt(tmp_path, writing):
    rows = [{"input_ids": [30, 31, 32, 33], "loss_mask": mask} for mask in ([0, 0, 1, 1], [1, 1, 1, 1])]
    assert writing.prepare(files=[str(write_rows(tmp_path / "tokens.jsonl", rows))]) == (1, False)
