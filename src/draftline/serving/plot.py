"""Draws a benchmark's results as bar charts."""

from pathlib import Path

from matplotlib.figure import Figure

from draftline.serving.report import Report

_PANELS = {
    "tokens_per_second": "Tokens a second",
    "speed_up": "Speed-up",
    "acceptance_length": "Acceptance length",
    "ttft_ms": "ms to the first token, median",
    "tpot_ms": "ms a token, median",
    "tpot_p99_ms": "ms a token, 99th percentile",
}


def plot(report: Report, path: Path) -> None:
    figure, best = Figure(figsize=(14, 7), layout="constrained"), report.best()
    arms, levels = list(dict.fromkeys(row.arm for row in best)), sorted({row.concurrency for row in best})
    for axes, (name, title) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
        for index, arm in enumerate(arms):
            rows, width = [row for row in best if row.arm == arm], 0.8 / len(arms)
            places = [levels.index(row.concurrency) + (index + 0.5) * width - 0.4 for row in rows]
            bars = axes.bar(
                places, [getattr(row, name) or 0 for row in rows], 0.9 * width, label=arm.replace("$", r"\$")
            )
            axes.bar_label(
                bars, [f"k={row.speculative_tokens}" * bool(row.speculative_tokens) for row in rows], fontsize=8
            )
        axes.set(title=title, xlabel="Requests at a time", xticks=range(len(levels)), xticklabels=levels)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", frameon=False)
    figure.suptitle("Each arm at its best num_speculative_tokens, k")
    figure.savefig(path, dpi=110)
