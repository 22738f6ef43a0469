"""Runs the parity check on a job's servers, and then provides a pool of them."""

from draftline.hidden_states.client import ready_clients
from draftline.hidden_states.parity import ParityCheck
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.sources import choose_source
from draftline.target.shared import SharedWeights


class StateProvider:
    def __init__(self, parity_check: ParityCheck, shared: SharedWeights) -> None:
        """Runs the check on the servers that are ready, and writes its result to the status."""
        job, self._parity_check = parity_check.job, parity_check
        self._clients = choose_source(job)(job).clients
        self._checked = ready_clients(self._clients)
        job.folder.status.update(proof=parity_check.check_servers(self._checked, shared))

    def open_pool(self) -> Pool:
        """A server that was not ready for the check joins the pool once it passes the probe."""
        pool = Pool(self._parity_check.job, self._clients, self._parity_check.probe)
        for absent in {*self._clients} - {*self._checked}:
            pool.quarantine(absent, f"The server at {absent.url} is not ready, and the run starts without it.")
        return pool
