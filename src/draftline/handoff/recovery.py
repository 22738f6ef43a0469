"""After any setback a server is benched, and gets work again only once it has passed the probe."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from draftline.errors import Setback
from draftline.handoff.janitor import Janitor
from draftline.handoff.pool import Pool, Supplier

_FAILING_SECONDS = 60  # for one that says it is healthy, and so is not loading
_LONGEST_PAUSE = 2.0


@dataclass(frozen=True)
class Recovery:
    """This tells a bad document from a bad server: while the probe fails too, no document's retries are used up."""

    pool: Pool
    janitor: Janitor
    probe: Callable[[Supplier], object]  # raises if it fails
    seconds: float  # for a server to come back
    retries: int  # for each document
    max_skipped: int
    report: Callable[[str], None]

    def bench(self, client: Supplier, setback: Setback) -> None:
        if self.pool.bench(client):
            self.report(f"{setback} It gets no requests until it passes the probe.")
            threading.Thread(target=self._see_back, args=[client, setback], name="recovery", daemon=True).start()

    def _see_back(self, client: Supplier, setback: Setback) -> None:
        """One that is given up is still tried, as the run may go on with the others."""
        began = unready = time.monotonic()
        pause, given_up = 0.01, False
        while True:
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            try:
                if not client.is_ready():
                    unready = time.monotonic()
                    raise setback
                self.janitor.sweep()
                with self.janitor.awaiting_a_file():
                    self.probe(client)
                break
            except Setback as again:
                setback, now = again.with_traceback(None), time.monotonic()
            except Exception as error:  # it has come back with wrong states, say, or another key
                return self._give_up(client, str(error))
            if not given_up and (now - began > self.seconds or now - unready > _FAILING_SECONDS):
                given_up = True
                self._give_up(client, f"{client.url} has not recovered in {now - began:.0f} s. {setback}")
        self.janitor.sweep()  # it has now answered all that was sent before the probe
        self.report(f"{client.url} has passed the probe, after {time.monotonic() - began:.0f} s.")
        return self.pool.restore(client)

    def _give_up(self, client: Supplier, cause: str) -> None:
        self.report(cause)
        self.pool.give_up(client, cause)
