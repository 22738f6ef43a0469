"""`draftline serve-drafter` serves the target with its drafter, for real requests."""

import shlex
from collections.abc import Iterator

from draftline.config import Config
from draftline.errors import BadInput, RunFailed
from draftline.evaluation.verdict import Verdict
from draftline.extraction.vllm_engine import start_vllm
from draftline.jobs import preflight
from draftline.runs.folder import RunFolder
from draftline.serving.arms import Setup
from draftline.serving.line import GREEDY_ONLY, Arm
from draftline.serving.report import Report


def serve_drafter(config: Config) -> None:
    """Serves until interrupted, with the first of bench.drafters or else the run's own drafter."""
    folder = RunFolder(config.run_dir)
    if not config.bench.drafters and folder.verdict.exists() and Verdict.read(folder.verdict).outcome == "worse":
        raise BadInput(
            f"The drafter of {folder.path} scored worse than it did before training. "
            "Name the drafter to serve in bench.drafters."
        )
    setup = Setup.of(config.with_values({"drafter.init": None}))
    job, drafter = setup.job.with_values({"server.replicas": 1}), next(iter(setup.drafters))
    preflight.check_port(job)
    arguments = setup.serving_arguments(choose_arm(setup, drafter))
    print(shlex.join(["vllm", "serve", *arguments]), flush=True)
    if job.run.device == "cpu":
        print(f"{GREEDY_ONLY} So this server is greedy, and a request must not ask for a temperature.", flush=True)
    server = start_vllm(arguments, setup.environment())
    try:
        server.process.wait()
        raise RunFailed(f"{server.ending} Its own output is above.")
    finally:
        server.stop(grace_seconds=20)


def choose_arm(setup: Setup, drafter: str) -> Arm:
    """Follows the advice of the drafter's newest benchmark, if that has any."""
    newest = next((report for report in _reports(setup) if any(row.arm == drafter for row in report.rows)), None)
    if newest and (advice := newest.advice) and advice.drafter == drafter:
        print(advice.verdict() if advice.pays_up_to else f"WARNING: {advice.verdict()}", flush=True)
        if advice.pays_up_to and advice.tokens <= setup.drafters[drafter]:
            return Arm.advised(advice)
    return Arm.as_scored(setup.job, speculative_tokens(setup, drafter), drafter)


def _reports(setup: Setup) -> Iterator[Report]:
    """Yields the run's benchmarks, the newest first."""
    return filter(None, map(Report.read, sorted(setup.job.folder.bench.glob("*"), reverse=True)))


def speculative_tokens(setup: Setup, drafter: str) -> int:
    """Returns the number of speculative tokens that did best at the lowest concurrency of the newest benchmark.

    If the drafter has not been benchmarked, returns the number for its whole block.
    """
    for report in _reports(setup):
        if rows := [row for row in report.best() if row.arm == drafter]:
            return min(setup.drafters[drafter], min(rows, key=lambda row: row.concurrency).speculative_tokens)
    return setup.drafters[drafter]
