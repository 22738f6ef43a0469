"""Defines all that a plan knows of a machine. `measured.py` learns it from a run, and `modelled.py` from a card."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from draftline.jobs.job import Job
from draftline.planning.hours import Costs, Workload
from draftline.runs.settings import Settings


@dataclass(frozen=True)
class Node:
    name: str
    settings: dict[str, Any]  # the values that a job takes there, whichever machine makes the plan
    gpu_bytes: int | None  # None if the GPUs' memory is not known
    costs: Callable[[Job, Workload, bool], Costs]  # The last argument says whether the services share their GPUs.
    basis: dict[str, list[str]]  # sentences on what is "measured", "modelled" and "assumed"
    details: dict[str, Any]  # names the run or the card, in the plan's JSON
    gpus: int | None = None  # None for as many as the job is configured with
    run: Settings | None = None  # those of the run that was measured
    shared: bool = False  # whether that run's services shared a device
