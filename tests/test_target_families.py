"""A target's logits and size are those of transformers' own model, and its default drafter can be served."""

import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import targets
from commands import draftline, write_config
from drafters import loss_and_gradients, random_drafter, random_examples, small_spec
from draftline.drafter import step as steps
from draftline.drafter.losses import LOSSES
from draftline.drafter.pack import Packer
from draftline.drafter.shape import default_sizes
from draftline.drafter.step import Objective, Step
from draftline.target.config import read_target
from draftline.target.layerwise import reference_logits, reference_states
from draftline.target.model import TargetModel
from draftline.target.output import Output, measure_output
from draftline.target.serving import Sampling
from draftline.target.shared import load_shared

CPU, IDS = torch.device("cpu"), list(range(10, 50))
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 32, "v_head_dim": 16}
FAMILIES = {
    "granite": {"logits_scaling": 16.0},  # It divides by this.
    "hyperclovax": {"logits_scaling": 0.25},  # It multiplies by the same key.
    "minicpm3": LATENT | {"dim_model_base": 16},  # It scales the head's input.
    "cohere2": {"logit_scale": 0.25},  # Its norm is a LayerNorm.
    "gemma2": {"final_logit_softcapping": 5.0, "attn_logit_softcapping": None},
    "gemma4_text": {"final_logit_softcapping": 5.0, "vocab_size_per_layer_input": 512, "global_head_dim": 32},
    "minimax_m3_vl_text": EXPERTS | {"dense_intermediate_size": 128, "shared_intermediate_size": 32, "rotary_dim": 16},
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 128},
    "lfm2": {},  # Its final norm has another name.
}


def save_config(folder, family, **changes):
    AutoConfig.for_model(family, **changes).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_teacher_s_logits_are_the_model_s_own(tmp_path, family):
    target = read_target(str(targets.save_family(tmp_path, family, **FAMILIES[family])))
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([IDS])).logits[0]
    shared, reference = load_shared(target, CPU, torch.float32), reference_states(target, IDS, CPU)
    engine = TargetModel(target, CPU, torch.float32)
    (served,) = engine.states([IDS], [target.layers - 1])
    for logits in (shared.logits(served[:, 0]), reference_logits(target, reference[:, -1], shared.head)):
        torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)
    assert engine.generate([IDS], [1], Sampling()) == [[int(expected[-1].argmax())]]
    assert engine.next_tokens(served[:, 0]).tolist() == expected.argmax(-1).tolist()


def test_a_plain_target_s_weights_are_used_exactly_as_they_are(dense, hybrid):
    assert measure_output(read_target(str(dense))) == Output("norm", False, 0, 1, None)
    assert measure_output(read_target(str(hybrid))) == Output("norm", False, 1, 1, None)


def test_a_scale_and_a_cap_that_only_the_multimodal_model_applies(tmp_path):
    text = {"output_multiplier": 0.25, "final_logit_softcapping": 20.0, "num_hidden_layers": 4}
    output = measure_output(read_target(save_config(tmp_path, "muse_glimmer", text_config=text)))
    assert (output.scale, output.cap) == pytest.approx((0.25, 20))


@pytest.mark.parametrize("loss", ["kl", "lk"])
def test_the_drafter_learns_the_scaled_and_capped_distribution_in_both_steps(dense, monkeypatch, loss):
    monkeypatch.setattr(steps, "_compiled", lambda function: function)
    target = read_target(str(dense))
    plain, spec = load_shared(target, CPU, torch.float32), small_spec(target)
    shared = replace(plain, norm_gain=20 * plain.norm_gain, logit_cap=3.0)
    (pack,) = Packer(spec, 512, 64).packs(random_examples(target, spec, [40]))
    objective, drafter = Objective(loss, "decay", decay_gamma=1e9, temperature=0.5), random_drafter(spec)

    temperature = 0.5 if LOSSES[loss].at_serving_temperature else 1
    log_p = (shared.logits(pack.states[pack.teacher_rows, -1])[pack.teacher_of] / temperature).log_softmax(-1)
    log_q = (drafter(pack, shared.embedding) @ shared.head.T / temperature).log_softmax(-1)
    expected = LOSSES[loss].value(log_q, log_p)[pack.labelled.flatten()].sum().item()
    results = [loss_and_gradients(Step(drafter, shared, objective, tuned=tuned), [pack]) for tuned in (False, True)]
    assert results[0][0] == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("phi", {}, "its head has a bias"),
        ("starcoder2", {}, "its final norm has the weights"),
        ("granite", {"model_type": "unheard_of", "logits_scaling": 8}, "its config has logits_scaling"),
    ],
)
def test_logits_that_can_t_be_computed_are_refused_before_any_work(tmp_path, family, changes, cause):
    folder = targets.edit_config(targets.save_family(tmp_path / "target", family), **changes)
    for command in ("doctor", "run"):
        said = draftline(command, write_config(tmp_path, folder), status=2).stderr
        assert re.search(f"is not a supported target: {cause}", said)
    assert not (tmp_path / "run/logs/server.log").exists()


GEMMA4 = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4 |= {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "global_head_dim": 256}


# The published sizes also count the embedding and the head.
@pytest.mark.parametrize(
    ("family", "changes", "billions"),
    [
        ("gemma4_text", GEMMA4, (24.4, 3.0)),  # 26B-A4B
        ("llama4_text", {"num_local_experts": 128, "interleave_moe_layer_step": 2}, (398.6, 15.1)),  # Maverick
        ("deepseek_v3", {}, (669.2, 35.7)),
        ("gpt_oss", {}, (115.7, 4.6)),
        ("ernie4_5_moe", {}, (21.6, 3.1)),
    ],
)
def test_experts_are_counted_alike_with_and_without_torch(tmp_path, monkeypatch, family, changes, billions):
    exact = read_target(save_config(tmp_path, family, **changes))
    monkeypatch.setattr("draftline.target.config.installed", lambda _: None)
    for target, tolerance in ((exact, 0.015), (read_target(str(tmp_path)), 0.03)):
        assert (target.layer_parameters / 1e9, target.active_parameters / 1e9) == pytest.approx(billions, rel=tolerance)


def test_experts_that_the_estimate_does_not_know_are_counted_in_the_model(tmp_path):
    target = read_target(save_config(tmp_path, "jetmoe"))  # Its attention has experts too.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert target.layer_parameters == sum(weight.numel() for weight in model.model.layers.parameters())


@pytest.mark.parametrize(
    ("family", "changes", "sizes", "rope_theta"),
    [
        ("llama", {"num_key_value_heads": 8, "rope_theta": 5e5}, (32, 8, 128, 11_008), 5e5),
        ("gemma4_text", GEMMA4, (32, 16, 128, 3 * 2816), 1e6),
        ("glm4_moe_lite", {"rope_theta": 1e6}, (16, 4, 128, 10_240), 1e6),
        ("deepseek_v3", {}, (56, 8, 128, 18_432), 1e4),
        ("phi3", {}, (32, 32, 128, 8192), 1e4),  # Its heads have 96 channels.
        ("gpt_oss", {}, (64, 8, 64, 3 * 2880), 1.5e5),
        ("deepseek_v2", {"intermediate_size": 10_940}, (32, 8, 128, 10_944), 1e4),
    ],
)
def test_the_default_drafter_has_a_shape_that_vllm_serves(tmp_path, family, changes, sizes, rope_theta):
    target = read_target(save_config(tmp_path, family, num_hidden_layers=6, **changes))
    assert default_sizes(target) == dict(zip(("heads", "kv_heads", "head_dim", "ffn_size"), sizes, strict=True))
    assert target.rope_theta == rope_theta


def test_a_text_config_needs_no_model_type_of_its_own(tmp_path, dense):
    text = json.loads((dense / "config.json").read_text())
    del text["model_type"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "minimax_m3_vl", "text_config": text}))
    assert measure_output(read_target(str(tmp_path))).gain_offset == 1
