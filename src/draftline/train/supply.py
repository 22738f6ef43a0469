"""Worker 0's other job: it proves the servers, and keeps states coming from them for all the workers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from draftline.errors import Setback
from draftline.handoff.fetcher import Fetcher
from draftline.handoff.janitor import Janitor
from draftline.handoff.offline import Shelf
from draftline.handoff.pool import Pool
from draftline.handoff.proof import Proof
from draftline.handoff.recovery import Recovery
from draftline.target.shared import SharedWeights
from draftline.train.feed import Feed
from draftline.train.plan import Plan


class Supply:
    def __init__(self, plan: Plan, shared: SharedWeights) -> None:
        """Call it before the drafter takes its memory."""
        job, handoff, status = plan.job, plan.job.config.handoff, plan.job.folder.status
        self._plan = plan
        if handoff.offline:
            self.pool = Pool([Shelf(job, handoff.offline)])
        else:
            self.pool = Pool.at(job.server_urls, handoff.timeout_seconds)
        self._proof = Proof.of(job, plan.probe, shared.head.device, lambda text: status.update(activity=text))
        self._present = [client for client in self.pool.clients if client.is_ready()] or list(self.pool.clients)
        status.update(proof=self._proof.prove(self._present, shared))
        torch.cuda.empty_cache()

    @contextmanager
    def fetching(self, feed: Feed, done: int) -> Iterator[None]:
        job, handoff = self._plan.job, self._plan.job.config.handoff
        recovery = Recovery(
            self.pool,
            Janitor(feed.volume),
            self._proof.probe,
            handoff.recovery_seconds,
            handoff.retries,
            handoff.max_skipped,
            job.folder.report_fault,
        )
        for absent in {*self.pool.clients} - {*self._present}:
            recovery.bench(absent, Setback(f"The server at {absent.url} is not ready, and the run starts without it."))
        orders, requests = self._plan.orders(done), handoff.requests * len(self.pool.clients)
        quota = self._plan.quota_for_orders
        self._fetcher = Fetcher(self.pool, feed.volume, orders, quota, requests, feed.admit, recovery)
        with closing(self._fetcher):
            yield

    def release(self, step: int) -> None:
        self._fetcher.release_soon(step)

    def counts(self) -> dict[str, int]:
        """As status.json has them."""
        return {"fetched_documents": self._fetcher.fetched, "skipped_documents": self._fetcher.skipped}
