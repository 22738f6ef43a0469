"""A run that is killed outright, at any moment, ends with the bits of one that was not."""

import random
import time

import pytest
import torch
from safetensors.torch import save_file

from commands import (
    assert_same_bits,
    draftline,
    kill_outright,
    read_metrics,
    read_status,
    some_settings,
    started,
    wait_until,
    write_config,
)
from draftline.errors import BadInput
from draftline.jobs.resume import last_whole_checkpoint
from draftline.runs.checkpoints import Manifest, checksum, prune
from draftline.runs.folder import RunFolder
from draftline.system.machine import free_port
from saboteur import serving

TRAIN = {"workers": 2, "passes": 4, "epochs": 2, "window_tokens": 600, "checkpoint_every": 3, "validate_every": 7}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, dense):
    folder, port = tmp_path_factory.mktemp("resume"), free_port()
    config = write_config(folder, dense, server={"port": port}, handoff={"quota": "5MiB"}, train=TRAIN)
    with serving(config, port, folder / "server.log"):
        draftline("train", config)
        yield config, folder / "run"


def kill_at_a_random_moment(config, run, steps, seed):
    """Every process at once. An even seed waits for a checkpoint to be half written."""
    rng, log, began = random.Random(seed), run.with_suffix(".log"), time.time()
    with started("train", config, f"run.dir={run}", log=log) as trainer:
        wait_until(lambda: read_status(run).get("started", 0) > began, trainer, log)
        if seed % 10 == 9:  # while it starts
            moment = time.time() + rng.uniform(0, 2)
            wait_until(lambda: time.time() > moment or read_status(run)["state"] == "TRAINING", trainer, log)
        else:
            wait_until(lambda: read_status(run)["state"] == "TRAINING", trainer, log)
            goal = rng.randint(done := read_status(run)["resumed_after"] + 1, max(done, steps - 8))
            wait_until(lambda: read_status(run)["step"] >= goal, trainer, log)
        family = [trainer, *trainer.children(recursive=True)]
        while seed % 2 == 0 and not any(run.glob("checkpoints/.*.draft/*")):
            assert trainer.poll() is None
        time.sleep(rng.uniform(0, 0.05 if seed % 2 else 0.002))
        kill_outright(family, run)
    status = read_status(run)
    print(f"Seed {seed}: step {status['step']}, {status['activity']}; {[p.name for p in run.glob('checkpoints/*')]}")
    assert status["state"] != "DONE"


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [(100, 101), *(pytest.param((seed,), marks=pytest.mark.long) for seed in range(20))], ids=str
)
def test_killed_and_started_again_it_ends_with_the_same_bits(tmp_path, undisturbed, seeds):
    (config, reference), run = undisturbed, tmp_path / "run"
    for seed in seeds:
        kill_at_a_random_moment(config, run, len(read_metrics(reference)) - 5 * (seed == 100), seed)
    draftline("train", config, f"run.dir={run}")
    assert_same_bits(run, reference)
    assert not list(run.glob("checkpoints/.*"))


def save(folder, step, score=None):
    (path := folder.checkpoint(step)).mkdir(parents=True)
    save_file({"weight/w": torch.ones(64)}, part := path / "part-0.safetensors")
    sums = {part.name: checksum(part)}
    manifest = Manifest(
        step=step, data_fingerprint="", settings=some_settings().flat(), acceptance_length=score, checksums=sums
    )
    manifest.write(path)
    return path


DAMAGE = {
    "no manifest": lambda path: (path / "manifest.json").unlink(),
    "empty manifest": lambda path: (path / "manifest.json").write_text(""),
    "edited step": lambda path: (file := path / "manifest.json").write_text(file.read_text().replace('p":', 'p":1', 1)),
    "no part": lambda path: (path / "part-0.safetensors").unlink(),
    "cut": lambda path: (part := path / "part-0.safetensors").write_bytes(part.read_bytes()[:-1]),
    "zeroed": lambda path: (part := path / "part-0.safetensors").write_bytes(bytes(part.stat().st_size)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_loudly_unless_it_is_the_only_one(tmp_path, kind):
    folder, said = RunFolder(tmp_path), []
    first, second = (save(folder, step) for step in (1, 2))
    DAMAGE[kind](second)
    assert last_whole_checkpoint(folder, said.append).step == 1
    assert "is damaged" in said[0]
    assert (folder.checkpoints(), len(list(tmp_path.glob("checkpoints/damaged-*")))) == ([first], 1)
    DAMAGE[kind](first)
    with pytest.raises(BadInput, match="No checkpoint is whole"):
        last_whole_checkpoint(folder, said.append)
    assert folder.checkpoints() == [first]


def test_a_later_version_s_checkpoint_is_not_taken_for_damaged(tmp_path):
    (save(folder := RunFolder(tmp_path), 1) / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(BadInput, match="later version"):
        last_whole_checkpoint(folder, print)


def test_the_last_few_and_the_best_are_kept(tmp_path):
    folder = RunFolder(tmp_path)
    paths = [save(folder, step, score) for step, score in enumerate((1.2, 1.9, None, 1.5, None, 1.4), 1)]
    prune(paths, keep=2)
    assert sorted((tmp_path / "checkpoints").iterdir()) == [paths[1], *paths[4:]]
