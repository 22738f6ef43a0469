"""Takes the default of data.max_tokens from the data, and stops work that would lose much of a source to that limit."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from draftline.config import Config
from draftline.data.conversation import BadRow, Conversation
from draftline.data.inputs import Reader
from draftline.data.keeping import NOTHING_TO_LEARN
from draftline.data.render import Renderer
from draftline.data.report import Report
from draftline.data.snapshot import Snapshot
from draftline.data.sources import Record
from draftline.data.tokenising import Settings, Tokens, renderer_for, tokenise
from draftline.errors import BadInput
from draftline.jobs.job import Job
from draftline.jobs.layout import longest_document
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.jobs.warm_start import is_local_start
from draftline.system.printable import printable

_TEMPLATE_TOKENS = 1024  # more than a model's own template adds to a row. Any other token takes at least a byte.
_SAMPLE_ROWS = 64  # from each source
_LONGEST_ROWS = 4  # from each source, between each power of two bytes and the next
_INHERITED_BAD_SHARE = 0.5  # The earlier run has accepted these rows, and a small sample of them may be unlucky.


def with_length(config: Config, reader: Reader, placement: Placement | None = None) -> Config:
    """Returns the config with a value for data.max_tokens. Every command calls this before it adapts the config.

    The value is what a run on this machine would take, unless a `placement` says otherwise. It is a power of two if
    that fits, so that it seldom changes when the data grows.
    """
    if config.data.max_tokens:
        return config
    placement = placement or Placement.of(config, together=not config.server.urls)
    local = config if is_local_start(config) else config.with_values({"drafter.init": None})
    job = resolve(local, placement)
    length = job.data.max_tokens
    if not job.folder.checkpoints() and length < job.target.max_positions - 1:
        sizes = [size for snapshot in reader.read(job).parts.values() for size in _measure(job, snapshot)]
        if any(whole > length for _, whole in sizes):
            start = resolve(config.with_values({"drafter.init_optional": True}), placement)  # It may have other layers.
            most = longest_document(start, placement, config.server.gpu_memory_utilization)
            needed = max((whole for prompt, whole in sizes if prompt + 2 <= most), default=length)
            length = max(length, min(most, 2 ** (needed - 1).bit_length()))
    return config.with_values({"data.max_tokens": length})


def with_length_if_here(config: Config, placement: Placement | None = None) -> Config:
    """This is for the commands that also work without the data."""
    with suppress(BadInput):
        return with_length(config, Reader(config, downloads=False), placement)
    return config


def _measure(job: Job, snapshot: Snapshot) -> Iterator[tuple[int, int]]:
    """Yields the tokens of the first prompt, and those that the whole row needs, for some rows that may be long."""
    target, data = job.target, job.data
    settings = Settings(
        target.name, data.thinking, target.max_positions, target.vocab_size, target.trust_remote_code, job.serving
    )
    for index, record in _long_records(job, snapshot):
        if isinstance(row := record.parse(), BadRow):
            continue
        if snapshot.sources[index].regenerate:
            with suppress(BadRow):
                prompts = renderer_for(settings).prompts(row, target.max_positions)
                yield len(prompts[0]), max(map(len, prompts)) + data.max_new_tokens
        elif isinstance(tokens := tokenise(row, settings), Tokens):
            yield from ((int(d.loss_mask.argmax()), len(d.input_ids)) for d in tokens.documents)


def _long_records(job: Job, snapshot: Snapshot) -> Iterator[tuple[int, Record]]:
    """Yields the longest rows of each size, and a sample, because a row's bytes say only roughly how long it is."""
    rng, short = np.random.default_rng(0), _short_bytes(job) - job.data.max_new_tokens * snapshot.regenerates
    heaps: defaultdict[tuple[int, int], list[tuple[float, int]]] = defaultdict(list)
    for number, (index, line) in enumerate(snapshot.lines()):
        if len(line) > short:
            for kind, rank, most in (
                (0, rng.random(), _SAMPLE_ROWS),
                (len(line).bit_length(), len(line), _LONGEST_ROWS),
            ):
                heap = heaps[index, kind]
                (heapq.heappush if len(heap) < most else heapq.heappushpop)(heap, (rank, number))
    if wanted := {number for heap in heaps.values() for _, number in heap}:
        yield from ((i, snapshot.record(i, line)) for n, (i, line) in enumerate(snapshot.lines()) if n in wanted)


def _short_bytes(job: Job) -> int:
    """Returns a size below which a row is sure to fit in data.max_tokens, so that it need not be tokenised."""
    serving = job.serving
    return job.data.max_tokens - _TEMPLATE_TOKENS - len(json.dumps([serving.chat_template, serving.template_kwargs]))


def check_room(job: Job, snapshot: Snapshot) -> None:
    """Stops if the target could answer too few of a source's rows. This needs no server, so it comes before any."""
    short, renderer, bad = _short_bytes(job), None, defaultdict[int, list[BadRow]](list)
    too_long = defaultdict[int, list[str]](list)
    for index, line in snapshot.lines():
        if isinstance(row := snapshot.record(index, line).parse(), BadRow):
            bad[index] += [row] * row.is_bad
        elif snapshot.sources[index].regenerate and len(line) > short:
            renderer = renderer or Renderer.of(job.target, job.serving)
            too_long[index] += [row.origin] * _fills(row, renderer, job.data.max_tokens)
    for index, rows in enumerate(snapshot.sources):
        long, name, limit = too_long[index], rows.source.name, bad_share(job, snapshot)
        if (lost := len(long) + len(bad[index])) and (lost > limit * rows.taken or len(bad[index]) == rows.taken):
            if long:
                raise _loss(job, name, len(long), len(bad[index]), rows.taken, long[0])
            raise BadInput(
                f"{bad[index][0]}\nThat makes {lost:,} bad rows of {rows.taken:,} in {printable(name)}, more than "
                "data.max_bad_share allows."
            )


def _fills(row: Conversation, renderer: Renderer, max_tokens: int) -> bool:
    try:
        return len(renderer.prompts(row, max_tokens=0)[0]) + 2 > max_tokens
    except BadRow:  # Regeneration meets the same refusal, and counts it.
        return False


def check_losses(job: Job, snapshot: Snapshot, report: Report) -> None:
    """Checks the prepared data in the same way, whether it is new or from the cache."""
    for source in report.sources:
        if long := source.dropped.get(NOTHING_TO_LEARN):
            rows, bad = source.read - source.duplicated, source.bad
            if long.rows + bad > bad_share(job, snapshot) * rows:
                raise _loss(job, source.name, long.rows, bad, rows, long.first[0])


def bad_share(job: Job, snapshot: Snapshot) -> float:
    return max(job.data.max_bad_share, _INHERITED_BAD_SHARE * (snapshot.drawn_from is not None))


def _loss(job: Job, name: str, too_long: int, bad: int, rows: int, first: str) -> BadInput:
    limit = job.data.max_tokens
    if limit >= job.target.max_positions - 1:
        advice = "The target's context allows no more, so shorten those rows"
    elif "data.max_tokens" in job.chosen:
        advice = "Raise data.max_tokens. Its default stops at what fits the target, handoff.quota and the GPUs"
    else:
        advice = "Raise data.max_tokens, or set it to null to take it from the data"
    return BadInput(
        printable(
            f"In {too_long:,} of the {rows:,} rows of {name}, the prompt fills data.max_tokens ({limit:,})"
            f"{f', and {bad:,} more are bad' * bool(bad)}. The first is {first}. {advice}. "
            f"To go on without them, raise data.max_bad_share, which allows {job.data.max_bad_share:.0%}."
        )
    )
