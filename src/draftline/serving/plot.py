"""Draws a benchmark's results as bar charts."""

from pathlib import Path

from matplotlib.figure import Figure

from draftline.serving.report import Report


def plot(report: Report, path: Path) -> None:
    panels = {
        "tokens_per_second": "Tokens a second",
        "speed_up": "Speed-up",
        "ms_per_token": "Latency: ms a token",
        "acceptance_length": "Acceptance length",
    }
    figure, best = Figure(figsize=(10, 7), layout="constrained"), report.best()
    arms, levels = list(dict.fromkeys(row.arm for row in best)), sorted({row.concurrency for row in best})
    for axes, (name, title) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        for index, arm in enumerate(arms):
            rows, width = [row for row in best if row.arm == arm], 0.8 / len(arms)
            places = [levels.index(row.concurrency) + (index + 0.5) * width - 0.4 for row in rows]
            bars = axes.bar(
                places, [getattr(row, name) or 1 for row in rows], 0.9 * width, label=arm.replace("$", r"\$")
            )
            axes.bar_label(
                bars, [f"k={row.speculative_tokens}" * bool(row.speculative_tokens) for row in rows], fontsize=8
            )
        axes.set(title=title, xlabel="Requests at a time", xticks=range(len(levels)), xticklabels=levels)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", frameon=False)
    figure.suptitle("Each arm at its best num_speculative_tokens, k")
    figure.savefig(path, dpi=110)
