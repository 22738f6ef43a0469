"""Shows a run's settings, its progress, and how to serve the result."""

import json
import time
from contextlib import suppress
from textwrap import TextWrapper
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from draftline import __version__
from draftline.drafter.estimate import Estimate
from draftline.evaluation.verdict import Verdict
from draftline.jobs.job import Job
from draftline.launch.summary import summary
from draftline.monitor.status import format_duration
from draftline.runs.rates import Rates
from draftline.runs.status import Status
from draftline.system.logs import LogFollower
from draftline.system.printable import printable

_LINE_EVERY_SECONDS = 30


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stops printing. A closed pipe must not interrupt the last checkpoint."""
        self.quiet = True


class Display:
    """Shows a live progress bar on a terminal, and prints a plain line from time to time anywhere else.

    The plain lines also go to logs/run.log.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._console = _Console(markup=False, highlight=False, emoji=False)
        text = TextColumn("{task.description}", markup=False)
        columns = (text, BarColumn(), TimeRemainingColumn())
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("starting", total=None)
        self._began = time.monotonic()
        self._last_line = -float("inf")
        self._validated_step: int | None = None
        self._precision: str | None = None
        self._agreement: float | None = None
        self._parity_result: str | None = None
        self._faults = LogFollower(job.folder.log("faults"))

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with suppress(OSError):
            self._bar.live.stop()

    def banner(self) -> None:
        target, parameters = self.job.target, self.job.spec.parameters
        self._print_and_record(
            f"draftline {__version__}: a drafter of {parameters / 1e6:,.1f}M parameters for {target.name} "
            f"({target.kind}, {target.layers} layers of width {target.hidden_size})\n"
        )
        hidden: Any = {"bench": True, "target": {"template_text"}, "train": {"muon"}}
        sections = self.job.settings.model_dump(mode="json", exclude=hidden)
        sections["handoff"]["quota"] = self.job.handoff.quota.human_readable()
        for name, keys in sections.items():
            values = {key: v if isinstance(v, str) else json.dumps(v, separators=(",", ":")) for key, v in keys.items()}
            text = "  ".join(f"{key}={value}" for key, value in values.items())
            wrapper = TextWrapper(100, f"{name:9}", " " * 9, break_long_words=False, break_on_hyphens=False)
            self._print_and_record(wrapper.fill(text))
        self._print_and_record("")
        if self.job.notice:
            self.say(self.job.notice)

    def say(self, text: str) -> None:
        self._print_and_record(self._with_time(text))

    def record(self, text: str) -> None:
        """Writes the text only to the log."""
        self.job.folder.append_to_log("run", printable(text))
        self._last_line = time.monotonic()

    def show_faults(self) -> None:
        for line in self._faults.new_lines():
            self.say(line)

    def show(self, status: Status) -> None:
        self.show_faults()
        if status.proof and status.proof != self._parity_result:
            self._parity_result = status.proof
            self.say(status.proof)
        line = self._update_bar(status)
        if status.precision and status.precision != self._precision:
            self._precision = status.precision
            self.say(f"Training in {status.precision}.")
        if status.agreement is not None and self._agreement is None:
            self._agreement = status.agreement
            self.say(f"The target would itself choose {status.agreement:.0%} of the held-out responses' tokens.")
        if status.validated_step not in (None, self._validated_step):
            self._validated_step = status.validated_step
            score = Estimate(status.acceptance_length or 0, status.acceptance_interval)
            others = "".join(f"; {length:.3f} on {name}" for name, length in status.other_acceptance.items())
            self.say(f"step {status.validated_step}: held-out acceptance length {score}{others}")
            self._say_rates()
        elif time.monotonic() - self._last_line > _LINE_EVERY_SECONDS:
            write = self._print_and_record if self._bar.disable else self.record
            write(self._with_time(line + self._time_left(status)))

    def result(self, verdict: Verdict | None) -> None:
        self._print_and_record("\n".join(["", *summary(self.job, verdict), ""]))

    def _update_bar(self, status: Status) -> str:
        """Returns the same progress as a plain line."""
        if progress := status.stage_progress:
            line, done = f"{status.activity}: {progress}", progress.done + progress.in_flight
            self._bar.update(self._task, description=line, completed=done, total=progress.total)
            return line + (f", about {format_duration(progress.seconds_left)} left" if progress.seconds_left else "")
        line = f"step {status.step}/{status.steps}: " * bool(status.step) + status.activity
        line += "" if status.loss is None else f", loss {status.loss:.3f}"
        self._bar.update(self._task, description=line, completed=status.step, total=status.steps)
        return line

    def _time_left(self, status: Status) -> str:
        if status.stage_progress or status.step >= (status.steps or 0) or not (rates := Rates.of(self.job.folder)):
            return ""
        return f", about {format_duration(((status.steps or 0) - status.step) * rates.step_seconds)} left"

    def _say_rates(self) -> None:
        if rates := Rates.of(self.job.folder):
            self.say(str(rates))

    def _with_time(self, text: str) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        return f"[{minutes // 60}:{minutes % 60:02}:{seconds:02}] {text}"

    def _print_and_record(self, text: str) -> None:
        self.record(text := printable(text))
        with suppress(OSError):  # The terminal may have closed.
            self._console.print(text, soft_wrap=True)
