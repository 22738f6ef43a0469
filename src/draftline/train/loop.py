"""Every worker runs this training loop. Worker 0 also fetches the hidden states, and writes the status and metrics."""

import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import TypeVar

from draftline.drafter.store import save_drafter
from draftline.hidden_states.prefetch import Prefetcher
from draftline.hidden_states.provider import StateProvider
from draftline.jobs.job import Job
from draftline.runs.settings import TrainSettings
from draftline.runs.status import Phase, State
from draftline.train.args import Turn
from draftline.train.checkpoints import CheckpointManager
from draftline.train.distributed import RankZeroLogger, SharedFailure
from draftline.train.loader import Batch, BatchLoader
from draftline.train.plan import DataPlan
from draftline.train.validation import Validation
from draftline.train.zero import ZeroEngine

Ready = TypeVar("Ready")
_POLL_SECONDS = 0.2
_WAITING = "waiting for states"


def learning_rate(config: TrainSettings, step: int, steps: int) -> float:
    """Returns a step's learning rate.

    It warms up linearly, and then falls along a cosine or a line that would reach zero one step after the last.
    """
    warmup = max(1, round(config.warmup_share * steps))
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "linear":
        return config.lr * (steps + 1 - step) / (steps + 1 - warmup)
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / (steps + 1 - warmup))) / 2


class _Stopped(Exception):
    """Signals a requested stop. Like a SharedFailure, it is raised on every worker between two updates."""


@dataclass
class Loop:
    job: Job
    plan: DataPlan
    loader: BatchLoader
    engine: ZeroEngine
    data_fingerprint: str
    provider: StateProvider | None  # only on worker 0, and not in a turn
    turn: Turn | None  # If the services take turns, the launcher has fetched the states, and deletes them too.
    stop_requested: Event = field(default_factory=Event)

    def __post_init__(self) -> None:
        self._group, self._recording_seconds = self.engine.group, 0.0
        self._logger = RankZeroLogger(self.job.folder, self._group.is_rank_zero)
        self._prefetcher: Prefetcher | None = None
        self._resumed_after = 0

    def run(self, done: int) -> None:
        """Takes the steps after `done`, until the run ends or any worker is asked to stop."""
        self._resumed_after = done
        checkpoints = CheckpointManager(
            self.job, self.engine, self._logger, self.data_fingerprint, done, self.plan.validation_checksum
        )
        self._logger.advance(
            Phase.WAITING, _WAITING, state=State.TRAINING, step=done, steps=self.plan.steps, resumed_after=done
        )
        if self.provider:
            pool, requests = self.provider.open_pool(), self.plan.state_requests(done)
            self._prefetcher = Prefetcher(pool, requests, self.plan.prefetch_quota, self.loader.quantize)
        with closing(self._prefetcher) if self._prefetcher else nullcontext():
            try:
                self._train(checkpoints)
            except _Stopped:
                checkpoints.save()
            except SharedFailure:
                checkpoints.save()
                raise

    def _train(self, checkpoints: CheckpointManager) -> None:
        steps, validation = self.plan.steps, Validation(self.loader, self.engine, self._logger)
        self._await(partial(self.loader.holds_validation, _POLL_SECONDS))
        if checkpoints.step == 0:
            validation.score_the_data()
        if checkpoints.step in (0, steps):
            validation.score_the_drafter(checkpoints.step, record=checkpoints.step == 0)
        self._logger.status(startup_seconds=time.time() - self.job.folder.status.read().stage_started)

        batches = self.loader.batches(checkpoints.step, _POLL_SECONDS)
        while checkpoints.step < steps:
            self._take_step(partial(next, batches), checkpoints)
            if checkpoints.step == steps or checkpoints.step % self.job.train.validate_every == 0:
                checkpoints.note_score(validation.score_the_drafter(checkpoints.step))
            if checkpoints.step == steps or checkpoints.is_due():
                checkpoints.save()

        self._logger.advance(Phase.SAVING, "saving the drafter")
        if self._group.is_rank_zero:
            save_drafter(
                self.job.folder.drafter,
                self.engine.step,
                self.job.target,
                serving=self.job.serving,
                trained_steps=steps,
            )
        self._logger.advance(Phase.FINISHED, "training has finished")

    def _take_step(self, next_batch: Callable[[], Batch | None], checkpoints: CheckpointManager) -> None:
        began = time.monotonic()
        batch, waited = self._await(next_batch), time.monotonic() - began
        lr = learning_rate(self.job.train, batch.step, self.plan.steps)
        loss = accepted = computing = updating = norm = math.nan
        if batch.slots:  # There are none if all the step's documents were skipped.
            local_sums = self.engine.update(map(self.loader.upload, batch.packs), batch.slots, lr)
            times = waited, self.engine.computing_seconds, self.engine.updating_seconds
            by_worker = self.engine.gather(*local_sums, *times)
            (loss, accepted), (waited, computing) = by_worker[:2].sum(1).tolist(), by_worker[2:4].amax(1).tolist()
            updating = by_worker[4].min().item()  # The other workers' times include their wait for the slowest.
            accepted, norm = accepted / batch.anchors, self.engine.gradient_norm
        checkpoints.step = batch.step
        if not math.isfinite(norm):
            checkpoints.skip_step(not_finite=batch.slots > 0)
        if self._prefetcher:
            self._prefetcher.release_soon(batch.step)
        if self.turn and batch.step == self.turn.last_step:
            self.stop_requested.set()
        seconds = (finished := time.monotonic()) - began + self._recording_seconds  # A step can't time its own record.
        timing = {"seconds": seconds, "waited": waited, "computing": computing, "updating": updating}
        self._record(batch, checkpoints, loss=loss, accepted_per_block=accepted, lr=lr, gradient_norm=norm, **timing)
        self._recording_seconds = time.monotonic() - finished

    def _await(self, poll: Callable[[], Ready | None]) -> Ready:
        """Polls until every worker is ready, and returns this worker's result.

        The workers synchronize several times a second, so a stop or a failure is noticed quickly.
        """
        ready, began = None, time.monotonic()
        while True:
            with self._group.together():
                ready = ready or poll()
            stopping, waiting = self._group.any_worker(self.stop_requested.is_set(), not ready)
            if stopping:
                raise _Stopped
            if ready and not waiting:
                return ready
            if self._prefetcher and (lost_servers := ", ".join(self._prefetcher.pool.awaited())):
                # The wait for a lost server has its own time limit, so the watchdog is told not to end it.
                activity = f"{_WAITING} from {lost_servers}: {time.monotonic() - began:.0f} s"
                self._logger.advance(Phase.WAITING, activity, **self._counts())
            else:
                self._logger.status(phase=Phase.WAITING, activity=_WAITING, **self._counts())

    def _counts(self) -> dict[str, int]:
        """Returns the counts of fetched and skipped documents, under their keys in status.json."""
        if not self._prefetcher:
            return {}
        return {"fetched_documents": self._prefetcher.fetched, "skipped_documents": self._prefetcher.skipped}

    def _record(self, batch: Batch, checkpoints: CheckpointManager, **measured: float) -> None:
        if self._prefetcher:
            served = self._prefetcher.pool.served()
        elif self.turn and self._group.is_rank_zero:
            served = self.turn.served
        else:
            return
        self._logger.metrics(
            step=batch.step,
            steps_since_start=batch.step - self._resumed_after,
            **measured,
            target_tokens=self.plan.schedule.target_tokens(batch.step),
            tokens=batch.tokens,
            anchors=batch.anchors,
            skipped_documents=batch.skipped,
            flops=self.loader.packer.spec.flops(batch.anchors, batch.tokens),
            gpu_bytes=self.engine.peak_gpu_bytes,
            **served._asdict(),
        )
        self._logger.advance(
            Phase.STEPPING,
            "training",
            step=batch.step,
            loss=measured["loss"],
            step_seconds=measured["seconds"] - measured["waited"],
            skipped_steps=checkpoints.skipped_steps,
            **self._counts(),
        )
