import json
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

import targets
from draftline.errors import BadInput
from draftline.target import files
from draftline.target.config import default_mask_token, read_target
from draftline.target.model import TargetModel
from draftline.target.serving import Sampling
from draftline.target.shared import Tensors, load_shared
from draftline.target.taps import default_taps, from_state_ids, served_layers, to_state_ids

CPU = torch.device("cpu")
LAYOUTS = {
    "dense": targets.save_dense,
    "dense, tied": lambda folder: targets.save_dense(folder, tied=True),
    "dense, sharded": lambda folder: targets.save_dense(folder, max_shard_size="500KB"),
    "hybrid, nested": targets.save_hybrid,
    "hybrid, flat": lambda folder: targets.save_hybrid(folder, nested=False),
}


def test_the_two_numberings():
    assert default_taps(64) == (1, 16, 31, 46, 61)
    assert to_state_ids(served_layers(default_taps(64), 64)) == [2, 17, 32, 47, 62, 64]
    assert from_state_ids([2, 17]) == (1, 16)
    assert served_layers((1, 5), 6) == (1, 5)


@pytest.mark.parametrize("layers", range(1, 12))
def test_default_taps_exist_in_any_depth(layers):
    assert set(default_taps(layers)) <= set(range(layers))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_shared_weights_turn_the_last_state_into_the_target_s_logits(tmp_path, layout):
    target = read_target(str(LAYOUTS[layout](tmp_path)))
    assert (target.hybrid, target.multimodal) == ("hybrid" in layout, "nested" in layout)
    ids = torch.arange(5, 45)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(
        ids[None], output_hidden_states=True
    )
    shared = load_shared(target, CPU, torch.float32)
    (states,) = TargetModel(target, CPU, torch.float32).states([ids.tolist()], [target.layers - 1])
    torch.testing.assert_close(shared.embedding[ids], reference.hidden_states[0][0])
    torch.testing.assert_close(shared.final_norm(states[:, 0]) @ shared.head.T, reference.logits[0])


def test_a_shard_is_looked_up_once_however_many_tensors_are_read(dense, monkeypatch):
    """For a model on the Hub, each search is a request, and a large target has a thousand tensors."""
    target, find, searches = read_target(str(dense)), files.find, Counter()
    monkeypatch.setattr(files, "find", lambda model, name: searches.update([name]) or find(model, name))
    tensors = Tensors(target)
    for layer in range(target.layers):
        tensors.read(f"layers.{layer}.input_layernorm.weight")
    assert set(searches.values()) == {1}


def test_the_trainer_needs_only_the_shards_that_hold_the_shared_weights(tmp_path):
    folder = LAYOUTS["dense, sharded"](tmp_path)
    shard_of = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shard_of.items() if ".layers." not in name}
    others = set(shard_of.values()) - needed
    assert others
    for shard in others:
        (folder / shard).unlink()
    assert load_shared(read_target(str(folder)), CPU, torch.float32).head.shape == (512, 128)


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_batching_changes_neither_states_nor_text(request, model):
    folder = request.getfixturevalue(model)
    ours = TargetModel(read_target(str(folder)), CPU, torch.float32)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts, limits = [list(range(9, 9 + length)) for length in (3, 70, 20, 41, 8, 1)], [9, 2, 14, 5, 11, 4]
    alone = [
        reference.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False)[0, len(prompt) :].tolist()
        for prompt, limit in zip(prompts, limits, strict=True)
    ]
    told = []
    assert ours.generate(prompts, limits, Sampling(), on_token=lambda *news: told.append(news)) == alone
    assert len(told) == sum(map(len, alone))
    assert [news for news in told if news[1]] == sorted(enumerate(alone), key=lambda pair: len(pair[1]))
    ours.stop_tokens = {alone[2][0]}
    assert ours.generate(prompts, limits, Sampling())[2] == alone[2][:1]
    singly = [ours.states([prompt], [0, 4])[0] for prompt in prompts]
    torch.testing.assert_close(ours.states(prompts, [0, 4]), singly, rtol=1e-3, atol=1e-4)


def test_the_mask_token_is_one_that_conversations_never_use(dense):
    assert default_mask_token(read_target(str(dense))) == 3


@pytest.mark.slow
def test_a_target_by_its_hub_name():
    target = read_target("HuggingFaceTB/SmolLM2-135M-Instruct")
    shared = load_shared(target, CPU, torch.float32)
    assert (target.layers, shared.head.shape, default_mask_token(target)) == (30, (49_152, 576), 16)
    assert shared.head is shared.embedding


def test_what_is_not_a_target(tmp_path, dense):
    with pytest.raises(BadInput, match="is not a folder"):
        read_target(str(tmp_path / "absent"))
    with pytest.raises(BadInput, match=r"has no config\.json"):
        read_target(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_embd": 8}')
    with pytest.raises(BadInput, match="not a supported target"):
        read_target(str(tmp_path))
    shutil.copy(dense / "config.json", tmp_path)
    with pytest.raises(BadInput, match="Only safetensors"):
        load_shared(read_target(str(tmp_path)), CPU, torch.float32)
    (tmp_path / "model.safetensors").write_bytes((dense / "model.safetensors").read_bytes()[:9000])
    with pytest.raises(BadInput, match="damaged or incomplete"):
        load_shared(read_target(str(tmp_path)), CPU, torch.float32)
