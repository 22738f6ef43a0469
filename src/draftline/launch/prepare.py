"""Prepares all of a job's data: its own, its validation files, and the old data that it replays."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from draftline.config.schema import Source, as_source
from draftline.data.corpus import MAIN, REPLAY, Corpus
from draftline.data.mixing import shares
from draftline.data.prepare import prepare_corpus
from draftline.data.sources import locate
from draftline.jobs.job import Job
from draftline.launch.context import StageContext
from draftline.launch.regenerate import Regenerator


@dataclass(frozen=True)
class PreparedData:
    corpus: Corpus
    fingerprint: str  # It covers all parts of the corpus.


def prepare_data(context: StageContext, regenerator: Regenerator) -> PreparedData:
    """Prepares every part of the corpus.

    The job's own data comes last, so that the text-only servers can stop before the longest tokenising begins.
    """
    folders, fingerprints = dict[str, Path](), dict[str, str]()
    for name, job in (_other_parts(context.job) | {MAIN: context.job}).items():
        context.report("preparing the data")
        regenerate = partial(regenerator.rows_for_training, is_last=name == MAIN)
        corpus, report = prepare_corpus(job, regenerate, lambda done: context.report(f"prepared {done:,} rows"))
        context.display.say(str(report) if name == MAIN else f"For {name}: {report}")
        folders[name], fingerprints[name] = corpus.folder, report.fingerprint
    regenerator.hand_over()
    joint = hashlib.sha256(json.dumps(list(fingerprints.values())).encode()).hexdigest()
    return PreparedData(Corpus(folders.pop(MAIN), folders), joint if folders else fingerprints[MAIN])


def _other_parts(job: Job) -> dict[str, Job]:
    """Returns a job for each other part of the corpus. That job's `data.files` are the files of the part."""
    data, parts = job.config.data, {}
    sources = list(map(as_source, data.validation_files))
    short_names = Counter(map(_short_name, sources))
    for source in sources:
        is_unique = short_names[_short_name(source)] == 1 and _short_name(source) not in (MAIN, REPLAY)
        name = _short_name(source) if is_unique else source.name
        parts[name] = job.with_values({"data.files": (source,)})
    if data.replay_files and data.replay_share:
        counts = [locate(source, data.cache_dir).count() for source in data.sources]
        rows = sum(shares(data.sources, counts, data.max_samples)) * data.replay_share / (1 - data.replay_share)
        parts[REPLAY] = job.with_values({"data.files": data.replay_files, "data.max_samples": max(1, round(rows))})
    return parts


def _short_name(source: Source) -> str:
    return Path(source.path).name if source.path else source.name
