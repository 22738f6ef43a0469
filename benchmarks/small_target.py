"""Trains a small target for learning.py, and generates its text and hidden states.

It is a Llama of 16M parameters, trained on the Python source of the installed packages. A document is 16 tokens of
that source, and 112 that the target samples after them at temperature 0.7.
"""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, PreTrainedTokenizerFast

from draftline.target.config import read_target
from draftline.target.decoding import ATTENTION
from draftline.target.model import TargetModel

VOCAB, HIDDEN_SIZE, LAYERS, TAPS = 8192, 384, 8, (1, 3, 5)
PROMPT, LENGTH = 16, 128


@dataclass(frozen=True)
class Documents:
    """Names the files in a folder, which every process that trains on them maps into memory."""

    folder: Path
    count: int

    @property
    def input_ids(self) -> np.ndarray:
        return np.load(self.folder / "input_ids.npy", mmap_mode="r")

    @property
    def states(self) -> torch.Tensor:
        shape = (self.count, LENGTH, len(TAPS) + 1, HIDDEN_SIZE)
        return torch.from_file(str(self.folder / "states"), True, np.prod(shape), dtype=torch.bfloat16).view(shape)


def make(documents: Documents, steps: int, device: torch.device) -> None:
    """Trains the target and writes the documents. The target is saved in the documents' folder too."""
    torch.manual_seed(0)
    source = _tokenise_source(documents.folder, characters=75_000 * steps).to(device)
    _train(source, steps).to(torch.bfloat16).save_pretrained(documents.folder)
    target = TargetModel(read_target(str(documents.folder)), device, torch.bfloat16)
    texts = torch.cat([_sample(target, part) for part in _windows(source, documents.count, PROMPT).split(12_288)])
    np.save(documents.folder / "input_ids.npy", texts.numpy())
    for ids, states in zip(texts.split(2048), documents.states.split(2048), strict=True):
        computed = torch.stack(target.states(ids.tolist(), (*TAPS, LAYERS - 1))).to("cpu", non_blocking=True)
        torch.get_device_module(device).synchronize()
        states.copy_(computed)


def _tokenise_source(folder: Path, characters: int) -> torch.Tensor:
    files, texts = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")), []
    for index in np.random.default_rng(0).permutation(len(files)):
        texts.append(files[index].read_text(errors="replace")[:50_000])  # Longer files are mostly tables.
        if (characters := characters - len(texts[-1])) < 0:
            break
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=["<mask>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(texts[:2000], trainer)
    PreTrainedTokenizerFast(tokenizer_object=bpe).save_pretrained(folder)
    return torch.from_numpy(np.concatenate([np.array(text.ids, int) for text in bpe.encode_batch_fast(texts)]))


def _train(source: torch.Tensor, steps: int) -> torch.nn.Module:
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN_SIZE,
        intermediate_size=1024,
        num_hidden_layers=LAYERS,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=ATTENTION).to(source.device)
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    for step in range(steps):
        adamw.param_groups[0]["lr"] = 3e-3 * min((step + 1) / (0.05 * steps), 1, 2 * (1 - step / steps))
        batch = _windows(source, 256 if source.is_cuda else 2, LENGTH)
        with torch.autocast(source.device.type, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
    print(f"The target ends at a loss of {loss.item():.2f}, on {len(source):,} tokens of source.", flush=True)
    return model


def _windows(source: torch.Tensor, count: int, length: int) -> torch.Tensor:
    return source.unfold(0, length, 1)[torch.randint(len(source) - length, (count,), device=source.device)]


@torch.inference_mode()
def _sample(target: TargetModel, prompts: torch.Tensor) -> torch.Tensor:
    parts, cache = [prompts], DynamicCache(config=target.model.config)
    for _ in range(LENGTH - PROMPT):
        logits = target.model(parts[-1], past_key_values=cache, logits_to_keep=1).logits[:, -1]
        parts.append(torch.multinomial((logits.float() / 0.7).softmax(-1), 1))
    return torch.cat(parts, dim=1).cpu()
