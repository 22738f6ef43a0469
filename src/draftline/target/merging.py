"""Merges a LoRA adapter into its base model with peft: `python -m draftline.target.merging ADAPTER OUT`."""

import shutil
import sys
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from draftline.errors import BadInput
from draftline.system.command import run_command
from draftline.system.machine import installed
from draftline.system.storage import atomic, remove_drafts
from draftline.target.adapter import WEIGHTS, Adapter


def merge(adapter: Adapter, out: Path, trust_remote_code: bool) -> None:
    if not installed("peft"):
        raise BadInput("An adapter needs peft. Run `make setup`, or `pip install '.[train]'` in the project.")
    from transformers import AutoTokenizer

    options = {"revision": adapter.revision, "trust_remote_code": trust_remote_code}
    try:
        model = _merged_model(adapter, options)
        has_tokenizer = (adapter.folder / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(adapter.folder if has_tokenizer else adapter.base, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise BadInput(f"peft can't merge {adapter.folder} into {adapter.base}: {str(error)[:500]}") from error
    remove_drafts(out)
    with atomic(out) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        for name in ("generation_config.json", "chat_template.jinja"):
            if (adapter.folder / name).is_file():
                shutil.copyfile(adapter.folder / name, draft / name)


def _merged_model(adapter: Adapter, options: dict[str, Any]) -> Any:
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    with safe_open(adapter.folder / WEIGHTS, "pt") as weights:
        shapes = {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
    # A model that has a vision tower is tuned either whole or as a text model, and its weights' names differ.
    is_whole = any(".language_model." in name for name in shapes)
    model_class = AutoModelForImageTextToText if is_whole else AutoModelForCausalLM
    model = model_class.from_pretrained(adapter.base, dtype="auto", use_safetensors=True, **options)
    for name, shape in shapes.items():
        if name.endswith(("embed_tokens.weight", "embed_tokens.base_layer.weight")):  # Tuning may have added tokens.
            model.resize_token_embeddings(shape[0], mean_resizing=False)
    if any(".lora_" in name and ("embed_tokens" in name or "lm_head" in name) for name in shapes):
        _untie(model)
    text = model.config.get_text_config()
    if getattr(text, "mtp_num_hidden_layers", 0):  # transformers does not load the MTP head, so it is not saved.
        text.mtp_num_hidden_layers = 0
    tuned = PeftModel(model, PeftConfig.from_pretrained(adapter.folder))
    # peft would only warn of these, and the result would be the base model. Its strict check refuses sound adapters.
    loaded = tuned.load_adapter(adapter.folder, "default", torch_device="cpu", strict_adapter_check="ignore")
    if unfit := [name for name in loaded.unexpected_keys if ".lora_" in name] + loaded.missing_keys:
        raise BadInput(f"The weights in {adapter.folder} do not match the layers of {adapter.base}: see {unfit[0]}.")
    return tuned.merge_and_unload(safe_merge=True)


def _untie(model: Any) -> None:
    """Otherwise, what is merged into the head would change the embedding too."""
    head = model.get_output_embeddings()
    head.weight = type(head.weight)(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


if __name__ == "__main__":
    run_command(lambda: merge(Adapter.read(Path(sys.argv[1])), Path(sys.argv[2]), "--trust-remote-code" in sys.argv))
