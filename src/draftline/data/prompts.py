"""Reads prompts to measure on: each conversation of some files, up to its last response."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from draftline.data.conversation import BadRow
from draftline.data.recorded_turns import with_turns
from draftline.data.render import Renderer
from draftline.data.signature import Signature, signature
from draftline.data.snapshot import take
from draftline.data.sources import locate, source_at
from draftline.data.tokenising import check_vocabulary
from draftline.data.traffic import check_target
from draftline.system import node
from draftline.system.printable import printable
from draftline.target.config import Target

NO_ROOM = "the prompt and the new tokens exceed the target's context"


class Prompt(NamedTuple):
    source: str  # the name as given, or the file's if that was a folder or a glob
    ids: list[int]
    signature: Signature  # the hashes by which training knows its conversation


def read_prompts(
    names: Sequence[str], renderer: Renderer, max_tokens: int, limit: int | None = None, seed: int = 0
) -> list[tuple[str, list[int]]]:
    """Returns each prompt with its source."""
    prompts, _ = read_signed_prompts(names, renderer, max_tokens, limit, seed)
    return [(prompt.source, prompt.ids) for prompt in prompts]


def read_signed_prompts(
    names: Sequence[str],
    renderer: Renderer,
    max_tokens: int,
    limit: int | None = None,
    seed: int = 0,
    target: Target | None = None,
) -> tuple[list[Prompt], int]:
    """Returns the prompts, and the number of bad rows that were left out. Tokens must be those of `target`."""
    paths: dict[str, Path] = {}
    for name in names:
        files = locate(source_at(node.data_path(name))).files
        paths |= {printable(name): files[0]} if len(files) == 1 else {printable(str(file)): file for file in files}
    snapshot = take(list(map(source_at, paths.values())), limit, seed)
    for rows in snapshot.sources:
        if target:
            check_target(rows.recorded, target)
    sources, prompts, refusals = list(paths), [], []
    for index, record in zip(snapshot.source_indexes(), snapshot.records(), strict=True):
        try:
            if isinstance(row := record.parse(), BadRow):
                raise row
            if len(ids := renderer.prompts(row)[-1]) > max_tokens:
                raise BadRow(NO_ROOM, origin=row.origin)
            if row.tokenised and target:
                check_vocabulary(row.tokenised.input_ids, target.vocab_size, row.origin)
            prompts.append(Prompt(sources[index], ids, signature(with_turns(row, renderer), renderer.tokenizer.decode)))
        except BadRow as refusal:
            refusals.append(refusal.with_traceback(None))
    check_usable(len(prompts), refusals)
    return prompts, len(refusals)


def check_usable(usable: int, refusals: Sequence[BadRow]) -> None:
    """Warns of the bad rows, with the first one's cause. If no row is usable, that cause is an error."""
    if refusals and not usable:
        raise refusals[0]
    if refusals:
        rows = f"{len(refusals):,} of the {usable + len(refusals):,} rows"
        print(f"WARNING: Leaving out {rows}. The first is {refusals[0]}", file=sys.stderr)
