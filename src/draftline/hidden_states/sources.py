"""The server as the launcher sees it: another's, its own child, or the stack's other container."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import TimeoutExpired
from typing import TypeVar

from draftline.config import load_config
from draftline.errors import BadInput, RetryableError, RunFailed, ServerFault
from draftline.hidden_states.client import Client
from draftline.hidden_states.pool import Pool
from draftline.hidden_states.volume import Volume
from draftline.jobs import placement
from draftline.jobs.job import DEFAULT_PORT, Job
from draftline.runs.folder import RunFolder
from draftline.system import node
from draftline.system.liveness import PATIENCE_SECONDS, LivenessLock
from draftline.system.logs import error_excerpt
from draftline.system.machine import local_url
from draftline.system.processes import Child, Service
from draftline.system.threads import in_order

Answer = TypeVar("Answer")
_GENERATIONS_IN_FLIGHT = 256


class Server:
    """One that someone else starts and stops."""

    def __init__(self, job: Job) -> None:
        self.job = job
        handoff = job.config.handoff
        self._clients = [Client(url, handoff.timeout_seconds) for url in job.server_urls]
        self.pool, self._volume = Pool(self._clients), Volume(handoff.dir, handoff.timeout_seconds)

    def start(self) -> None:
        """Does nothing a second time."""

    def stop(self) -> None:
        pass

    def check_alive(self, wait_seconds: float = 0) -> None:
        """Raises with its last words if it has ended, or does within that time."""

    def root_cause(self, error: RunFailed) -> RunFailed:
        """If the server is dying, that is the cause. vLLM answers 500 long before it exits, so its log counts too."""
        try:
            self.check_alive(wait_seconds=2)
        except RunFailed as death:
            return death
        is_its_fault = isinstance(error, ServerFault) or str(error).startswith("The server")
        if is_its_fault and (words := error_excerpt(self.job.folder.log("server"))):
            return RunFailed(f"{error}\n{words.lstrip()}")
        return error

    def wait_until_ready(self, tick: Callable[[], None], or_some: bool = False) -> None:
        """`or_some`: once one is ready, the others are waited for only as long as a lost one would be."""
        self.start()
        config, loading = self.job.config, list(self._clients)
        deadline = time.monotonic() + (seconds := config.server.startup_seconds)
        while True:
            for client in [client for client in loading if client.is_ready()]:
                client.check_model(self.job.target.name)
                loading.remove(client)
                deadline = min(deadline, time.monotonic() + config.handoff.recovery_seconds) if or_some else deadline
            self.check_alive()
            is_late = time.monotonic() > deadline
            if not loading or (is_late and or_some and len(loading) < len(self._clients)):
                return
            if is_late:
                raise ServerFault(
                    f"The server at {loading[0].url} was not ready in {seconds:g} s. If it is still loading, raise "
                    "server.startup_seconds. `draftline train` needs a `draftline serve` on the same config."
                )
            tick()
            time.sleep(0.2)

    def states(self, input_ids: list[int]) -> Path:
        """Their file, which is the caller's to move or delete."""
        return self._retry(lambda: self._volume.await_file(self.pool.request_states(input_ids)))

    def respond(self, prompt: list[int], limit: int, temperature: float = 0) -> list[int]:
        tokens, states_path = self._retry(lambda: self.pool.generate(prompt, limit, temperature))
        if states_path:
            self._volume.discard(states_path)
        return tokens

    def _retry(self, ask: Callable[[], Answer]) -> Answer:
        """Sits out a failed request, or a restart."""
        handoff = self.job.config.handoff
        deadline = math.inf
        for _ in range(handoff.retries):
            with suppress(RetryableError):
                return ask()
            deadline = min(deadline, time.monotonic() + handoff.recovery_seconds)
            time.sleep(0.5)
            while not all(client.is_ready() for client in self._clients) and time.monotonic() < deadline:
                time.sleep(1)
        return ask()

    def generate(
        self, prompts: Sequence[list[int]], limits: Sequence[int], on_progress: Callable[[int], None]
    ) -> list[list[int]]:
        responses: list[list[int]] = []
        requests = zip(prompts, limits, strict=True)
        responses += in_order(
            lambda request: self.respond(*request),
            requests,
            _GENERATIONS_IN_FLIGHT,
            lambda: on_progress(len(responses)),
        )
        return responses


class NoServer(Server):
    """For handoff.offline."""

    def wait_until_ready(self, tick: Callable[[], None], or_some: bool = False) -> None:
        pass

    def respond(self, prompt: list[int], limit: int, temperature: float = 0) -> list[int]:
        folder = self.job.config.handoff.offline
        raise BadInput(f"There is no server to write responses. Set data.files=[{folder}] data.regenerate=false.")


class OwnServer(Server):
    """`draftline serve` as a child, on the config in the run's folder."""

    def __init__(self, job: Job, gpus: tuple[str, ...]) -> None:
        super().__init__(job)
        self._gpus = gpus
        self._service: Service | None = None

    def start(self) -> None:
        if self._service is None:
            environment = node.without_settings(os.environ) | placement.environment(self._gpus)
            self._service = start_server(self.job.folder, environment)

    def stop(self) -> None:
        if self._service:
            self._service.child.stop(grace_seconds=20)

    def check_alive(self, wait_seconds: float = 0) -> None:
        if self._service and wait_seconds:  # the run is failing, and it is too late to start it again
            with suppress(TimeoutExpired):
                self._service.child.process.wait(wait_seconds)
                raise RunFailed(self._service.child.exit_message())
        elif self._service and self._service.has_ended():
            raise RunFailed(self._service.child.exit_message())


class PairedServer(Server):
    """`draftline serve --paired`. It starts when our beacon names the run's folder, and stops when that goes out."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._lock = LivenessLock(job.config.handoff.dir, "server")
        self._started = False

    def start(self) -> None:
        if not self._started:
            if not self._lock.appears():
                raise RunFailed(f"The server's container was not seen in {PATIENCE_SECONDS} s. See its log.")
            LivenessLock(self.job.config.handoff.dir, "trainer").say(str(self.job.folder.path))
            self._started = True

    def check_alive(self, wait_seconds: float = 0) -> None:
        deadline = time.monotonic() + wait_seconds
        while self._started and self._lock.is_held and time.monotonic() < deadline:
            time.sleep(0.1)
        if self._started and not self._lock.is_held:
            ending = self._lock.said() or "The server's container was killed or stopped."
            raise RunFailed(ending + error_excerpt(self.job.folder.log("server")))


def start_server(folder: RunFolder, environment: Mapping[str, str], *overrides: str) -> Service:
    server = load_config(folder.config).server
    command = ["draftline", "serve", str(folder.config), *overrides]
    start = partial(Child, "The server", command, environment, folder.log("server"))
    client = Client(local_url(server.host, server.port or DEFAULT_PORT), 5)
    restarts = server.restarts if server.replicas == 1 else 0  # replicas are restarted one by one, within it
    return Service(start, client.is_ready, restarts, folder.report_fault)
