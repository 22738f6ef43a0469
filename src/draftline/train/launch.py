"""A run from start to end: the checks, the folders, the data, the server and the workers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from draftline.config import Config
from draftline.data.corpus import Corpus
from draftline.data.prepare import Report, prepare
from draftline.data.rows import check_files
from draftline.drafter.formats import format_for
from draftline.drafter.spec import DrafterSpec
from draftline.errors import RunFailed
from draftline.handoff.volume import Volume
from draftline.run import machine, preflight
from draftline.run.job import Job, Placement, data_path, resolve
from draftline.run.status import State
from draftline.run.storage import owning
from draftline.train import resume
from draftline.train.display import Display
from draftline.train.plan import Plan
from draftline.train.server import Server
from draftline.train.workers import Brief, run_workers


def launch(config: Config, with_server: bool) -> None:
    """`draftline run`, or with no server of its own, `draftline train`."""
    placement = Placement.of(config, together=with_server)
    check_files([data_path(name) for name in config.data.files])
    if with_server:
        preflight.check_server_machine(config, placement)
        config = config.with_values({"server.port": config.server.port or machine.free_port()})
    preflight.check_trainer_machine(config, placement)
    job = resolve(config, placement)
    preflight.check_trainer(job)
    format_for(DrafterSpec.of(job.config, job.target), job.target)
    if checkpoint := job.folder.latest_checkpoint():
        resume.check_settings(job, checkpoint)

    with _launcher(job, placement.server if with_server else None) as launcher:
        launcher.display.banner()
        launcher.server.start()  # it loads while the data is prepared
        launcher.train(placement.trainer)
    launcher.display.result()


def prepare_only(config: Config) -> None:
    """`draftline prepare`. It leaves the run's folder alone, and starts a server only to regenerate."""
    placement = Placement.of(config, together=True)
    check_files([data_path(name) for name in config.data.files])
    if config.data.regenerate:
        preflight.check_server_machine(config, placement)
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        own = {"run.dir": Path(scratch), "handoff.dir": Path(scratch, "states"), "server.port": machine.free_port()}
        job = resolve(config.with_values(own), placement)
        with _launcher(job, placement.server if config.data.regenerate else None) as launcher:
            corpus, _ = launcher.prepare()
            launcher.display.say(f"Prepared in {corpus.folder}")


@dataclass(frozen=True)
class _Launcher:
    job: Job
    server: Server
    display: Display

    def prepare(self) -> tuple[Corpus, Report]:
        self._report("preparing the data")
        corpus, report = prepare(self.job, self._generate, lambda done: self._report(f"prepared {done:,} rows"))
        self.display.say(str(report))
        return corpus, report

    def train(self, gpus: tuple[str, ...]) -> None:
        job, folder = self.job, self.job.folder
        corpus, report = self.prepare()
        plan = Plan(job, corpus)
        plan.check_quota()
        done = 0
        if checkpoint := folder.latest_checkpoint():
            resume.check_data(job, checkpoint, report.fingerprint)
            done = checkpoint.step
        folder.write_config(job.config, report.fingerprint)
        folder.metrics.rewind(done)
        self.display.say(
            f"{len(plan.split.training):,} documents to train on in {plan.steps:,} steps, and "
            f"{len(plan.split.validation):,} held out." + (f" Resuming after step {done:,}." if done else "")
        )

        self._await_server()
        folder.status.update(state=State.SERVER_READY, activity="starting the workers", step=done, steps=plan.steps)
        brief = Brief(job=job, corpus=str(corpus.folder), data_fingerprint=report.fingerprint, done=done)
        run_workers(brief, gpus, self._tick, self.display.say)
        if (status := folder.status.read()).state != State.DONE:
            raise KeyboardInterrupt  # a worker was signalled, and they all stopped
        self.display.show(status)

    def _generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        self._await_server()
        return self.server.generate(
            prompts, limits, lambda done: self._report(f"the target is writing responses: {done}/{len(prompts)}")
        )

    def _await_server(self) -> None:
        self.server.wait_until_ready(lambda: self._report(f"waiting for the server at {self.job.server_url}"))

    def _report(self, activity: str) -> None:
        self.job.folder.status.update(activity=activity)
        self._tick()

    def _tick(self) -> None:
        self.server.check_alive()
        self.display.show(self.job.folder.status.read())


@contextmanager
def _launcher(job: Job, server_gpus: tuple[str, ...] | None) -> Iterator[_Launcher]:
    """However it ends, our server is stopped, the volume is empty, and status.json says what happened."""
    folder, handoff = job.folder, job.config.handoff
    volume, server = Volume(handoff.dir, handoff.timeout_seconds), Server(job, server_gpus)
    with owning(folder.path, "run.dir"), owning(handoff.dir, "handoff.dir"), Display(job) as display:
        if server_gpus is not None:
            preflight.check_server(job)
        folder.start()
        folder.write_config(job.config)
        volume.sweep()
        try:
            try:
                yield _Launcher(job, server, display)
            except RunFailed:
                server.check_alive(wait_seconds=2)  # if it is dying, that is the cause
                raise
        except KeyboardInterrupt:
            folder.status.update(state=State.STOPPED, activity="stopped")
            raise
        except Exception as error:
            folder.status.fail(str(error) or repr(error), overrule=True)
            raise
        finally:
            server.stop()
            volume.sweep()
            if server_gpus is not None and handoff.dir.name.startswith("draftline-"):
                with suppress(OSError):  # only if it is empty
                    handoff.dir.rmdir()
