"""Holds a benchmark's results, and writes them as JSON and as a Markdown table."""

import json
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from draftline import migrations
from draftline.serving.advice import Advice
from draftline.serving.options import Arm, Option, Schedule
from draftline.system.storage import write_atomically
from draftline.system.tables import table
from draftline.target.serving import SampleMethod

FORMAT = 1
_NOTABLE_QUEUE = 0.15  # Waiting for the prefill of other requests takes less than this.
_LEGEND = (
    "TTFT is the time to the first token, and TPOT the time for each later one, at the median and the 99th percentile. "
    "`cached` is the share of the prompts' tokens that came from the prefix cache."
)
_COLUMNS = (
    "arm",
    "num_speculative_tokens",
    "tokens/s",
    "speed-up",
    "TTFT ms",
    "TTFT p99",
    "TPOT ms",
    "TPOT p99",
    "acceptance",
    "cached",
    "same text",
)


class Row(BaseModel, frozen=True):
    arm: str
    speculative_tokens: int
    concurrency: int
    tokens_per_second: float
    speed_up: float | None  # over no speculation, at this concurrency; None for a server that was already running
    ttft_ms: float | None = None  # This and the figures below are those of a `Measurement`.
    ttft_p99_ms: float | None = None
    tpot_ms: float | None = None
    tpot_p99_ms: float | None = None
    median_seconds: float
    p95_seconds: float
    ms_per_token: float
    acceptance_length: float | None
    cached_share: float | None = None
    queued_share: float = 0
    preemptions: int = 0
    failed_requests: int = 0
    same_text: float | None  # the share of the responses that equal those with no speculation; None at a temperature

    @property
    def lacked_memory(self) -> bool:
        """vLLM may run as many sequences as are sent, so a long wait means that its KV cache had no room for them."""
        return self.preemptions > 0 or self.queued_share > _NOTABLE_QUEUE


class BestLine(BaseModel, frozen=True):
    """The first drafter's best line."""

    drafter: str
    sample_method: SampleMethod
    schedule: Schedule  # It has one range if the length is fixed.
    command: tuple[str, ...] = ()  # the whole `vllm serve` line. It is empty unless the drafter should be served.
    speed_ups: dict[int, float] = {}  # over no speculation, by concurrency
    text: str = ""  # the advice in words

    @classmethod
    def of(cls, advice: Advice) -> Self:
        choice, arm = advice.choice, advice.choice.drafter.arm
        own, alone = choice.drafter.tokens_per_second, choice.none.tokens_per_second
        return cls(
            drafter=str(arm.drafter),
            sample_method=arm.sample_method,
            schedule=arm.schedule or ((1, max(choice.loads), arm.tokens),),
            command=("vllm", "serve", *advice.line.arguments) * advice.serves_drafter,
            speed_ups={load: own[load] / alone[load] for load in choice.loads},
            text=str(advice),
        )


class Report(BaseModel):
    format: int = Field(default=FORMAT, le=FORMAT)
    target: str
    setting: str  # in words: the machine, the prompts and the decoding. A model card quotes it, so it names no file.
    prompt_files: list[str] = []
    bad_rows: int = 0  # how many rows of those files were left out
    rows: list[Row] = []
    failures: dict[str, str] = {}
    advice: BestLine | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls.model_validate(migrations.bench_report(json.loads((folder / "bench.json").read_bytes())))
        except (OSError, ValueError):
            return None

    def best(self) -> list[Row]:
        """Returns the fastest row for each arm and concurrency, among the numbers of speculative tokens tried."""
        best: dict[tuple[str, int], Row] = {}
        for row in self.rows:
            key = (row.arm, row.concurrency)
            best[key] = max(best.get(key, row), row, key=lambda candidate: candidate.tokens_per_second)
        return list(best.values())

    def options(self, drafter: str, loads: Collection[int] | None = None, served_as: str = "") -> list[Option]:
        """Returns the baselines and this drafter's arms, at these loads or else at all that were measured.

        The list is empty unless both no speculation and the drafter have every load. `served_as` renames the drafter.
        """
        arms = [Arm("none"), Arm("mtp"), Arm("dflash", 0, drafter), Arm("dflash", 0, drafter, "probabilistic")]
        if (line := self.advice) and line.drafter == drafter and len(line.schedule) > 1:
            arms.append(Arm("dflash", 0, drafter, line.sample_method, line.schedule))
        loads = sorted({*(loads or (row.concurrency for row in self.rows if row.arm == arms[0].name))})
        options = []
        for arm in arms:
            rows = [row for row in self.rows if row.arm == arm.name and row.concurrency in loads]
            for tokens in sorted({row.speculative_tokens for row in rows}):
                measured = {row.concurrency: row for row in rows if row.speculative_tokens == tokens}
                # A range beyond the largest load was not measured, so it is dropped.
                schedule = tuple(part for part in arm.schedule if part[0] <= loads[-1])
                served = replace(arm, tokens=tokens, drafter=arm.drafter and (served_as or drafter), schedule=schedule)
                if len(measured) == len(loads):
                    rates = {load: measured[load].tokens_per_second for load in loads}
                    lengths = {load: measured[load].acceptance_length for load in loads}
                    options.append(Option(arm=served, tokens_per_second=rates, acceptance_length=lengths))
        return options if {"none", "dflash"} <= {option.arm.method for option in options} else []

    def table(self) -> str:
        best, lines = self.best(), [f"# {_cell(self.target)}, served by vLLM", "", self.setting]
        lines += [f"The prompts are from {_cell(', '.join(self.prompt_files))}."] * bool(self.prompt_files)
        lines += [f"Bad rows that were left out: {self.bad_rows:,}."] * bool(self.bad_rows)
        lines += ["", _LEGEND]
        for concurrency, group in groupby(sorted(self.rows, key=_concurrency), _concurrency):
            rows = list(group)
            cells = [_COLUMNS, *(_cells(row, row in best) for row in rows)]
            lines += ["", f"## {concurrency} at a time", "", table(cells, right=range(2, len(_COLUMNS)), markdown=True)]
            winner = max(rows, key=lambda row: row.tokens_per_second)
            tokens = f", with num_speculative_tokens {winner.speculative_tokens}" if winner.speculative_tokens else ""
            lines += ["", f"Fastest: {_cell(winner.arm)}{tokens}."] * (len(rows) > 1)
            lines += [f"\n{_queue_warning(row)}" for row in rows if row.lacked_memory]
            failing = [row for row in rows if row.failed_requests]
            lines += [f"\nWARNING: For {_label(row)}, {row.failed_requests:,} requests failed." for row in failing]
        if self.advice and self.advice.text:
            lines += ["", f"## Serving {_cell(self.advice.drafter)}", ""]
            lines += [f"    {line}".rstrip() for line in self.advice.text.splitlines()]
        for arm, cause in self.failures.items():
            lines += ["", f"## Failed: {_cell(arm)}", "", *(f"    {line}" for line in cause.splitlines())]
        return "\n".join(lines) + "\n"

    def write(self, folder: Path) -> None:
        private = bool(self.failures)  # They quote vLLM's log, which may quote a prompt.
        write_atomically(folder / "bench.json", self.model_dump_json(indent=2) + "\n", private=private)
        write_atomically(folder / "bench.md", self.table(), private=private)


def _concurrency(row: Row) -> int:
    return row.concurrency


def _cells(row: Row, is_best: bool) -> list[str]:
    return [
        _cell(row.arm),
        f"{row.speculative_tokens}{' (best)' * is_best}" if row.speculative_tokens else "",
        f"{row.tokens_per_second:,.1f}",
        _figure(row.speed_up, ".2f"),
        *(_figure(value, ",.1f") for value in (row.ttft_ms, row.ttft_p99_ms, row.tpot_ms, row.tpot_p99_ms)),
        _figure(row.acceptance_length, ".3f"),
        *(_figure(share, ".0%") for share in (row.cached_share, row.same_text)),
    ]


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _label(row: Row) -> str:
    return _cell(row.arm) + f", with {row.speculative_tokens} speculative tokens" * bool(row.speculative_tokens)


def _queue_warning(row: Row) -> str:
    return (
        f"WARNING: For {_label(row)}, requests spent {row.queued_share:.0%} of their time in vLLM's queue, "
        f"and {row.preemptions:,} were preempted. The KV cache is too small for this load. Fewer speculative tokens, "
        "or more GPUs, make room."
    )


def _cell(text: str) -> str:
    return "".join(f"\\{letter}" if letter in "\\|<*`[" else letter for letter in " ".join(text.split()))
