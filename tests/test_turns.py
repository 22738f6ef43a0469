"""The server and the trainer take turns, as they do on one GPU that can't hold both."""

import re
import time
from contextlib import suppress

import psutil
import pytest

import targets
from commands import assert_same_bits, child_of, draftline, read_metrics, read_status, started, write_config


@pytest.mark.slow
def test_turns_give_the_same_bits_within_the_quota_and_never_overlap(tmp_path):
    """The target is a mixture of experts in FP8, so this also shows that one trains, with the full check."""
    model = targets.quantize_to_fp8(targets.save_experts(tmp_path / "plain"), tmp_path / "fp8")
    quota, log = 7 * 2**19, tmp_path / "log"
    train = {"window_tokens": 300}
    config = write_config(tmp_path, model, train=train, handoff={"quota": quota})
    draftline("run", config, f"run.dir={tmp_path}/together")
    most_bytes, seen = 0, set()
    with started("run", config, "server.take_turns=true", log=log) as command:
        while command.poll() is None:
            with suppress(OSError, psutil.Error):
                most_bytes = max(most_bytes, sum(path.stat().st_size for path in (tmp_path / "states").iterdir()))
                seen.add((bool(child_of(command, "worker-0")), bool(child_of(command, "server"))))
            time.sleep(0.05)
    assert command.wait() == 0, log.read_text()
    assert len(re.findall("The server's turn", log.read_text())) == 2
    assert "bottleneck" not in log.read_text() + draftline("status", tmp_path / "run").stdout
    assert seen - {(False, False)} == {(True, False), (False, True)}
    assert quota / 2 < most_bytes <= quota
    assert_same_bits(tmp_path / "run", tmp_path / "together")
    assert "match transformers'" in read_status(tmp_path / "run")["proof"]
    assert read_metrics(tmp_path / "run")[-1]["served_tokens"] > 0
    assert not list((tmp_path / "states").iterdir())
