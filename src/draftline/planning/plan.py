"""`draftline plan` works out the best settings for a job, and formats them as text or JSON."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from draftline.config import Config
from draftline.data.sources import is_here
from draftline.errors import BadInput
from draftline.hidden_states.sources import choose_source
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch.doctor.memory import gpus_per_server, trainer_fits
from draftline.planning.estimate import Estimate, estimate
from draftline.planning.hours import (
    Forecast,
    Setup,
    Workload,
    best_split,
    forecast,
    turn_seconds_per_token,
    use_idle_time,
    with_replay,
)
from draftline.planning.measured import Measured, server_gpus
from draftline.planning.workload import estimate_workload
from draftline.runs.folder import RunFolder
from draftline.runs.rates import Rates
from draftline.runs.settings import Settings
from draftline.system import machine


@dataclass(frozen=True)
class Advice:
    job: Job
    measured: Measured
    work: Workload
    configured: Forecast
    best: Forecast
    gpus_per_server: int | None  # None if draftline can't divide the GPUs between the server and the trainer
    price: float | None = None  # for one GPU for one hour

    @property
    def hours(self) -> float:
        return self.configured.hours

    @property
    def cost(self) -> float | None:
        setup = self.configured.setup
        gpus = setup.workers + (0 if self.measured.costs.shared else setup.server_gpus)
        return None if self.price is None else self.hours * gpus * self.price

    @property
    def settings(self) -> dict[str, Any]:
        setup = self.best.setup
        values = {f"train.{key}": getattr(setup, key) for key in ("epochs", "passes", "anchors_per_token")}
        if size := self.gpus_per_server:
            values |= {"train.workers": setup.workers, "server.tensor_parallel": size}
            values["server.replicas"] = setup.server_gpus // size
        return values

    def as_json(self) -> dict[str, Any]:
        return {
            "hours": self.hours,
            "stages": self.configured.stages,
            "cost": self.cost,
            "configured": asdict(self.configured),
            "best": asdict(self.best),
            "settings": self.settings,
            "tokens": round(self.work.tokens),
            "measured": {"run": str(self.measured.folder.path), "steps": self.measured.steps},
            "costs": asdict(self.measured.costs),
        }

    def __str__(self) -> str:
        data = f"The job has about {self.work.tokens:,.0f} tokens to train on."
        if not is_here(self.job.data):
            data = "The job's data is not here yet, so this is for a billion tokens like that run's."
        lines = [
            f"In {self.measured.folder.path}, {Rates.of(self.measured.folder)}.",
            f"{data} Modelled from {self.measured.steps} of that run's steps, and without preparing the data:\n",
            f"{'':15}{'GPUs':>8}{'epochs':>8}{'passes':>8}{'anchors':>9}{'steps':>10}{'hours':>8}{'traffic':>9}"
            f"{'waiting':>9}",
            self._row("as configured", self.configured),
        ]
        if hours := self.configured.regeneration_hours:
            lines.insert(
                2,
                f"Regeneration takes {hours:.3g} of the hours, or less if that run's rows did not fill the GPUs.\n",
            )
        elif self.work.generated_tokens:
            lines.insert(2, "The hours leave out regeneration, because that run took its responses from the cache.\n")
        if self.cost is not None:
            lines.insert(1, f"As configured, the job costs about {self.cost:,.2f} at {self.price:g} a GPU-hour.")
        if self.best.setup == self.configured.setup and self.gpus_per_server in (None, self._tensor_parallel):
            return "\n".join([*lines, "\nNo other split of the GPUs, passes or anchor budget does better."])
        lines += [self._row("best", self.best), "\nFor the best, add to `make train`:"]
        settings = " ".join(f"{key}={value}" for key, value in self.settings.items())
        return "\n".join([*lines, f"  {self._gpu_lists()}SET='{settings}'"])

    @property
    def _tensor_parallel(self) -> int:
        return self.job.server.tensor_parallel

    def _row(self, name: str, estimate: Forecast) -> str:
        setup = estimate.setup
        gpus = "shared" if self.measured.costs.shared else f"{setup.server_gpus} + {setup.workers}"
        hours = f"{estimate.hours:,.1f}" if estimate.hours >= 1 else f"{estimate.hours:.2g}"
        return (
            f"{name:15}{gpus:>8}{setup.epochs:8}{setup.passes:8}{setup.anchors_per_token:9.3g}{estimate.steps:10,}"
            f"{hours:>8}{estimate.traffic:9.0%}{estimate.waiting:9.0%}"
        )

    def _gpu_lists(self) -> str:
        if not self.gpus_per_server:
            return ""
        job, setup = self.job, self.best.setup
        listed = [*(job.server.gpus or ()), *(job.train.gpus or ())]
        gpus = list(map(str, listed if len(listed) == (count := setup.server_gpus + setup.workers) else range(count)))
        return f"SERVER_GPUS={','.join(gpus[: setup.server_gpus])} TRAINER_GPUS={','.join(gpus[setup.server_gpus :])} "


def plan(
    config: Config,
    run_dir: Path | None = None,
    *,
    gpu: str | None = None,
    gpus: int | None = None,
    price: float | None = None,
    bandwidth: float | None = None,
    row_tokens: int | None = None,
) -> Advice | Estimate:
    """Plans for the named cards if `gpu` is given, and otherwise from a run on this machine."""
    if price is not None and not 0 <= price < math.inf:
        raise BadInput(f"--price is {price}. Give the price of one GPU for one hour.")
    if gpu is None:
        if (gpus, bandwidth, row_tokens) != (None, None, None):
            raise BadInput("--gpus, --bandwidth and --row-tokens are for a plan with no run. Name its card with --gpu.")
        return replace(_plan_from_a_run(config, run_dir), price=price)
    if run_dir or gpus is None:
        raise BadInput("With --gpu, give the number of GPUs with --gpus, and leave out --from.")
    return estimate(config, gpu, gpus, price, bandwidth, row_tokens)


def _plan_from_a_run(config: Config, run_dir: Path | None) -> Advice:
    measured = Measured.of(RunFolder.find(run_dir)) if run_dir else Measured.find(config)
    if (model := measured.settings.target.model) != config.target_name:
        raise BadInput(f"{measured.folder.path} is a run of {model}, and says nothing of {config.target.model}.")
    job = resolve(_with_machine_settings(measured.settings, config), Placement((), ()))
    costs, train = measured.costs, job.train
    work = estimate_workload(job, Job(settings=measured.settings, target=job.target))
    costs = replace(costs, turn_token=turn_seconds_per_token(job, work, costs.startup + costs.checkpoint))
    setup = Setup(server_gpus(job.settings), train.workers, train.epochs, train.passes, train.anchors_per_token)
    size = None if costs.shared or not choose_source(job).is_local else gpus_per_server(job)
    best = forecast(costs, work, with_replay(setup))
    if size:
        best = best_split(costs, work, best.setup, size, _fewest_workers(job))
    if not costs.shared:
        best = use_idle_time(costs, work, best)
    return Advice(job, measured, work, forecast(costs, work, setup), best, size)


def _with_machine_settings(run: Settings, config: Config) -> Config:
    """Fills the config's unset hardware settings from the measured run, so that they don't depend on this machine."""
    keys, server = ["run.device", "server.engine", "server.take_turns"], config.server
    if not (server.gpus or server.replicas or server.tensor_parallel):
        keys += ["server.replicas", "server.tensor_parallel"]
    values = {key: run.values()[key] for key in keys} | {
        "train.workers": len(config.train.gpus or ()) or run.train.workers
    }
    return config.with_values(values | config.given() | {"drafter.init_optional": True})


def _fewest_workers(job: Job) -> int:
    """Returns the fewest workers that fit in GPU memory. With fewer workers, each holds more optimizer state."""
    gpus, workers = machine.visible_gpus(), job.train.workers
    fitting = (n for n in range(1, workers) if not gpus or trainer_fits(job.with_values({"train.workers": n}), gpus))
    return next(fitting, workers)
