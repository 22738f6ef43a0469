"""`draftline plan` says whether a job fits on a node, how long it takes there, and what its drafter would gain."""

import json
import math
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from draftline.config import Config
from draftline.data.length import with_length_if_here
from draftline.errors import BadInput
from draftline.hidden_states.sources import choose_source
from draftline.jobs.layout import with_engine_for_length
from draftline.jobs.placement import Placement
from draftline.jobs.preflight import check_engine
from draftline.jobs.resolve import resolve
from draftline.planning.gain import expected_serving
from draftline.planning.hours import Workload
from draftline.planning.measured import measured_node
from draftline.planning.modelled import modelled_node
from draftline.planning.node import Node
from draftline.planning.search import Split, as_configured, search
from draftline.planning.workload import estimate_workload
from draftline.serving.advice import Advice
from draftline.system.tables import table

_HEADING = (
    "GPUs", "epochs", "passes", "anchors", "steps", "regenerate", "train", "compare", "hours", "traffic", "waiting", "",
)  # fmt: skip


@dataclass(frozen=True)
class Plan:
    config: Config
    node: Node
    work: Workload
    configured: Split | None  # None with no run
    splits: list[Split]
    best: Split | None  # None if no split fits
    basis: dict[str, list[str]]  # sentences on what is "measured", "modelled" and "assumed"
    price: float | None  # for one GPU for one hour
    serving: Advice  # on the drafter that the job would give

    @property
    def quoted(self) -> Split | None:
        """The split whose hours and cost the plan gives."""
        return self.configured or self.best

    @property
    def cost(self) -> float | None:
        quoted = self.quoted
        return None if quoted is None or self.price is None else quoted.forecast.hours * quoted.gpus * self.price

    @property
    def problems(self) -> list[str]:
        """Says why the job does not fit. With no best split, it describes the one that needs the least memory."""
        return (self.best or self.splits[-1]).problems

    def as_json(self) -> dict[str, Any]:
        quoted, best = self.quoted, self.best
        return {
            "hours": quoted and quoted.forecast.hours,
            "stages": quoted and quoted.forecast.stages,
            "cost": self.cost,
            "tokens": round(self.work.tokens),
            "gpus": self.splits[0].gpus,
            "fits": not self.problems if self.node.gpu_bytes else None,
            "problems": self.problems,
            "configured": self.configured and self.configured.as_json(),
            "best": best and best.as_json(),
            "settings": best and best.settings,
            "splits": [split.as_json() for split in self.splits],
            "costs": quoted and asdict(quoted.costs),
            **self.serving.as_json(),
            **self.basis,
            **self.node.details,  # From a run, `measured` names that run.
        }

    def __str__(self) -> str:
        name, quoted, best = self.node.name, self.quoted, self.best
        if not (quoted and best):
            return "\n  ".join([f"The job does not fit on {name}, by the model of its memory.", *self.problems])
        hours = f"{_hours(quoted.forecast.hours)} hours {'as configured' if self.configured else 'at its best'}"
        cost = "" if self.cost is None else f", and costs {self.cost:,.2f} at {self.price:g} a GPU-hour"
        rows = [_row(self.configured, "as configured")] if self.configured else []
        rows += [_row(split, "best" if split is best else "") for split in self.splits]
        paragraphs = [
            f"The job has about {self.work.tokens:,.0f} tokens to train on.\n"
            f"By the model, on {name}, it takes {hours}{cost}.",
            table([_HEADING, *rows], right=range(len(_HEADING) - 1)),
            "GPUs are the server's + the trainer's. Traffic and waiting for states are shares of the training.",
            "\n".join(map(str, best.findings)),
            self._advice(best),
            f"What it would gain:\n{self.serving}",
            *("\n  ".join([f"{kind.capitalize()}:", *lines]) for kind, lines in self.basis.items() if lines),
        ]
        return "\n\n".join(filter(None, paragraphs))

    def _advice(self, best: Split) -> str:
        now, size = self.configured, best.job.server.tensor_parallel
        if now and now.forecast.setup == best.forecast.setup and now.job.server.tensor_parallel == size:
            return "No other split of the GPUs, passes or anchor budget does better."
        settings, words = best.settings, ["make", "train"]
        for variable, key in (("SERVER_GPUS", "server.gpus"), ("TRAINER_GPUS", "train.gpus")):
            if gpus := settings.pop(key, None):
                words.append(f"{variable}={','.join(map(str, gpus))}")
        # Where the config is silent, a run takes its numbers of servers and workers from those lists.
        unchanged = best.job.settings.values() | {"server.take_turns": False} | self.config.given()
        if changes := [f"{key}={json.dumps(value)}" for key, value in settings.items() if value != unchanged[key]]:
            words.append(f"SET={shlex.quote(' '.join(changes))}")
        return f"For the best, run this with any CONFIG and SET of your own:\n  {' '.join(words)}"


def plan(
    config: Config,
    run_dir: Path | None = None,
    *,
    gpu: str | None = None,
    gpus: int | None = None,
    price: float | None = None,
    bandwidth: float | None = None,
    row_tokens: int | None = None,
    acceptance: float | None = None,
) -> Plan:
    """Plans for the named cards if `gpu` is given, and otherwise from a run. `bandwidth` is in GB/s.

    `acceptance` is the acceptance length that the drafter is assumed to reach with its whole block.
    """
    if price is not None and not 0 <= price < math.inf:
        raise BadInput(f"--price is {price}. Give the price of one GPU for one hour.")
    for flag, value in (("--bandwidth", bandwidth), ("--row-tokens", row_tokens)):
        if value is not None and not 0 < value < math.inf:
            raise BadInput(f"{flag} is {value}. Give a number above 0.")
    if gpu is None:
        if (gpus, bandwidth, row_tokens) != (None, None, None):
            raise BadInput("--gpus, --bandwidth and --row-tokens are for a plan with no run. Name its card with --gpu.")
        node = measured_node(config, run_dir)
    elif run_dir or gpus is None:
        raise BadInput("With --gpu, give the number of GPUs with --gpus, and leave out --from.")
    else:
        node = modelled_node(config, gpu, gpus, bandwidth)

    # If the starting drafter is out of reach, the config's own shape is used. The job is still a warm start.
    there = config.with_values(node.settings | {"drafter.init_optional": True})
    there = with_length_if_here(there, Placement((), (), node.shared or node.gpus == 1, node.gpu_bytes))
    job = resolve(there, Placement((), ()))
    job = job.with_values({"drafter.init": config.drafter.init})
    job = job if node.run else with_engine_for_length(job, node.gpu_bytes)
    if choose_source(job).is_local:
        check_engine(job)
    work, assumed = estimate_workload(job, node.run, row_tokens)
    configured = as_configured(node, job, work) if node.run else None
    serving, assumed_acceptance = expected_serving(job, work, node, acceptance)
    basis = node.basis | {"assumed": [*assumed, assumed_acceptance, *node.basis["assumed"]]}
    return Plan(config, node, work, configured, *search(node, config, job, work), basis, price, serving)


def _row(split: Split, remark: str) -> list[str]:
    estimate, setup = split.forecast, split.forecast.setup
    return [
        split.name,
        str(setup.epochs),
        str(setup.passes),
        f"{setup.anchors_per_token:.3g}",
        f"{estimate.steps:,}",
        *map(_hours, [*estimate.stages.values(), estimate.hours]),
        f"{estimate.traffic:.0%}",
        f"{estimate.waiting:.0%}",
        ", ".join(filter(None, [remark, "does not fit" if split.problems else ""])),
    ]


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 1 else f"{hours:.2g}"
