"""Draws the curves of several runs in one picture."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_PANELS = {
    "acceptance": ("Acceptance length, held out", "Step"),
    "acceptance_by_minute": ("Acceptance length, held out", "Minutes in training steps"),
    "loss": ("Training loss", "Step"),
    "validation_loss": ("Loss, held out", "Step"),
}


def plot_curves(runs: Mapping[str, Mapping[str, list[list[float]]]], path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    for axes, (key, (title, unit)) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for curves in runs.values():
            points = curves[key]
            axes.plot([x for x, _ in points], [y for _, y in points], marker="." if len(points) <= 40 else "")
        if key.endswith("loss"):
            _scale_to_later_losses(axes, [curves[key] for curves in runs.values()])
        axes.set(title=title, xlabel=unit)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    names = [name.replace("$", r"\$") for name in runs]
    figure.legend(axes.lines, names, loc="outside lower center", ncols=min(3, len(names)), frameon=False)
    figure.savefig(path, dpi=110)


def _scale_to_later_losses(axes: Axes, curves: list[list[list[float]]]) -> None:
    """An untrained drafter's first losses are so high that the rest would look flat, so they run off the top."""
    later = [loss for points in curves for step, loss in points if step > points[-1][0] / 10]
    if later and (spread := max(later) - min(later)):
        lowest = min(loss for points in curves for _, loss in points)
        axes.set_ylim(lowest - spread / 20, min(axes.get_ylim()[1], max(later) + spread / 2))
