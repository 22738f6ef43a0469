"""The atomic writer, and the locks."""

import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from draftline.errors import BadInput
from draftline.runs.folder import RunFolder
from draftline.runs.status import Phase, State, StatusFile
from draftline.system.locks import is_locked
from draftline.system.storage import atomic, remove_drafts, write_atomically


def write_folder(path, text):
    with atomic(path) as draft:
        (draft / "inner").mkdir(parents=True)
        for name in ("a", "inner/b"):
            (draft / name).write_text(text)


@pytest.fixture
def synced(monkeypatch):
    """Lists the paths that are synced, by the names that they have at that moment."""
    paths, fsync = [], os.fsync

    def recording(descriptor):
        paths.append(Path(f"/proc/self/fd/{descriptor}").readlink())
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording)
    return paths


def test_a_draft_is_synced_before_it_is_renamed_and_its_parent_after(tmp_path, synced):
    write_folder(tmp_path / "out", "text")
    *contents, draft, parent = synced
    assert (draft.suffix, parent) == (".draft", tmp_path)
    assert sorted(str(path.relative_to(draft)) for path in contents) == ["a", "inner", "inner/b"]
    synced.clear()
    write_atomically(tmp_path / "file", "text")
    assert [path.suffix for path in synced[:-1]] == [".draft"] and synced[-1] == tmp_path


def test_a_step_does_not_wait_for_the_disk_but_the_final_status_does(tmp_path, synced):
    status = StatusFile(tmp_path / "status.json")
    status.reset()
    status.advance(Phase.STEPPING, "training", state=State.TRAINING)
    assert synced == []
    status.update(state=State.DONE)
    assert len(synced) == 2


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir])
def test_a_block_that_fails_leaves_the_old_contents_and_no_draft(tmp_path, make):
    write_atomically(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "out") as draft:
        make(draft)
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}


def test_of_many_writers_one_wins_whole(tmp_path):
    texts = [str(number) * 1000 for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda text: write_atomically(tmp_path / "file", text), texts))
        list(threads.map(lambda text: write_folder(tmp_path / "folder", text), texts))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]
    assert (tmp_path / "file").read_text() in texts
    assert (tmp_path / "folder/a").read_text() == (tmp_path / "folder/inner/b").read_text()


def test_only_the_drafts_of_the_named_path_are_removed(tmp_path):
    with atomic(tmp_path / "[a].b") as other, atomic(tmp_path / "[a]") as draft:
        other.touch()
        draft.mkdir()
        remove_drafts(tmp_path / "[a]")
        assert list(tmp_path.iterdir()) == [other]
        draft.mkdir()


def test_a_run_is_live_until_its_process_is_killed_and_its_lock_file_is_only_read(tmp_path):
    folder = RunFolder(tmp_path)
    script = "import sys, pathlib, draftline.runs.folder as f\n"
    script += "with f.RunFolder(pathlib.Path(sys.argv[1])).owned(): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        run.stdout.readline()
        assert is_locked(tmp_path / ".run.lock") and folder.is_live
        with pytest.raises(BadInput, match="Another run is using"), folder.owned():
            pass
        run.kill()
    assert not folder.is_live
    (tmp_path / ".run.lock").unlink()
    assert not folder.is_live and not (tmp_path / ".run.lock").exists()


def test_a_lock_that_another_host_holds_on_the_file_alone_refuses_a_run(tmp_path):
    with (tmp_path / ".run.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(BadInput, match="Another run is using"), RunFolder(tmp_path).owned():
            pass
