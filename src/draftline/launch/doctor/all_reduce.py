"""Runs a short all-reduce on each service's GPUs, and times it. On some PCIe nodes, the first one never ends."""

import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from draftline.jobs.finding import Finding
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement, environment
from draftline.jobs.traffic import crossing_seconds, crossings
from draftline.system.logs import error_excerpt
from draftline.system.processes import Child

_IMPORT_SECONDS = 300  # the time to import torch from a cold disk


@dataclass(frozen=True)
class Probe:
    """Runs one process for each GPU of a group. The processes start immediately."""

    name: str
    folder: Path
    ranks: list[Child]

    @classmethod
    def start(cls, folder: Path, gpus: tuple[str, ...], extra_env: Mapping[str, str]) -> Self:
        env, size = {**os.environ, **environment(gpus), **extra_env}, len(gpus)
        commands = [["draftline.launch.doctor.rank", str(folder), "cuda", str(rank), str(size)] for rank in range(size)]
        ranks = [Child(f"Rank {rank}", command, env, folder / f"{rank}.log") for rank, command in enumerate(commands)]
        return cls(f"GPU {','.join(gpus)}", folder, ranks)

    def finding(self, seconds: float = 30) -> Finding:
        """Waits for the result. The time limit starts when every rank has imported torch."""
        deadline = time.monotonic() + _IMPORT_SECONDS
        while (statuses := {rank.exit_status for rank in self.ranks}) != {0}:
            if statuses - {0, None}:
                failed = next(index for index, rank in enumerate(self.ranks) if rank.exit_status)
                text = f"An all-reduce on {self.name} failed. {error_excerpt(self.folder / f'{failed}.log', 3)}"
                return Finding(text, "Check the GPUs with nvidia-smi. If they are sound, try NCCL_P2P_DISABLE=1.")
            if len(list(self.folder.glob("*.ready"))) == len(self.ranks):
                deadline = min(deadline, time.monotonic() + seconds)
            if time.monotonic() > deadline:
                return Finding(
                    f"An all-reduce on {self.name} hung for {seconds:g} s.",
                    "Set NCCL_P2P_DISABLE=1, in .env or in the environment. Or turn off ACS and the IOMMU.",
                )
            time.sleep(0.05)
        speed = f", at {self.bandwidth / 1e9:.3g} GB/s" if self.bandwidth else ""
        return Finding(f"An all-reduce on {self.name} gave the right sum{speed}.")

    @property
    def bandwidth(self) -> float | None:
        """The slowest rank's bytes a second. It is None for a single GPU, and unless every rank has succeeded."""
        if any(rank.exit_status != 0 for rank in self.ranks):
            return None
        return min((float(path.read_text()) for path in self.folder.glob("*.bandwidth")), default=None)

    def stop(self) -> None:
        for rank in self.ranks:
            rank.stop(grace_seconds=0)


def check_all_reduce(job: Job, placement: Placement) -> list[Finding]:
    """Checks each group of GPUs. For a single GPU, this still shows that this build of torch can compute on it."""
    probes = {}
    with ExitStack() as stack:
        for gpus, extra_env in {placement.server: job.server.env, placement.trainer: {}}.items():
            if gpus:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="draftline-")))
                probes[gpus] = Probe.start(folder, gpus, extra_env)
                stack.callback(probes[gpus].stop)
        findings = [probe.finding() for probe in probes.values()]
        if job.train.workers > 1 and (bandwidth := probes[placement.trainer].bandwidth):
            findings.append(traffic_finding(job, bandwidth))
    return findings


def traffic_finding(job: Job, bandwidth: float) -> Finding:
    seconds = crossings(job.train.workers) * crossing_seconds(job.spec, bandwidth)
    return Finding(
        f"At that speed, the traffic between the workers adds about {seconds:.2g} s to each step. "
        f"`draftline plan --gpu` takes it as --bandwidth {bandwidth / 1e9:.3g}."
    )
