"""`draftline compare` shows runs side by side. It reads only their folders, and loads no model."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from draftline.errors import BadInput
from draftline.jobs import preflight
from draftline.monitor.history import History
from draftline.monitor.ranking import NOT_RANKED, RankedRun, Ranking, Score
from draftline.monitor.status import format_duration
from draftline.runs.folder import RunFolder, short_names
from draftline.runs.rates import Rates
from draftline.system import node
from draftline.system.printable import printable
from draftline.system.tables import table

_NOT_SHOWN = ("run.dir", "handoff.dir", "server.port", "target.template_text", "train.muon")


@dataclass(frozen=True)
class ComparedRun(RankedRun):
    path: str
    state: str
    step: int
    steps: int | None
    start: Score | None
    last: Score | None
    verdict: str | None
    other_verdicts: dict[str, str]
    training_seconds: float  # the time in steps, over all starts
    tokens_per_second: float | None
    waiting: float | None
    data_fingerprint: str | None
    warnings: list[str]
    curves: dict[str, list[list[float]]]
    settings: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> Self:
        status, checkpoint = folder.observe(), folder.latest_checkpoint()
        settings = checkpoint.settings if checkpoint else folder.read_settings()
        validations, rates = folder.metrics.validations(), Rates.of_whole_run(folder)
        seconds = {line["step"]: line["seconds"] for line in folder.metrics.read() if line.get("seconds")}
        elapsed = {0: 0.0} | dict(zip(seconds, accumulate(seconds.values()), strict=True))
        curves = History(folder.metrics).curves(status.started)
        by_minute = [[elapsed[step] / 60, length] for step, length in curves["acceptance"] if step in elapsed]
        return cls(
            name=name,
            path=str(folder.path),
            state=status.state,
            step=status.step,
            steps=status.steps,
            start=Score.of(validations.get(0)),
            best=Score.best_in(folder, validations),
            last=Score.of(validations.get(max(validations, default=0))),
            verdict=status.verdict,
            other_verdicts=status.other_verdicts,
            training_seconds=sum(seconds.values()),
            tokens_per_second=rates.trainer if rates else None,
            waiting=rates.waiting if rates else None,
            data_fingerprint=checkpoint.data_fingerprint if checkpoint else None,
            warnings=folder.metrics.warnings() + folder.checkpoint_warnings(),
            curves={key: curves[key] for key in ("acceptance", "loss", "validation_loss")}
            | {"acceptance_by_minute": by_minute},
            settings=settings.flat(),
            checkpoint=checkpoint,
        )

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in ("settings", "checkpoint")}


@dataclass(frozen=True)
class Comparison(Ranking[ComparedRun]):
    @property
    def settings(self) -> dict[str, list[Any]]:
        """The settings that differ, each with its value in every run."""
        keys = [key for key in self.runs[0].settings if key not in _NOT_SHOWN]
        by_key = {key: [run.settings[key] for run in self.runs] for key in keys}
        return {key: values for key, values in by_key.items() if values.count(values[0]) < len(values)}

    def as_json(self) -> dict[str, Any]:
        return {
            "runs": [run.as_json() for run in self.runs],
            "settings": self.settings,
            "same_held_out": self.same_held_out,
            "best": self.best and self.best.path,
            "is_clear": self.is_clear,
        }

    def plot(self, path: Path | str | None = None) -> Path:
        """Draws the curves in one picture, and returns its path. By default it is beside the first run's folder."""
        preflight.require("train", "matplotlib")
        from draftline.monitor.compare_plot import PlottedRun, plot_curves

        names = re.sub(r"[^\w.]+", "-", " ".join(run.name for run in self.runs), flags=re.ASCII)[:200]
        default = Path(self.runs[0].path).with_name(f"compare-{names}.png")
        file = node.place(path) if path else default
        plotted = [
            PlottedRun(printable(run.name), run.curves, (run.best.step, run.best.estimate) if run.best else None)
            for run in self.runs
        ]
        try:
            plot_curves(plotted, file, None if self.same_held_out else NOT_RANKED)
        except (OSError, ValueError) as error:
            raise BadInput(f"Can't write {file}: {error}. Choose another --plot.") from error
        return file

    def __str__(self) -> str:
        rows = [["", *(run.name for run in self.runs)]]
        rows += [[key, *map(_setting, values)] for key, values in self.settings.items()]
        rows += [[]] * bool(self.settings)
        rows += [[label, *(str(show(run) or "-") for run in self.runs)] for label, show in _ROWS.items()]
        cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
        return "\n".join([table(cells), "", *map(printable, self._advice())])

    def _advice(self) -> Iterator[str]:
        for run in self.runs:
            yield from run.warnings
        if not self.settings:
            yield "The runs have the same settings."
        yield self.conclusion
        if len(scored := [run for run in self.runs if run.best]) < 2:
            return
        if not self.is_clear:
            drafters, target = (run.path for run in scored), scored[0].settings["target.model"]
            command = shlex.join(["draftline", "evaluate", *drafters, "--target", target, "--prompts", "NEW_PROMPTS"])
            yield f"For a paired test on prompts that no run has seen:\n  {command}"
        if self.best:
            choice = "Take the run that scores higher there, unless it is worse on other sets. For example"
            purpose = "To export it" if self.is_clear else choice
            yield f"{purpose}:\n  draftline export {shlex.quote(self.best.path)} OUT"


_SHORT_RUN = 600  # seconds. Whole minutes are too coarse to compare shorter runs by.
_ROWS: dict[str, Callable[[ComparedRun], object]] = {
    "state": lambda run: run.state,
    "steps": lambda run: run.steps and f"{run.step:,} of {run.steps:,}",
    "acceptance at the start": lambda run: run.start,
    "acceptance, best": lambda run: run.best,
    "  at step": lambda run: run.best and f"{run.best.step:,}",
    "  on conversations": lambda run: run.best and run.best.conversations,
    "acceptance, last": lambda run: run.last,
    "verdict against its start": lambda run: run.verdict,
    "  on other sets": lambda run: "; ".join(f"{name}: {outcome}" for name, outcome in run.other_verdicts.items()),
    "time in training steps": lambda run: run.training_seconds and format_duration(run.training_seconds, _SHORT_RUN),
    "tokens/s": lambda run: run.tokens_per_second and f"{run.tokens_per_second:,.0f}",
    "waiting for states": lambda run: run.waiting is not None and f"{run.waiting:.0%}",
}


def compare(run_dirs: Sequence[Path | str]) -> Comparison:
    if isinstance(run_dirs, str | Path) or len(run_dirs) < 2:
        raise BadInput("Name at least two runs' folders to compare.")
    folders = [RunFolder.find(Path(path)) for path in run_dirs]
    if repeated := [folder.path for folder in folders if folders.count(folder) > 1]:
        raise BadInput(f"{repeated[0]} is named twice. Name each run once.")
    return Comparison(list(map(ComparedRun.read, folders, short_names(folders))))


def _setting(value: Any) -> str:
    """Paths under the working folder are shown relative to it, which keeps the table narrow."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(rf'(^|"){re.escape(str(Path.cwd()))}/', r"\1", text)
