"""On worker 0, this runs the parity check on the servers, and fetches hidden states from them for all workers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from draftline.errors import RetryableError
from draftline.hidden_states.parity import ParityCheck
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.prefetch import Prefetcher
from draftline.hidden_states.recovery import Recovery
from draftline.hidden_states.sources import choose_source
from draftline.hidden_states.volume import OrphanCleanup
from draftline.runs.status import Phase
from draftline.target.shared import SharedWeights
from draftline.train.loader import BatchLoader
from draftline.train.plan import DataPlan


class StateProvider:
    def __init__(self, plan: DataPlan, shared: SharedWeights) -> None:
        """Runs the parity check. Call this before the drafter is built, while its memory is still free."""
        job, status = plan.job, plan.job.folder.status
        self._plan = plan
        self.pool = Pool(choose_source(job)(job).clients)
        self._parity_check = ParityCheck.of(
            job, plan.probe, shared.head.device, lambda text: status.advance(Phase.STARTING, text)
        )
        self._ready_clients = [client for client in self.pool.clients if client.is_ready()] or list(self.pool.clients)
        status.update(proof=self._parity_check.check_servers(self._ready_clients, shared))
        torch.cuda.empty_cache()

    @contextmanager
    def fetching(self, loader: BatchLoader, done: int) -> Iterator[None]:
        job, handoff = self._plan.job, self._plan.job.handoff
        recovery = Recovery(
            self.pool,
            OrphanCleanup(loader.volume),
            self._parity_check.probe,
            handoff.recovery_seconds,
            handoff.retries,
            handoff.max_skipped,
            job.folder.report_fault,
        )
        for absent in {*self.pool.clients} - {*self._ready_clients}:
            recovery.quarantine(
                absent, RetryableError(f"The server at {absent.url} is not ready, and the run starts without it.")
            )
        state_requests, concurrency = self._plan.state_requests(done), handoff.requests * len(self.pool.clients)
        quota = self._plan.prefetch_quota
        self._prefetcher = Prefetcher(
            self.pool, loader.volume, state_requests, quota, concurrency, loader.admit, recovery
        )
        with closing(self._prefetcher):
            yield

    def release(self, step: int) -> None:
        self._prefetcher.release_soon(step)

    def counts(self) -> dict[str, int]:
        """Returns the counts of fetched and skipped documents, under their keys in status.json."""
        return {"fetched_documents": self._prefetcher.fetched, "skipped_documents": self._prefetcher.skipped}
