"""`draftline serve-drafter` serves the target for real requests, with its drafter if that is the fastest way."""

from pathlib import Path

from draftline.config import Config
from draftline.errors import BadInput, RunFailed
from draftline.extraction.vllm_engine import start_vllm
from draftline.jobs import preflight
from draftline.serving.advice import Advice
from draftline.serving.adviser import advise
from draftline.serving.arms import Setup
from draftline.serving.line import GREEDY_ONLY
from draftline.serving.options import Arm
from draftline.serving.swap import plugin_environment


def serve_drafter(config: Config, record: Path | None = None) -> None:
    """Serves until interrupted, with the first of bench.drafters or else the run's own drafter.

    The traffic is recorded in the folder `record`. That is also of use before there is any drafter.
    """
    setup, advice = plan_serving(config, needs_drafter=not record)
    job = setup.job
    preflight.check_port(job)
    arguments = setup.arguments(advice.arm if advice else Arm("none"))
    plugin = plugin_environment(job.folder.path / "served", record)
    print(advice or f"{job.folder.path} has no drafter yet, so the target is served alone.", end="\n\n")
    print(f"Starting that server at {job.own_url(job.server.port)}.", flush=True)
    if job.run.device == "cpu":
        print(f"{GREEDY_ONLY} So this server is greedy, and a request must not ask for a temperature.", flush=True)
    server = start_vllm(arguments, setup.environment() | plugin)
    try:
        server.process.wait()
        raise RunFailed(f"{server.ending} Its own output is above.")
    finally:
        server.stop(grace_seconds=20)


def plan_serving(config: Config, needs_drafter: bool = True) -> tuple[Setup, Advice | None]:
    setup = Setup.of(config.with_values({"drafter.init": None}), needs_drafter)
    if not setup.drafters:
        return setup, None
    advice = advise(setup.job, next(iter(setup.drafters)), setup.deployment, is_named=bool(config.bench.drafters))
    if advice.objection:
        raise BadInput(
            f"The drafter of {setup.job.folder.path} should not be served. {advice.objection} "
            "To serve a drafter all the same, name it in bench.drafters."
        )
    return setup, advice
