import fcntl
import math
import re
import threading
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from commands import small_job
from drafters import relative_error
from draftline.data.prepare import prepare_corpus
from draftline.drafter.model import Drafter
from draftline.drafter.pack import Packer
from draftline.drafter.step import Objective, Step
from draftline.errors import RetryableError, RunFailed
from draftline.hidden_states.fetch import fetch_once
from draftline.hidden_states.files import StateShape, quantize_file, read_rows, read_states, write_states
from draftline.hidden_states.fp8 import dequantize
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.prefetch import Prefetcher
from draftline.hidden_states.volume import OrphanCleanup, StateRequest, Volume
from draftline.target.shared import load_shared
from draftline.train.loader import BatchLoader
from draftline.train.plan import DataPlan

IDS = [5, 6, 7]
SHAPE = StateShape(layers=2, hidden_size=4, dtype=torch.bfloat16)


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "states").mkdir()
    return Volume(tmp_path / "states", timeout_seconds=5)


def names(volume):
    return sorted(path.name for path in volume.folder.iterdir())


class Writer:
    """Stands for a server. A document's first token is its number, and later ones are answered sooner."""

    def __init__(self, job, fail_on=None, value=1):
        self.job, self.fail_on, self.value, self.asked = job, fail_on, value, []

    def request_states(self, input_ids, _excerpt=None):
        self.asked.append(number := input_ids[0])
        if number == self.fail_on:
            raise RunFailed("the server fell over")
        time.sleep(0.003 * (3 - number % 4))
        shape, path = StateShape.of(self.job), self.job.handoff.dir / f"cmpl-{number}.safetensors"
        states = torch.full((len(input_ids), shape.layers, shape.hidden_size), self.value, dtype=shape.dtype)
        write_states(path, input_ids, states)
        return str(path)

    def prefetching(self, requests, quota, quantize=None):
        return closing(Prefetcher(Pool(self.job, [self], probe=lambda _: None), requests, quota, quantize))


def test_the_fetcher_fills_the_quota_in_order_and_never_exceeds_it(tmp_path, dense, volume):
    sizes = np.random.default_rng(0).integers(1, 60, 60).tolist()
    writer, quota = Writer(small_job(tmp_path, dense, handoff={"requests": 8})), 100
    state_requests = (StateRequest(str(n), [n] * size, size, last_step=n) for n, size in enumerate(sizes))
    with writer.prefetching(state_requests, quota) as prefetcher:
        for step in range(len(sizes)):
            fitting = range(step, step + np.searchsorted(np.cumsum(sizes[step:]), quota, side="right"))
            for number in fitting:
                volume.wait_for(str(number))
            assert sorted(writer.asked) == list(range(fitting.stop))
            assert names(volume) == sorted(f"doc-{number}.safetensors" for number in fitting)
            prefetcher.release(step)
    assert names(volume) == []


def test_few_threads_copy_offline_states_unless_more_are_asked_for(tmp_path, dense):
    def requests(**handoff):
        return small_job(tmp_path, dense, handoff=handoff).handoff.requests

    folder = str(tmp_path / "offline")
    assert (requests(), requests(offline=folder), requests(offline=folder, requests=32)) == (32, 4, 32)


def test_a_file_s_room_in_transit_is_free_again_once_it_is_rewritten(tmp_path, dense, volume):
    writer, most = Writer(small_job(tmp_path, dense, handoff={"requests": 4, "fp8": True})), []
    whole = (sample := Path(writer.request_states([0] * 40))).stat().st_size
    sample.unlink()

    def shrink(path, _ids):
        most.append(sum(file.stat().st_size for file in volume.folder.iterdir()))
        path.write_bytes(bytes(10))

    state_requests = (StateRequest(str(n), [n] * 40, 10, last_step=n, in_transit=whole) for n in range(9))
    with writer.prefetching(state_requests, 40 + whole, shrink) as prefetcher:
        for step in range(6):
            assert volume.wait_for(str(step + 3)).stat().st_size == 10
            prefetcher.release_soon(step)
    assert max(most) == 30 + whole


def test_a_bad_file_is_deleted_and_its_error_does_not_keep_its_space(tmp_path, dense, volume):
    job, claim = small_job(tmp_path, dense), Mock()
    with pytest.raises(RetryableError) as failure:
        fetch_once(job, volume, IDS, claim, Writer(job, value=math.nan))
    assert (names(volume), claim.called) == ([], False)
    assert str(volume.folder) not in Path("/proc/self/maps").read_text()
    assert "NaN or infinite" in str(failure.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_states_keep_small_tokens_beside_huge_ones_and_the_last_layer_whole(tmp_path, dense, dtype):
    job = small_job(tmp_path, dense, handoff={"fp8": True})
    torch.manual_seed(0)
    states = torch.randn(3, len(job.served_layers), 128) * torch.tensor([1e4, 1e-3, 0])[:, None, None]
    write_states(tmp_path / "file", IDS, states := states.to(dtype))
    quantize_file(tmp_path / "file", IDS, StateShape(*states.shape[1:], dtype), torch.device("cpu"))
    rows = read_rows(tmp_path / "file", np.array(IDS))
    widened = dequantize(rows, 128)
    assert rows.shape[1] + 8 == job.held_bytes_per_token
    assert all(0.01 < relative_error(widened[token, :-1], states[token, :-1]) < 0.04 for token in (0, 1))
    assert not widened[2].any()
    assert torch.equal(widened[:, -1], states[:, -1].bfloat16())


def with_all_states(job):
    plan, spec = DataPlan(job, prepare_corpus(job, None, lambda _: None)[0]), job.spec
    job.handoff.dir.mkdir()
    volume = Volume(job.handoff.dir, 5)
    for request in plan.state_requests(0):
        states = torch.randn(len(request.input_ids), len(job.served_layers), spec.hidden_size)
        write_states(volume.folder / "file", request.input_ids, states)
        volume.publish(volume.folder / "file", request.key)
    step = Step(Drafter(spec), load_shared(job.target, torch.device("cpu"), torch.float32), Objective())
    return plan, spec, volume, step


def batches_of(loader):
    return filter(None, loader.batches(0, poll_seconds=1))


def test_a_large_step_holds_only_a_few_of_its_packs_at_a_time(tmp_path, dense, monkeypatch):
    plan, spec, volume, step = with_all_states(small_job(tmp_path, dense, train={"batch_tokens": 10**6}))
    built, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *arguments: built.append(1) or pack(*arguments))
    (batch,) = batches_of(BatchLoader(plan, volume, Packer(spec, 300, 16), 0, step))
    ahead, slots = zip(*((len(built) - i, pack.labelled.sum()) for i, pack in enumerate(batch.packs)), strict=True)
    assert max(ahead) <= 3 < len(ahead)
    assert sum(slots) == batch.slots


def test_labels_are_worked_out_once_a_document_whichever_worker_has_it(tmp_path, dense, monkeypatch):
    plan, spec, volume, step = with_all_states(small_job(tmp_path, dense, train={"passes": 6, "workers": 2}))
    monkeypatch.setattr(step, "labels", counted := Mock(wraps=step.labels))
    feeds = [BatchLoader(plan, volume, Packer(spec, 300, 16), rank, step) for rank in range(2)]
    packs = [pack for loader in feeds for batch in batches_of(loader) for pack in batch.packs if pack.labelled.any()]
    assert counted.call_count == len(plan.split.training)
    for pack in packs[::5]:
        assert torch.equal(step(pack).loss, step(pack._replace(labels=None)).loss)
    for request in plan.state_requests(0):
        volume.delete(request.key)
    assert names(volume) == []


def test_the_gpu_s_cache_gives_the_same_packs_and_ends_empty(tmp_path, dense):
    plan, spec, volume, step = with_all_states(small_job(tmp_path, dense, train={"passes": 6}))
    plain, caching = (BatchLoader(plan, volume, Packer(spec, 300, 16), 0, step) for _ in range(2))
    caching._cache = {}  # Only a GPU turns it on.
    for expected, batch in zip(batches_of(plain), batches_of(caching), strict=True):
        for theirs, ours in zip(expected.packs, batch.packs, strict=True):
            torch.testing.assert_close(ours.tensors(), theirs.tensors(), rtol=0, atol=0)
    assert not caching._cache


def test_a_failed_request_reaches_whoever_waits(tmp_path, dense, volume):
    writer = Writer(small_job(tmp_path, dense, handoff={"requests": 1}), fail_on=1)
    state_requests = (StateRequest(str(n), [n], 1, n) for n in range(3))
    with writer.prefetching(state_requests, quota=10), pytest.raises(RunFailed, match="the server fell over"):
        Volume(volume.folder, 5).wait_for("2")


def test_a_claim_waits_for_the_writer_s_lock(volume):
    path = volume.folder / "cmpl-1.safetensors"
    lock = (volume.folder / "cmpl-1.safetensors.lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pytest.raises(RunFailed, match="has not finished"):
        Volume(volume.folder, timeout_seconds=0.05).await_file(str(path))
    threading.Timer(0.1, lambda: (path.write_text("whole"), lock.close())).start()
    volume.publish(volume.await_file(str(path)), "a")
    assert names(volume) == ["doc-a.safetensors"]
    with pytest.raises(RunFailed, match="did not write it"):
        volume.await_file(str(path))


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
    for action in (volume.discard, volume.await_file):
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


def test_the_cleanup_takes_only_what_no_request_can_own_and_never_waits_for_nothing(volume):
    cleanup, orphan = OrphanCleanup(volume), volume.folder / "cmpl-1.safetensors"
    for name in ("cmpl-1.safetensors", "cmpl-2.safetensors.lock", ".tmpAb3xYz", "doc-1.safetensors"):
        (volume.folder / name).touch()
    with cleanup.awaiting_a_file():
        cleanup.sweep(patience_seconds=0.1)
        assert len(names(volume)) == 4
    cleanup.sweep()
    assert names(volume) == ["doc-1.safetensors"]
    orphan.touch()
    with cleanup.awaiting_a_file():  # a stalled request, and another's file that is soon claimed
        threading.Timer(0.1, volume.publish, [orphan, "2"]).start()
        cleanup.sweep(patience_seconds=math.inf)
    assert names(volume) == ["doc-1.safetensors", "doc-2.safetensors"]
