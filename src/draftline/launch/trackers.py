"""Copies the metrics to TensorBoard and to Weights & Biases, on a thread of the launcher. Neither can end a run."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from draftline.jobs.job import Job
from draftline.runs.metrics import OTHER_SET_PREFIX, by_position, position_keys

Log = Callable[[int, dict[str, float]], None]
_TRACKED_KEYS = (
    "loss",
    "accepted_per_block",
    "lr",
    "gradient_norm",
    "seconds",
    "waited",
    "acceptance_length",
    "validation_loss",
)
_SECONDS_TO_FINISH = 30


@contextmanager
def trackers(job: Job, done: int) -> Iterator[None]:
    """Copies the metrics while the block runs. Call it after the metrics have been rewound to step `done`."""
    finished, monitor = threading.Event(), job.settings.monitor
    with ExitStack() as stack:

        def start(name: str, tracker: AbstractContextManager[Log]) -> None:
            thread = threading.Thread(target=_copy, args=[job, name, tracker, finished], name=name, daemon=True)
            thread.start()
            stack.callback(thread.join, _SECONDS_TO_FINISH)

        if monitor.tensorboard:
            start("TensorBoard", _tensorboard(job))
        if monitor.wandb:
            start("Weights & Biases", _wandb(job, done))
        stack.callback(finished.set)
        yield


def _copy(job: Job, name: str, tracker: AbstractContextManager[Log], finished: threading.Event) -> None:
    try:
        with tracker as log:
            offset, last_round = 0, False
            while not last_round:
                last_round = finished.wait(2)
                lines, offset = job.folder.metrics.lines_from(offset)
                for line in lines:
                    values = {key: line[key] for key in _TRACKED_KEYS if line.get(key) is not None}
                    values |= {key: value for key, value in line.items() if key.startswith(OTHER_SET_PREFIX)}
                    log(line["step"], values | position_keys(by_position(line)))
    except Exception as error:
        message = str(error).replace(key, "...") if (key := os.environ.get("WANDB_API_KEY")) else error
        job.folder.report_fault(f"WARNING: {name} gets no more metrics, and the run goes on: {message}")


@contextmanager
def _tensorboard(job: Job) -> Iterator[Log]:
    """Writes the event file again at each start, so that it holds each step only once."""
    from tensorboard.summary import Writer

    for earlier in (folder := job.folder.path / "tensorboard").glob("events.out.tfevents.*"):
        earlier.unlink()
    writer = Writer(str(folder))

    def log(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    try:
        yield log
    finally:
        writer.close()


@contextmanager
def _wandb(job: Job, done: int) -> Iterator[Log]:
    """Logs each start as a separate W&B run, and puts them all in one group.

    W&B's own files are kept out of the run's folder, because they may hold its API key.
    """
    import wandb

    name = job.folder.path.name
    entity, _, project = str(job.settings.monitor.wandb).rpartition("/")
    settings = wandb.Settings(console="off", silent=True, disable_git=True, login_timeout=1)
    with wandb.init(
        entity=entity or None,
        project=project,
        group=name,
        name=f"{name} from step {done}",
        config=job.settings.flat(),
        dir=job.data.cache_dir,
        settings=settings,
    ) as run:
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log({"step": step, **values}) if step > done or not done else None
