"""Prepares all of a job's data: its own, its validation files, and the old data that it replays."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from draftline import migrations
from draftline.data.conversation import Row
from draftline.data.corpus import MAIN, Corpus
from draftline.data.inputs import Inputs
from draftline.data.length import check_losses, check_room
from draftline.data.prepare import keep_corpus, prepare_corpus, trained_on
from draftline.data.report import Report
from draftline.data.snapshot import Snapshot, take
from draftline.data.tokenising import Turns
from draftline.errors import BadInput
from draftline.hidden_states.sources import StateSource
from draftline.launch.context import StageContext
from draftline.launch.display import Display
from draftline.launch.regenerate import Regenerator
from draftline.regeneration.work import Regeneration


@dataclass(frozen=True)
class PreparedData:
    corpus: Corpus
    fingerprint: str  # It covers all parts of the corpus.
    reports: tuple[str, ...] = ()  # what became of each part's rows


def prepare_data(context: StageContext, regenerator: Regenerator, inputs: Inputs) -> PreparedData:
    data = _prepare_parts(inputs, context, regenerator, context.display.say)
    regenerator.hand_over()
    return data


def prepare_without_server(inputs: Inputs) -> PreparedData | None:
    """Prepares the data, and leaves the run's folder as it is. Returns None if the target has responses to write."""
    job = inputs.job
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        elsewhere = job.with_values({"run.dir": Path(scratch)})
        context = StageContext(elsewhere, StateSource(elsewhere), Display(elsewhere))
        context.display.record("checking the data")  # Progress is then printed only if this takes long.
        prepare = partial(_prepare_parts, context=context, regenerator=_StoredRows(context, [], job.folder))
        data, fingerprints = None, trained_on(job)
        with suppress(_RowsMissing):
            data = prepare(inputs)
        if not fingerprints or (data and data.fingerprint in fingerprints):
            return data
        has_code_pages = any(rows.code_pages for snapshot in inputs.parts.values() for rows in snapshot.sources)
        for reading in migrations.earlier_readings(has_code_pages, job.data.regenerate):
            with suppress(_RowsMissing, BadInput):  # Under a wrong code page, too many rows may be bad.
                other = prepare(_read_as(inputs, reading["code_page"]), turns=reading["turns"])
                if other.fingerprint in fingerprints:
                    return other
        return data


def _read_as(inputs: Inputs, code_page: str | None) -> Inputs:
    def read(snapshot: Snapshot) -> Snapshot:
        sources = [rows.source for rows in snapshot.sources]
        again = take(sources, snapshot.limit, snapshot.seed, inputs.job.data.cache_dir, code_page)
        return again.with_sources(regenerate=snapshot.regenerates)

    return replace(inputs, parts={name: read(part) for name, part in inputs.parts.items()}) if code_page else inputs


def keep_data(inputs: Inputs, data: PreparedData) -> None:
    """Stores in the run's folder all that a later start needs of its data, unless that is about to be refused."""
    folder = inputs.job.folder
    if (checkpoint := folder.latest_checkpoint()) and checkpoint.data_fingerprint != data.fingerprint:
        return
    corpora = data.corpus.more | {MAIN: data.corpus.folder}
    regenerated = [corpora[name] for name, snapshot in inputs.parts.items() if snapshot.regenerates]
    inputs.keep(folder.rows, beside=[corpus.name for corpus in regenerated])
    for corpus in regenerated:
        keep_corpus(corpus, {data.fingerprint}, folder.rows)


class _RowsMissing(Exception):
    pass


class _StoredRows(Regenerator):
    """Gives only the rows that were regenerated earlier."""

    def complete(self, work: Regeneration, *_: Any, **__: Any) -> None:
        if work.missing:
            raise _RowsMissing


def _prepare_parts(
    inputs: Inputs,
    context: StageContext,
    regenerator: Regenerator,
    say: Callable[[str], None] = lambda _: None,
    turns: Turns | None = None,
) -> PreparedData:
    """Whatever can be refused without a server is checked first, so that it does not follow hours of regeneration."""
    corpora, reports, is_new = dict[str, Corpus](), dict[str, Report](), not trained_on(inputs.job)
    regenerated = [name for name, snapshot in inputs.parts.items() if snapshot.regenerates]
    unchecked = regenerated * is_new

    def regenerate(name: str, rows: Iterable[Row]) -> Iterator[Row]:
        while unchecked:
            check_room(inputs.job, inputs.parts[unchecked.pop()])
        return regenerator.rows_for_training(rows, is_last=name == regenerated[-1])

    # The job's own data is the last, so that the text-only servers can stop before the longest tokenising begins.
    for name in sorted(inputs.parts, key=regenerated.__contains__):
        context.report("preparing the data")
        job, snapshot = inputs.job_for(name), inputs.parts[name]
        corpora[name], reports[name] = prepare_corpus(
            job, partial(regenerate, name), lambda done: context.report(f"prepared {done:,} rows"), snapshot, turns
        )
        say(_titled(name, reports[name]))
        if is_new:
            check_losses(job, snapshot, reports[name])
    others = {name: corpora[name].folder for name in inputs.parts if name != MAIN}
    joint = hashlib.sha256(json.dumps([reports[name].fingerprint for name in inputs.parts]).encode()).hexdigest()
    fingerprint = joint if others else reports[MAIN].fingerprint
    return PreparedData(Corpus(corpora[MAIN].folder, others), fingerprint, tuple(starmap(_titled, reports.items())))


def _titled(name: str, report: Report) -> str:
    return str(report) if name == MAIN else f"For {name}: {report}"
