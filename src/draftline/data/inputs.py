"""Gives a job the rows of each part of its data: from the snapshots that its run has kept, or else from the files."""

import shlex
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from draftline.config import Config
from draftline.config.schema import Source, as_source
from draftline.data.corpus import MAIN, REPLAY
from draftline.data.rows import check_sources
from draftline.data.snapshot import Snapshot, SourceRows, draw, read_index, take, write_index
from draftline.data.sources import local_files
from draftline.data.split import MOST_HELD_OUT
from draftline.data.traffic import check_target, is_from
from draftline.errors import BadInput
from draftline.jobs.defaults import for_replay
from draftline.jobs.job import Job
from draftline.jobs.resolve import placed
from draftline.runs.folder import RunFolder
from draftline.runs.settings import DataSettings
from draftline.system import node
from draftline.system.printable import printable
from draftline.system.storage import make_folder, writing_to

EXTRACTED_ROWS = ".rows"  # where `draftline extract` keeps its snapshots, in handoff.offline
_OTHER_REPLAY = "Name the old data in data.replay_files, or go without replay with data.replay_share=0."


@dataclass(frozen=True)
class Inputs:
    job: Job  # Its data.replay_files are only those that have rows to replay.
    parts: dict[str, Snapshot]  # by name, with the job's own data last
    notice: str | None = None  # It says that the files no longer have the rows that are used.

    @property
    def regenerates(self) -> bool:
        return any(snapshot.regenerates for snapshot in self.parts.values())

    def job_for(self, name: str) -> Job:
        """Returns a job whose `data.files` are the files of this part."""
        snapshot = self.parts[name]
        files = tuple(rows.source for rows in snapshot.sources)
        values = {"files": files, "max_samples": snapshot.limit, "regenerate": snapshot.regenerates}
        return self.job.with_values({f"data.{key}": value for key, value in values.items()})

    def differ_from(self, folder: Path) -> bool:
        """Returns whether the folder has kept other rows than these."""
        kept = [snapshot.digest for snapshot in read_index(folder).values()]
        return bool(kept) and kept != [snapshot.digest for snapshot in self.parts.values()]

    def keep(self, folder: Path, beside: Collection[str] | None = None) -> None:
        """Stores the snapshots. If the names `beside` them are given, all else in the folder is deleted."""
        make_folder(folder, "run.dir", private=True)
        for snapshot in self.parts.values():
            if not snapshot.opened(folder):
                snapshot.store(folder)
        write_index(folder, self.parts)
        wanted = {"index.json", *(f"{snapshot.digest}.rows" for snapshot in self.parts.values()), *(beside or ())}
        for path in folder.iterdir():
            if path.name not in wanted and not path.is_dir():
                path.unlink()
            elif path.name not in wanted and beside is not None:
                shutil.rmtree(path)


class Reader:
    """Reads each source at most once, however often a command asks for a job's rows."""

    def __init__(self, config: Config, resumes: bool = True, downloads: bool = True) -> None:
        """A command that `resumes` goes on with the rows that its run has kept. Any other takes the newest rows."""
        self._config, self._downloads, run = config, downloads, RunFolder(config.run_dir)
        self._sources = (*config.data.files, *config.data.validation_files, *(config.data.replay_files or ()))
        names = filter(None, (as_source(entry).path for entry in self._sources))
        self._links = {str(node.data_path(name)): str(node.place(name)) for name in names}
        # If bad input has ended a run before its first checkpoint, the user may have mended the files since.
        was_refused = not run.checkpoints() and run.status.path.is_file() and run.status.read().exit_status == 2
        self._binding = [run.rows] * (resumes and not was_refused)
        if resumes and config.handoff.offline:
            self._binding.append(node.place(config.handoff.offline) / EXTRACTED_ROWS)
        self._earlier = _earlier_run(config.drafter.init)
        # These are used only for files that are gone.
        self._spare = [run.rows, *([self._earlier.rows] if self._earlier else [])]
        self._found: dict[str, tuple[Snapshot, Path | None]] = {}

    def check(self) -> None:
        """Checks the start of each file that has to be read, so that a wrong path or form is found at once."""

        def is_kept(source: Source) -> bool:
            return any(self._is_same_entry(rows, source) for rows in (kept if local_files(source) else kept + spare))

        kept, spare = (
            [rows for folder in folders for snapshot in read_index(folder).values() for rows in snapshot.sources]
            for folders in (self._binding, self._spare)
        )
        if not self._config.data.files:
            check_sources(())
        if sources := [source for source in map(as_source, self._sources) if not is_kept(placed(source))]:
            check_sources(sources)

    def check_replay(self, job: Job) -> None:
        """Refuses a warm start whose old data can't be had. A run that has kept its replay no longer needs that."""
        if not _inherits_replay(job) or job.folder.checkpoints():
            return
        if not self._earlier:
            raise BadInput(f"{job.drafter.init} is not in a run's folder, so its data is not known. {_OTHER_REPLAY}")
        if self._earlier.rows.is_dir():
            return
        if gone := [source.name for source in job.data.replay_files if source.path and not local_files(source)]:
            raise BadInput(
                f"The data of {self._earlier.path} can't be replayed, because it is not here: {', '.join(gone)}. "
                f"{_OTHER_REPLAY}"
            )

    def own_rows(self, job: Job) -> Snapshot:
        """Returns the rows of data.files."""
        return self._rows(job, job.data.files, job.data.max_samples)

    def read(self, job: Job) -> Inputs:
        data, main = job.data, self.own_rows(job)
        parts = {name: self._rows(job, (source,), data.max_samples) for name, source in _named(data.validation_files)}
        if data.replay_files and data.replay_share:
            limit = _replayed_rows(data, len(main) + len(main.gaps))
            inherited = self._inherited(job, main, limit) if _inherits_replay(job) else None
            replay = self._rows(job, data.replay_files, limit) if inherited is None else inherited
            if inherited is not None:
                job = job.with_values({"data.replay_files": _entries(replay)})
            if len(replay):
                parts[REPLAY] = replay
            elif "data.replay_share" in job.chosen:
                job = job.with_values({"data.replay_share": 0.0})
            offered = sum(min(rows.rows, rows.source.count or rows.rows) for rows in replay.sources)
            job = for_replay(job, len(replay), offered, len(main))
        return Inputs(job, parts | {MAIN: main}, self._notice())

    def _rows(self, job: Job, sources: Sequence[Source], limit: int | None) -> Snapshot:
        if (request := repr((sources, limit))) not in self._found:
            is_gone = any(source.path and not local_files(source) for source in sources)
            kept = (
                (snapshot, folder)
                for folder in self._binding + self._spare * is_gone
                for stored in read_index(folder).values()
                if (named := self._if_named(stored, sources, limit, job.run.seed))
                and (snapshot := named.opened(folder))
            )
            self._found[request] = next(kept, None) or (self._take(job, sources, limit), None)
        snapshot = self._found[request][0]
        for rows in snapshot.sources:
            check_target(rows.recorded, job.target)
        snapshot = snapshot.with_sources(regenerate=job.data.regenerate and not snapshot.is_recorded)
        return replace(snapshot, sources=[replace(rows, link=self._link(rows.source)) for rows in snapshot.sources])

    def _take(self, job: Job, sources: Sequence[Source], limit: int | None) -> Snapshot:
        if not self._downloads and not (sources and all(local_files(one, job.data.cache_dir) for one in sources)):
            raise BadInput("The data is not on this machine.")
        return take(sources, limit, job.run.seed, job.data.cache_dir)

    def _if_named(self, kept: Snapshot, sources: Sequence[Source], limit: int | None, seed: int) -> Snapshot | None:
        """Returns the snapshot under these sources' names, if they are its own sources or its files in a new place."""
        is_sampled = limit or any(source.count or source.weight for source in sources)
        if (kept.limit, len(kept.sources)) != (limit, len(sources)) or (is_sampled and kept.seed != seed):
            return None
        renamed = [
            replace(rows, source=source) if self._is_same_entry(rows, source) else _if_moved(rows, source)
            for rows, source in zip(kept.sources, sources, strict=True)
        ]
        return replace(kept, sources=list(filter(None, renamed))) if all(renamed) and kept.drawn_from is None else None

    def _is_same_entry(self, rows: SourceRows, source: Source) -> bool:
        has_same_link = rows.link is not None and rows.link == self._link(source)
        return source == (rows.source.model_copy(update={"path": source.path}) if has_same_link else rows.source)

    def _link(self, source: Source) -> str | None:
        return self._links.get(source.path or "")

    def _inherited(self, job: Job, main: Snapshot, limit: int) -> Snapshot | None:
        """Returns a sample of the rows that the earlier runs were trained on, or None if there is no such run."""
        if job.folder.checkpoints() and (kept := read_index(job.folder.rows).get(REPLAY)):
            if kept.drawn_from is None:  # An earlier start has named the files.
                return None
            if snapshot := kept.opened(job.folder.rows):
                return snapshot
        if not (earlier := self._earlier):
            return None
        if not earlier.rows.is_dir():
            self.check_replay(job)
            regenerate = job.data.regenerate or earlier.read_settings().data.regenerate
            snapshot = self._rows(job, job.data.replay_files, limit)
            return replace(snapshot.with_sources(regenerate=regenerate), drawn_from={})
        if (request := repr((main.digest, limit))) not in self._found:
            pool = list(_trained_rows(earlier))
            offered = [s.with_sources(regenerate=True) if _is_rewritten(s, job) else s for s, _ in pool]
            with writing_to(job.data.cache_dir):
                sample = draw(offered, main, limit, job.run.seed, job.data.cache_dir)
            self._found[request] = replace(sample, drawn_from={s.digest: str(folder) for s, folder in pool}), None
        return self._found[request][0]

    def _notice(self) -> str | None:
        for snapshot, folder in self._found.values():
            if folder and (changed := next(filter(_has_changed, snapshot.sources), None)):
                command = f"draftline continue {shlex.quote(str(self._config.run_dir))} NEW_RUN_DIR"
                is_extracted = folder.name == EXTRACTED_ROWS
                advice = "extract into a new folder" if is_extracted else f"use `{command}` once the run has finished"
                return printable(
                    f"{changed.source.name} has changed or is gone. The rows that {folder.parent} began with are used, "
                    f"and newer rows are not. To train on those, {advice}."
                )
        return None


def _earlier_run(init: str | None) -> RunFolder | None:
    if not init:
        return None
    named = RunFolder(node.place(init).resolve())
    return named if named.config.is_file() and named.path.is_dir() else RunFolder.containing(str(named.path))


def _inherits_replay(job: Job) -> bool:
    return bool(job.drafter.init and job.data.replay_share) and "data.replay_files" in job.chosen


def _is_rewritten(old: Snapshot, job: Job) -> bool:
    """Recorded traffic stays as it is, unless the target has changed since."""
    targets = {tuple(target) for rows in old.sources for target in rows.recorded.values()}
    return job.data.regenerate and not (old.is_recorded and all(is_from(job.target, target) for target in targets))


def _replayed_rows(data: DataSettings, new_rows: int) -> int:
    rows = new_rows * data.replay_share / (1 - data.replay_share)
    if new_rows * MOST_HELD_OUT >= data.fewest_held_out:  # The verdict needs held-out old conversations too.
        rows = max(rows, 2 * data.fewest_held_out / data.validation_share)
    return max(1, round(rows))


def _trained_rows(run: RunFolder) -> Iterator[tuple[Snapshot, Path]]:
    """Yields the snapshots of a run and of the runs before it, each with its folder.

    A run keeps only a sample of its replay. That sample stands in for any earlier run that is no longer there.
    """
    index = read_index(run.rows)
    own = [index[name].opened(run.rows) for name in (MAIN, REPLAY) if name in index]
    if not own or None in own:
        raise BadInput(f"The data of {run.path} can't be replayed, because {run.rows} is damaged. {_OTHER_REPLAY}")
    main, *replayed = (snapshot for snapshot in own if snapshot is not None)
    yield main, run.rows
    for replay in replayed:
        for digest, name in (replay.drawn_from or {}).items():
            stored = next((s for s in read_index(Path(name)).values() if s.digest == digest), None)
            if stored and (snapshot := stored.opened(Path(name))):
                yield snapshot, Path(name)
        yield replay, run.rows


def _entries(snapshot: Snapshot) -> tuple[Source, ...]:
    return tuple({repr(rows.source): rows.source for rows in snapshot.sources}.values())


def _if_moved(rows: SourceRows, source: Source) -> SourceRows | None:
    """A log may have grown before it was moved. But a longer file is other data while the original is still there."""
    files = local_files(source)
    if len(files) != len(rows.files) or rows.source.model_copy(update={"path": source.path}) != source:
        return None
    pairs = list(zip(rows.files, files, strict=True))
    if not all(stamp.is_in(file, not stamp.is_in(Path(stamp.path), may_have_grown=True)) for stamp, file in pairs):
        return None
    return replace(rows, source=source, files=[replace(stamp, path=str(file)) for stamp, file in pairs])


def _has_changed(rows: SourceRows) -> bool:
    files = local_files(rows.source)
    is_same = len(files) == len(rows.files) and all(s.is_in(f) for s, f in zip(rows.files, files, strict=True))
    return bool(rows.source.path) and not is_same


def _named(sources: Sequence[Source]) -> Iterator[tuple[str, Source]]:
    """Yields each validation file with the name of its part."""
    short_names = [Path(source.path).name if source.path else source.name for source in sources]
    counts = Counter([*short_names, MAIN, REPLAY])
    return ((name if counts[name] == 1 else s.name, s) for name, s in zip(short_names, sources, strict=True))
