"""Prepares all of a job's data: its own, its validation files, and the old data that it replays."""

import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from draftline import migrations
from draftline.config.schema import Source
from draftline.data.corpus import MAIN, REPLAY, Corpus
from draftline.data.mixing import shares
from draftline.data.prepare import digest, prepare_corpus, trained_on
from draftline.data.sources import Located, locate
from draftline.data.split import MOST_HELD_OUT
from draftline.errors import BadInput
from draftline.hidden_states.sources import StateSource
from draftline.jobs.job import Job
from draftline.launch.context import StageContext
from draftline.launch.display import Display
from draftline.launch.regenerate import Regenerator
from draftline.regeneration.work import Regeneration


@dataclass(frozen=True)
class PreparedData:
    corpus: Corpus
    fingerprint: str  # It covers all parts of the corpus.
    reports: tuple[str, ...] = ()  # what became of each part's rows


def prepare_data(context: StageContext, regenerator: Regenerator) -> PreparedData:
    data = _prepare_parts(context.job, context, regenerator, context.display.say)
    regenerator.hand_over()
    return data


def prepare_without_server(job: Job) -> PreparedData | None:
    """Prepares the data, and leaves the run's folder as it is. Returns None if the target has responses to write."""
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        elsewhere = job.with_values({"run.dir": Path(scratch)})
        context = StageContext(elsewhere, StateSource(elsewhere), Display(elsewhere))
        context.display.record("checking the data")  # Progress is then printed only if this takes long.
        prepare = partial(_prepare_parts, job, context, _StoredRows(context, [], job.folder), lambda _: None)
        data, fingerprints = None, trained_on(job)
        with suppress(_RowsMissing):
            data = prepare()
        if not fingerprints or (data and data.fingerprint in fingerprints):
            return data
        has_code_pages = any(located.code_pages() for located in _all_sources(job))
        for reading in migrations.earlier_readings(has_code_pages, job.data.regenerate):
            with suppress(_RowsMissing, BadInput):  # Under a wrong code page, too many rows may be bad.
                if (other := prepare(**reading)).fingerprint in fingerprints:
                    return other
        return data


def sources_digest(job: Job) -> str:
    """Returns a digest of all the job's data files. It does not depend on where they are."""
    parts = [[s.source.count, s.source.weight, s.source.columns, *map(digest, s.files)] for s in _all_sources(job)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _all_sources(job: Job) -> list[Located]:
    data = job.data
    return [locate(source, data.cache_dir) for source in (*data.files, *data.validation_files, *data.replay_files)]


class _RowsMissing(Exception):
    pass


class _StoredRows(Regenerator):
    """Gives only the rows that were regenerated earlier."""

    def complete(self, work: Regeneration, *_: Any, **__: Any) -> None:
        if work.missing:
            raise _RowsMissing


def _prepare_parts(
    whole_job: Job, context: StageContext, regenerator: Regenerator, say: Callable[[str], None], **reading: Any
) -> PreparedData:
    """The job's own data comes last, so that the text-only servers can stop before the longest tokenising begins."""
    folders, fingerprints, reports = dict[str, Path](), dict[str, str](), list[str]()
    for name, job in (_other_parts(whole_job) | {MAIN: whole_job}).items():
        context.report("preparing the data")
        regenerate = partial(regenerator.rows_for_training, is_last=name == MAIN)
        corpus, report = prepare_corpus(
            job, regenerate, lambda done: context.report(f"prepared {done:,} rows"), **reading
        )
        reports.append(str(report) if name == MAIN else f"For {name}: {report}")
        say(reports[-1])
        folders[name], fingerprints[name] = corpus.folder, report.fingerprint
    joint = hashlib.sha256(json.dumps(list(fingerprints.values())).encode()).hexdigest()
    return PreparedData(Corpus(folders.pop(MAIN), folders), joint if folders else fingerprints[MAIN], tuple(reports))


def _other_parts(job: Job) -> dict[str, Job]:
    """Returns a job for each other part of the corpus. That job's `data.files` are the files of the part."""
    data, parts = job.data, {}
    sources = data.validation_files
    short_names = Counter(map(_short_name, sources))
    for source in sources:
        is_unique = short_names[_short_name(source)] == 1 and _short_name(source) not in (MAIN, REPLAY)
        name = _short_name(source) if is_unique else source.name
        parts[name] = job.with_values({"data.files": (source,)})
    if data.replay_files and data.replay_share:
        counts = [locate(source, data.cache_dir).count() for source in data.files]
        new_rows = sum(shares(data.files, counts, data.max_samples))
        rows = new_rows * data.replay_share / (1 - data.replay_share)
        if new_rows * MOST_HELD_OUT >= data.fewest_held_out:  # The verdict needs held-out old conversations too.
            rows = max(rows, 2 * data.fewest_held_out / data.validation_share)
        parts[REPLAY] = job.with_values({"data.files": data.replay_files, "data.max_samples": max(1, round(rows))})
    return parts


def _short_name(source: Source) -> str:
    return Path(source.path).name if source.path else source.name
