"""Implements `draftline bench`. It starts vLLM for each arm in turn, and gives each the same prompts."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from draftline.config import Config
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.data.rows import check_files
from draftline.errors import BadInput, NotReady, RunFailed
from draftline.extraction.vllm_engine import start_vllm
from draftline.hidden_states.client import Client
from draftline.jobs import preflight
from draftline.jobs.job import Job
from draftline.runs.settings import BenchSettings
from draftline.serving.adviser import advise
from draftline.serving.arms import Setup
from draftline.serving.line import GREEDY_ONLY
from draftline.serving.load import Measurement, measure
from draftline.serving.options import Arm, Option, follow_the_load
from draftline.serving.report import BestLine, Report, Row
from draftline.serving.speed import replays
from draftline.system import machine, node
from draftline.system.known_failures import explain
from draftline.system.locks import locked_folder
from draftline.system.logs import error_excerpt, tail
from draftline.system.printable import printable
from draftline.target.serving import Sampling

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

    prompts, arms, folder = choose_prompts(setup), setup.arms(), setup.job.folder.bench / time.strftime("%Y%m%d-%H%M%S")
    files = [Path(name).name for name in job.bench.prompts]
    report = Report(target=job.target.name, setting=_setting(setup, len(prompts)), prompt_files=files)
    baseline: dict[int, Measurement] = {}
    numbers = count(1)

    def run(arm: Arm) -> None:
        """Adds an arm to the report."""
        label = arm.name + f", {arm.tokens} speculative tokens" * bool(arm.tokens)
        log = folder / f"vllm-{(number := next(numbers))}.log"
        print(f"{number} of {len(arms) + 1}: {label}", flush=True)
        try:
            with serving(setup, arm, prompts, log) as measure_at:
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


def choose_prompts(setup: Setup) -> list[list[int]]:
    job, target, bench = setup.job, setup.job.target, setup.job.bench
    renderer = Renderer.of(target, setup.job.serving)
    room, most = target.max_positions - bench.max_new_tokens, max(bench.concurrency) * bench.requests_per_stream
    prompts = [prompt for _, prompt in read_prompts(bench.prompts, renderer, room, most, job.run.seed)]
    random.Random(job.run.seed).shuffle(prompts)  # A low concurrency uses only the first few prompts.
    return prompts


@contextmanager
def serving(setup: Setup, arm: Arm, prompts: list[list[int]], log: Path) -> Iterator[Callable[..., Measurement]]:
    """Starts vLLM, and yields a function that waits until it is ready and then measures it at a concurrency.

    That function can also be given a part of the prompts, other settings, and another sampling or None.
    """
    setup = replace(setup, job=setup.job.with_values({"server.port": machine.free_port()}))
    job, client = setup.job, Client(setup.job.server_urls[0], setup.job.handoff.timeout_seconds)
    length = min(setup.job.target.max_positions, (max(map(len, prompts)) + job.bench.max_new_tokens) // 256 * 256 + 512)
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

    own_sampling = job.serving.sampling_at(job.bench.temperature)

    def measure_at(
        concurrency: int,
        part: list[list[int]] = prompts,
        bench: BenchSettings = job.bench,
        sampling: Sampling | None = own_sampling,
    ) -> Measurement:
        await_ready()
        return measure(client, part, concurrency, bench, check_alive, sampling)

    try:
        yield measure_at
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


def _setting(setup: Setup, prompts: int) -> str:
    job, bench = setup.job, setup.job.bench
    hardware = f"{len(setup.gpus)} GPUs" if setup.gpus else f"{machine.cores()} CPU cores"
    sampling = job.serving.sampling_at(bench.temperature)
    trained_on = {node.data_path(source.path) for source in job.data.files if source.path}
    is_seen = any(node.data_path(name) in trained_on for name in bench.prompts)
    return (
        f"vLLM {machine.installed('vllm')} on {hardware}, in {job.server.dtype}. Each stream sends "
        f"{bench.requests_per_stream} of {prompts:,} prompts, for up to {bench.max_new_tokens} "
        f"new tokens, {sampling}.{_SEEN_WARNING * is_seen}"
    )
