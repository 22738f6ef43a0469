"""A LoRA adapter's folder is a target. Its reference is peft's own forward pass, with the adapter not merged."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from commands import draftline, small_job, write_config
from draftline.errors import BadInput
from draftline.runs.folder import RunFolder
from draftline.serving.advice import Advice
from draftline.target.adapter import WEIGHTS, Adapter
from draftline.target.config import read_target
from draftline.target.merging import merge
from draftline.target.model import TargetModel
from targets import VOCAB, quantize_to_fp8, save_dense, save_tokenizer

TOKENS = torch.arange(5, 45)[None]
ATTENTION = ["q_proj", "v_proj"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def save_adapter(folder, base, model_class=AutoModelForCausalLM, vocab=None, modules=ATTENTION, **options):
    """Returns the logits with the adapter, and those without it."""
    model = model_class.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(0)
    model.resize_token_embeddings(vocab, mean_resizing=False)
    before = model(TOKENS).logits
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=modules, init_lora_weights=False, **options))
    model.save_pretrained(folder)
    return model.eval()(TOKENS).logits, before


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits_of(target):
    return TargetModel(target, torch.device("cpu"), torch.float32).model(TOKENS).logits


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("dense", {"use_dora": True}),
        ("dense", {"vocab": VOCAB + 8, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tied", {"modules": ["q_proj", "lm_head"]}),
        ("hybrid", {}),
        ("hybrid", {"model_class": AutoModelForImageTextToText}),
    ],
    ids=["dora", "added tokens", "a tied head", "tuned as a text model", "tuned with its vision tower"],
)
def test_the_merged_model_computes_what_peft_does(request, tmp_path, base, options):
    base = save_dense(tmp_path / "base", tied=True) if base == "tied" else request.getfixturevalue(base)
    expected, without = save_adapter(tmp_path / "adapter", base, **options)
    merge(Adapter.read(tmp_path / "adapter"), tmp_path / "merged", trust_remote_code=False)
    error = (logits_of(read_target(str(tmp_path / "merged"))) - expected).norm()
    assert error < 0.05 * (without - expected).norm()  # The hybrid's weights are merged in bf16.


@pytest.mark.slow
def test_a_job_takes_an_adapter_which_is_merged_once(dense, tmp_path, capsys):
    adapter = tmp_path / "support-lora"
    expected, _ = save_adapter(adapter, dense)
    save_tokenizer(adapter, template="{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}")
    job = small_job(tmp_path, adapter)
    assert read_target(str(adapter)) == job.target
    assert capsys.readouterr().err.count("Merging the adapter") == 1
    assert job.settings.target.model == str(adapter)
    assert Path(job.target.name, "chat_template.jinja").read_text() == (adapter / "chat_template.jinja").read_text()
    torch.testing.assert_close(logits_of(job.target), expected, rtol=0, atol=1e-4)


@pytest.mark.long
def test_a_run_trains_on_an_adapter_and_prints_the_merged_models_line(dense, tmp_path):
    save_adapter(adapter := tmp_path / "support-lora", dense)
    draftline("run", write_config(tmp_path, adapter))
    assert Advice.read(RunFolder(tmp_path / "run")).line.arguments[0] == read_target(str(adapter)).name
    draftline("export", tmp_path / "run", tmp_path / "exported")


def test_an_adapter_that_was_trained_further_is_merged_again(dense, tmp_path):
    save_adapter(tmp_path, dense)
    before = Adapter.read(tmp_path).digest()
    (tmp_path / "README.md").write_text("This does not change the model.")
    assert Adapter.read(tmp_path).digest() == before
    save_file({name: 2 * weight for name, weight in load_file(tmp_path / WEIGHTS).items()}, tmp_path / WEIGHTS)
    assert Adapter.read(tmp_path).digest() != before


def test_weights_that_fit_no_layer_are_refused(dense, tmp_path):
    save_adapter(tmp_path, dense)
    weights = load_file(tmp_path / WEIGHTS)
    save_file({name.replace(".layers.", ".blocks."): weight for name, weight in weights.items()}, tmp_path / WEIGHTS)
    with pytest.raises(BadInput, match=r"do not match the layers .* see .*blocks"):
        merge(Adapter.read(tmp_path), tmp_path / "merged", trust_remote_code=False)
    assert not (tmp_path / "merged").exists()


def test_an_adapter_that_cannot_be_merged_says_why(tmp_path):
    save_adapter(adapter := tmp_path / "adapter", base := save_dense(tmp_path / "base"))
    for changes, cause in (
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "gone is not a folder"),
        ({"base_model_name_or_path": None}, "does not name its base model"),
        ({"base_model_name_or_path": str(quantize_to_fp8(base, tmp_path / "fp8"))}, "fp8, is quantised"),
        ({"peft_type": "PROMPT_TUNING"}, "of the type PROMPT_TUNING"),
    ):
        edit_adapter(adapter, **changes)
        with pytest.raises(BadInput, match=re.escape(cause)):
            read_target(str(adapter))
