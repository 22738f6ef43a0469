"""Keeps count of how far a run has come, and sees that it is saved in time."""

import time

from draftline.errors import RunFailed
from draftline.run.checkpoints import Manifest, best_of
from draftline.run.job import Job
from draftline.run.status import SAVING
from draftline.train.checkpoint import save_checkpoint
from draftline.train.voice import Voice
from draftline.train.zero import Learner


class Keeper:
    """Every worker has one, and all hold the same counts."""

    def __init__(self, job: Job, learner: Learner, voice: Voice, data_fingerprint: str, done: int) -> None:
        self._job, self._learner, self._voice, self._data_fingerprint = job, learner, voice, data_fingerprint
        last, best = Manifest.read(job.folder.checkpoint(done)), best_of(job.folder.checkpoints())
        self.step, self.skipped_steps, self._not_finite = done, last.skipped_steps if last else 0, 0
        self._saved_step, self._saved_at = done, time.monotonic()
        self._best = (best and best.acceptance_length) or 0.0
        self._scores: dict[int, float] = {}

    def skip_step(self, not_finite: bool) -> None:
        self.skipped_steps += 1
        self._not_finite += not_finite
        if self._not_finite > (limit := self._job.config.train.max_skipped):  # these weights are not worth saving
            raise RunFailed(
                f"The loss or its gradient is not finite at step {self.step}, which is more often than "
                f"train.max_skipped ({limit}) allows. Try a lower train.lr, or train.fp8=false."
            )
        if not_finite:
            self._voice.fault(f"Skipping step {self.step}: its loss or gradient is not finite.")

    def note_score(self, acceptance_length: float) -> None:
        self._scores[self.step] = acceptance_length

    def is_due(self) -> bool:
        """By steps, by any worker's clock, or as the best so far."""
        config = self._job.config.train
        is_overdue = time.monotonic() - self._saved_at > 60 * config.checkpoint_minutes
        is_best = self._scores.get(self.step, 0) > self._best
        return any(self._learner.team.anyone(self.step % config.checkpoint_every == 0, is_overdue, is_best))

    def save(self) -> None:
        if self.step == self._saved_step:
            return
        self._voice.status(activity=SAVING)
        began, config = time.monotonic(), self._job.config
        manifest = Manifest(
            step=self.step,
            data_fingerprint=self._data_fingerprint,
            settings=config.flat(),
            skipped_steps=self.skipped_steps,
            acceptance_length=self._scores.get(self.step),
        )
        save_checkpoint(self._job.folder, self._learner, manifest, config.train.keep_checkpoints)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._best = max(self._best, manifest.acceptance_length or 0)
        self._voice.status(checkpoint_seconds=self._saved_at - began, checkpoint_step=self.step)
