"""Defines where each file is in a run's folder, and finds and locks such folders."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from draftline import __version__, migrations
from draftline.errors import BadInput, RunFailed
from draftline.runs.checkpoints import Manifest, checksum, has_expected_size
from draftline.runs.gauges import read_gauges
from draftline.runs.metrics import MetricsFile
from draftline.runs.status import State, Status, StatusFile, failed
from draftline.system import node
from draftline.system.locks import PROBE_SECONDS, in_use, is_locked, locked_file, locked_folder
from draftline.system.private import open_private
from draftline.system.storage import remove_drafts, remove_drafts_in, write_atomically
from draftline.target.files import read_json

if TYPE_CHECKING:
    from draftline.runs.settings import Settings

RUN_FORMAT = 1
_LOCK, _WORKERS_LOCK = ".run.lock", ".workers.lock"
_WEIGHTS = "model.safetensors"
_ORPHAN_SECONDS = 30
KILLED = (
    "The trainer was killed outright. If nobody killed it, the kernel did, because RAM ran out: see `dmesg`. "
    "Starting it again keeps the work that it has saved."
)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def find(cls, named: Path | None) -> Self:
        """Returns the named run. Without a name, returns the live run under runs/, or else the most recent one."""
        if named:
            if not (folder := cls(node.place(named).resolve())).status.path.is_file():
                raise BadInput(f"No run has started in {folder.path}: it has no status.json.")
            return folder
        runs = node.place("runs").resolve()
        found = cls.newest_first()
        if len(live := [folder for folder in found if folder.is_live]) > 1:
            raise BadInput(f"Several runs are live. Name one: {', '.join(str(folder.path) for folder in live)}.")
        if not found:
            raise BadInput(f"No run has started in {runs}. Name a run's folder.")
        return (live or found)[0]

    @classmethod
    def containing(cls, drafter: str) -> Self | None:
        """Returns the run in whose folder this drafter or checkpoint lies, if there is one."""
        path = Path(drafter)
        folder = cls(path.parents[1] if path.parent.name == "checkpoints" else path.parent)
        belongs_to_run = path in (folder.drafter, folder.best) or path.parent.name == "checkpoints"
        return folder if belongs_to_run and path.is_absolute() and folder.config.is_file() else None

    @classmethod
    def newest_first(cls) -> list[Self]:
        """Returns the runs under runs/, starting with the one whose status changed last."""
        runs = node.place("runs").resolve()
        paths = [path for place in ("*", "*/*", "*/tuning/*") for path in runs.glob(f"{place}/status.json")]
        return [cls(path.parent) for path in sorted(paths, key=lambda path: -path.stat().st_mtime)]

    @property
    def is_live(self) -> bool:
        return is_locked(self.path) or is_locked(self.path / _LOCK)

    def check_free(self) -> None:
        if self.is_live:
            raise in_use(self.path, "run.dir")

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Locks the folder for this run, and waits until the workers of a killed run have exited.

        On NFS, a lock on a folder is seen by only one host, so a file in the folder is locked too.
        """
        taken = in_use(self.path, "run.dir")
        saving = BadInput(f"The workers of a killed run are still saving in {self.path}. Try again soon.")
        with locked_folder(self.path, "run.dir"), locked_file(self.path / _LOCK, PROBE_SECONDS, taken):
            with locked_file(self.path / _WORKERS_LOCK, _ORPHAN_SECONDS, saving):
                pass
            yield

    def enter_as_worker(self) -> None:
        """Holds the workers' lock until this process ends. A worker may outlive its launcher to save a checkpoint.

        The workers share the lock, and filelock has no shared `flock`.
        """
        fcntl.flock(os.open(self.path / _WORKERS_LOCK, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_SH)

    def observe(self) -> Status:
        """Returns the status, corrected for a run that was killed or is frozen and so can't update status.json."""
        live, status = self.is_live, self.status.read_strictly()
        if status.state.is_final:
            return status
        if live:
            launcher = read_gauges(self.gauges("trainer").parent).get("trainer")
            is_stalled = status.is_overdue or (launcher and not launcher.is_fresh)
            return status.model_copy(update={"state": State.STALLED}) if is_stalled else status
        return status.model_copy(update=failed(RunFailed(KILLED)))

    @property
    def stop_request(self) -> Path:
        return self.path / ".stop"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def drafter(self) -> Path:
        return self.path / "drafter"

    @property
    def best(self) -> Path:
        """The export of the best step. It exists only if the best step is not the last one, which is in `drafter`."""
        return self.path / "best"

    @property
    def exported_drafter(self) -> Path | None:
        """The best drafter that this run has exported."""
        return next((path for path in (self.best, self.drafter) if path.is_dir()), None)

    def trained_drafter(self) -> Path | None:
        """Returns that drafter, after checking its weights."""
        if drafter := self.exported_drafter:
            self._check_drafter(drafter)
        return drafter

    def step_in(self, drafter: Path) -> int | None:
        """Returns the step that `drafter` or `best` holds, or None if there is no such folder."""
        config = read_json(str(drafter), "config.json")
        return migrations.drafter_step(config, max(self.metrics.validations(), default=0)) if config else None

    @classmethod
    def check_if_recorded(cls, drafter: str) -> None:
        """Refuses a drafter that lies in a run's folder, if it no longer has the checksum that the run recorded."""
        if (folder := cls.containing(drafter)) and folder._recorded_checksum(Path(drafter)) is not None:
            folder._check_drafter(Path(drafter))

    def _check_drafter(self, drafter: Path) -> None:
        if problem := self.drafter_damage(drafter):
            raise BadInput(f"{problem} Start that run again, and it is written from its checkpoint.")

    @property
    def drafter_checksums(self) -> Path:
        return self.path / "checksums.json"

    def record_drafters(self) -> None:
        sums = {path.name: checksum(path / _WEIGHTS) for path in (self.drafter, self.best) if path.is_dir()}
        write_atomically(self.drafter_checksums, json.dumps(sums) + "\n")

    def drafter_damage(self, drafter: Path) -> str | None:
        """Reads `drafter` or `best`, and says how it is damaged. Without a recorded checksum, only its form counts."""
        recorded = self._recorded_checksum(drafter)
        with suppress(FileNotFoundError, ValueError):
            json.loads((drafter / "config.json").read_bytes())
            if has_expected_size(drafter / _WEIGHTS) if recorded is None else checksum(drafter / _WEIGHTS) == recorded:
                return None
        return f"{drafter} is damaged: a file is missing, changed or cut short."

    def _recorded_checksum(self, drafter: Path) -> int | None:
        with suppress(FileNotFoundError, ValueError, AttributeError):  # A damaged record counts as none.
            return json.loads(self.drafter_checksums.read_bytes()).get(drafter.name)
        return None

    def discard_damaged_drafters(self) -> list[str]:
        """Deletes the drafters that are damaged and can be written again, and returns what was wrong with them."""
        drafters = [path for path in (self.drafter, self.best) if path.is_dir() and self.checkpoints()]
        problems = {path: problem for path in drafters if (problem := self.drafter_damage(path))}
        for path in problems:
            shutil.rmtree(path)
        self.drafter_checksums.unlink(missing_ok=True)  # This start may replace the drafters.
        return list(problems.values())

    @property
    def job(self) -> Path:
        """The job of the latest start, which its child processes read."""
        return self.path / "job.json"

    def server_job(self, name: str) -> Path:
        """The job of one of this start's servers. It may differ in its port, its size, and whether it gives states."""
        return self.path / f".server-{name}.json"

    @property
    def diverged(self) -> Path:
        """This file exists from a divergence until the run finishes. It allows a resume with a lower learning rate."""
        return self.path / ".diverged"

    @property
    def rows(self) -> Path:
        """The folder with the rows that the run began with, and the documents that the target has written for them."""
        return self.path / "rows"

    @property
    def regenerated(self) -> Path:
        return self.path / "regenerated.jsonl"

    @property
    def trained_prompts(self) -> Path:
        return self.path / "trained_prompts.npy"

    @property
    def held_out(self) -> Path:
        return self.path / "held_out.jsonl"

    @property
    def comparison(self) -> MetricsFile:
        return MetricsFile(self.path / "comparison.jsonl")

    @property
    def verdict(self) -> Path:
        return self.path / "verdict.json"

    @property
    def serving(self) -> Path:
        return self.path / "serving.json"

    @property
    def bench(self) -> Path:
        return self.path / "bench"

    @property
    def status(self) -> StatusFile:
        return StatusFile(self.path / "status.json")

    @property
    def metrics(self) -> MetricsFile:
        return MetricsFile(self.path / "metrics.jsonl")

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def gauges(self, service: str) -> Path:
        return self.path / "gauges" / f"{service}.json"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoints(self) -> list[Path]:
        """Returns the finished checkpoints, oldest first."""
        return sorted(self.path.glob("checkpoints/step-" + "[0-9]" * 8))

    def latest_checkpoint(self) -> Manifest | None:
        """Returns the newest checkpoint manifest that can be read."""
        return next(filter(None, map(Manifest.read, reversed(self.checkpoints()))), None)

    def unreadable_checkpoints(self) -> list[Path]:
        """Returns the checkpoints whose manifests are damaged. One that a live run has just deleted does not count."""
        return [path for path in self.checkpoints() if not Manifest.read(path) and path.exists()]

    def checkpoint_warnings(self) -> list[str]:
        return [
            f"WARNING: {path} has a damaged manifest.json, and is left out." for path in self.unreadable_checkpoints()
        ]

    def report_fault(self, text: str) -> None:
        """Logs a fault for the launcher to show, so that the user sees it even if the run recovers."""
        self.append_to_log("faults", text)

    def append_to_log(self, name: str, text: str) -> bool:
        """Returns whether the line was written. A log that can't be written must not end the run."""
        try:
            with open_private(self.log(name), "a", encoding="utf-8") as log:
                log.write(text + "\n")
        except OSError:
            return False
        return True

    def note_idle_start(self) -> None:
        """Records the time of a start that found the run finished, without changing any file's contents."""
        (self.path / _LOCK).touch()

    def has_started_since(self, moment: float) -> bool:
        """Returns whether the folder describes a start that was made since then, and not an earlier one."""
        status, lock = self.status.read(), self.path / _LOCK
        is_idle_start = status.state == State.DONE and lock.exists() and lock.stat().st_mtime >= moment
        return status.started >= moment or is_idle_start

    def start(self, **progress: Any) -> None:
        """Clears the status and logs of the previous start, so that nothing stale is read. The results are kept.

        `progress` holds the values that the new status begins with.
        """
        outputs = [path for path in (self.config, self.drafter, self.best, self.metrics.path) if path.exists()]
        if outputs and not self.status.path.exists() and not self.checkpoints():
            raise BadInput(f"{self.path} is not a run's folder, and {outputs[0].name} would be lost. Change run.dir.")
        logs = self.log("run").parent
        logs.mkdir(exist_ok=True)
        stale_logs = (
            *map(self.log, ("run", "server", "faults", "compare", "export")),
            *logs.glob("worker-*.log"),
            *logs.glob("stacks-*.log"),
        )
        for stale in (
            self.stop_request,
            *stale_logs,
            *self.path.glob(".status.json.*"),
            *self.path.glob(".server-*.json"),
            *self.path.glob("gauges/*.json"),
        ):
            stale.unlink(missing_ok=True)
        self.remove_leftovers()
        self.status.reserve_space()  # A start that could not record its own failure ends here.
        self.status.reset(**progress)

    def remove_leftovers(self) -> None:
        """Removes the status' spare files, and what killed processes have left unfinished. Lock the folder first."""
        self.status.release_space()
        for path in (self.drafter, self.best, self.metrics.path, self.trained_prompts):
            remove_drafts(path)
        remove_drafts_in(self.rows)
        for unfinished in self.path.glob("checkpoints/.*step-*"):  # These were being written or deleted.
            shutil.rmtree(unfinished, ignore_errors=True)

    def read_settings(self) -> "Settings":
        # This method and the next import the config only when they run, so that `draftline status` starts quickly.
        from draftline.config.load import read_values
        from draftline.config.schema import by_section
        from draftline.runs.settings import Settings

        advice = "Start that run again with the command that began it, and the file is written again."
        try:
            sections = read_values(self.config)
            recorded = sections.pop("recorded")
            beyond = by_section(recorded["settings"])
            return Settings.model_validate({name: keys | beyond.get(name, {}) for name, keys in sections.items()})
        except (KeyError, TypeError):  # A file that was cut short may be valid YAML, but it lacks its last section.
            raise BadInput(f"{self.config} has been cut short, or was not written by a run. {advice}") from None
        except (BadInput, ValueError) as error:
            raise BadInput(f"{self.config} is damaged. {advice}\n{error}") from None

    def write_config(self, settings: "Settings", chosen: Sequence[str], data_fingerprint: str | None = None) -> None:
        """Writes the settings as a config that can be run again, with the versions of the main packages."""
        import yaml

        from draftline.config.schema import FIXED_DEFAULTS, by_section
        from draftline.system import machine

        packages, values = ("torch", "transformers", "deepspeed", "vllm"), settings.flat()
        recorded = {
            "format": RUN_FORMAT,
            "versions": {"draftline": __version__} | {name: machine.installed(name) for name in packages},
            "data_fingerprint": data_fingerprint,
            "chosen": list(chosen),
            "settings": {key: values.pop(key) for key in sorted(values.keys() - FIXED_DEFAULTS.keys())},
        }
        text = yaml.safe_dump(by_section(values) | {"recorded": recorded}, sort_keys=False, allow_unicode=True)
        write_atomically(self.config, text)


def short_names(folders: Sequence[RunFolder]) -> list[str]:
    """Returns a name for each run, with as many of its path's last parts as are needed to tell the runs apart."""
    parts = 1
    while len({folder.path.parts[-parts:] for folder in folders}) < len({*folders}):
        parts += 1
    return [str(Path(*folder.path.parts[-parts:])) for folder in folders]
