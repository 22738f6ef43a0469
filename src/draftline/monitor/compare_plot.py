"""Draws the curves of several runs in one picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from draftline.drafter.estimate import Estimate

_PANELS = {
    "acceptance": ("Acceptance length, held out", "Step"),
    "acceptance_by_minute": ("Acceptance length, held out", "Minutes in training steps"),
    "loss": ("Training loss", "Step"),
    "validation_loss": ("Loss, held out", "Step"),
}


class PlottedRun(NamedTuple):
    name: str
    curves: Mapping[str, list[list[float]]]
    best: tuple[int, Estimate] | None  # the best checkpoint's step and score


def plot_curves(runs: Sequence[PlottedRun], path: Path, warning: str | None) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    for axes, (key, (title, unit)) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for run in runs:
            points = run.curves[key]
            axes.plot([x for x, _ in points], [y for _, y in points], marker="." if len(points) <= 40 else "")
        if key.endswith("loss"):
            _scale_to_later_losses(axes, [run.curves[key] for run in runs])
        if key == "acceptance":
            _mark_best(axes, runs)
        axes.set(title=title, xlabel=unit)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    names = [run.name.replace("$", r"\$") for run in runs]
    note = "A ring marks a run's best checkpoint, with its 95% interval."
    figure.legend(axes.lines, names, loc="outside lower center", ncols=min(3, len(names)), frameon=False, title=note)
    if warning:
        figure.suptitle(warning)
    figure.savefig(path, dpi=110)


def _mark_best(axes: Axes, runs: Sequence[PlottedRun]) -> None:
    for index, run in enumerate(runs):
        if run.best:
            step, score = run.best
            axes.plot(step, score.value, "o", color=f"C{index}", fillstyle="none", markersize=10)
            if score.interval:
                axes.plot([step, step], score.interval, "_-", color=f"C{index}", linewidth=1)


def _scale_to_later_losses(axes: Axes, curves: list[list[list[float]]]) -> None:
    """An untrained drafter's first losses are so high that the rest would look flat, so they run off the top."""
    later = [loss for points in curves for step, loss in points if step > points[-1][0] / 10]
    if later and (spread := max(later) - min(later)) and axes.get_ylim()[1] > 1.5 * max(later):
        lowest = min(loss for points in curves for _, loss in points)
        axes.set_ylim(lowest - spread / 20, min(axes.get_ylim()[1], max(later) + spread / 2))
