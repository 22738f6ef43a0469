"""20,000 documents through a faulty server, with the volume, the memory and the open files watched."""

import json
import random
import shutil
import threading
import time
from collections import Counter

import numpy as np
import pytest

import saboteur
from commands import DRAFTLINE, background, read_metrics, read_status, small_disk, wait_until, write_config, write_rows
from draftline.system.machine import free_port
from saboteur import Saboteur, refuse, serving

DOCUMENTS, QUOTA = 20_000, 8 * 2**20


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_nothing_grows(tmp_path, dense):
    rng, run, log, port = random.Random(0), tmp_path / "run", tmp_path / "log", free_port()
    rows = [[rng.randrange(4, 500) for _ in range(rng.randint(8, 40))] for _ in range(DOCUMENTS + 20)]
    file = write_rows(
        tmp_path / "rows.jsonl", [{"input_ids": ids, "loss_mask": [0] + [1] * (len(ids) - 1)} for ids in rows]
    )
    config = write_config(
        tmp_path,
        dense,
        data={"files": [str(file)], "max_samples": None, "validation_tokens": 400},
        handoff={"quota": QUOTA, "requests": 4, "timeout_seconds": 3},
        train={"window_tokens": 1000, "batch_tokens": 300, "workers": 2, "checkpoint_every": 200},
    )
    poisoned, counts, used, samples = {tuple(ids) for ids in rows[::2500]}, Counter(), [0], []

    def freeze(request):
        real.suspend()
        threading.Timer(4, real.resume).start()
        saboteur.stall(0)(request)

    faults = {"429": refuse(429), "500": refuse(500), "missing": saboteur.missing, "cut": saboteur.cut_short}
    faults |= {"nan": saboteur.nan, "blank": saboteur.blank, "crash": saboteur.crash}

    def choose(number, prompt):
        if tuple(prompt) in poisoned:
            return saboteur.nan
        if number > 10 and (number % 4000 == 0 or rng.random() < 0.02):
            counts[name := rng.choice(list(faults)) if number % 4000 else "stall"] += 1
            return faults.get(name, freeze)
        return None

    with small_disk(tmp_path / "states", "64m") as volume, serving(config, port, tmp_path / "server.log") as real:
        with (
            Saboteur(port, choose) as server,
            background([*DRAFTLINE, "train", config, f"server.urls={server.url}"], log) as trainer,
        ):
            wait_until(lambda: read_status(run).get("step"), trainer, log)
            family, sampled = [real, *trainer.children(recursive=True)], 0
            while (status := read_status(run))["state"] == "TRAINING" and status["step"] < status["steps"] - 5:
                for _ in range(20):
                    used.append(shutil.disk_usage(volume).used)
                    time.sleep(0.002)
                if status["step"] >= sampled + 20:
                    sampled = status["step"]
                    samples.append([(process.memory_full_info().uss, process.num_fds()) for process in family])
            assert trainer.wait(120) == 0, log.read_text()[-3000:]
        assert not list(volume.iterdir())

    _, early, _, late = (np.median(quarter, axis=0) for quarter in np.array_split(np.array(samples), 4))
    lines, status = read_metrics(run), read_status(run)
    print(f"{len(lines):,} steps, {server.count:,} requests, {status['skipped_documents']} skipped; faults: {counts}")
    print(f"The volume held at most {max(used) / QUOTA:.1%} of its quota, in {len(used):,} looks.")
    print(f"MiB and open files by process, in quarters 2 and 4:\n{early / [2**20, 1]}\n{late / [2**20, 1]}")
    assert QUOTA / 2 < max(used) <= QUOTA
    assert (late[:, 0] < 1.05 * early[:, 0]).all()
    assert (late[:, 1] <= early[:, 1] + 4).all()
    scored = {tuple(json.loads(row)["input_ids"]) for row in (run / "held_out.jsonl").read_text().splitlines()}
    assert status["skipped_documents"] == len(poisoned - scored) > 0
    assert json.loads((run / "verdict.json").read_text())["skipped"] == len(poisoned & scored) > 0
    assert len(counts) == len(faults) + 1
    assert [line["step"] for line in lines] == list(range(1, status["steps"] + 1))
