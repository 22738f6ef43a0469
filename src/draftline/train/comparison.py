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
from draftline.jobs.job import Job
from draftline.runs.drafters import read_spec
from draftline.runs.metrics import context_keys
from draftline.runs.status import Phase, ProgressMeter
from draftline.system.command import run_command
from draftline.target.shared import load_shared
from draftline.train.args import ComparisonArgs
from draftline.train.plan import DataPlan
from draftline.train.start import first_drafter

_ANCHORS_AT_ONCE = 256  # The plain step holds all their logits, which take 7 GiB with a vocabulary of 248,000.
_ATTENDED_AT_ONCE = 256 * 8192  # anchors times rows. It holds all their attention scores too.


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
    window = start_spec.window and spec.window and max(start_spec.window, spec.window)
    excerpts = corpus.excerpts(window, job.data.short_tokens)
    # Computing the reference states again would take too long, so the probe checks only its file.
    probe = ParityCheck(job, plan.probe, reference=None).probe
    meter = ProgressMeter(args.total - len(args.documents), args.total, "documents")
    skipped = 0
    with closing(Pool(job, ready_clients(choose_source(job)(job).clients), probe)) as pool:
        for index in args.documents:
            whole, conversation = corpus[index], int(corpus.groups[index])
            ids = whole.input_ids.tolist()
            meter.done += 1
            try:
                states = fetch(pool, ids, take_states, excerpts.to_request(index), conversation).to(device)
            except RetryableError as cause:
                if (skipped := skipped + 1) > (limit := job.handoff.max_skipped):
                    raise ServerFault(f"More than handoff.max_skipped ({limit}) documents failed. {cause}") from None
                job.folder.report_fault(f"Skipping a document of {len(ids):,} tokens, as every try failed. {cause}")
                continue
            kept, origin = excerpts.cut(index, whole)
            example = Example(kept.input_ids, kept.loss_mask, states, all_anchors(kept.loss_mask), origin=origin)
            start, best = (_score(job, step, example) for step in steps)
            counts = _counts(start, best, served := args.speculative_tokens)
            bands = {band: _counts(start.by_context[band], part, served) for band, part in best.by_context.items()}
            job.folder.comparison.append(step=args.step, document=index, **counts, **context_keys(bands))
            job.folder.status.update(phase=Phase.VALIDATING, stage_progress=meter.read())


def _score(job: Job, step: Step, example: Example) -> AcceptanceStats:
    rows = step.drafter.spec.longest_part(len(example.input_ids))
    anchors = max(1, min(_ANCHORS_AT_ONCE, _ATTENDED_AT_ONCE // rows, job.train.pack_anchors))
    return measure(step, Packer(step.drafter.spec, max_tokens=0, max_anchors=anchors), [example], job.serving)


def _counts(start: AcceptanceStats, best: AcceptanceStats, served: int) -> dict[str, int]:
    return {"tokens": start.tokens, "start_rounds": start.rounds_with(served), "best_rounds": best.rounds_with(served)}


if __name__ == "__main__":
    run_command(lambda: compare(ComparisonArgs.read(sys.argv[1])))
