"""Scores the starting drafter and a checkpoint on the same documents: `python -m draftline.train.comparison ARGS`."""

import sys
from dataclasses import replace
from functools import partial

import torch

from draftline.data.corpus import Corpus
from draftline.drafter.acceptance import measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter
from draftline.hidden_states.files import StateShape, read_states
from draftline.hidden_states.pool import Pool, retry
from draftline.hidden_states.sources import choose_source
from draftline.hidden_states.volume import Volume
from draftline.runs.status import Phase, ProgressMeter
from draftline.system.command import run_command
from draftline.target.shared import load_shared
from draftline.train.args import ComparisonArgs

_ANCHORS_AT_ONCE = 256  # The plain step holds all their logits, which take 7 GiB with a vocabulary of 248,000.


def compare(args: ComparisonArgs) -> None:
    job, corpus = args.job, Corpus(args.corpus, args.more_corpora)
    device, spec = torch.device(job.run.device), job.spec
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would build a new plan for each document's length.
    shared = load_shared(job.target, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    steps = []
    for name in (str(job.drafter.init), str(job.folder.checkpoint(args.step))):
        drafter, draft_tokens = load_drafter(name, spec, shared, upgrade=job.train.upgrade_lr is not None)
        steps.append(Step(drafter.to(shared.head), shared, Objective(), draft_tokens))
    packer = Packer(spec, max_tokens=0, max_anchors=min(_ANCHORS_AT_ONCE, job.train.pack_anchors))
    clients = choose_source(job)(job).clients
    pool = Pool([client for client in clients if client.is_ready()] or clients)
    volume = Volume(job.handoff.dir, job.handoff.timeout_seconds)

    def fetch(index: int) -> Example:
        document = corpus[index]
        path = volume.await_file(pool.request_states(document.input_ids.tolist()))
        try:
            states = read_states(path, document.input_ids, StateShape.of(job)).to(device)
        finally:
            path.unlink()
        return Example(document.input_ids, document.loss_mask, states, all_anchors(document.loss_mask))

    meter = ProgressMeter(args.total - len(args.documents), args.total, "documents")
    for index in args.documents:
        example = replace(retry(partial(fetch, index), pool, job.handoff), is_sampled=bool(job.data.temperature))
        start, best = (measure(step, packer, [example]) for step in steps)
        job.folder.comparison.append(
            step=args.step, document=index, tokens=start.tokens, start_rounds=start.rounds, best_rounds=best.rounds
        )
        meter.done += 1
        job.folder.status.update(phase=Phase.VALIDATING, stage_progress=meter.read())


if __name__ == "__main__":
    run_command(lambda: compare(ComparisonArgs.read(sys.argv[1])))
