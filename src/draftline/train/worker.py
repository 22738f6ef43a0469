"""Runs one worker process. The launcher starts it as `python -m draftline.train.worker ARGS_FILE`."""

import faulthandler
import gc
import os
import signal
import sys
import time
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch import distributed

from draftline.data.corpus import Corpus
from draftline.drafter.fp8_check import fp8_fault
from draftline.drafter.pack import Pack, Packer
from draftline.drafter.step import Objective, Step
from draftline.errors import DraftlineError, RunFailed
from draftline.hidden_states.parity import ParityCheck
from draftline.hidden_states.provider import StateProvider
from draftline.hidden_states.volume import Volume
from draftline.jobs.job import Job
from draftline.runs.status import STOP_GRACE_SECONDS, Phase
from draftline.system import machine
from draftline.system.processes import end_after_parent
from draftline.target.shared import load_shared
from draftline.train.args import STACKS_SIGNAL, WorkerArgs
from draftline.train.checkpoints import load_checkpoint
from draftline.train.distributed import RankZeroLogger, SharedFailure
from draftline.train.loader import BatchLoader
from draftline.train.loop import Loop
from draftline.train.plan import DataPlan
from draftline.train.start import first_drafter
from draftline.train.zero import ZeroEngine, join_workers


def work(args: WorkerArgs) -> None:
    folder = args.job.folder
    folder.enter_as_worker()
    faulthandler.register(STACKS_SIGNAL, os.open(folder.log(f"stacks-{args.rank}"), os.O_WRONLY | os.O_CREAT, 0o600))
    end_after_parent(STOP_GRACE_SECONDS)  # The watchdog ends with the parent, so it can't stop this process.
    loop = assemble(args)
    for number in (signal.SIGINT, signal.SIGTERM):  # Until now there was nothing to save, so they ended the process.
        signal.signal(number, lambda *_: loop.stop_requested.set())
    loop.run(args.done)
    loop.engine.total(0)  # This is a barrier, so that all workers exit together.


def assemble(args: WorkerArgs) -> Loop:
    job, train = args.job, args.job.train
    cuda, tuned = job.run.device == "cuda", train.step == "tuned"
    device = torch.device("cuda", args.gpu) if cuda else torch.device("cpu")
    logger = RankZeroLogger(job.folder, args.rank == 0)
    if cuda:
        # By default, the loader's thread could keep the loop from launching kernels for 5 ms at a time.
        sys.setswitchinterval(2e-4)
    else:
        machine.reuse_freed_memory()
    # This is longer than the watchdog waits, so that the watchdog ends a hang and saves the stack traces.
    timeout = job.server.startup_seconds + job.handoff.timeout_seconds + train.stall_seconds + STOP_GRACE_SECONDS
    join_workers(device, args.rank, train.workers, args.rendezvous, timeout)

    plan, dtype = DataPlan(job, Corpus(args.corpus, args.more_corpora)), torch.bfloat16 if cuda else torch.float32
    logger.advance(Phase.STARTING, "loading the target's embedding and head")
    shared = load_shared(job.target, device, dtype)
    parity_check = provider = None
    if args.rank == 0 and not args.turn:  # The reference is computed before the drafter takes the memory.
        parity_check = ParityCheck.of(job, plan.probe, device, partial(logger.advance, Phase.STARTING))
        torch.cuda.empty_cache()

    logger.advance(Phase.STARTING, "building the drafter")
    spec = job.spec
    drafter, draft_tokens = first_drafter(plan, spec, shared, args.done)
    if job.drafter.init and draft_tokens is not None and (missed := plan.share_outside(draft_tokens.numpy())) > 0.02:
        logger.fault(
            f"WARNING: The starting drafter can propose only {len(draft_tokens):,} tokens, and {missed:.0%} of the "
            "new responses' tokens are not among them. Only a run from scratch, with drafter.init=null, chooses "
            "a new vocabulary."
        )
    step = Step(drafter.to(device, dtype), shared, objective_of(job), draft_tokens, tuned)
    packer = Packer(spec, train.pack_tokens, train.pack_anchors, sparse=tuned, pinned=cuda, bucketed=train.cuda_graphs)
    loader = BatchLoader(plan, Volume(job.handoff.dir, job.handoff.timeout_seconds), packer, args.rank, step)

    # On a GPU, warm up with the largest possible pack. Kernels are tuned for it, and a lack of memory shows at once.
    largest = (job.pack_rows, train.pack_anchors) if cuda else ()
    blank = packer.blank(loader.shape.dtype, *largest)
    logger.advance(Phase.STARTING, "compiling the step" if tuned else "starting the optimizer")
    precision = choose_precision(step, packer, blank, train.fp8)
    logger.status(precision=precision)
    engine = ZeroEngine(step, train)
    engine.warm_up(blank)
    if tuned:
        step.warm_up_scoring(blank)
    while args.server_ready and not args.server_ready.exists():
        logger.status(activity=job.waiting_for_server)
        time.sleep(0.2)
    if parity_check:
        logger.advance(Phase.STARTING, "checking the hidden states")
        provider = StateProvider(parity_check, shared)
    engine.total(0)  # The others wait here, where a signal still ends them at once.
    loader.cache_on_gpu_if_it_fits()
    if args.done:
        logger.advance(Phase.STARTING, f"loading the checkpoint of step {args.done:,}")
        load_checkpoint(job.folder.checkpoint(args.done), engine, args.done)
    return Loop(job, plan, loader, engine, args.data_fingerprint, provider, args.turn)


def objective_of(job: Job) -> Objective:
    train = job.train
    return Objective(train.loss, train.position_weights, train.decay_gamma, train.dpace_alpha, job.data.temperature)


def choose_precision(step: Step, packer: Packer, largest: Pack, try_fp8: bool) -> str:
    """Keeps the step in FP8 if the check passes on every worker. Returns a description of the chosen precision."""
    fallback = "bf16" if step.head.dtype == torch.bfloat16 else "fp32"
    if not try_fp8:
        return fallback
    faults: list[str | None] = [None] * distributed.get_world_size()
    distributed.all_gather_object(faults, fp8_fault(step, packer, largest))
    fault = next(filter(None, faults), None)
    if fault is None:
        return "FP8"
    step.train_in_fp8(False)
    return f"{fallback}, as FP8 failed its start-up check: {fault}"


def await_args(file: str) -> WorkerArgs:
    """The launcher may still be preparing the data. Meanwhile, the worker imports what it will need later."""
    later = ["transformers.models.auto.modeling_auto", "transformers.modeling_utils", "pandas"]
    later += ["torch._inductor.compile_fx"] * (os.environ["DS_ACCELERATOR"] == "cuda")
    gc.disable()  # Modules live as long as the process, and searching them for garbage takes a second.
    for name in later:
        import_module(name)
    gc.freeze()
    gc.enable()
    while not Path(file).exists():
        time.sleep(0.02)
    return WorkerArgs.read(file)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    args = await_args(sys.argv[1])
    exit_status = 1
    try:
        work(args)
        exit_status = 0
    except DraftlineError as error:
        print(error, file=sys.stderr)  # On a full disk, the status may not be written.
        args.job.folder.status.fail(error.first if isinstance(error, SharedFailure) else error)
    except Exception as error:
        traceback.print_exc()
        log = args.job.folder.log(f"worker-{args.rank}")
        args.job.folder.status.fail(RunFailed(f"Worker {args.rank} failed: {type(error).__name__}: {error} See {log}."))
    finally:
        os._exit(exit_status)  # A normal exit tears down the process group, which hangs if a peer is gone.


if __name__ == "__main__":
    main()
