"""Times a worker's whole loop at full size, against its bare step and optimizer, on one GPU of 80 GB.

    python benchmarks/loop.py [--folder /dev/shm] [KEY=VALUE ...]

The loop is the one that a run uses, with the real server, prefetcher, loader, labels, DeepSpeed and metrics, and six
passes. The target has Qwen3.6-27B's hidden size and vocabulary but few layers, so all states are soon ready. The steps
before that are left out.
The bare step is the same update, on one pack that is already on the GPU with its labels.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from draftline.config import load_config
from draftline.data.corpus import write_corpus
from draftline.data.render import Document
from draftline.data.signature import Signature
from draftline.hidden_states.files import read_states, write_states
from draftline.hidden_states.sources import ChildServer
from draftline.jobs.job import Job
from draftline.jobs.memory import trainer_bytes
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch.workers import worker_environment
from draftline.runs.rates import WARM_UP_STEPS, measured_steps
from draftline.system import machine
from draftline.train.args import WorkerArgs
from draftline.train.checkpoints import CheckpointManager
from draftline.train.loop import Loop
from draftline.train.worker import assemble
from reference import DOCUMENTS, REFERENCE_CONFIG, SPEC, TARGET, TOKENS, card, save_tokenizer, workload

ANCHORS, CORPUS = 512, 100


def make_job(folder: Path, overrides: list[str]) -> Job:
    shallow = LlamaConfig(
        vocab_size=TARGET.vocab_size,
        hidden_size=TARGET.hidden_size,
        intermediate_size=256,
        num_hidden_layers=6,
        num_attention_heads=4,
        head_dim=128,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(shallow, dtype=torch.bfloat16).save_pretrained(folder / "target")
    save_tokenizer(folder / "target")
    rng, mask = np.random.default_rng(0), workload(ANCHORS)[0].loss_mask
    # The validation split treats the groups as hashes, so they must be spread evenly over 64 bits.
    groups = [i * (2**64 // CORPUS) for i in range(CORPUS)]
    documents = [(Document(rng.integers(TARGET.vocab_size, size=TOKENS), mask), Signature(group)) for group in groups]
    write_corpus(folder / "documents.arrow", [documents])
    settings = [
        *(f"run.dir={folder}/run", f"target.model={folder}/target", "target.layers=[0,1,2,3,4]", "drafter.init=null"),
        *(f"drafter.{key}={getattr(SPEC, key)}" for key in ("heads", "kv_heads", "ffn_size", "mask_token_id")),
        *("server.engine=transformers", "server.tensor_parallel=1", f"server.port={machine.free_port()}"),
        *(f"handoff.dir={folder}/states", "handoff.quota=8GiB", "train.lr=1e-5", "data.temperature=0"),
        *(f"train.batch_tokens={DOCUMENTS * TOKENS}", f"train.anchors_per_token={ANCHORS / DOCUMENTS / mask.sum()}"),
        *(f"train.pack_tokens={DOCUMENTS * TOKENS}", f"train.pack_anchors={ANCHORS}"),
    ]
    job = resolve(load_config(REFERENCE_CONFIG, [*settings, *overrides]), Placement(("0",), ("0",)))
    job.folder.path.mkdir()
    job.folder.start()
    job.folder.write_config(job.settings, job.chosen)
    job.write(job.folder.job)
    return job


def bare_seconds(loop: Loop) -> tuple[float, float]:
    """Returns the seconds that an update takes, and the part of them spent in the forward and backward passes."""
    engine = loop.engine
    examples = [replace(e, labels=engine.step.labels(e.states[:, -1].cuda()).cpu().numpy()) for e in workload(ANCHORS)]
    pack = loop.loader.packer.pack(examples).to(engine.device)
    began = math.nan
    for index in range(-3, repeats := 20):
        if index == 0:
            torch.cuda.synchronize()
            began = time.perf_counter()
        engine.update([pack], int(pack.labelled.numel()), lr=0.0)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats, engine.computing_seconds


def read_rate(loop: Loop, folder: Path) -> float:
    """Returns the bytes per second at which newly written files are read, checked and packed into pinned memory."""
    examples, rates = workload(ANCHORS), []
    for _ in range(5):
        for i, example in enumerate(examples):
            write_states(folder / str(i), example.input_ids.tolist(), example.states)
        began = time.perf_counter()
        read = [
            replace(e, states=read_states(folder / str(i), e.input_ids, loop.loader.shape))
            for i, e in enumerate(examples)
        ]
        size = loop.loader.packer.pack(read).states.nbytes
        del read
        rates.append(size / (time.perf_counter() - began))
    return statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default="/dev/shm", help="in memory, with 16 GiB free")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        job = make_job(Path(scratch), arguments.overrides)
        (server := ChildServer(job, ("0",))).start()
        try:
            os.environ.update(worker_environment(job, 0, ("0",)))
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
            args = WorkerArgs(
                run_dir=job.run.dir,
                corpus=scratch,
                more_corpora={},
                data_fingerprint="",
                done=0,
                rendezvous=f"file://{scratch}/meet",
            )
            server.wait_until_ready(lambda: None)
            loop = assemble(args)
            (bare, computing), reading = bare_seconds(loop), read_rate(loop, Path(scratch))
            with patch.object(CheckpointManager, "save"):  # The last step's checkpoint would take 21 GB.
                loop.run(0)
        finally:
            server.stop()
        steps = measured_steps(job.folder)[WARM_UP_STEPS:-1]  # The last step may be short.
        print(f"{card()}, in {job.folder.status.read().precision}")
    ready = [line for line in steps if line["served_tokens"] == steps[-1]["served_tokens"]][1:]
    seconds, waited = (statistics.mean(line[key] for line in ready) for key in ("seconds", "waited"))
    print(f"The bare step and optimizer: {1000 * bare:.1f} ms, of which forward and backward {1000 * computing:.1f}")
    print(f"The loop, over {len(ready)} steps: {1000 * seconds:.1f} ms, or {bare / seconds:.1%} of the bare rate")
    print(f"It waited for data {waited / seconds:.2%} of the time")
    held, modelled = steps[-1]["gpu_bytes"] / 2**30, trainer_bytes(job) / 2**30
    print(f"torch held {held:.1f} GiB, and the doctor models {modelled:.1f} with CUDA's own")
    print(f"One worker reads {reading / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
