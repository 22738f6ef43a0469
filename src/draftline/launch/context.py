"""Provides what every stage needs: a locked run folder, a source of hidden states, and the display."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from draftline.config import Config
from draftline.errors import DraftlineError, RunFailed, Stopped
from draftline.hidden_states.sources import StateSource, choose_source
from draftline.hidden_states.volume import Volume
from draftline.jobs import preflight
from draftline.jobs.defaults import volume_dir
from draftline.jobs.job import Job
from draftline.jobs.layout import text_layout
from draftline.jobs.placement import Placement, environment, usable_gpus
from draftline.jobs.resolve import resolve
from draftline.launch.display import Display
from draftline.runs.folder import RunFolder
from draftline.runs.status import Stage, State
from draftline.system import machine, node
from draftline.system.known_failures import explain, recognise
from draftline.system.locks import locked_folder
from draftline.system.printable import printable
from draftline.system.processes import Child
from draftline.system.storage import full_disk_error

# Work that needs only text from the target needs no hidden states, and so no starting drafter to choose their layers.
TEXT_ONLY = {"server.text_only": True, "handoff.offline": None, "drafter.init": None}


@dataclass
class StageContext:
    job: Job
    source: StateSource
    display: Display
    _text_servers: list[StateSource] = field(default_factory=list)  # These run only during regeneration.

    def start_text_servers(self, servers: list[StateSource]) -> None:
        self._text_servers = [server for server in servers if server is not self.source]
        for server in servers:
            server.start()

    def stop_text_servers(self) -> None:
        while self._text_servers:
            self._text_servers.pop().stop()

    def await_server(self, source: StateSource | None = None, or_some: bool = False, tokens: int | None = None) -> None:
        """`tokens` is the length of the longest document, if that is known."""
        source = source or self.source
        source.wait_until_ready(lambda: self.report(source.job.waiting_for_server), or_some, tokens)

    def enter_stage(self, stage: Stage) -> None:
        if self.job.folder.status.read().stage != stage:
            self.job.folder.status.update(
                stage=stage, stage_started=time.time(), stage_progress=None, activity=f"starting the {stage} stage"
            )

    def run_child(self, name: str, module: Sequence[str], gpus: tuple[str, ...] = ()) -> None:
        """Runs a module to its end, with its output in the log of that name."""
        variables = node.without_settings(os.environ) | environment(gpus)
        child = Child(f"The {name} stage", module, variables, self.job.folder.log(name))
        try:
            while child.exit_status is None:
                self.tick()
                time.sleep(0.1)
        finally:
            child.stop(grace_seconds=5)
        if child.exit_status:
            raise child.failure()

    def report(self, activity: str, **changes: Any) -> None:
        self.job.folder.status.update(activity=activity, **changes)
        self.tick()

    def tick(self) -> None:
        """Long work calls this several times a second, to notice a server's exit and to refresh the display."""
        for source in (self.source, *self._text_servers):
            source.check_alive()
        self.display.show(self.job.folder.status.read())

    def root_cause(self, error: DraftlineError) -> DraftlineError:
        error = (self._text_servers or [self.source])[-1].root_cause(error)
        # On a full disk, a child process can't even write to its log why it has ended.
        if not recognise(str(error), type(error)) and (refusal := full_disk_error(self.job.folder.path)):
            return error.passed_on(f"Can't write in {self.job.folder.path}: {refusal.strerror}.")
        return error


@contextmanager
def open_context(job: Job, source: StateSource, **progress: Any) -> Iterator[StageContext]:
    """Locks the run's folder and yields its context.

    However the block ends, the source is stopped, the volume is emptied, and status.json records what happened.
    `progress` holds the values that the status begins with.
    """
    folder, handoff = job.folder, job.handoff
    volume = Volume(handoff.dir, handoff.timeout_seconds)
    with folder.owned(), locked_folder(handoff.dir, "handoff.dir", private=True), Display(job) as display:
        if source.is_child:
            preflight.check_port(job)
        folder.start(**progress)
        context = StageContext(job, source, display)
        try:
            job.write(folder.job)
            if not folder.checkpoints():  # Otherwise the file is kept until the data shows that the run can be resumed.
                folder.write_config(job.settings, job.chosen)
            volume.sweep()
            try:
                with _watching_stop_requests(folder):
                    yield context
            except RunFailed as error:
                raise context.root_cause(error) from None
        except KeyboardInterrupt:
            folder.status.update(state=State.STOPPED, activity="stopped", exit_status=Stopped.exit_status)
            raise
        except Exception as error:
            display.show_faults()
            explained = explain(error if isinstance(error, DraftlineError) else RunFailed(str(error) or repr(error)))
            is_logged = folder.append_to_log("run", printable(f"draftline: {explained}"))
            with suppress(OSError):  # The disk may be full, and that must not hide the first error.
                folder.status.fail(explained, overrule=True, error_is_logged=is_logged)
            raise
        finally:
            context.stop_text_servers()
            source.stop()
            volume.sweep(and_remove=source.is_child)
            folder.remove_leftovers()


@contextmanager
def temporary_context(config: Config, needs_server: bool = True, states: Path | None = None) -> Iterator[StageContext]:
    """Yields a context in a temporary folder, for work outside a run. Its server starts when it is first awaited."""
    source = choose_source(config, "own" if needs_server else "foreign")
    placement = replace(Placement.of(config, together=True), shared=False)  # There is no trainer to share a GPU with.
    source.check_machine(config, placement)
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        if needs_server and not source.is_child:
            states = volume_dir(config)
        elif states is None:
            states = Path(scratch, "states")
        port = machine.free_port(config.server.size)
        overrides = {"run.dir": Path(scratch), "handoff.dir": states, "server.host": "127.0.0.1", "server.port": port}
        job = resolve(config.with_values(overrides), placement)
        with open_context(job, source(job, placement.server)) as context:
            yield context


def on_every_gpu(config: Config) -> Config:
    """Gives the server the GPUs that are listed for either service, or else all that are visible."""
    visible = usable_gpus(config)
    if not visible or not choose_source(config).is_local:
        return config
    server, trainer = config.server.gpus, config.train.gpus
    gpus = tuple(dict.fromkeys((*server, *trainer))) if server and trainer else None
    layout = text_layout(resolve(config, Placement.of(config, together=True)))
    size = layout["server.tensor_parallel"]
    replicas = max(1, len(gpus or visible) // size)
    values = {"gpus": gpus and gpus[: replicas * size], "replicas": replicas, "tensor_parallel": size}
    values["text_sequences"] = layout["server.text_sequences"]
    return config.with_values({f"server.{key}": value for key, value in values.items()} | {"train.gpus": None})


@contextmanager
def _watching_stop_requests(folder: RunFolder) -> Iterator[None]:
    """Turns the file that `draftline stop` makes into a SIGTERM, for as long as the file is there."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.2):
            if folder.stop_request.exists():
                os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="stop requests", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
