import json
import tempfile
from itertools import product
from pathlib import Path

import pytest
import torch

from drafters import FULL, SLIDING, SLIDING_CAUSAL, random_drafter, small_spec
from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.formats import format_for, to_config
from draftline.drafter.shape import LayerAttention
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter, save_drafter
from draftline.errors import BadInput
from draftline.runs.drafters import read_spec
from draftline.target.config import read_target
from draftline.target.shared import load_shared

FULL_CAUSAL = LayerAttention(window=None, causal=True)
SERVABLE = {
    (FULL, FULL): "speculators",
    (SLIDING, FULL): "speculators",
    (FULL, SLIDING): "speculators",
    (SLIDING, SLIDING): "speculators",
    (SLIDING_CAUSAL, SLIDING_CAUSAL): "speculators",
    (SLIDING_CAUSAL, FULL): "z-lab",
    (FULL, SLIDING_CAUSAL): "z-lab",
    (SLIDING_CAUSAL, FULL_CAUSAL): "z-lab",
    (FULL_CAUSAL, SLIDING_CAUSAL): "z-lab",
    (FULL_CAUSAL, FULL_CAUSAL): "z-lab",
}


@pytest.fixture(scope="module")
def target(dense):
    return read_target(str(dense))


def save_config(folder, spec, target, form=None, **changes):
    (folder / "config.json").write_text(json.dumps(to_config(spec, target, "float32", form) | changes))
    return str(folder)


@pytest.mark.parametrize(
    "layers", [*product([FULL, FULL_CAUSAL, SLIDING, SLIDING_CAUSAL], repeat=2), (SLIDING, LayerAttention(99, False))]
)
def test_attention_is_stored_exactly_or_refused(tmp_path, target, layers):
    spec = small_spec(target, layers=layers)
    if layers in SERVABLE:
        assert format_for(spec, target) == SERVABLE[layers]
        assert read_spec(save_config(tmp_path, spec, target), target) == spec
    else:
        with pytest.raises(BadInput, match="vLLM"):
            format_for(spec, target)


@pytest.mark.vllm
@pytest.mark.slow
def test_vllm_reads_the_attention_that_was_trained_and_others_configs_as_we_do(tmp_path, monkeypatch, target):
    from vllm.model_executor.models import qwen3_dflash
    from vllm.transformers_utils.config import get_config

    monkeypatch.setattr(
        qwen3_dflash, "get_current_vllm_config", lambda: type("OnCuda", (), {"use_v2_model_runner": True})
    )

    def vllm_s_reading(folder):
        config = get_config(folder, trust_remote_code=False)
        assert config.dflash_config["target_layer_ids"] == [1, 3]
        return tuple(LayerAttention(*qwen3_dflash._resolve_layer_attention(config, i)) for i in range(2))

    def new_folder():
        return Path(tempfile.mkdtemp(dir=tmp_path))

    for layers, own in SERVABLE.items():
        for form in {own, "z-lab"}:
            folder = save_config(new_folder(), small_spec(target, layers=layers), target, form)
            assert vllm_s_reading(folder) == read_spec(folder, target).layers == layers

    # vLLM looks for each architecture's settings in another place.
    for architecture, layers, form in product(
        (DFlash2(selector_rank=7), DSpark(markov_rank=7), DSpark(markov_rank=7, sample_from_anchor=False)),
        ((SLIDING, FULL), (SLIDING_CAUSAL, SLIDING_CAUSAL)),
        ("speculators", "z-lab"),
    ):
        spec = small_spec(target, layers=layers, architecture=architecture)
        config = get_config(folder := save_config(new_folder(), spec, target, form), trust_remote_code=False)
        settings = config.dflash_config if architecture.name == "dflash2" else vars(config)
        assert architecture.model_dump().items() <= settings.items()
        assert (settings["target_layer_ids"], settings["mask_token_id"]) == ([1, 3], 3)
        assert config.architectures == [architecture.model_class]
        assert tuple(LayerAttention(*qwen3_dflash._resolve_layer_attention(config, i)) for i in range(2)) == layers
        assert read_spec(folder, target) == spec

    dflash = {"mask_token_id": 3, "target_layer_ids": [1, 3]}
    for layers, form, changes in [
        ((SLIDING, FULL), "speculators", {"sliding_window_non_causal": False}),
        ((SLIDING, FULL), "z-lab", {"is_causal": None, "dflash_config": dflash | {"causal": True}}),
        ((SLIDING, FULL), "z-lab", {"dflash_config": dflash | {"causal": True, "swa_window_size": 7}}),
        ((FULL, FULL), "z-lab", {"dflash_config": dflash | {"use_swa": True, "swa_window_size": 9}}),
    ]:
        folder = save_config(new_folder(), small_spec(target, layers=layers), target, form, **changes)
        assert vllm_s_reading(folder) == read_spec(folder, target).layers != layers


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Eagle3DraftModel"]}, "architectures is"),
        ({"sample_from_anchor": True}, "sample_from_anchor is True"),
        ({"architectures": ["Qwen3DSparkModel"], "markov_head_type": "rnn"}, "markov_head_type is rnn"),
        ({"architectures": ["DSparkDraftModel"], "model_type": "deepseek_v4"}, "architectures is"),
        ({"projector_type": "domino"}, "projector_type is domino"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "needs a positive factor"),
        ({"partial_rotary_factor": 0.25}, "partial_rotary_factor is 0.25"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type is longrope.* drafter.init=null"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping is 30"),
        ({"dflash_config": {"mask_token_id": 3, "target_layer_ids": []}}, "is not valid"),
        ({"dflash_config": {"mask_token_id": 512, "target_layer_ids": [1]}}, "check its mask_token_id"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [3, 1]}}, "ascending order"),
        ({"num_target_layers": 9}, "and 9 layers"),
        ({"sliding_window": None}, "is not valid"),
        ({"draftline_format": 99}, "later version"),
    ],
)
def test_what_the_forward_pass_would_compute_otherwise_is_refused(tmp_path, target, changes, message):
    with pytest.raises(BadInput, match=message):
        read_spec(save_config(tmp_path, small_spec(target), target, "z-lab", **changes), target)


def test_saving_and_loading_keeps_every_weight_and_the_vocabulary(tmp_path, target):
    spec, tokens = small_spec(target, vocab_size=3), torch.tensor([2, 9, 400])
    step = Step(random_drafter(spec), load_shared(target, torch.device("cpu"), torch.float32), Objective(), tokens)
    for _ in range(2):
        save_drafter(tmp_path / "drafter", step, target)
    loaded, loaded_tokens = load_drafter(str(tmp_path / "drafter"), read_spec(str(tmp_path / "drafter"), target))
    torch.testing.assert_close(
        (loaded.state_dict(), loaded_tokens), (step.drafter.state_dict(), tokens), rtol=0, atol=0
    )
    assert [path.name for path in tmp_path.iterdir()] == ["drafter"]


def test_a_drafter_for_another_target_is_refused(tmp_path, target):
    with pytest.raises(BadInput, match="is not a DFlash drafter"):
        read_spec(target.name, target)
    with pytest.raises(BadInput, match="is for a target of width 64"):
        read_spec(save_config(tmp_path, small_spec(target, hidden_size=64), target), target)
    with pytest.raises(BadInput, match="is a drafter"):
        read_target(str(tmp_path))
