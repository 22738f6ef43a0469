"""Scores the starting drafter and a checkpoint on the same documents: `python -m draftline.train.comparison ARGS`."""

import sys
from contextlib import closing
from dataclasses import replace

import torch

from draftline.data.corpus import Corpus
from draftline.drafter.acceptance import AcceptanceStats, measure
from draftline.drafter.anchors import all_anchors
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter
from draftline.errors import RetryableError, ServerFault
from draftline.hidden_states.client import ready_clients
from draftline.hidden_states.fetch import fetch
from draftline.hidden_states.files import take_states
from draftline.hidden_states.parity import ParityCheck
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.sources import choose_source
from draftline.runs.drafters import read_spec
from draftline.runs.metrics import context_keys
from draftline.runs.status import Phase, ProgressMeter
from draftline.system.command import run_command
from draftline.target.shared import load_shared
from draftline.train.args import ComparisonArgs
from draftline.train.plan import DataPlan
from draftline.train.start import first_drafter

_ANCHORS_AT_ONCE = 256  # The plain step holds all their logits, which take 7 GiB with a vocabulary of 248,000.


def compare(args: ComparisonArgs) -> None:
    job, plan = args.job, DataPlan(args.job, Corpus(args.corpus, args.more_corpora))
    device, spec, corpus = torch.device(job.run.device), job.spec, plan.corpus
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would build a new plan for each document's length.
    shared = load_shared(job.target, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    # The run may have given the starting drafter other windows. It is scored with those that it is served with.
    start_spec = replace(spec, layers=read_spec(job.drafter.init, job.target).layers) if job.drafter.init else spec
    checkpoint = str(job.folder.checkpoint(args.step))
    drafters = first_drafter(plan, start_spec, shared, 0), load_drafter(checkpoint, spec, shared)
    steps = [Step(drafter.to(shared.head), shared, Objective(), draft_tokens) for drafter, draft_tokens in drafters]
    packers = [Packer(each, 0, min(_ANCHORS_AT_ONCE, job.train.pack_anchors)) for each in (start_spec, spec)]
    # Computing the reference states again would take too long, so the probe checks only its file.
    probe = ParityCheck(job, plan.probe, reference=None).probe
    meter = ProgressMeter(args.total - len(args.documents), args.total, "documents")
    skipped = 0
    with closing(Pool(job, ready_clients(choose_source(job)(job).clients), probe)) as pool:
        for index in args.documents:
            ids, mask = corpus[index].input_ids, corpus[index].loss_mask
            meter.done += 1
            try:
                states = fetch(pool, ids.tolist(), take_states).to(device)
            except RetryableError as cause:
                if (skipped := skipped + 1) > (limit := job.handoff.max_skipped):
                    raise ServerFault(f"More than handoff.max_skipped ({limit}) documents failed. {cause}") from None
                job.folder.report_fault(f"Skipping a document of {len(ids):,} tokens, as every try failed. {cause}")
                continue
            example = Example(ids, mask, states, all_anchors(mask))
            start, best = (measure(*pair, [example], job.serving) for pair in zip(steps, packers, strict=True))
            counts = _counts(start, best, served := args.speculative_tokens)
            bands = {band: _counts(start.by_context[band], part, served) for band, part in best.by_context.items()}
            job.folder.comparison.append(step=args.step, document=index, **counts, **context_keys(bands))
            job.folder.status.update(phase=Phase.VALIDATING, stage_progress=meter.read())


def _counts(start: AcceptanceStats, best: AcceptanceStats, served: int) -> dict[str, int]:
    return {"tokens": start.tokens, "start_rounds": start.rounds_with(served), "best_rounds": best.rounds_with(served)}


if __name__ == "__main__":
    run_command(lambda: compare(ComparisonArgs.read(sys.argv[1])))
