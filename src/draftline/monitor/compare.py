"""`draftline compare` shows runs side by side. It reads only their folders, and loads no model."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from draftline.drafter.estimate import Estimate
from draftline.errors import BadInput
from draftline.evaluation.verdict import Outcome, SetComparison
from draftline.jobs import preflight
from draftline.monitor.history import History
from draftline.monitor.status import format_duration
from draftline.runs.checkpoints import Manifest, best_of, scored_alike
from draftline.runs.folder import RunFolder, short_names
from draftline.runs.metrics import estimate_in
from draftline.runs.rates import Rates
from draftline.system import node
from draftline.system.printable import printable
from draftline.system.tables import table

_ALWAYS_DIFFERENT = ("run.dir", "handoff.dir", "server.port", "target.template_text")
_NOT_RANKED = "The runs were scored on different held-out data, so their scores can't be ranked."


@dataclass(frozen=True)
class Score:
    step: int
    acceptance_length: float
    interval: tuple[float, float] | None  # at 95%
    conversations: int | None  # None if the metrics do not have it

    @classmethod
    def of(cls, line: dict[str, Any] | None) -> Self | None:
        if not line:
            return None
        return cls(
            line["step"], line["acceptance_length"], estimate_in(line).interval, line.get("validated_conversations")
        )

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.acceptance_length, self.interval)

    def against(self, other: Self) -> Outcome:
        conversations = min(self.conversations or 0, other.conversations or 0)
        return SetComparison.unpaired(other.estimate, self.estimate, conversations).outcome

    def __str__(self) -> str:
        return str(self.estimate)


@dataclass(frozen=True)
class ComparedRun:
    name: str
    path: str
    state: str
    step: int
    steps: int | None
    start: Score | None
    best: Score | None  # of the best checkpoint, which is the one that can be exported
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
    checkpoint: Manifest | None  # the latest one

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> Self:
        status, checkpoint, best = folder.observe(), folder.latest_checkpoint(), best_of(folder.checkpoints())
        settings = checkpoint.settings if checkpoint else folder.read_settings()
        validations, rates = folder.metrics.validations(), Rates.of_whole_run(folder)
        seconds = {line["step"]: line["seconds"] for line in folder.metrics.read() if line.get("seconds")}
        elapsed = {0: 0.0} | dict(zip(seconds, accumulate(seconds.values()), strict=True))
        curves = History(folder.metrics).curves(status.started)
        by_minute = [[elapsed[step] / 60, length] for step, length in curves["acceptance"] if step in elapsed]
        best_line = best and validations.get(
            best.step, {"step": best.step, "acceptance_length": best.acceptance_length}
        )
        return cls(
            name=name,
            path=str(folder.path),
            state=status.state,
            step=status.step,
            steps=status.steps,
            start=Score.of(validations.get(0)),
            best=Score.of(best_line or None),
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
class Comparison:
    runs: list[ComparedRun]

    @property
    def settings(self) -> dict[str, list[Any]]:
        """The settings that differ, each with its value in every run."""
        keys = [key for key in self.runs[0].settings if key not in _ALWAYS_DIFFERENT]
        by_key = {key: [run.settings[key] for run in self.runs] for key in keys}
        return {key: values for key, values in by_key.items() if values.count(values[0]) < len(values)}

    @property
    def same_held_out(self) -> bool:
        """Whether the runs were scored on the same documents, in the same way."""
        return scored_alike([run.checkpoint for run, _ in self._ranking() if run.checkpoint])

    @property
    def best(self) -> ComparedRun | None:
        """The run with the highest score, if at least two have scores that can be compared."""
        return ranking[0][0] if len(ranking := self._ranking()) > 1 and self.same_held_out else None

    @property
    def is_clear(self) -> bool:
        """Whether the best run is better than each of the others."""
        scores = [score for _, score in self._ranking()]
        return bool(self.best) and all(scores[0].against(other) == "better" for other in scores[1:])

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
            plot_curves(plotted, file, None if self.same_held_out else _NOT_RANKED)
        except (OSError, ValueError) as error:
            raise BadInput(f"Can't write {file}: {error}. Choose another --plot.") from error
        return file

    def __str__(self) -> str:
        rows = [["", *(run.name for run in self.runs)]]
        rows += [[key, *map(_setting, values)] for key, values in self.settings.items()]
        rows += [[]] * bool(self.settings)
        rows += [[label, *(str(show(run) or "-") for run in self.runs)] for label, show in _ROWS.items()]
        cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
        return "\n".join([table(cells), "", *map(printable, self._conclusion())])

    def _ranking(self) -> list[tuple[ComparedRun, Score]]:
        return sorted(((run, run.best) for run in self.runs if run.best), key=lambda pair: -pair[1].acceptance_length)

    def _conclusion(self) -> Iterator[str]:
        for run in self.runs:
            yield from run.warnings
        if not self.settings:
            yield "The runs have the same settings."
        scored = [run for run, _ in self._ranking()]
        if len(scored) < 2:
            yield "Fewer than two of the runs have a validated checkpoint, so there is nothing to rank yet."
            return
        if not self.best:
            yield f"WARNING: {_NOT_RANKED}"
        elif self.is_clear:
            yield f"{self.best.name} scores best, and its 95% interval lies above the others."
        else:
            yield f"{self.best.name} scores best, but these held-out conversations do not show that the lead is real."
        if not self.is_clear:
            drafters, target = (run.path for run in self.runs if run.best), scored[0].settings["target.model"]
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
