"""Computes the throughput of a run's server and trainer from its metrics."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from draftline import migrations
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import MetricsFile

WARM_UP_STEPS = 4  # The first steps of each start fill allocators and queues, so they are not typical.
_BASELINE_WAITING = 0.1  # the share of the time that reading takes even when the states are ready
_MEASUREMENTS = ("seconds", "waited", "computing", "tokens", "flops", "served_tokens", "serving_seconds")


def measured_steps(folder: RunFolder, recent: bool = False) -> list[dict[str, Any]]:
    """Returns the metrics of the steps since the latest start. An earlier start may have used other GPUs."""
    resumed_after = folder.status.read().resumed_after
    lines = folder.metrics.tail() if recent else folder.metrics.read()
    return [line for line in _measured(lines) if line["step"] > resumed_after]


def _measured(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return list(migrations.step_lines([line for line in lines if None not in map(line.get, _MEASUREMENTS)]))


def _steady(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leaves out the warm-up of each start. A first step never counts, as it waits for a whole window of states."""
    steps = [line for line in steps if line["steps_since_start"] > 1]
    return [line for line in steps if line["steps_since_start"] > WARM_UP_STEPS] or steps


@dataclass(frozen=True)
class Rates:
    server: float | None  # tokens per second while it has work; None if it has had no work since its first request
    trainer: float  # tokens per second, including the time spent waiting and counting every pass
    waiting: float  # the share of the time in which the trainer waits for states
    tflops: float  # useful TFLOP/s, summed over all workers
    step_seconds: float = 0
    window: int | None = None  # the number of recent steps that these rates are from; None means the whole run

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        """Returns the rates over the last hundred steps, or None if no step has been measured."""
        steps = _steady(measured_steps(folder, recent=True))[-100:]
        return cls._over(steps, window=len(steps))

    @classmethod
    def of_whole_run(cls, folder: RunFolder) -> "Rates | None":
        """Returns the rates over all starts. A run's last steps only replay states, so they never wait for any."""
        path = folder.metrics.path
        return _whole_run(path, path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None

    @classmethod
    def _over(cls, steps: list[dict[str, Any]], window: int | None) -> Self | None:
        if not (seconds := sum(line["seconds"] for line in steps)):
            return None
        tokens, waited, flops = (sum(line[key] for line in steps) / seconds for key in ("tokens", "waited", "flops"))
        served = next((line for line in reversed(steps) if line["served_tokens"] and line["serving_seconds"]), None)
        server = served["served_tokens"] / served["serving_seconds"] if served else None
        return cls(server, tokens, waited, flops / 1e12, seconds / len(steps), window)

    @property
    def span(self) -> str:
        if self.window == 1:
            return "over the last step"
        return f"over the last {self.window:,} steps" if self.window else "over the whole run"

    @property
    def bottleneck(self) -> Literal["server", "trainer"]:
        return "server" if self.waiting > _BASELINE_WAITING else "trainer"

    def __str__(self) -> str:
        server = f"the server gives {self.server:,.0f} tokens/s while it has work; " if self.server else ""
        return (
            f"{server}the trainer takes {self.trainer:,.0f} tokens/s, at {self.tflops:,.3g} useful TFLOP/s, "
            f"and waits {self.waiting:.0%} of the time, {self.span}"
        )


@lru_cache(maxsize=8)
def _whole_run(path: Path, _size: int, _modified: int) -> Rates | None:
    """The monitor asks every two seconds, so the file is read again only when it has changed."""
    return Rates._over(_steady(_measured(MetricsFile(path).read())), window=None)
