"""Defines the sources of hidden states.

To add a source, write a subclass of `StateSource` and select it in `choose_source`.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from subprocess import TimeoutExpired
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from draftline.config import Config
from draftline.errors import DraftlineError, NotReady, RunFailed, ServerFault
from draftline.hidden_states.client import Client, StateClient
from draftline.jobs import preflight
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement, environment
from draftline.runs.settings import ServerSettings, Settings
from draftline.system import machine, node
from draftline.system.liveness import PATIENCE_SECONDS, LivenessLock
from draftline.system.logs import error_excerpt
from draftline.system.processes import Child, Service

if TYPE_CHECKING:
    from draftline.hidden_states.offline import OfflineStore

# The modes mean `draftline run`, the Compose stack's `draftline train --paired`, and `draftline train`.
LaunchMode = Literal["own", "paired", "foreign"]


def choose_source(config: Config | Job | Settings, mode: LaunchMode = "own") -> type["StateSource"]:
    """This is the only place that decides where a job's hidden states come from."""
    if config.handoff.offline:
        return OfflineStates
    if config.server.urls:
        return RemoteServers
    return {"own": ChildServer, "paired": PairedServer, "foreign": StateSource}[mode]


class StateSource:
    """The base class is a server on this machine that the user starts and stops, with `draftline serve`."""

    is_local: ClassVar[bool] = True  # whether the target runs on this machine, and so takes its memory and its GPUs
    is_child: ClassVar[bool] = False  # whether the launcher itself starts the server's process
    parity_advice: ClassVar[str] = (
        "Check that the server runs this target with these target.layers. For a hybrid in vLLM, try "
        "server.extra_args=[--gdn-prefill-backend=triton]. Or use server.engine=transformers."
    )

    def __init__(self, job: Job, gpus: tuple[str, ...] = ()) -> None:
        self.job, self.gpus = job, gpus

    @classmethod
    def place(cls, config: Config, mode: LaunchMode) -> Placement:
        """Divides this machine's GPUs between the source and the trainer."""
        together = cls.is_local and mode == "own"
        placement = Placement.in_container(config) if mode == "paired" else Placement.of(config, together)
        return placement if cls.is_local else Placement((), placement.trainer)

    @classmethod
    def check_machine(cls, config: Config, placement: Placement) -> Config:
        """Checks that this machine can run the source, and returns the config with any port that it has chosen."""
        return config

    @classmethod
    def size(cls, server: ServerSettings) -> int:
        """Returns how many GPUs the plan counts for this source."""
        return server.size

    @cached_property
    def clients(self) -> Sequence[StateClient]:
        return self._servers

    @cached_property
    def _servers(self) -> list[Client]:
        job, seconds = self.job, self.job.handoff.timeout_seconds
        if not self.is_local:
            return [Client(url, seconds) for url in job.server_urls]
        return [Client(job.own_url(port), seconds, partial(_report_hang, job, port)) for port in job.ports]

    def check_job(self) -> None:
        """Refuses a resolved job that the source can't serve."""

    def check_documents(self, documents: Iterable[np.ndarray], say: Callable[[str], None]) -> None:
        """Refuses data whose states the source can't give."""

    def text_servers(self, layout: Mapping[str, Any], trainer_gpus: tuple[str, ...]) -> list["StateSource"]:
        """Returns the servers that regenerate the data before training. They may use the trainer's GPUs too.

        `layout` holds the overrides that make a server text-only, and says how many GPUs each replica takes.
        """
        return [self]

    def start(self) -> None:
        """Starts the source without waiting for it. A second call does nothing."""

    def stop(self) -> None:
        """Stops whatever `start` has started."""

    def check_alive(self, wait_seconds: float = 0) -> None:
        """Raises an error with the end of the server's log if the server has ended, or ends within that time."""

    def wait_until_ready(self, tick: Callable[[], None], or_some: bool = False, tokens: int | None = None) -> None:
        """Starts the source, and waits until its servers are ready.

        With `or_some`, once one server is ready, the others get only `handoff.recovery_seconds` more. The servers
        must take documents of `tokens`, which defaults to data.max_tokens.
        """
        self.start()
        loading = list(self._servers)
        deadline = time.monotonic() + (seconds := self.job.server.startup_seconds)
        while True:
            for client in [client for client in loading if client.is_ready()]:
                client.check_model(self.job.target.name, tokens or self.job.data.max_tokens)
                loading.remove(client)
                if or_some:
                    deadline = min(deadline, time.monotonic() + self.job.handoff.recovery_seconds)
            self.check_alive()
            is_late = time.monotonic() > deadline
            if not loading or (is_late and or_some and len(loading) < len(self._servers)):
                return
            if is_late:
                raise NotReady(
                    f"The server at {loading[0].url} was not ready in {seconds:g} s. If it is still loading, raise "
                    "server.startup_seconds. `draftline train` needs a `draftline serve` on the same config."
                )
            tick()
            time.sleep(0.2)

    def root_cause(self, error: DraftlineError) -> DraftlineError:
        """Returns the server's own failure if the server is ending, and otherwise the given error.

        vLLM answers 500 long before it exits, so its log is quoted too.
        """
        try:
            self.check_alive(wait_seconds=2)
        except RunFailed as server_exit:
            return server_exit
        if isinstance(error, ServerFault) and (excerpt := error_excerpt(self.job.folder.log("server"))):
            return error.with_parts(details=excerpt)
        return error


class RemoteServers(StateSource):
    """The servers in `server.urls`, which run on other machines."""

    is_local = False

    @classmethod
    def size(cls, server: ServerSettings) -> int:
        return len(server.urls)


class OfflineStates(StateSource):
    """The states that `draftline extract` has written to `handoff.offline`."""

    is_local = False
    parity_advice = "Extract the states again, with this target and these target.layers."

    @classmethod
    def size(cls, server: ServerSettings) -> int:
        return 1

    @cached_property
    def clients(self) -> Sequence[StateClient]:
        return [self._store]

    @cached_property
    def _store(self) -> "OfflineStore":
        from draftline.hidden_states.offline import OfflineStore  # It imports torch, which takes seconds.

        assert self.job.handoff.offline
        return OfflineStore(self.job, self.job.handoff.offline)

    def check_documents(self, documents: Iterable[np.ndarray], say: Callable[[str], None]) -> None:
        from draftline.hidden_states.offline import Provenance

        folder = self._store.folder
        if provenance := Provenance.read(folder):
            provenance.check(self.job, folder)
        self._store.check_holds(documents)
        if not provenance:
            say(f"{folder} doesn't say which target and layers it is from. The parity check will find a mismatch.")

    def wait_until_ready(self, tick: Callable[[], None], or_some: bool = False, tokens: int | None = None) -> None:
        pass


class ChildServer(StateSource):
    """A server that is a child of the launcher."""

    is_child = True
    _service: Service | None = None

    @classmethod
    def check_machine(cls, config: Config, placement: Placement) -> Config:
        preflight.check_server_machine(config, placement)
        return config.with_values({"server.port": config.server.port or machine.free_port(config.server.size)})

    def check_job(self) -> None:
        preflight.check_engine(self.job)

    def text_servers(self, layout: Mapping[str, Any], trainer_gpus: tuple[str, ...]) -> list[StateSource]:
        gpus, server = tuple(dict.fromkeys(self.gpus + trainer_gpus)), self.job.server
        if layout["server.engine"] == "transformers" and len(gpus) <= server.size:  # It gives both text and states.
            return [self]
        return [_text_server_on(gpus, self.job, layout)]

    def start(self) -> None:
        if self._service is None:
            variables = node.without_settings(os.environ) | environment(self.gpus)
            self._service = start_server(_stored(self.job), variables)

    def stop(self) -> None:
        if self._service:
            self._service.child.stop(grace_seconds=20)
            self._service = None

    def check_alive(self, wait_seconds: float = 0) -> None:
        if self._service and wait_seconds:  # The run is already failing, so the server is not restarted.
            with suppress(TimeoutExpired):
                self._service.child.process.wait(wait_seconds)
                raise self._service.child.failure()
        elif self._service and self._service.has_ended():
            raise self._service.child.failure()


class PairedServer(StateSource):
    """The Compose stack's other container, which runs `draftline serve --paired`.

    The trainer writes the path of a job's file into its liveness lock. The container runs that job's server, and ends
    when the lock is released.
    """

    _started = False

    @cached_property
    def _lock(self) -> LivenessLock:
        return LivenessLock(self.job.handoff.dir, "server")

    def check_job(self) -> None:
        preflight.check_engine(self.job)

    def text_servers(self, layout: Mapping[str, Any], trainer_gpus: tuple[str, ...]) -> list[StateSource]:
        """Each container starts servers on its own GPUs."""
        job, size = self.job, layout["server.tensor_parallel"]
        text_job = job.with_values({**layout, "server.replicas": job.server.size // size})
        servers: list[StateSource] = [self if text_job.server.engine == "transformers" else PairedServer(text_job)]
        shared_gpus = {*(job.server.gpus or ())} & {*(job.train.gpus or ())}
        if len(trainer_gpus) >= size and not shared_gpus:
            servers.append(_text_server_on(trainer_gpus, self.job, layout))
        return servers

    def start(self) -> None:
        if not self._started:
            if not self._lock.wait_until_held():
                raise RunFailed(f"The server's container was not seen in {PATIENCE_SECONDS} s. See its log.")
            self._send_request(str(_stored(self.job)))
            self._started = True

    def stop(self) -> None:
        """Stops a server that is text-only or takes turns, and waits until it has left its port to the next one."""
        if self._started and (self.job.server.text_only or self.job.server.take_turns):
            self._send_request("")
            deadline = time.monotonic() + PATIENCE_SECONDS
            while any(client.is_ready() for client in self._servers) and time.monotonic() < deadline:
                time.sleep(0.2)
            self._started = False

    def _send_request(self, message: str) -> None:
        LivenessLock(self.job.handoff.dir, "trainer").write_message(message)

    def check_alive(self, wait_seconds: float = 0) -> None:
        deadline = time.monotonic() + wait_seconds
        while self._started and self._lock.is_held and time.monotonic() < deadline:
            time.sleep(0.1)
        if self._started and not self._lock.is_held:
            if message := self._lock.read_message():
                raise DraftlineError.from_json(json.loads(message))
            excerpt = error_excerpt(self.job.folder.log("server"))
            raise RunFailed("The server's container was killed or stopped.", details=excerpt)


def _text_server_on(gpus: tuple[str, ...], job: Job, layout: Mapping[str, Any]) -> ChildServer:
    replicas = max(1, len(gpus) // layout["server.tensor_parallel"]) if gpus else job.server.replicas
    address = {"server.host": "127.0.0.1", "server.port": machine.free_port(replicas)}
    return ChildServer(job.with_values({**layout, **address, "server.replicas": replicas}), gpus)


def _stored(job: Job) -> Path:
    job.write(path := job.folder.server_job(f"{'text' if job.server.text_only else 'states'}-{job.server.port}"))
    return path


def hang_report(job: Job, port: int) -> Path:
    """Returns the file by which a client asks for a restart of the run's own server on this port."""
    return job.folder.log("server").with_name(f".unanswered-{port}")


def _report_hang(job: Job, port: int) -> None:
    with suppress(OSError):  # On a full disk, the request's own failure is still reported.
        hang_report(job, port).touch()


def start_server(job_file: Path, environment: Mapping[str, str]) -> Service:
    """Starts the server of a stored job as a child."""
    job = Job.read(job_file)
    folder, port = job.folder, job.server.port
    start = partial(
        Child, "The server", ["draftline.extraction.serve", str(job_file)], environment, folder.log("server")
    )
    restarts = job.server.restarts if job.server.replicas == 1 else 0  # The child restarts its replicas itself.
    return Service(start, Client(job.own_url(port), 5).is_ready, restarts, folder.report_fault, hang_report(job, port))
