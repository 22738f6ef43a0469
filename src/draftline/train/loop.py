"""The training loop, as every worker runs it. Worker 0 also has the supply, and does the talking."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import TypeVar

from draftline.config.schema import TrainConfig
from draftline.drafter.store import save_drafter
from draftline.run.job import Job
from draftline.run.status import WAITING, State
from draftline.train.feed import Batch, Feed
from draftline.train.keeper import Keeper
from draftline.train.plan import Plan
from draftline.train.supply import Supply
from draftline.train.team import SharedFailure
from draftline.train.validation import Validation
from draftline.train.voice import Voice
from draftline.train.zero import Learner

Ready = TypeVar("Ready")
_POLL_SECONDS = 0.2


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """A linear warm-up, then a cosine that would reach zero one step after the last."""
    warmup = max(1, round(config.warmup_share * steps))
    if step <= warmup:
        return config.lr * step / warmup
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / (steps + 1 - warmup))) / 2


class _Stopped(Exception):
    """Like a SharedFailure, it is raised on every worker between two updates."""


@dataclass
class Loop:
    job: Job
    plan: Plan
    feed: Feed
    learner: Learner
    data_fingerprint: str
    stop_requested: Event
    supply: Supply | None = None  # worker 0's

    def __post_init__(self) -> None:
        self._team = self.learner.team
        self._voice = Voice(self.job.folder, self._team.leads)

    def run(self, done: int) -> None:
        """Takes the steps after `done`, to the end or until any worker is asked to stop."""
        keeper = Keeper(self.job, self.learner, self._voice, self.data_fingerprint, done)
        self._voice.status(state=State.TRAINING, activity=WAITING, step=done, steps=self.plan.steps, resumed_after=done)
        with self.supply.fetching(self.feed, done) if self.supply else nullcontext():
            try:
                self._train(keeper)
            except _Stopped:
                keeper.save()
            except SharedFailure:
                keeper.save()
                raise

    def _train(self, keeper: Keeper) -> None:
        steps, validation = self.plan.steps, Validation(self.feed, self.learner, self._voice)
        self._await(partial(self.feed.holds_validation, _POLL_SECONDS))
        if keeper.step == 0:
            validation.score_the_data()
        if keeper.step in (0, steps):
            validation.score_the_drafter(keeper.step, record=keeper.step == 0)
        self._voice.status(startup_seconds=time.time() - self.job.folder.status.read().started)

        batches = self.feed.batches(keeper.step, _POLL_SECONDS)
        while keeper.step < steps:
            self._take_step(partial(next, batches), keeper)
            if keeper.step == steps or keeper.step % self.job.config.train.validate_every == 0:
                keeper.note_score(validation.score_the_drafter(keeper.step))
            if keeper.step == steps or keeper.is_due():
                keeper.save()

        self._voice.status(activity="saving the drafter")
        if self._team.leads:
            save_drafter(self.job.folder.drafter, self.learner.step, self.job.target, self.job.config.data.thinking)
        self._voice.status(state=State.DONE, activity="done")

    def _take_step(self, next_batch: Callable[[], Batch | None], keeper: Keeper) -> None:
        began = time.monotonic()
        batch, waited = self._await(next_batch), time.monotonic() - began
        lr = learning_rate(self.job.config.train, batch.step, self.plan.steps)
        loss = accepted = computing = norm = math.nan
        if batch.slots:  # or all its documents were skipped
            mine = self.learner.update(map(self.feed.upload, batch.packs), batch.slots, lr)
            table = self.learner.gather(*mine, waited, self.learner.computing_seconds)
            (loss, accepted), (waited, computing) = table[:2].sum(1).tolist(), table[2:].amax(1).tolist()
            accepted, norm = accepted / batch.anchors, self.learner.gradient_norm
        keeper.step = batch.step
        if not math.isfinite(norm):
            keeper.skip_step(not_finite=batch.slots > 0)
        if self.supply:
            self.supply.release(batch.step)
        timing = {"seconds": time.monotonic() - began, "waited": waited, "computing": computing}
        self._record(batch, keeper, loss=loss, accepted_per_block=accepted, lr=lr, gradient_norm=norm, **timing)

    def _await(self, poll: Callable[[], Ready | None]) -> Ready:
        """Until every worker is ready. They meet several times a second, so no stop or failure is kept waiting."""
        ready, began = None, time.monotonic()
        while True:
            with self._team.together():
                ready = ready or poll()
            stopping, waiting = self._team.anyone(self.stop_requested.is_set(), not ready)
            if stopping:
                raise _Stopped
            if ready and not waiting:
                return ready
            if self.supply:
                away = ", ".join(self.supply.pool.awaited())
                activity = WAITING + (f" from {away}: {time.monotonic() - began:.0f} s" if away else "")
                self._voice.status(activity=activity, **self.supply.counts())

    def _record(self, batch: Batch, keeper: Keeper, **measured: float) -> None:
        if not self.supply:
            return
        self._voice.metrics(
            step=batch.step,
            **measured,
            target_tokens=self.plan.schedule.target_tokens(batch.step),
            tokens=batch.tokens,
            anchors=batch.anchors,
            skipped_documents=batch.skipped,
            flops=self.feed.packer.spec.flops(batch.anchors, batch.tokens),
            gpu_bytes=self.learner.peak_gpu_bytes,
            **self.supply.pool.served()._asdict(),
        )
        self._voice.status(
            activity="training",
            step=batch.step,
            loss=measured["loss"],
            step_seconds=measured["seconds"] - measured["waited"],
            skipped_steps=keeper.skipped_steps,
            **self.supply.counts(),
        )
