"""What every stage runs in: a locked run folder, a source of hidden states, and the display."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from draftline.config import Config
from draftline.data.corpus import Corpus
from draftline.data.prepare import Report, prepare
from draftline.data.rows import check_sources
from draftline.errors import DraftlineError, RunFailed
from draftline.hidden_states.pool import Pool, retry
from draftline.hidden_states.sources import StateSource, choose_source
from draftline.hidden_states.volume import Volume
from draftline.jobs import preflight
from draftline.jobs.job import Job, volume_dir
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch.display import Display
from draftline.launch.doctor.memory import gpus_per_server
from draftline.runs.folder import RunFolder
from draftline.runs.status import State
from draftline.system import machine
from draftline.system.known_failures import explain
from draftline.system.storage import locked_folder
from draftline.system.threads import in_order

# Work that needs only text from the target needs no hidden states, and so no starting drafter to choose their layers.
TEXT_ONLY = {"server.text_only": True, "handoff.offline": None, "drafter.init": None}


@dataclass
class StageContext:
    job: Job
    source: StateSource
    display: Display

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.source.clients)

    def prepare(self) -> tuple[Corpus, Report]:
        self.report("preparing the data")
        corpus, report = prepare(self.job, self._generate, lambda done: self.report(f"prepared {done:,} rows"))
        self.display.say(str(report))
        return corpus, report

    def respond(self, prompt: list[int], limit: int, temperature: float = 0) -> list[int]:
        handoff = self.job.config.handoff
        tokens, states_path = retry(lambda: self.pool.generate(prompt, limit, temperature), self.pool, handoff)
        if states_path:
            Volume(handoff.dir, handoff.timeout_seconds).discard(states_path)
        return tokens

    def _generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        self.await_server()
        responses: list[list[int]] = []
        responses += in_order(
            lambda request: self.respond(*request),
            zip(prompts, limits, strict=True),
            256,
            lambda: self.report(f"the target is writing responses: {len(responses)}/{len(prompts)}"),
        )
        return responses

    def fetch_states(self, input_ids: list[int]) -> Path:
        """Returns the file with a document's hidden states, which the caller must move or delete."""
        handoff = self.job.config.handoff
        volume = Volume(handoff.dir, handoff.timeout_seconds)
        return retry(lambda: volume.await_file(self.pool.request_states(input_ids)), self.pool, handoff)

    def await_server(self, or_some: bool = False) -> None:
        activity = f"waiting for the server at {', '.join(self.job.server_urls)} to load {self.job.target.name}"
        self.source.wait_until_ready(lambda: self.report(activity), or_some)

    def report(self, activity: str) -> None:
        self.job.folder.status.update(activity=activity)
        self.tick()

    def tick(self) -> None:
        """Long work calls this several times a second, to notice a server's exit and to refresh the display."""
        self.source.check_alive()
        self.display.show(self.job.folder.status.read())


@contextmanager
def open_context(job: Job, source: StateSource) -> Iterator[StageContext]:
    """However the block ends, the source is stopped, the volume is emptied, and status.json says what happened."""
    folder, handoff = job.folder, job.config.handoff
    volume = Volume(handoff.dir, handoff.timeout_seconds)
    with folder.owned(), locked_folder(handoff.dir, "handoff.dir"), Display(job) as display:
        if source.is_child:
            preflight.check_port(job)
        folder.start()
        folder.write_config(job.config)
        volume.sweep()
        try:
            try:
                with _watching_stop_requests(folder):
                    yield StageContext(job, source, display)
            except RunFailed as error:
                raise source.root_cause(error) from None
        except KeyboardInterrupt:
            folder.status.update(state=State.STOPPED, activity="stopped")
            raise
        except Exception as error:
            display.show_faults()
            cause = explain(str(error) or repr(error))
            exit_status = error.exit_status if isinstance(error, DraftlineError) else 1
            display.record(f"draftline: {cause}")
            with suppress(OSError):  # The disk may be full.
                folder.status.fail(cause, exit_status, overrule=True)
            raise
        finally:
            source.stop()
            volume.sweep(and_remove=source.is_child)


@contextmanager
def temporary_context(config: Config, needs_server: bool = True, states: Path | None = None) -> Iterator[StageContext]:
    """This is for work outside a run, which gets a temporary folder. Its server starts when it is first awaited."""
    source = choose_source(config, "own" if needs_server else "foreign")
    placement = replace(Placement.of(config, together=True), shared=False)  # There is no trainer to share a GPU with.
    check_sources(config.data.sources)
    source.check_machine(config, placement)
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        states = volume_dir(config) if needs_server and not source.is_child else states or Path(scratch, "states")
        own = {"run.dir": Path(scratch), "handoff.dir": states, "server.port": machine.free_port(config.server.size)}
        job = resolve(config.with_values(own | {"server.host": "127.0.0.1"}), placement)
        with open_context(job, source(job, placement.server)) as context:
            yield context


def on_every_gpu(config: Config) -> Config:
    """Gives the server the GPUs that are listed for either service, or else all that are visible."""
    visible = () if config.run.device == "cpu" else machine.visible_gpus()
    if not visible or not choose_source(config).is_local:
        return config
    server, trainer = config.server.gpus, config.train.gpus
    gpus = tuple(dict.fromkeys((*server, *trainer))) if server and trainer else None
    size = gpus_per_server(resolve(config, Placement.of(config, together=True)))
    replicas = max(1, len(gpus or visible) // size)
    values = {"gpus": gpus and gpus[: replicas * size], "replicas": replicas, "tensor_parallel": size}
    return config.with_values({f"server.{key}": value for key, value in values.items()} | {"train.gpus": None})


@contextmanager
def _watching_stop_requests(folder: RunFolder) -> Iterator[None]:
    """Turns the file that `draftline stop` makes into a SIGTERM."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(0.2):
            if folder.stop_request.exists():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=watch, name="stop requests", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
