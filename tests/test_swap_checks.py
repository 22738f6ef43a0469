"""What the server checks before it lets a drafter change any weight."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from drafters import FULL, SLIDING, SLIDING_CAUSAL, random_drafter, save_random_drafter, small_spec
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.shape import LayerAttention
from draftline.drafter.store import Contents, write_drafter
from draftline.recorded.weights import identities_in
from draftline.serving.plugin.checks import Outline, Refused, checked_drafter
from draftline.serving.plugin.protocol import copy_name
from draftline.target.config import read_target


@pytest.fixture(scope="module")
def target(dense):
    return read_target(str(dense))


@pytest.fixture
def check(tmp_path, target):
    """Checks the folder `new`, for a server that was started with the folder `first`."""
    save_random_drafter(tmp_path / "first", target)
    own = identities_in(Path(target.name))
    return lambda name="new", weights=own: checked_drafter(tmp_path, name, Outline.read(tmp_path / "first"), weights)


@pytest.mark.parametrize("architecture", ARCHITECTURES.values())
@pytest.mark.parametrize("layers", [(FULL, FULL), (SLIDING, FULL), (SLIDING_CAUSAL, SLIDING_CAUSAL)])
def test_the_same_shape_passes_in_either_format(tmp_path, target, check, architecture, layers):
    for name, form in (("first", "z-lab"), ("new", "speculators")):
        save_random_drafter(tmp_path / name, target, form, architecture=architecture(), layers=layers)
    assert check() == tmp_path / "new"


@pytest.mark.parametrize("form", ["speculators", "z-lab"])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"taps": (1, 2)}, "target_layer_ids"),
        ({"mask_token_id": 0}, "mask_token_id"),
        ({"rope_theta": 100.0}, "rope_theta"),
        ({"block_size": 8}, "block_size"),
        ({"ffn_size": 64}, "intermediate_size"),
        ({"layers": (LayerAttention(20, False), FULL)}, "list of windows"),
        ({"layers": (SLIDING_CAUSAL, FULL)}, "causality"),
        ({"architecture": DFlash2()}, "missing"),
    ],
)
def test_another_shape_is_refused_even_if_its_tensors_would_fit(tmp_path, target, check, form, change, named):
    save_random_drafter(tmp_path / "new", target, None if named == "causality" else form, **change)
    with pytest.raises(Refused, match=f"another shape: .*{named}"):
        check()


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_scaled_rope_is_refused_where_the_served_drafter_names_no_kind(tmp_path, target, check, key):
    for name, scaling in (("first", None), ("new", {key: "linear", "factor": 2.0})):
        save_random_drafter(tmp_path / name, target, "z-lab")
        config = json.loads((file := tmp_path / name / "config.json").read_text())
        theta = config.pop("rope_parameters")["rope_theta"]
        file.write_text(json.dumps(config | {"rope_theta": theta, "rope_scaling": scaling}))
    with pytest.raises(Refused, match="rope_type is linear, and the served one's is default"):
        check()


def test_another_draft_vocabulary_is_refused(tmp_path, target, check):
    spec = small_spec(target, vocab_size=64)
    for name, start in (("first", 0), ("same", 0), ("new", 1)):
        contents = Contents(spec, random_drafter(spec).state_dict(), torch.arange(64) + start, torch.ones(64, 128))
        write_drafter(tmp_path / name, contents, target)
    assert check("same")
    with pytest.raises(Refused, match="other tokens"):
        check()


def test_a_drafter_passes_for_the_server_s_weights_or_for_the_first_drafter_s_target(tmp_path, check):
    new = Path(shutil.copytree(tmp_path / "first", tmp_path / "new"))
    assert check(weights=["a quantised copy"])
    config = json.loads((new / "config.json").read_text())
    (new / "config.json").write_text(json.dumps(config | {"draftline_target": ["a quantised copy"]}))
    assert check(weights=["a quantised copy"])
    with pytest.raises(Refused, match="another target"):
        check()


def with_weights(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def linked_outside(folder):
    (folder / "model.safetensors").rename(outside := folder.parents[1] / "outside.safetensors")
    (folder / "model.safetensors").symlink_to(outside)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (with_weights(lambda tensors: tensors["norm.weight"][3].fill_(float("nan"))), "norm.weight .* not finite"),
        (with_weights(lambda tensors: tensors.pop("norm.weight")), "norm.weight is missing"),
        (lambda folder: (folder / "config.json").write_text("[]"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "damaged"),
        (lambda folder: (folder / "mask_embedding.pt").touch(), "pickle"),
        (linked_outside, "link that leads out"),
    ],
)
def test_a_damaged_drafter_is_refused(tmp_path, check, damage, reason):
    damage(Path(shutil.copytree(tmp_path / "first", tmp_path / "new")))
    with pytest.raises(Refused, match=reason):
        check()


def test_one_changed_weight_in_a_copy_is_found(tmp_path, check):
    copy = Path(shutil.copytree(tmp_path / "first", tmp_path / copy_name(tmp_path / "first")))
    assert check(copy.name)
    with_weights(lambda tensors: tensors["fc.weight"][0, 0].add_(1))(copy)
    with pytest.raises(Refused, match="changed since they were copied"):
        check(copy.name)
