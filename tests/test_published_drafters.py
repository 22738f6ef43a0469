"""Other trainers' drafters warm-start, and their exports mean the same to vLLM."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from dflash.model import DFlashDraftModel

import targets
from commands import save_manifest, small_job
from drafters import FULL, save_random_drafter
from draftline.drafter import rope
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.formats import to_config
from draftline.drafter.store import load_drafter
from draftline.evaluation.proposer import Proposer
from draftline.runs.drafters import read_spec
from draftline.target.config import read_target
from draftline.target.shared import load_shared

ORIGINAL = {"original_max_position_embeddings": 64}
SCALINGS = {
    "yarn": {"rope_type": "yarn", "type": "yarn", "factor": 8.0, "beta_fast": 4.0, "beta_slow": 0.5} | ORIGINAL,
    "yarn, untruncated": {"type": "yarn", "factor": 32, "truncate": False, "attention_factor": 1.5} | ORIGINAL,
    "yarn with mscale": {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.5} | ORIGINAL,
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "linear": {"type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
}


@pytest.fixture(scope="module")
def target(dense):
    return read_target(str(dense))


def save_scaled(folder, target, scaling):
    """Saves a drafter in z-lab's format, with RoPE's settings as transformers 4 wrote them."""
    save_random_drafter(folder, target, "z-lab", layers=(FULL, FULL))
    return str(targets.edit_config(folder, rope_parameters=None, rope_theta=5000.0, rope_scaling=SCALINGS[scaling]))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_drafter_with_scaled_rope_proposes_what_z_lab_s_code_does(tmp_path, target, scaling):
    folder, shared = save_scaled(tmp_path / "init", target, scaling), load_shared(target, "cpu", torch.float32)
    peer, ids, taps = DFlashDraftModel.from_pretrained(folder), list(range(30, 130)), torch.randn(100, 2, 128)
    ours, _ = Proposer(folder, read_spec(folder, target), shared).draft(ids, taps, np.array([99]), ranks=5)
    block = shared.embedding[torch.tensor([[ids[99], *[peer.mask_token_id] * 3]])]
    hidden = peer(torch.arange(103)[None], noise_embedding=block, target_hidden=taps[None, :99].flatten(2))
    theirs = (hidden[0, 1:] @ shared.head.T).log_softmax(-1).topk(5).values
    torch.testing.assert_close(torch.from_numpy(ours.log_probabilities[0]), theirs)


@pytest.mark.vllm
@pytest.mark.slow
def test_vllm_rotates_as_we_do_in_the_published_drafter_and_in_both_exports(tmp_path, target):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import get_rope
    from vllm.transformers_utils.config import get_config

    for scaling in SCALINGS:
        spec = read_spec(published := save_scaled(tmp_path / scaling, target, scaling), target)
        exports = [tmp_path / f"{scaling}, {form}" for form in ("z-lab", "speculators")]
        for folder, form in zip(exports, ("z-lab", "speculators"), strict=True):
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(to_config(spec, target, "float32", form)))
        for folder in (published, *map(str, exports)):
            config = get_config(folder, trust_remote_code=False)
            with set_current_vllm_config(VllmConfig()):
                theirs = get_rope(32, config.max_position_embeddings, rope_parameters=config.rope_parameters)
            ours = rope.rotation(torch.arange(500), spec)[:, 0]
            torch.testing.assert_close(ours, theirs.cos_sin_cache[:500], rtol=0, atol=2e-4)
            assert read_spec(folder, target) == spec
        assert len(theirs.cos_sin_cache) >= config.max_position_embeddings


def test_a_run_keeps_its_starting_drafter_s_scaling(tmp_path, dense, target):
    init = save_scaled(tmp_path / "init", target, "yarn")
    save_manifest(job := small_job(tmp_path, dense, drafter={"init": init}))
    assert job.spec.rope_scaling == {key: value for key, value in SCALINGS["yarn"].items() if key != "type"}
    Path(init, "config.json").unlink()
    assert small_job(tmp_path, dense, drafter={"init": init}).spec == job.spec


@pytest.mark.parametrize("model_class", ["DSparkDraftModel", "DFlashDraftModel"])
@pytest.mark.parametrize("confidence", [{}, {"enable_confidence_head": True, "confidence_head_with_markov": True}])
def test_specforge_s_dspark_warm_starts(tmp_path, dense, target, model_class, confidence):
    architecture = DSpark(markov_rank=8, **DSpark.absent_options | confidence)
    init = Path(save_random_drafter(tmp_path / "init", target, "z-lab", architecture=architecture))
    nested = {"mask_token_id": 3, "target_layer_ids": [1, 3], "projector_type": "dspark", "markov_rank": 8} | confidence
    absent = dict.fromkeys([*DSpark.model_fields, "mask_token_id", "target_layer_ids", "draftline_format"])
    targets.edit_config(init, **absent, architectures=[model_class], dflash_config=nested)
    spec = small_job(tmp_path, dense, drafter={"init": str(init)}).spec
    assert spec.architecture == architecture
    assert hasattr(load_drafter(str(init), spec)[0], "confidence_head") == bool(confidence)
    assert to_config(spec, target, "float32")["architectures"] == ["Qwen3DSparkModel"]
