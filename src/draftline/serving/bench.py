"""Implements `draftline bench`. It starts vLLM for each arm in turn, and gives each the same conversations."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from draftline.config import Config
from draftline.config.schema import plain_url
from draftline.data.rows import check_files
from draftline.errors import BadInput, NotReady, RunFailed, ServerFault
from draftline.extraction.vllm_engine import start_vllm
from draftline.hidden_states.client import Client
from draftline.jobs import preflight
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.runs.folder import RunFolder
from draftline.runs.tuning import TuningFolder
from draftline.serving.adviser import advise
from draftline.serving.arms import Setup
from draftline.serving.line import GREEDY_ONLY
from draftline.serving.load import Measurement, measure
from draftline.serving.options import Arm, Option, follow_the_load
from draftline.serving.report import BestLine, Report, Row
from draftline.serving.speed import replays
from draftline.serving.trace import Trace, read_trace
from draftline.system import machine, node
from draftline.system.known_failures import explain
from draftline.system.locks import locked_folder
from draftline.system.logs import error_excerpt, tail
from draftline.system.printable import printable
from draftline.target.serving import Sampling

_SAMPLES = ("sample:instructions", "sample:code")
_NOTICE_SECONDS = 120  # A first start can compile kernels for much longer than this.
_SEEN_WARNING = (
    " WARNING: The run's drafter was trained on these prompts, so its results are too good. Set bench.prompts."
)


def bench(config: Config) -> Report:
    """Measures every arm, and saves the results after each. If an arm fails, it is reported and the others go on."""
    check_files(list(map(node.data_path, config.bench.prompts)))
    setup = Setup.of(config.with_values({"server.host": "127.0.0.1"}))
    job = setup.job
    if job.bench.temperature and setup.job.run.device == "cpu":
        raise BadInput(f"{GREEDY_ONLY} Set bench.temperature=0, or use `draftline evaluate --temperature`.")
    setup.job.folder.check_free()  # A live run would disturb the timing.
    preflight.require("train", "matplotlib")
    from draftline.serving.plot import plot

    trace, arms, folder = choose_trace(job, setup.drafters), setup.arms(), _new_folder(job)
    hardware = f"{len(setup.gpus)} GPUs" if setup.gpus else f"{machine.cores()} CPU cores"
    server = f"vLLM {machine.installed('vllm')} on {hardware}, in {job.server.dtype}"
    report = _new_report(job, server, trace, job.serving.sampling_at(job.bench.temperature))
    baseline: dict[int, Measurement] = {}
    numbers = count(1)

    def run(arm: Arm) -> None:
        """Adds an arm to the report."""
        label = arm.name + f", {arm.tokens} speculative tokens" * bool(arm.tokens)
        log = folder / f"vllm-{(number := next(numbers))}.log"
        print(f"{number} of {len(arms) + 1}: {label}", flush=True)
        try:
            with serving(setup, arm, trace, log) as measure_at:
                for concurrency in sorted({*job.bench.concurrency}):
                    alone = baseline.setdefault(concurrency, measured := measure_at(concurrency))
                    report.rows.append(_row(arm, concurrency, measured, alone, job.bench.temperature))
                    print(f"  {concurrency} at a time: {measured.tokens_per_second:,.1f} tokens/s", flush=True)
        except RunFailed as error:
            if arm.method == "none":
                raise
            report.failures[label] = str(explain(error))
            print(f"  It failed, and the others go on. See {log}.", flush=True)
        report.write(folder)
        plot(report, folder / "bench.png")

    for note in setup.notes:
        print(note)
    with locked_folder(setup.job.folder.bench, "run.dir"):
        folder.mkdir(exist_ok=True)
        for arm in arms:
            run(arm)
        report.advice = _advise(setup, report, run)
        report.write(folder)
    print(f"\n{report.table()}\nThis table, its data and a plot are in {folder}")
    if report.failures:
        raise RunFailed(f"{len(report.failures)} of {next(numbers) - 1} arms failed, for the reasons above.")
    return report


def bench_server(config: Config, url: str) -> Report:
    """Measures a running server as it is. This needs no GPU and no vLLM on this machine, and no drafter."""
    try:
        client = Client(plain_url(url), config.handoff.timeout_seconds)
    except ValueError as error:
        raise BadInput(f"--url {error}. Put the key in VLLM_API_KEY.") from None
    check_files(list(map(node.data_path, config.bench.prompts)))
    job = resolve(config.with_values({"drafter.init": None, "handoff.offline": None}), Placement((), ()))
    trace = choose_trace(job, config.bench.drafters, client.check_model(job.target.name))
    sampling = job.serving.sampling_at(job.bench.temperature) if "bench.temperature" in config.asked() else None
    report, folder = _new_report(job, "The server was already running", trace, sampling), _new_folder(job)
    with locked_folder(job.folder.bench, "run.dir"):
        for concurrency in sorted({*job.bench.concurrency}):
            measured = measure(client, trace.sessions, concurrency, job.bench.requests_per_stream, sampling)
            unknown: dict[str, Any] = {"speculative_tokens": 0, "speed_up": None, "same_text": None}
            report.rows.append(Row(arm="the running server", concurrency=concurrency, **unknown, **measured._asdict()))
            print(f"{concurrency} at a time: {measured.tokens_per_second:,.1f} tokens/s", flush=True)
            folder.mkdir(exist_ok=True)
            report.write(folder)
    print(f"\n{report.table()}\nThis table and its data are in {folder}")
    return report


def _advise(setup: Setup, report: Report, run: Callable[[Arm], None]) -> BestLine | None:
    """Measures one more arm if the first drafter's best length depends on the load, and then chooses the line.

    Under load, that arm can be slower than its shorter lengths were alone, so it has to win like any other.
    """
    job, drafter = setup.job, next(iter(setup.drafters))
    if not (options := report.options(drafter)):
        return None
    if (arm := line_to_try(job, options)).schedule:
        report.advice = BestLine(drafter=drafter, sample_method=arm.sample_method, schedule=arm.schedule)
        run(arm)
    advice = advise(job, drafter, setup.deployment)
    if drafter == str(job.folder.exported_drafter):
        advice.write(job.folder)
    return BestLine.of(advice)


def line_to_try(job: Job, options: list[Option]) -> Arm:
    """Combines the fastest lengths. Only those can share a line that draft in one way, and agree on ReplaySSM."""
    groups: dict[tuple[str, bool], list[Option]] = {}
    for option in options:
        if option.arm.method == "dflash":
            groups.setdefault((option.arm.sample_method, replays(job, option.arm)), []).append(option)

    def speed(group: list[Option]) -> float:
        return math.prod(map(max, zip(*(option.tokens_per_second.values() for option in group), strict=True)))

    return follow_the_load(max(groups.values(), key=speed), None if job.target.hybrid else options[0])


def choose_trace(job: Job, drafters: Iterable[str] = (), context: int | None = None) -> Trace:
    """Takes bench.prompts, or else what the newest round of tuning or a run has held out, or else the samples."""
    rounds = TuningFolder.of(job.folder.path).newest_first()
    runs = filter(None, [*rounds, job.folder, *map(RunFolder.containing, drafters)])
    held_out = [str(run.held_out) for run in runs if run.held_out.is_file()]
    if not (names := job.bench.prompts or held_out[:1]):
        print(f"{job.folder.path} has no held-out conversations, so the shipped samples are used. Set bench.prompts.")
    return read_trace(names or _SAMPLES, job, context or job.target.max_positions)


@contextmanager
def serving(setup: Setup, arm: Arm, trace: Trace, log: Path) -> Iterator[Callable[..., Measurement]]:
    """Starts vLLM, and yields a function that waits until it is ready and then measures it at a concurrency.

    That function also takes other values for the arguments of `measure`, by name.
    """
    setup = replace(setup, job=setup.job.with_values({"server.port": machine.free_port()}))
    job, client = setup.job, Client(setup.job.server_urls[0], setup.job.handoff.timeout_seconds)
    length = min(job.target.max_positions, trace.longest // 256 * 256 + 512)
    flags = (f"--max-model-len={length}", f"--max-num-seqs={max(job.bench.concurrency)}")
    server = start_vllm(setup.arguments(arm, *flags), setup.environment(), log)
    deadline = time.monotonic() + job.server.startup_seconds

    def check_alive() -> None:
        if server.exit_status is not None:
            raise server.failure()

    def await_ready() -> None:
        last_notice = time.monotonic()
        while not client.is_ready():
            check_alive()
            if (now := time.monotonic()) > deadline:
                raise NotReady("vLLM was not ready in server.startup_seconds.", details=error_excerpt(log))
            if now > last_notice + _NOTICE_SECONDS and (lines := tail(log, 2000)):
                print(f"  vLLM is still starting. Its log ends: {printable(lines[-1])}", flush=True)
                last_notice = now
            time.sleep(0.2)

    def measure_at(concurrency: int, **changes: Any) -> Measurement:
        await_ready()
        own: dict[str, Any] = {
            "sessions": trace.sessions,
            "requests_per_stream": job.bench.requests_per_stream,
            "sampling": job.serving.sampling_at(job.bench.temperature),
        }
        return measure(client, concurrency=concurrency, tick=check_alive, **own | changes)

    try:
        yield measure_at
    except ServerFault as error:
        raise error.with_parts(details=error.details or error_excerpt(log)) from None
    finally:
        server.stop(grace_seconds=20)


def _row(arm: Arm, concurrency: int, measured: Measurement, baseline: Measurement, temperature: float) -> Row:
    same = sum(map(list.__eq__, measured.responses, baseline.responses)) / len(baseline.responses)
    return Row(
        arm=arm.name,
        speculative_tokens=arm.tokens,
        concurrency=concurrency,
        speed_up=measured.tokens_per_second / baseline.tokens_per_second,
        same_text=None if temperature else same,
        **measured._asdict(),
    )


def _new_folder(job: Job) -> Path:
    return job.folder.bench / time.strftime("%Y%m%d-%H%M%S")


def _new_report(job: Job, server: str, trace: Trace, sampling: Sampling | None) -> Report:
    trained_on = {node.data_path(source.path) for source in job.data.files if source.path}
    is_seen = any(node.data_path(name) in trained_on for name in trace.files)
    setting = (
        f"{server}. The load has {trace}. Each stream sends at least {job.bench.requests_per_stream} requests, "
        f"{sampling or 'with no sampling of their own'}.{_SEEN_WARNING * is_seen}"
    )
    files = [Path(name).name for name in trace.files]
    return Report(target=job.target.name, setting=setting, prompt_files=files, bad_rows=trace.bad_rows)
