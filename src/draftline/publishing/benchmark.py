"""Finds the benchmark that a model card quotes."""

from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from draftline.config.schema import Source
from draftline.errors import BadInput
from draftline.runs.folder import RunFolder
from draftline.serving.line import Arm
from draftline.serving.report import Report, Row


class Benchmark(NamedTuple):
    setting: str  # in words: the machine, the prompts and the decoding
    prompts: list[Source]
    rows: list[Row]  # one for each concurrency
    arm: Arm  # for the serve line


def newest_benchmark(folder: RunFolder, step: int) -> Benchmark | None:
    """Returns the run's newest benchmark of this step's weights."""
    written = {str(folder.checkpoint(step)): 0.0}  # when each copy of those weights was written
    for drafter in (folder.drafter, folder.best):
        with suppress(BadInput):
            if folder.step_in(drafter) == step:
                written[str(drafter)] = (drafter / "config.json").stat().st_mtime
    for path in sorted(folder.bench.glob("*/bench.json"), reverse=True):
        if report := Report.read(path.parent):
            for name, time in written.items():
                if time <= path.stat().st_mtime and _best_rows(report, name):
                    return _benchmark_of(report, name)
    return None


def _benchmark_of(report: Report, drafter: str) -> Benchmark:
    """Gives the serve line that the benchmark advises. Without one, it gives what did best at the lowest load."""
    advice = report.advice if report.advice and report.advice.drafter == drafter else None
    setting = f"{report.setting} {advice.verdict()}" if advice else report.setting
    prompts = [Source.model_construct(path=name) for name in report.prompt_files]
    if advice and advice.pays_up_to:
        arm = Arm.advised(advice)
        rows = _best_rows(report, arm.name)
        rows = [row.model_copy(update={"speculative_tokens": advice.tokens_at(row.concurrency)}) for row in rows]
        return Benchmark(setting, prompts, rows, arm)
    rows = _best_rows(report, drafter)
    return Benchmark(setting, prompts, rows, Arm("dflash", rows[0].speculative_tokens, drafter))


def _best_rows(report: Report, arm: str) -> list[Row]:
    return sorted((row for row in report.best() if row.arm == arm), key=attrgetter("concurrency"))
