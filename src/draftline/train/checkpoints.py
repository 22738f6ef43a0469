"""Decides when a checkpoint is due, and saves and loads it.

A checkpoint holds whole fp32 tensors, so any number of workers can resume it. Its step fixes everything else: the
learning rate, the order of the data, the replay window and the anchors.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from draftline.drafter.store import open_tensors
from draftline.errors import Diverged, RunFailed
from draftline.jobs.job import Job
from draftline.runs.checkpoints import Manifest, best_of, checksum, prune
from draftline.runs.folder import RunFolder
from draftline.runs.status import Phase
from draftline.system.storage import atomic, flush
from draftline.train.distributed import RankZeroLogger
from draftline.train.zero import ZeroEngine


def save_checkpoint(folder: RunFolder, engine: ZeroEngine, manifest: Manifest, keep: int) -> None:
    """Saves a checkpoint.

    Every worker calls this and writes its share of the tensors. It either succeeds or fails for all of them.
    """
    group, final = engine.group, folder.checkpoint(manifest.step)
    name = f"part-{group.rank}.safetensors"

    @contextmanager
    def writing() -> Iterator[None]:
        with group.together():
            try:
                yield
            except (OSError, SafetensorError) as error:
                raise RunFailed(
                    f"Can't write a checkpoint in {final.parent}: {error}. The earlier ones are intact."
                ) from error

    share = {key: tensor.cpu() for i, (key, tensor) in enumerate(engine.gather_state()) if i % group.size == group.rank}
    if group.is_rank_zero and engine.step.draft_tokens is not None:
        share["draft_tokens"] = engine.step.draft_tokens.cpu()
    with ExitStack() as unfinished:
        draft = group.collect(unfinished.enter_context(atomic(final)) if group.is_rank_zero else final)[0]
        with writing():
            draft.mkdir(parents=True, exist_ok=True)
            save_file(share, draft / name)
            flush(draft / name)  # Each host must write out its own page cache.
        checksums = dict(group.collect((name, checksum(draft / name))))
        with writing():
            if group.is_rank_zero:
                manifest.model_copy(update={"checksums": checksums}).write(draft)
                folder.metrics.path.touch()  # Training goes on even if somebody has deleted this file.
                flush(folder.metrics.path)
                unfinished.close()  # The draft becomes the checkpoint.
                prune(folder.checkpoints(), keep)


def load_checkpoint(path: Path, engine: ZeroEngine, step: int) -> None:
    skipped = manifest.skipped_steps if (manifest := Manifest.read(path)) else 0
    try:
        engine.scatter_state(open_tensors(path).__getitem__, step - skipped)
    except (SafetensorError, KeyError) as error:
        raise RunFailed(f"{path} is damaged ({error!r}). Move it away to resume from the one before.") from error


class CheckpointManager:
    """Counts the steps and saves the checkpoints. Every worker has one, and all of them hold the same counts."""

    def __init__(
        self,
        job: Job,
        engine: ZeroEngine,
        logger: RankZeroLogger,
        data_fingerprint: str,
        done: int,
        validation_checksum: int | None = None,
    ) -> None:
        self._job, self._engine, self._logger = job, engine, logger
        self._data_fingerprint, self._validation_checksum = data_fingerprint, validation_checksum
        last, best = Manifest.read(job.folder.checkpoint(done)), best_of(job.folder.checkpoints())
        self.step, self.skipped_steps, self._not_finite = done, last.skipped_steps if last else 0, 0
        self._saved_step, self._saved_at = done, time.monotonic()
        self._best = (best and best.acceptance_length) or 0.0
        self._scores: dict[int, float] = {}
        self._last_not_finite: int | None = None

    def skip_step(self, not_finite: bool) -> None:
        self.skipped_steps += 1
        self._not_finite += not_finite
        if self._not_finite > (limit := self._job.train.max_skipped):  # These weights are not worth saving.
            raise Diverged(
                f"The loss or its gradient is not finite at step {self.step}, which is more often than "
                f"train.max_skipped ({limit}) allows.",
                "Try a lower train.lr, or train.fp8=false.",
                step=self.step,
            )
        if not_finite:
            self._last_not_finite = self.step
            self._logger.fault(f"Skipping step {self.step}: its loss or gradient is not finite.")

    def note_score(self, acceptance_length: float) -> None:
        self._scores[self.step] = acceptance_length

    def is_due(self) -> bool:
        """Returns True if the step count or any worker's clock calls for a checkpoint, or if this is the best step."""
        train = self._job.train
        if self.step == self._last_not_finite and self.step not in self._scores:
            return False  # These weights may have diverged, and saving them would delete a good checkpoint.
        is_overdue = time.monotonic() - self._saved_at > 60 * train.checkpoint_minutes
        is_best = self._scores.get(self.step, 0) > self._best
        return any(self._engine.group.any_worker(self.step % train.checkpoint_every == 0, is_overdue, is_best))

    def save(self) -> None:
        if self.step == self._saved_step:
            return
        self._logger.advance(Phase.SAVING, "saving a checkpoint")
        began = time.monotonic()
        manifest = Manifest(
            step=self.step,
            data_fingerprint=self._data_fingerprint,
            settings=self._job.settings.flat(),
            chosen=self._job.chosen,
            target_weights=self._job.target.weights,
            skipped_steps=self.skipped_steps,
            acceptance_length=self._scores.get(self.step),
            validation_checksum=self._validation_checksum,
        )
        save_checkpoint(self._job.folder, self._engine, manifest, self._job.train.keep_checkpoints)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._best = max(self._best, manifest.acceptance_length or 0)
        self._logger.status(checkpoint_seconds=self._saved_at - began, checkpoint_step=self.step)
