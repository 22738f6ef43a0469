"""Collects the state of a run at one moment. For a live run, it reads only the ends of a few files."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from draftline.monitor.next_steps import NextStep, next_steps
from draftline.runs.checkpoints import Manifest, best_of
from draftline.runs.folder import RunFolder
from draftline.runs.gauges import GpuReading, read_gauges
from draftline.runs.rates import Rates
from draftline.runs.status import Stage, State, Status
from draftline.serving.advice import Advice
from draftline.system.logs import tail

_FAULTS_SHOWN = 5


@dataclass(frozen=True)
class Snapshot:
    status: Status
    rates: Rates | None
    gpus: list[GpuReading]  # Only a live run has GPU and volume readings.
    volume_bytes: int | None
    quota_bytes: int | None
    loading: str | None  # the last line of the server's log, until the server is ready
    best: Manifest | None  # the checkpoint with the highest validation score
    faults: list[str]  # the latest faults of this start, such as a server's restart
    advice: Advice | None  # on serving the drafter of a finished run
    drafter: Path | None
    next_steps: list[NextStep]

    @classmethod
    def of(cls, folder: RunFolder, find_advice: Callable[[RunFolder], Advice | None] = Advice.current) -> Self:
        status = folder.observe()
        services = {} if status.state.is_final else read_gauges(folder.gauges("trainer").parent)
        launcher, lines = services.get("trainer"), tail(folder.log("server"), 2**12)
        advice = find_advice(folder) if status.state == State.DONE else None
        return cls(
            status=status,
            rates=_rates(folder, status),
            gpus=[gpu for gauges in services.values() if gauges.is_fresh for gpu in gauges.gpus],
            volume_bytes=launcher.volume_bytes if launcher else None,
            quota_bytes=launcher.quota_bytes if launcher else None,
            loading=lines[-1][-200:] if lines and status.state == State.LOADING else None,
            best=best_of(folder.checkpoints()),
            faults=[line[:300] for line in tail(folder.log("faults"), 2**13)[-_FAULTS_SHOWN:]],
            advice=advice,
            drafter=folder.exported_drafter if status.state == State.DONE else None,
            next_steps=next_steps(folder, status, advice),
        )

    @property
    def seconds_left(self) -> float | None:
        """The time left in this stage at the recent pace. For training, validations and checkpoints are left out."""
        if self.status.stage not in (None, Stage.TRAIN):
            progress = self.status.stage_progress
            return progress.seconds_left if progress and not self.status.state.is_final else None
        if self.status.state != State.TRAINING or not (self.rates and self.status.steps):
            return None
        return (self.status.steps - self.status.step) * self.rates.step_seconds

    @property
    def silent_seconds(self) -> float:
        return time.time() - self.status.updated

    def as_json(self) -> dict[str, Any]:
        """Returns the keys of status.json, together with the rates, the readings and the estimated times."""
        return self.status.model_dump(mode="json") | {
            "seconds_left": self.seconds_left,
            "silent_seconds": self.silent_seconds,
            "rates": self.rates and asdict(self.rates) | {"bottleneck": self.rates.bottleneck, "span": self.rates.span},
            "gpus": [gpu.model_dump() for gpu in self.gpus],
            "volume_bytes": self.volume_bytes,
            "quota_bytes": self.quota_bytes,
            "loading": self.loading,
            "best_checkpoint": self.best and self.best.model_dump(include={"step", "acceptance_length"}),
            "faults": self.faults,
            "drafter": self.drafter and str(self.drafter),
            **(self.advice.as_json() if self.advice else {"serve_args": None}),
            "next_steps": [step._asdict() for step in self.next_steps],
        }


def _rates(folder: RunFolder, status: Status) -> Rates | None:
    if status.state.is_final or status.step == status.steps:
        return Rates.of_whole_run(folder)
    return Rates.of(folder) if status.step > status.resumed_after and status.startup_seconds else None
