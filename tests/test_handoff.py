import fcntl
import re
import threading
import time

import numpy as np
import pytest
import torch

from draftline.errors import RunFailed
from draftline.handoff.fetcher import Fetcher, Order
from draftline.handoff.states import StateShape, read_states, write_states
from draftline.handoff.volume import Volume

IDS = [5, 6, 7]
SHAPE = StateShape(layers=2, width=4, dtype=torch.bfloat16)


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "states").mkdir()
    return Volume(tmp_path / "states", timeout_seconds=5)


def names(volume):
    return sorted(path.name for path in volume.folder.iterdir())


class Writer:
    """Stands for a server. A document's first token is its number, and later ones are answered sooner."""

    def __init__(self, volume, fail_on=None):
        self.folder, self.fail_on, self.asked = volume.folder, fail_on, []

    def request_states(self, input_ids):
        self.asked.append(number := input_ids[0])
        if number == self.fail_on:
            raise RunFailed("the server fell over")
        time.sleep(0.003 * (3 - number % 4))
        (path := self.folder / f"cmpl-{number}.safetensors").write_bytes(bytes(len(input_ids)))
        return str(path)


def test_the_fetcher_fills_the_quota_in_order_and_never_exceeds_it(volume):
    sizes = np.random.default_rng(0).integers(1, 60, 60).tolist()
    writer, quota = Writer(volume), 100
    orders = (Order(str(n), [n] * size, size, last_step=n) for n, size in enumerate(sizes))
    fetcher = Fetcher(writer, volume, orders, quota, requests=8)
    for step in range(len(sizes)):
        fitting = range(step, step + np.searchsorted(np.cumsum(sizes[step:]), quota, side="right"))
        for number in fitting:
            volume.wait_for(str(number))
        assert sorted(writer.asked) == list(range(fitting.stop))
        assert names(volume) == sorted(f"doc-{number}.safetensors" for number in fitting)
        fetcher.release(step)
    assert names(volume) == []


def test_a_failed_request_reaches_whoever_waits(volume):
    Fetcher(Writer(volume, fail_on=1), volume, (Order(str(n), [n], 1, n) for n in range(3)), quota=10, requests=1)
    with pytest.raises(RunFailed, match="the server fell over"):
        Volume(volume.folder, 5).wait_for("2")


def test_a_claim_waits_for_the_writer_s_lock(volume):
    path = volume.folder / "cmpl-1.safetensors"
    lock = (volume.folder / "cmpl-1.safetensors.lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pytest.raises(RunFailed, match="has not finished"):
        Volume(volume.folder, timeout_seconds=0.05).claim(str(path), "a")
    threading.Timer(0.1, lambda: (path.write_text("whole"), lock.close())).start()
    volume.claim(str(path), "a")
    assert names(volume) == ["doc-a.safetensors"]
    with pytest.raises(RunFailed, match="did not write it"):
        volume.claim(str(path), "b")


@pytest.mark.parametrize(
    "reply",
    [
        "{outside}/model.safetensors",
        "{inside}/../model.safetensors",
        "{inside}/link.safetensors",
        "{inside}/up/model.safetensors",
        "{inside}/notes.txt",
        "{inside}/locked.safetensors",
        "{inside}/\0/a.safetensors",
        "model.safetensors",
        "",
    ],
)
def test_nothing_foreign_is_touched_whatever_a_reply_names(tmp_path, volume, reply):
    (precious := tmp_path / "model.safetensors").write_text("precious")
    (volume.folder / "notes.txt").write_text("precious")
    (volume.folder / "link.safetensors").symlink_to(precious)
    (volume.folder / "locked.safetensors.lock").symlink_to(precious)
    (volume.folder / "up").symlink_to(tmp_path)
    before, reply = names(volume), reply.format(outside=tmp_path, inside=volume.folder)
    for action in (volume.discard, lambda path: volume.claim(path, "a")):
        with pytest.raises(RunFailed, match="not a state file in"):
            action(reply)
    assert (names(volume), precious.read_text()) == (before, "precious")


def test_a_sweep_takes_only_what_a_run_leaves(volume):
    for name in (
        "cmpl-1.safetensors",
        "cmpl-1.safetensors.lock",
        "doc-3.safetensors",
        ".tmpAb3xYz",
        "model.safetensors",
    ):
        (volume.folder / name).touch()
    volume.announce_failure("stale")
    volume.sweep()
    assert names(volume) == ["model.safetensors"]


@pytest.mark.parametrize(
    ("ids", "spoil", "message"),
    [
        ([5, 6, 8], lambda states: states, "other tokens"),
        (IDS, lambda states: states[1:], "shape (2, 2, 4), not (3, 2, 4)"),
        (IDS, lambda states: states[:, :1], "shape (3, 1, 4)"),
        (IDS, lambda states: states.float(), "holds torch.float32"),
        (IDS, lambda states: states.index_fill(2, torch.tensor(3), torch.nan), "NaN or infinite"),
        (IDS, lambda states: states.index_fill(0, torch.tensor(2), -torch.inf), "NaN or infinite"),
    ],
)
def test_wrong_states_are_refused(tmp_path, ids, spoil, message):
    write_states(tmp_path / "file", ids, spoil(torch.randn(3, 2, 4, dtype=torch.bfloat16)))
    with pytest.raises(RunFailed, match=re.escape(message)):
        read_states(tmp_path / "file", np.array(IDS), SHAPE)


def test_states_are_read_whole_or_not_at_all(tmp_path):
    states, path = torch.randn(3, 2, 4, dtype=torch.bfloat16), tmp_path / "file"
    write_states(path, IDS, states)
    assert torch.equal(read_states(path, np.array(IDS), SHAPE), states)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(RunFailed, match="Can't read the state file"):
        read_states(path, np.array(IDS), SHAPE)
