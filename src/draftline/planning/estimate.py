"""`draftline plan --gpu` says whether a job fits on some GPUs, and what it would take. It needs no GPU and no run."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import ByteSize

from draftline.config import Config
from draftline.errors import BadInput
from draftline.hidden_states.sources import choose_source
from draftline.jobs import memory
from draftline.jobs.defaults import LARGEST_DEFAULT_QUOTA
from draftline.jobs.job import Job
from draftline.jobs.layout import fit_to_gpus, server_fits
from draftline.jobs.placement import Placement
from draftline.jobs.preflight import check_engine
from draftline.jobs.resolve import resolve
from draftline.launch.doctor.finding import Finding
from draftline.launch.doctor.memory import memory_findings
from draftline.planning import modelled
from draftline.planning.cards import Card, find_card
from draftline.planning.hours import Forecast, Setup, Workload, forecast
from draftline.planning.workload import workload_without_a_run

_MOST_GPUS = 16  # The model has no network between nodes.


@dataclass(frozen=True)
class Split:
    """One way to give the GPUs to the two services."""

    job: Job
    shared: bool  # whether both have all the GPUs
    findings: list[Finding]  # about its memory
    forecast: Forecast

    @property
    def fits(self) -> bool:
        return not any(finding.is_failure for finding in self.findings)

    @property
    def name(self) -> str:
        if self.shared:
            return "in turns" if self.job.server.take_turns else "shared"
        return f"{self.forecast.setup.server_gpus} + {self.forecast.setup.workers}"

    @property
    def settings(self) -> dict[str, Any]:
        server, setup = self.job.server, self.forecast.setup
        first_worker = 0 if self.shared else setup.server_gpus
        return {
            "server.gpus": list(range(setup.server_gpus)),
            "server.replicas": server.replicas,
            "server.tensor_parallel": server.tensor_parallel,
            "server.take_turns": server.take_turns,
            "train.gpus": list(range(first_worker, first_worker + setup.workers)),
            "train.workers": setup.workers,
        }

    def as_json(self) -> dict[str, Any]:
        server_bytes, trainer_bytes = round(memory.server_needs(self.job)), memory.trainer_bytes(self.job)
        needs = {"server_bytes": server_bytes, "trainer_bytes": trainer_bytes}
        return asdict(self.forecast) | {"fits": self.fits, "settings": self.settings} | needs


@dataclass(frozen=True)
class Estimate:
    card: Card
    gpus: int
    price: float | None  # for one GPU for one hour
    work: Workload
    splits: list[Split]
    basis: dict[str, list[str]]  # what is measured, what is modelled and what is assumed

    @property
    def best(self) -> Split | None:
        return min((split for split in self.splits if split.fits), key=lambda split: split.forecast.hours, default=None)

    @property
    def hours(self) -> float | None:
        return self.best.forecast.hours if self.best else None

    @property
    def cost(self) -> float | None:
        return None if self.price is None or self.hours is None else self.hours * self.gpus * self.price

    @property
    def problems(self) -> list[str]:
        """Says why no split fits. It describes the last one, which needs the least memory."""
        return [] if self.best else [f"{f.text} {f.fix}" for f in self.splits[-1].findings if f.is_failure]

    def as_json(self) -> dict[str, Any]:
        best = self.best
        return {
            "gpu": self.card.name,
            "gpus": self.gpus,
            "fits": bool(best),
            "problems": self.problems,
            "hours": self.hours,
            "stages": best and best.forecast.stages,
            "cost": self.cost,
            "best": best and best.as_json(),
            "settings": best and best.settings,
            "splits": [split.as_json() for split in self.splits],
            "tokens": round(self.work.tokens),
            **self.basis,
        }

    def __str__(self) -> str:
        node = f"{self.gpus} {self.card.name} GPU{'s' * (self.gpus > 1)}"
        if not (best := self.best):
            return "\n  ".join([f"The job does not fit on {node}, by the model of its memory.", *self.problems])
        cost = "" if self.cost is None else f", and costs {self.cost:,.2f} at {self.price:g} a GPU-hour"
        lines = [
            f"The job fits on {node}. It has about {self.work.tokens:,.0f} tokens to train on.",
            f"By the model, it takes {_hours(best.forecast.hours)} hours{cost}.\n",
            f"{'GPUs':>8}{'regenerate':>12}{'train':>8}{'compare':>9}{'hours':>8}{'traffic':>9}{'waiting':>9}",
            *(_row(split, is_best=split is best) for split in self.splits),
            "\nGPUs are the server's + the trainer's. Traffic and waiting for states are shares of the training.\n",
            *(f"{finding.text} {finding.fix}".strip() for finding in best.findings),
            f"\nFor the best split:\n  {_make_line(best)}",
        ]
        for kind, sentences in self.basis.items():
            lines += [f"\n{kind.capitalize()}:", *(f"  {sentence}" for sentence in sentences)]
        return "\n".join(lines)


def estimate(
    config: Config,
    gpu: str,
    gpus: int,
    price: float | None = None,
    bandwidth: float | None = None,
    row_tokens: int | None = None,
) -> Estimate:
    """Tries every split of so many cards. `bandwidth` is in GB/s, and `row_tokens` is a conversation's mean length."""
    card = find_card(gpu)
    if not 1 <= gpus <= _MOST_GPUS:
        raise BadInput(f"--gpus is {gpus}. Give the number of GPUs in one node, from 1 to {_MOST_GPUS}.")
    for flag, value in (("--bandwidth", bandwidth), ("--row-tokens", row_tokens)):
        if value is not None and not 0 < value < math.inf:
            raise BadInput(f"{flag} is {value}. Give a number above 0.")
    if not choose_source(config).is_local:
        raise BadInput("--gpu plans a run that has its own server. Set server.urls and handoff.offline to null.")
    job = _resolve_for(card, config)
    work, assumed = workload_without_a_run(job, row_tokens)
    if gpus > 1 and not bandwidth:
        assumed.append(
            f"Each link between GPUs carries {card.link_gb_per_second:g} GB/s. Give --bandwidth if you know."
        )
    link, splits = (bandwidth or card.link_gb_per_second) * 1e9, []
    for laid_out, shared in _layouts(job, config, card, gpus):
        server, train = laid_out.server, laid_out.train
        costs = modelled.CostModel(laid_out, card, link).costs(work, gpus, shared)
        setup = Setup(server.size, train.workers, train.epochs, train.passes, train.anchors_per_token)
        findings = list(memory_findings(laid_out, card.memory_bytes, card.memory_bytes, shared))
        splits.append(Split(laid_out, shared, findings, forecast(costs, work, setup)))
    basis = {
        "measured": [modelled.MEASURED],
        "modelled": [*modelled.MODELLED, *[modelled.MODELLED_GENERATION] * bool(work.generated_tokens)],
        "assumed": [*assumed, modelled.ASSUMED],
    }
    return Estimate(card, gpus, price, work, splits, basis)


def _resolve_for(card: Card, config: Config) -> Job:
    """Resolves the config as on a node of these cards, so that nothing depends on this machine."""
    values = {
        "run.device": "cuda",
        "drafter.init_optional": True,  # If it is out of reach, the config's own shape is used.
        "server.engine": config.server.engine or "vllm",
        "handoff.quota": config.handoff.quota or ByteSize(LARGEST_DEFAULT_QUOTA),
        "train.fp8": config.train.fp8 if card.fp8_tflops else False,
        **dict.fromkeys(("server.gpus", "server.replicas", "server.tensor_parallel", "train.gpus", "train.workers")),
    }
    job = resolve(config.with_values(values), Placement((), ()))
    check_engine(job)
    return job.with_values({"drafter.init": config.drafter.init})


def _layouts(job: Job, asked: Config, card: Card, gpus: int) -> Iterator[tuple[Job, bool]]:
    """Yields the job for each split, and whether the services share their GPUs. The shared one comes last."""
    sizes = [size for size in range(1, gpus + 1) if job.target.splits_over(size)]
    sizes = sizes if job.server.engine == "vllm" else [1]
    size = next((size for size in sizes if server_fits(job, size, card.memory_bytes)), sizes[-1])

    def laid_out(server_gpus: int, workers: int, shared: bool, take_turns: bool | None) -> tuple[Job, bool]:
        values = {"server.tensor_parallel": size, "server.replicas": server_gpus // size, "train.workers": workers}
        sized = job.with_values(values | {"server.take_turns": bool(take_turns)})
        fixed = {*asked.given(), *values, *["server.take_turns"] * (take_turns is not None)}
        placement = Placement((), (), shared, card.memory_bytes)
        return fit_to_gpus(sized, fixed, placement), shared

    for server_gpus in range(size, gpus, size):
        yield laid_out(server_gpus, gpus - server_gpus, shared=False, take_turns=False)
    yield laid_out(gpus, gpus, shared=True, take_turns=asked.server.take_turns if gpus == 1 else True)


def _row(split: Split, is_best: bool) -> str:
    if not split.fits:
        return f"{split.name:>8}  does not fit"
    estimate = split.forecast
    regenerate, train, compare = map(_hours, estimate.stages.values())
    return (
        f"{split.name:>8}{regenerate:>12}{train:>8}{compare:>9}{_hours(estimate.hours):>8}{estimate.traffic:9.0%}"
        f"{estimate.waiting:9.0%}{'  best' * is_best}"
    )


def _make_line(split: Split) -> str:
    settings = split.settings
    server, trainer = (",".join(map(str, settings[key])) for key in ("server.gpus", "train.gpus"))
    turns = " SET=server.take_turns=true" * settings["server.take_turns"]
    return f"make train SERVER_GPUS={server} TRAINER_GPUS={trainer}{turns}"


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 1 else f"{hours:.2g}"
