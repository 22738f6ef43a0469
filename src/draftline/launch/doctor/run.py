"""Runs the checks, cheapest first, and reports them."""

from collections.abc import Callable, Iterable, Iterator

from draftline.config.load import as_argument
from draftline.config.schema import Check
from draftline.errors import BadInput
from draftline.hidden_states.sources import choose_source
from draftline.jobs.finding import Finding
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.preflight import port_finding
from draftline.launch.doctor import all_reduce, gpus, host, model

_CHECKS: dict[Check, Callable[[Job, Placement], Iterable[Finding]]] = {
    "gpus": gpus.check_gpus,
    "driver": gpus.check_driver,
    "heads": model.check_heads,
    "access": model.check_access,
    "gpu_memory": gpus.check_memory,
    "ram": host.check_ram,
    "shared_memory": host.check_shared_memory,
    "disk": host.check_disk,
    "port": lambda job, _: [port_finding(job)],
    "all_reduce": all_reduce.check_all_reduce,
}
_GPU_CHECKS = ("gpus", "driver", "gpu_memory", "all_reduce")
_LOCAL_SERVER_CHECKS = ("heads", "port")


def doctor(job: Job, placement: Placement, verbose: bool, starts_next: bool = False) -> None:
    """Prints the warnings, and with `verbose` also the checks that pass. Raises one error with all fatal findings.

    If the job `starts_next`, it will itself show whether torch can use a single GPU, so that takes no all-reduce.
    """
    job.folder.check_free()  # Otherwise a live run's own GPUs and port would be reported as busy.
    failures = []
    for name, finding in _examine(job, placement, starts_next):
        line = f"{finding.verdict:5}{name:15}{finding.text}" + (f"\n{'':20}{finding.fix}" if finding.fix else "")
        if finding.is_failure:
            failures.append((name, line))
        elif verbose or finding.fix:
            print(line, flush=True)
    if failures:
        names = list(dict.fromkeys(name for name, _ in failures))
        raise BadInput(
            "\n".join(["This job can't start here.", *(line for _, line in failures)])
            + f"\nIf a check is wrong about this machine, pass it over with {as_argument('run.skip_checks', names)}."
        )


def _examine(job: Job, placement: Placement, starts_next: bool) -> Iterator[tuple[str, Finding]]:
    needless = set(_GPU_CHECKS) if job.run.device == "cpu" else set()
    if not choose_source(job).is_local:
        needless.update(_LOCAL_SERVER_CHECKS)
    if starts_next and len(placement.server) <= 1 and len(placement.trainer) <= 1:
        needless.add("all_reduce")
    for name, check in _CHECKS.items():
        if name in job.run.skip_checks:
            yield name, Finding("Not checked.", "It is in run.skip_checks.", fatal=False)
        elif name not in needless:
            for finding in check(job, placement):
                yield name, finding
                if finding.is_failure:  # The all-reduce takes seconds, and the GPUs may belong to another job.
                    needless.add("all_reduce")
