"""Exports, and z-lab's own code on them."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch
import yaml
from dflash.model import DFlashDraftModel, dflash_generate, extract_context_feature
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from commands import draftline, small_job
from drafters import FULL, SLIDING_CAUSAL, random_drafter, save_random_drafter, save_trained_drafter
from draftline.commands.export import export
from draftline.drafter.formats import read_spec
from draftline.drafter.spec import DrafterSpec, LayerAttention
from draftline.errors import BadInput
from draftline.evaluation.proposer import Proposer
from draftline.evaluation.results import Options
from draftline.evaluation.trials import run_trials
from draftline.runs.checkpoints import Manifest
from draftline.target.config import read_target
from draftline.target.shared import load_shared

CAUSALITIES = {"none": lambda _: False, "all": lambda _: True, "sliding": bool}


@pytest.mark.parametrize("causality", CAUSALITIES)
@pytest.mark.parametrize("windows", [*product([None, 12], repeat=2), (3, 3)], ids=str)
def test_z_lab_s_package_loads_an_export_and_proposes_the_same_tokens(tmp_path, dense, windows, causality):
    target, ids = read_target(str(dense)), list(range(30, 70))
    layers = tuple(LayerAttention(window, CAUSALITIES[causality](window)) for window in windows)
    folder = save_random_drafter(tmp_path / "drafter", target, "z-lab", layers=layers)
    peer, report = DFlashDraftModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())

    model = AutoModelForCausalLM.from_pretrained(dense)
    taps = extract_context_feature(
        model(torch.tensor([ids]), output_hidden_states=True).hidden_states, peer.target_layer_ids
    )
    proposer = Proposer(folder, read_spec(folder, target), load_shared(target, torch.device("cpu"), torch.float32))
    ours = proposer.propose(ids, taps[0].detach().unflatten(1, (2, -1)), anchors := np.array([5, 20, 39]), ranks=5)
    for index, anchor in enumerate(anchors):
        block = model.get_input_embeddings()(torch.tensor([[ids[anchor], *[peer.mask_token_id] * 3]]))
        hidden = peer(torch.arange(anchor + 4)[None], noise_embedding=block, target_hidden=taps[:, :anchor])
        theirs = model.lm_head(hidden[0, 1:]).log_softmax(-1).topk(5)
        assert ours.tokens[index].tolist() == theirs.indices.tolist()
        torch.testing.assert_close(torch.from_numpy(ours.log_probabilities[index]), theirs.values)


def test_z_lab_s_decoder_takes_the_rounds_that_evaluate_counts(tmp_path, dense, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # it times itself
    target, prompt = read_target(str(dense)), list(range(30, 70))
    folder = save_trained_drafter(tmp_path / "drafter", target, [prompt], 60, steps=12, layers=(SLIDING_CAUSAL, FULL))
    models = DFlashDraftModel.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(dense)
    theirs = dflash_generate(*models, torch.tensor([prompt]), 60, [2], return_stats=True).acceptance_lengths
    (trial,) = run_trials({folder: read_spec(folder, target)}, target, [("", prompt)], Options(60))
    assert [count + 1 for count in trial.attempts[0].chain[:-2]] == theirs[: len(trial.attempts[0].chain) - 2]
    assert len(set(theirs)) > 2


def make_run(folder, model, **sections):
    """With checkpoints at steps 5, which is the best, and 9. Each one's weights are multiplied by its step."""
    job = small_job(folder, model, **sections)
    weights = random_drafter(DrafterSpec.of(job.config, job.target)).state_dict()
    for step, score in ((5, 1.75), (9, 1.5)):
        (path := job.folder.checkpoint(step)).mkdir(parents=True)
        tensors = {f"weight/{name}": weight * step for name, weight in weights.items()}
        small = {"draft_tokens": torch.arange(3, 103)} if job.config.drafter.vocab_size == 100 else {}
        save_file(tensors | small, path / "part-0.safetensors")
        manifest = Manifest(step=step, data_fingerprint="", settings=job.config.flat(), acceptance_length=score)
        (path / "manifest.json").write_text(manifest.model_dump_json())
        job.folder.metrics.append(step=step, acceptance_length=score, accepted_at_1=0.5, accepted_at_2=0.25)
    return job, weights


def test_any_checkpoint_is_exported_whole_with_a_card_that_names_no_folder(tmp_path, dense):
    files = ["sample:code", str(tmp_path / "our `logs`.jsonl"), {"hub": "some/set", "count": 9}]
    job, weights = make_run(tmp_path, dense, data={"files": files})
    run = job.folder.path
    for name, source, choice, step in (
        ("a", run, "last", 9),
        ("b", run, "best", 5),
        ("c", shutil.copytree(job.folder.checkpoint(5), tmp_path / "kept"), "last", 5),
    ):
        export(source, tmp_path / name, checkpoint=choice)
        expected = {key: weight * step for key, weight in weights.items()}
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), expected, rtol=0, atol=0)
    assert (
        "step 5"
        in draftline("export", run, tmp_path / "d", "--format=z-lab", "--checkpoint=5", "--dtype=bfloat16").stdout
    )
    assert json.loads((tmp_path / "d/config.json").read_text())["dtype"] == "bfloat16"
    assert read_spec(str(tmp_path / "d"), job.target) == DrafterSpec.of(job.config, job.target)

    card = (tmp_path / "b/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["datasets"] == ["some/set"]
    assert all(words in card for words in (dense.name, "| 5 (this drafter) | 1.750 | 50% 25% |", "9 rows", "lr: 0.001"))
    assert str(tmp_path.parent) not in card


@pytest.mark.parametrize(
    ("sections", "options", "message"),
    [
        ({"drafter": {"vocab_size": 100}}, {"form": "z-lab"}, "proposes 100 of the target's 512"),
        ({"drafter": {"windows": [8, None], "causal": [True, False]}}, {"form": "speculators"}, "Use --format z-lab"),
        ({"target": {"layers": [1, 5]}}, {"form": "z-lab"}, "taps the target's last layer"),
        ({}, {"form": "zlab"}, "Give speculators or z-lab"),
        ({}, {"checkpoint": "7"}, "It has those of steps 5, 9"),
    ],
)
def test_what_a_format_can_t_say_is_refused_and_nothing_is_written(tmp_path, dense, sections, options, message):
    run = make_run(tmp_path, dense, **sections)[0].folder.path
    with pytest.raises(BadInput, match=message):
        export(run, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    export(run, tmp_path / "out")
    with pytest.raises(BadInput, match="is not an empty folder"):
        export(run, tmp_path / "out")
