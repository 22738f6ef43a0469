"""Tries every way to give a node's GPUs to the two services, and chooses the best."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from draftline.config import Config
from draftline.hidden_states.sources import choose_source
from draftline.jobs import memory
from draftline.jobs.finding import Finding
from draftline.jobs.fit import memory_findings
from draftline.jobs.job import Job
from draftline.jobs.layout import fit_to_gpus, smallest_server
from draftline.jobs.placement import Placement
from draftline.planning.hours import Costs, Forecast, Setup, Workload, forecast, use_idle_time, with_replay
from draftline.planning.node import Node


@dataclass(frozen=True)
class Split:
    """One way to run the job."""

    job: Job
    layout: dict[str, Any]  # the settings that divide the GPUs; empty if they stay as configured
    findings: list[Finding]  # about its memory; empty if the GPUs' memory is not known
    costs: Costs
    forecast: Forecast

    @property
    def problems(self) -> list[str]:
        return [str(finding) for finding in self.findings if finding.is_failure]

    @property
    def gpus(self) -> int:
        setup = self.forecast.setup
        return setup.workers if self.costs.shared else setup.server_gpus + setup.workers

    @property
    def name(self) -> str:
        if self.costs.shared:
            return "in turns" if self.job.server.take_turns else "shared"
        return f"{self.forecast.setup.server_gpus} + {self.forecast.setup.workers}"

    @property
    def settings(self) -> dict[str, Any]:
        recipe = ("epochs", "passes", "anchors_per_token")
        return {f"train.{key}": getattr(self.forecast.setup, key) for key in recipe} | self.layout

    def as_json(self) -> dict[str, Any]:
        return asdict(self.forecast) | {
            "fits": not self.problems if self.findings else None,
            "settings": self.settings,
            "server_bytes": round(memory.server_needs(self.job)),
            "trainer_bytes": memory.trainer_bytes(self.job),
        }


def as_configured(node: Node, job: Job, work: Workload) -> Split:
    return _split(node, job, work, node.shared, layout={}, open_keys=set())


def search(node: Node, config: Config, job: Job, work: Workload) -> tuple[list[Split], Split | None]:
    """Returns every split that was tried, and the best of them, or None if none fits.

    The passes and the anchors are chosen only from a run, because modelled costs are too rough to show idle time.
    """
    splits = list(_splits(node, config, job, work))
    if node.run:
        splits = [replace(one, forecast=forecast(one.costs, work, with_replay(one.forecast.setup))) for one in splits]
    # The doctor judges the configured workers. With more of them, each needs less memory.
    usable = [one for one in splits if not one.problems or (node.run and one.job.train.workers >= job.train.workers)]
    best = min(usable, key=lambda split: split.forecast.hours, default=None)
    if best and node.run and not node.shared:
        index = splits.index(best)
        best = splits[index] = replace(best, forecast=use_idle_time(best.costs, work, best.forecast))
    return splits, best


def _splits(node: Node, config: Config, job: Job, work: Workload) -> Iterator[Split]:
    """Yields the splits whose costs are known. A run shows the costs of sharing GPUs or of having them apart."""
    if node.shared or not choose_source(job).is_local:
        yield as_configured(node, job, work)
        return
    count = node.gpus or job.server.size + job.train.workers
    listed = [*(job.server.gpus or ()), *(job.train.gpus or ())]
    gpus = listed if len(listed) == count else list(range(count))
    # A run says nothing of the all-reduces of a larger server than its own.
    may_grow = not node.run and job.server.engine == "vllm"
    sizes = [size for size in range(1, count + 1) if job.target.splits_over(size)] if may_grow else []
    size = smallest_server(job, node.gpu_bytes, sizes)
    open_keys = {"server.take_turns", "train.window_tokens"} - config.given().keys()

    def layout(server: list[int], trainer: list[int], take_turns: bool) -> dict[str, Any]:
        return {
            "server.gpus": server,
            "server.replicas": len(server) // size,
            "server.tensor_parallel": size,
            "server.take_turns": take_turns,
            "train.gpus": trainer,
            "train.workers": len(trainer),
        }

    for first_worker in range(size, count, size):
        yield _split(node, job, work, False, layout(gpus[:first_worker], gpus[first_worker:], False), open_keys)
    if not node.run:  # The services run at once only on a single GPU. This split needs the least memory.
        take_turns = count > 1 or job.server.take_turns
        yield _split(node, job, work, True, layout(gpus[: count // size * size], gpus, take_turns), open_keys)


def _split(node: Node, job: Job, work: Workload, shared: bool, layout: dict[str, Any], open_keys: set[str]) -> Split:
    """Fits the job to the GPUs as a run would. Of the job's settings, it may choose the `open_keys` again."""
    fixed = job.settings.values().keys() - open_keys
    job = fit_to_gpus(job.with_values(layout), fixed, Placement((), (), shared, node.gpu_bytes))
    if layout:
        layout = layout | {"server.take_turns": job.server.take_turns}
    source, train, costs = choose_source(job), job.train, node.costs(job, work, shared)
    setup = Setup(source.size(job.server), train.workers, train.epochs, train.passes, train.anchors_per_token)
    server_gpu = node.gpu_bytes if source.is_local else None
    findings = list(memory_findings(job, server_gpu, node.gpu_bytes, shared)) if node.gpu_bytes else []
    return Split(job, layout, findings, costs, forecast(costs, work, setup))
