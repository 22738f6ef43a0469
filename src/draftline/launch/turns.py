"""Trains with a server and workers that don't fit on their GPUs at once.

In each turn, the server fills the volume and ends. The workers then start from the last checkpoint, take every step
whose states are there, save a checkpoint and end. The schedule is the same as without turns, and so is the result.
"""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, repeat

import torch

from draftline.errors import BadInput
from draftline.hidden_states.files import StateShape, quantize_file
from draftline.hidden_states.parity import ParityCheck
from draftline.hidden_states.pool import Served
from draftline.hidden_states.prefetch import Prefetcher
from draftline.hidden_states.provider import StateProvider
from draftline.hidden_states.sources import ChildServer, PairedServer
from draftline.hidden_states.volume import StateRequest, Volume
from draftline.launch.context import StageContext
from draftline.launch.workers import run_workers
from draftline.runs.status import Phase
from draftline.target.shared import load_shared
from draftline.train.args import Turn, WorkerArgs
from draftline.train.plan import DataPlan

_CPU = torch.device("cpu")  # The server has the GPUs while the launcher works.


def train_in_turns(context: StageContext, plan: DataPlan, args: WorkerArgs, gpus: tuple[str, ...]) -> None:
    """Returns when training has finished, or when the workers have been stopped before the end of a turn."""
    if not isinstance(context.source, ChildServer | PairedServer):
        raise BadInput("server.take_turns needs a server that the run starts itself. Set it to false.")
    status, done, startup_seconds = context.job.folder.status, args.done, None
    states = _TurnStates(context, plan)
    while True:
        last_step = last_step_that_fits(plan, done)
        context.display.say(f"The server's turn: it gives the states for the steps up to {last_step:,}.")
        states.fetch(done, last_step)
        context.source.stop()
        turn = Turn(last_step=last_step, served=states.served)
        run_workers(args.model_copy(update={"done": done, "turn": turn}), gpus, context.tick, context.display.say)
        # The workers count their start from the stage's, which is right only in the first turn.
        ended = status.read()
        status.update(startup_seconds=(startup_seconds := startup_seconds or ended.startup_seconds))
        if ended.phase == Phase.FINISHED or ended.step < last_step or last_step == plan.steps:
            return
        states.release(done := last_step)


def last_step_that_fits(plan: DataPlan, done: int) -> int:
    """Returns the last step for which the quota holds the states of all the steps since `done`."""
    held, in_transit, quota = 0, 0, plan.prefetch_quota
    for first_step, request in _requests(plan, done):
        held, in_transit = held + request.size, max(in_transit, request.in_transit)
        if held + in_transit > quota:
            return first_step - 1
    return plan.steps


def _requests(plan: DataPlan, done: int) -> Iterator[tuple[int, StateRequest]]:
    """Yields the requests for the steps after `done`, each with the first step that needs it."""
    first_steps = plan.schedule.first_step[plan.schedule.arrivals_after(done)].tolist()
    return zip(chain(repeat(0, len(plan.validated)), first_steps), plan.state_requests(done), strict=True)


class _TurnStates:
    """Manages the files on the volume. Those that a later turn needs too are kept."""

    def __init__(self, context: StageContext, plan: DataPlan) -> None:
        """Runs the parity check."""
        job, self._context, self._plan = context.job, context, plan
        self._volume = Volume(job.handoff.dir, job.handoff.timeout_seconds)
        self._held: dict[str, tuple[int, int]] = {}  # each file's last step and size, by key
        self._skipped, self.served = 0, Served(0, 0)
        parity_check = ParityCheck.of(job, plan.probe, _CPU, context.report)
        self._provider = StateProvider(parity_check, load_shared(job.target, _CPU, torch.float32))

    def fetch(self, done: int, last_step: int) -> None:
        context = self._context
        context.report("starting the server", phase=Phase.STARTING)
        context.await_server()
        free = self._plan.prefetch_quota - sum(size for _, size in self._held.values())
        missing = {r.key: (r.last_step, r.size) for r in self._up_to(done, last_step) if r.key not in self._held}
        requests = (request for request in self._up_to(done, last_step) if request.key in missing)
        quantize = partial(quantize_file, shape=StateShape.of(context.job), device=_CPU)
        with closing(Prefetcher(self._provider.open_pool(), requests, free, quantize)) as prefetcher:
            for key in missing:
                while not self._volume.has_arrived(key):
                    context.report(f"the server's turn: {prefetcher.fetched:,} of {len(missing):,} documents")
                    time.sleep(0.2)
        self._held |= missing
        self._skipped += prefetcher.skipped
        tokens, seconds = prefetcher.pool.served()
        self.served = Served(self.served.served_tokens + tokens, self.served.serving_seconds + seconds)
        context.report("starting the workers", skipped_documents=self._skipped)

    def release(self, step: int) -> None:
        for key in [key for key, (last_step, _) in self._held.items() if last_step <= step]:
            self._volume.delete(key)
            del self._held[key]

    def _up_to(self, done: int, last_step: int) -> Iterator[StateRequest]:
        for first_step, request in _requests(self._plan, done):
            if first_step > last_step:
                return
            yield request
