"""Quarantines a server after any failed request. It gets requests again only after it has passed the probe."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftline.errors import RetryableError
from draftline.hidden_states.pool import Pool, StateClient
from draftline.hidden_states.volume import OrphanCleanup
from draftline.runs.folder import RunFolder

_FAILING_SECONDS = 60  # the time limit for a server that reports itself healthy, and so is not loading
_LONGEST_PAUSE = 2.0


def hang_report(folder: RunFolder, port: int) -> Path:
    """Returns the file by which a client asks for a restart of the run's own server on this port."""
    return folder.log("server").with_name(f".unanswered-{port}")


def report_hang(folder: RunFolder, port: int) -> None:
    with suppress(OSError):  # On a full disk, the request's own failure is still reported.
        hang_report(folder, port).touch()


@dataclass(frozen=True)
class Recovery:
    """Separates a bad document from a bad server. While the probe fails too, no document uses up its retries."""

    pool: Pool
    cleanup: OrphanCleanup
    probe: Callable[[StateClient], object]  # It raises an error if the server fails.
    seconds: float  # how long a server may take to recover
    retries: int  # for each document
    max_skipped: int
    report: Callable[[str], None]

    def quarantine(self, client: StateClient, failure: RetryableError) -> None:
        if self.pool.quarantine(client):
            self.report(f"{failure} It gets no requests until it passes the probe.")
            threading.Thread(target=self._await_recovery, args=[client, failure], name="recovery", daemon=True).start()

    def _await_recovery(self, client: StateClient, failure: RetryableError) -> None:
        """Probes the server until it passes.

        It keeps trying after the time limit, because the run may continue with the other servers.
        """
        began = last_unready = time.monotonic()
        pause, given_up = 0.01, False
        while True:
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            try:
                if not client.is_ready():
                    last_unready = time.monotonic()
                    raise failure
                self.cleanup.sweep()
                with self.cleanup.awaiting_a_file():
                    self.probe(client)
                break
            except RetryableError as new_failure:
                failure, now = new_failure.with_traceback(None), time.monotonic()
            except Exception as error:  # For example, it has come back with wrong states or with another API key.
                return self._give_up(client, str(error))
            if not given_up and (now - began > self.seconds or now - last_unready > _FAILING_SECONDS):
                given_up = True
                self._give_up(client, f"{client.url} has not recovered in {now - began:.0f} s. {failure}")
        self.cleanup.sweep()  # The server has now answered every request that was sent before the probe.
        self.report(f"{client.url} has passed the probe, after {time.monotonic() - began:.0f} s.")
        return self.pool.restore(client)

    def _give_up(self, client: StateClient, cause: str) -> None:
        self.report(cause)
        self.pool.give_up(client, cause)
