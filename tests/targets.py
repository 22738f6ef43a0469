"""Random-weight targets in the true layouts, with a tokenizer of their own, so that tests need no network."""

import json
import os
import shutil
from copy import deepcopy
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn import functional as F
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Qwen3_5Config,
    Qwen3_5ForCausalLM,
    Qwen3_5ForConditionalGeneration,
)

from draftline.system.machine import installed
from draftline.system.node import data_path
from draftline.target.meta import decoder_of, final_norm_name

VOCAB = 512
END = 2
# On a GPU, vLLM runs a hybrid with FlashInfer's kernel, and does not check that the package is there.
DELTANET_FLAGS = [] if installed("flashinfer-python") else ["--gdn-prefill-backend=triton"]

PLAIN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Behaves as Qwen3.6's does: it keeps reasoning only after the last user turn, and opens a thought itself.
THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
    "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)

_HYBRID = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "eos_token_id": END,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
REFERENCE_WIDTH = {
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}


@cache
def _bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>", "<|spare|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([data_path("sample:instructions").read_text(), "a\n\n" * 500], trainer)
    return bpe.to_str()


def save_tokenizer(folder, template=PLAIN_TEMPLATE):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_bpe()), eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_dense(folder, tied=False, template=PLAIN_TEMPLATE, head_dim=64, **saving):
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=6,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=head_dim,
        max_position_embeddings=2048,
        tie_word_embeddings=tied,
        bos_token_id=1,
        eos_token_id=END,
    )
    torch.manual_seed(0)
    return _save(LlamaForCausalLM(config), folder, template, **saving)


def save_hybrid(folder, nested=True, device="cpu", **changes):
    text = deepcopy(_HYBRID) | changes
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    config = Qwen3_5Config(text_config=text, vision_config=vision | {"out_hidden_size": text["hidden_size"]})
    torch.manual_seed(0)
    with torch.device(device):
        model = Qwen3_5ForConditionalGeneration(config) if nested else Qwen3_5ForCausalLM(config.text_config)
    return _save(model.to(torch.bfloat16), folder, THINKING_TEMPLATE)


def _save(model, folder, template, **saving):
    # A random final norm, or mixing up w and 1 + w would not show.
    decoder = decoder_of(model)
    decoder.get_submodule(final_norm_name(decoder)).weight.data.uniform_(0.3, 1.3)
    model.save_pretrained(folder, **saving)
    save_tokenizer(folder, template)
    return folder


def save_reference_config(folder, state_dtype="float32"):
    """Qwen3.6-27B's config, with no weights."""
    text = deepcopy(_HYBRID) | REFERENCE_WIDTH | {"num_hidden_layers": 64, "mamba_ssm_dtype": state_dtype}
    text["mtp_num_hidden_layers"] = 1
    Qwen3_5Config(text_config=text, architectures=["Qwen3_5ForConditionalGeneration"]).save_pretrained(folder)
    return folder


def add_mtp_head(folder):
    """transformers has no MTP layer, so this one is made of the hybrid's last layer, under Qwen's names."""
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    text, last = config["text_config"], f"model.language_model.layers.{_HYBRID['num_hidden_layers'] - 1}."
    head = {name.replace(last, "mtp.layers.0."): its.clone() for name, its in weights.items() if name.startswith(last)}
    head["mtp.fc.weight"] = torch.eye(text["hidden_size"]).repeat(1, 2).bfloat16()
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        head[f"mtp.{norm}.weight"] = weights["model.language_model.norm.weight"].clone()
    save_file(
        {name: its.clone() for name, its in weights.items()} | head, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text | {"mtp_num_hidden_layers": 1}}))
    return folder


def sharpen(folder, copy):
    """The same greedy choices, made with the confidence of a trained model, which a drafter then can share."""
    weights = load_file(shutil.copytree(folder, copy) / "model.safetensors")
    sharper = {name: its * (16 if name == "lm_head.weight" else 1) for name, its in weights.items()}
    save_file(sharper, copy / "model.safetensors", {"format": "pt"})
    return copy


def save_experts(folder, family="qwen3_moe", **saving):
    """Saves a mixture of experts. By default, transformers stores each expert apart, as most published models do."""
    shape = {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "eos_token_id": END}
    shape |= {"num_experts_per_tok": 2, "max_position_embeddings": 2048}
    shape |= {"num_local_experts": 4} if family == "mixtral" else {"num_experts": 4, "moe_intermediate_size": 128}
    if family == "qwen3_5_moe_text":
        shape = deepcopy(_HYBRID) | shape | {"head_dim": 256, "shared_expert_intermediate_size": 128}
    torch.manual_seed(0)
    return _save(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape)), folder, PLAIN_TEMPLATE, **saving
    )


def save_family(folder, family, **changes):
    """Saves a model of any family that transformers has. Its weights are large, so that a cap on its logits shows."""
    shape = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 2048}
    shape |= {"bos_token_id": 1, "eos_token_id": END, "pad_token_id": 0, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes))
    return _save(model, folder, PLAIN_TEMPLATE)


def quantize_to_fp8(folder, copy, form="block"):
    """Copies a target with its layers' products in FP8, and leaves the values that those stand for in `folder`."""
    weights, stored = {n: w.clone() for n, w in load_file(folder / "model.safetensors").items()}, {}
    for name, weight in weights.items():
        stored[name] = weight
        if ".layers." in name and weight.ndim == 2 and min(weight.shape) >= 64:
            rows, columns = {"block": (128, 128), "channel": (1, weight.shape[1]), "tensor": weight.shape}[form]
            scale = F.max_pool2d(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0] / 448
            spread = torch.kron(scale, torch.ones(rows, columns))[: weight.shape[0], : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[name + ("_scale_inv" if form == "block" else "_scale")] = scale[0, 0] if form == "tensor" else scale
            weights[name] = stored[name].float() * spread
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    save_file(stored, shutil.copytree(folder, copy) / "model.safetensors", {"format": "pt"})
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
    settings = {
        "block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "tensor": {"quant_method": "fp8", "activation_scheme": "dynamic"},
        "channel": {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}},
    }
    return edit_config(copy, quantization_config=settings[form])


def edit_config(folder, **changes):
    """A value of None removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if changes.get(k, 0) is not None}))
    return folder


def merge_lora(folder):
    """Changes one attention matrix in place, and keeps the file's size and time."""
    path = folder / "model.safetensors"
    before, weights = path.stat(), {name: weight.clone() for name, weight in load_file(path).items()}
    matrix = weights[max(name for name in weights if name.endswith("v_proj.weight"))]
    matrix += 0.01 * torch.ones(len(matrix), 1) @ torch.ones(1, matrix.shape[1])
    save_file(weights, path, {"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
