"""With no trainer to make room for, every GPU gets a server."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from draftline.config import Config
from draftline.data.corpus import Corpus
from draftline.data.prepare import Report, prepare
from draftline.data.rows import check_sources
from draftline.errors import DraftlineError, RunFailed
from draftline.hidden_states.sources import OwnServer, Server
from draftline.hidden_states.volume import Volume
from draftline.jobs import preflight, resume
from draftline.jobs.job import Job, volume_dir
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch.cluster import Cluster
from draftline.launch.display import Display
from draftline.launch.doctor.memory import gpus_per_server
from draftline.launch.trackers import trackers
from draftline.launch.workers import run_workers
from draftline.runs.folder import RunFolder
from draftline.runs.status import State
from draftline.system import machine
from draftline.system.known_failures import explain
from draftline.system.storage import locked_folder
from draftline.train.args import WorkerArgs
from draftline.train.plan import DataPlan

FOR_TEXT_ALONE = {"server.text_only": True, "handoff.offline": None, "drafter.init": None}  # no states, and so no taps


@contextmanager
def temporary_context(
    config: Config, needs_server: bool = True, states: Path | None = None
) -> Iterator["StageContext"]:
    """Work that is no run, and so has a temporary folder. Its server starts when it is first awaited."""
    placement = replace(Placement.of(config, together=True), shared=False)  # with no trainer
    own_server = needs_server and config.has_own_server
    check_sources(config.data.sources)
    if own_server:
        preflight.check_server_machine(config, placement)
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        states = volume_dir(config) if needs_server and not own_server else states or Path(scratch, "states")
        own = {"run.dir": Path(scratch), "handoff.dir": states, "server.port": machine.free_port(config.server.size)}
        job = resolve(config.with_values(own | {"server.host": "127.0.0.1"}), placement)
        with open_context(job, OwnServer(job, placement.server) if own_server else Server(job)) as launcher:
            yield launcher


@dataclass(frozen=True)
class StageContext:
    job: Job
    server: Server
    display: Display

    def prepare(self) -> tuple[Corpus, Report]:
        self.report("preparing the data")
        corpus, report = prepare(self.job, self._generate, lambda done: self.report(f"prepared {done:,} rows"))
        self.display.say(str(report))
        return corpus, report

    def train(self, gpus: tuple[str, ...], cluster: Cluster | None = None) -> None:
        job, folder = self.job, self.job.folder
        corpus, report = self.prepare()
        plan = self._plan(corpus)
        done = self._go_back_to_a_checkpoint(report.fingerprint)
        self.display.say(
            f"{len(plan.split.training):,} documents to train on in {plan.steps:,} steps, and "
            f"{len(plan.split.validation):,} held out." + (f" Resuming after step {done:,}." if done else "")
        )

        self.await_server(or_some=True)
        folder.status.update(state=State.SERVER_READY, activity="starting the workers", step=done, steps=plan.steps)
        args = WorkerArgs(job=job, corpus=str(corpus.folder), data_fingerprint=report.fingerprint, done=done)
        with trackers(job, done):
            if cluster:
                self._run_on(cluster, args, gpus)
            else:
                run_workers(args, gpus, self._tick, self.display.say)
        if (status := folder.status.read()).state != State.DONE:
            raise KeyboardInterrupt  # a worker was signalled, and they all stopped
        self.display.show(status)

    def _plan(self, corpus: Corpus) -> DataPlan:
        plan = DataPlan(self.job, corpus)
        plan.check_quota()
        if offline := self.job.config.handoff.offline:
            self._check_offline(offline, corpus)
        if plan.passes > self.job.config.train.passes:
            self.display.say(f"Taking {plan.passes} passes over each document, to reach train.min_steps.")
        return plan

    def _go_back_to_a_checkpoint(self, data_fingerprint: str) -> int:
        """Returns its step, or 0."""
        job, folder = self.job, self.job.folder
        self.report("checking the checkpoints")
        if checkpoint := resume.last_whole_checkpoint(folder, self.display.say):
            resume.check_settings(job, checkpoint)
            resume.check_data(job, checkpoint, data_fingerprint)
            if any(job.config.drafter.windows) and not checkpoint.checksums:  # which came with the correction
                self.display.say(
                    "This run counted its windows from the anchor. It now counts from each slot, as vLLM does."
                )
        folder.write_config(job.config, data_fingerprint)
        folder.metrics.rewind(done := checkpoint.step if checkpoint else 0)
        return done

    def _run_on(self, cluster: Cluster, args: WorkerArgs, gpus: tuple[str, ...]) -> None:
        def tick() -> None:
            cluster.check_others()
            self._tick()

        try:
            run_workers(cluster.lead(args), gpus, tick, self.display.say)
        except RunFailed:
            cluster.check_others(wait_seconds=1)  # our worker may only have lost one that died elsewhere
            raise

    def _check_offline(self, folder: Path, corpus: Corpus) -> None:
        from draftline.hidden_states.offline import OfflineStore, Provenance

        if provenance := Provenance.read(folder):
            provenance.check(self.job, folder)
        OfflineStore(self.job, folder).check_holds(corpus[index].input_ids for index in range(len(corpus)))
        if not provenance:
            self.display.say(f"{folder} doesn't say which target and layers it is from. The probe will show that.")

    def _generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        self.await_server()
        return self.server.generate(
            prompts, limits, lambda done: self.report(f"the target is writing responses: {done}/{len(prompts)}")
        )

    def await_server(self, or_some: bool = False) -> None:
        urls = ", ".join(self.job.server_urls)
        self.server.wait_until_ready(
            lambda: self.report(f"waiting for the server at {urls} to load {self.job.target.name}"), or_some
        )

    def report(self, activity: str) -> None:
        self.job.folder.status.update(activity=activity)
        self._tick()

    def _tick(self) -> None:
        self.server.check_alive()
        self.display.show(self.job.folder.status.read())


@contextmanager
def open_context(job: Job, server: Server) -> Iterator[StageContext]:
    """However it ends, our server is stopped, the volume is empty, and status.json says what happened."""
    folder, handoff, own = job.folder, job.config.handoff, isinstance(server, OwnServer)
    volume = Volume(handoff.dir, handoff.timeout_seconds)
    with folder.owned(), locked_folder(handoff.dir, "handoff.dir"), Display(job) as display:
        if own:
            preflight.check_port(job)
        folder.start()
        folder.write_config(job.config)
        volume.sweep()
        try:
            try:
                with _watching_stop_requests(folder):
                    yield StageContext(job, server, display)
            except RunFailed as error:
                raise server.root_cause(error) from None
        except KeyboardInterrupt:
            folder.status.update(state=State.STOPPED, activity="stopped")
            raise
        except Exception as error:
            display.show_faults()
            cause = explain(str(error) or repr(error))
            exit_status = error.exit_status if isinstance(error, DraftlineError) else 1
            display.record(f"draftline: {cause}")
            with suppress(OSError):  # the disk may be full
                folder.status.fail(cause, exit_status, overrule=True)
            raise
        finally:
            server.stop()
            volume.sweep(and_remove=own)


@contextmanager
def _watching_stop_requests(folder: RunFolder) -> Iterator[None]:
    """Turns the file that `draftline stop` makes into a SIGTERM."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.2):
            if folder.stop_request.exists():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=watch, name="stop requests", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def on_every_gpu(config: Config) -> Config:
    """Those that the config or .env lists for either service, or else all that are visible."""
    visible = () if config.run.device == "cpu" else machine.visible_gpus()
    if not visible or config.server.urls:
        return config
    server, trainer = config.server.gpus, config.train.gpus
    gpus = tuple(dict.fromkeys((*server, *trainer))) if server and trainer else None
    size = gpus_per_server(resolve(config, Placement.of(config, together=True)))
    replicas = max(1, len(gpus or visible) // size)
    values = {"gpus": gpus and gpus[: replicas * size], "replicas": replicas, "tensor_parallel": size}
    return config.with_values({f"server.{key}": value for key, value in values.items()} | {"train.gpus": None})
