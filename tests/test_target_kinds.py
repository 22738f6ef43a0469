"""Quantised targets, mixtures of experts, and configs that leave settings to their class's defaults."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Gemma3ForCausalLM, Gemma3TextConfig

import targets
from commands import small_config
from draftline.config import parse_config
from draftline.errors import BadInput
from draftline.launch.admission import admit
from draftline.target.config import read_target
from draftline.target.layerwise import reference_states
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling
from draftline.target.shared import load_shared

CPU, IDS = torch.device("cpu"), list(range(10, 50))
MODELS = {
    "dense": targets.save_dense,
    "tied": lambda folder: targets.save_dense(folder, tied=True),
    "uneven blocks": lambda folder: targets.save_hybrid(folder, intermediate_size=300, num_hidden_layers=4),
    "qwen3_moe": targets.save_experts,
    "fused experts": lambda folder: targets.save_experts(folder, save_original_format=False),
    "mixtral": lambda folder: targets.save_experts(folder, "mixtral"),
    "hybrid experts": lambda folder: targets.save_experts(folder, "qwen3_5_moe_text"),
}


@pytest.mark.parametrize(
    ("model", "form", "kind"),
    [
        ("dense", "tensor", "dense, FP8"),
        ("tied", "channel", "dense, FP8"),
        ("uneven blocks", "block", "hybrid, FP8"),
        ("qwen3_moe", None, "4 experts"),
        ("fused experts", None, "4 experts"),
        ("mixtral", "channel", "4 experts, FP8"),
        ("hybrid experts", "block", "hybrid, 4 experts, FP8"),
    ],
)
def test_the_engine_and_the_reference_equal_transformers_on_the_real_values(tmp_path, model, form, kind):
    plain = MODELS[model](tmp_path / "plain")
    target = read_target(str(targets.quantize_to_fp8(plain, tmp_path / "fp8", form) if form else plain))
    assert target.kind == kind
    whole = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    expected = whole(torch.tensor([IDS]), output_hidden_states=True)
    states = reference_states(target, IDS, CPU)
    torch.testing.assert_close(states[:, :-2], torch.cat(expected.hidden_states[:-1]).transpose(0, 1))
    torch.testing.assert_close(states[:, -1], expected.hidden_states[-1][0])
    engine = TargetModel(target, CPU, torch.float32)
    (served,) = engine.states([IDS], [1, target.layers - 1])
    torch.testing.assert_close(served, states[:, [2, target.layers]])
    assert engine.generate([IDS], [1], Sampling()) == [[int(expected.logits[0, -1].argmax())]]
    in_layers = sum(weight.numel() for weight in whole.get_decoder().layers.parameters())
    assert target.layer_parameters == pytest.approx(in_layers, rel=0.02)
    idle_experts = sum(w.numel() for name, w in whole.named_parameters() if ".experts." in name) / 2
    assert target.active_parameters == target.layer_parameters - idle_experts


def test_block_scales_mean_what_they_mean_to_transformers(tmp_path):
    folder = targets.quantize_to_fp8(targets.save_dense(tmp_path / "plain"), tmp_path / "fp8")
    options = {"quantization_config": FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    theirs = AutoModelForCausalLM.from_pretrained(folder, **options).state_dict()
    torch.testing.assert_close(TargetModel(read_target(str(folder)), CPU, torch.float32).model.state_dict(), theirs)


@pytest.mark.parametrize(
    ("settings", "engine", "refusal"),
    [
        ({"quant_method": "awq"}, "vllm", None),
        ({"quant_method": "awq"}, "transformers", "quantised with awq, .* set server.engine=vllm"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "transformers", "quantised with modelopt"),
        ({"quant_method": "bitsandbytes"}, "vllm", "bitsandbytes, which neither vLLM nor draftline loads"),
        ({"group_size": 64, "bits": 4}, "vllm", "an unnamed method"),
    ],
)
def test_other_forms_go_to_vllm_or_are_refused_by_name(tmp_path, dense, monkeypatch, settings, engine, refusal):
    monkeypatch.setattr("draftline.jobs.preflight.require", lambda *_: None)
    folder = targets.edit_config(shutil.copytree(dense, tmp_path / "target"), quantization_config=settings)
    config = parse_config(small_config(tmp_path, folder, server={"engine": engine}))
    if not refusal:
        assert admit(config, "own")[0].target.kind == "dense, awq"
        weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
        weights["lm_head.qweight"] = weights.pop("lm_head.weight").int()
        save_file(weights, folder / "model.safetensors")
    with pytest.raises(BadInput, match=refusal or "lm_head of .* is quantised with awq"):
        admit(config, "own")


def test_a_head_that_is_tied_by_default_is_found_and_a_missing_one_is_refused(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 512}
    model = Gemma3ForCausalLM(Gemma3TextConfig(**shape))
    folder = targets.edit_config(targets._save(model, tmp_path, targets.PLAIN_TEMPLATE), tie_word_embeddings=None)
    shared = load_shared(read_target(str(folder)), CPU, torch.float32)
    torch.testing.assert_close(shared.head, model.lm_head.weight)
    with pytest.raises(BadInput, match=r"have no lm_head\.weight"):
        admit(parse_config(small_config(tmp_path, targets.edit_config(folder, tie_word_embeddings=False))), "own")


def test_a_nested_config_that_gives_only_what_differs_from_the_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    target, theirs = read_target(str(tmp_path)), AutoConfig.from_pretrained(tmp_path).text_config
    assert (target.heads, target.head_dim, target.vocab_size) == (8, 256, theirs.vocab_size)
    assert (target.tied_head, target.sliding_layers) == (True, 29)
