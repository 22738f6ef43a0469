"""Runs the parity check on a job's servers, and then provides a pool of them."""

from collections.abc import Callable

from draftline.hidden_states.client import ready_clients
from draftline.hidden_states.parity import ParityCheck
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.sources import choose_source
from draftline.jobs.job import Job
from draftline.target.shared import SharedWeights


class StateProvider:
    def __init__(self, job: Job, probe: list[int], shared: SharedWeights, on_activity: Callable[[str], None]) -> None:
        """Computes the check's reference on the device of `shared`. The servers may still be loading."""
        self._job, self._shared, self._clients = job, shared, choose_source(job)(job).clients
        self._parity_check = ParityCheck.of(job, probe, shared.head.device, on_activity)

    def check_servers(self) -> None:
        """Writes the check's result to the status."""
        self._checked = ready_clients(self._clients)
        self._job.folder.status.update(proof=self._parity_check.check_servers(self._checked, self._shared))

    def open_pool(self) -> Pool:
        """A server that was not ready for the check joins the pool once it passes the probe."""
        pool = Pool(self._job, self._clients, self._parity_check.probe)
        for absent in {*self._clients} - {*self._checked}:
            pool.quarantine(absent, f"The server at {absent.url} is not ready, and the run starts without it.")
        return pool
