"""`draftline inspect` shows a file's documents as the trainer would see them."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby, islice, pairwise
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from draftline.config import parse_config
from draftline.data.conversation import BadRow, Conversation, Document, Row
from draftline.data.keeping import Keeper
from draftline.data.prepare import BATCH
from draftline.data.render import NO_RESPONSE, Renderer
from draftline.data.repeats import REPEATED, Repeats
from draftline.data.report import Report, SourceReport
from draftline.data.rows import check_sources
from draftline.data.sources import Record, locate, source_at
from draftline.data.tokenising import Settings, Tokens, renderer_for, tokenise
from draftline.errors import BadInput
from draftline.system.printable import printable
from draftline.target.config import read_target

_PROMPT_ONLY = "are prompts with no response. A run has the target write one"
_LATER_PROMPTS = "have later prompts that need the target's own answers first, which regeneration writes"


def inspect(
    path: Path,
    model: str,
    max_tokens: int,
    limit: int | None,
    as_json: bool,
    thinking: bool | None = None,
    columns: Mapping[str, str] | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Prints the documents, including duplicates. A bad row is reported on standard error and skipped."""
    entry = {"path": printable(str(path)), "columns": dict(columns or {})}
    (checked,) = parse_config({"target": {"model": model}, "data": {"files": [entry]}}).data.sources
    check_sources([source := source_at(path, checked.columns)])
    target = read_target(model)
    settings = Settings(target.name, thinking, max_tokens, target.vocab_size, trust_remote_code=trust_remote_code)
    report, console = Report(), Console(soft_wrap=True)
    located, renderer = locate(source), renderer_for(settings)
    summary = SourceReport(name="", encodings=sorted(set(located.code_pages())))
    keeper = Keeper(summary, report, max_tokens, lambda refusal: print(f"Dropped {refusal}", file=sys.stderr))

    def show(document: Document, origin: str) -> None:
        if as_json:
            mask = document.loss_mask.astype(int).tolist()
            print(json.dumps({"input_ids": document.input_ids.tolist(), "loss_mask": mask}))
        else:
            console.rule(Text(origin))
            console.print(_marked(document, renderer))

    repeated = 0
    for row, tokens in _tokenised(islice(located.records(), limit), settings):
        if isinstance(tokens, Tokens):
            repeated += REPEATED in tokens.notes
            for document in keeper.keep(tokens):
                show(document, row.origin)
        elif isinstance(row, BadRow) or tokens.reason != NO_RESPONSE:
            keeper.drop(tokens)
        elif isinstance(prompt := _prompt_alone(row, settings), BadRow):
            keeper.drop(prompt)
        else:
            show(prompt.documents[0], row.origin)
            summary.note_row(prompt)
            for earlier, message in pairwise(() if as_json else row.messages):
                if earlier.get("unanswered"):
                    console.print(Text(printable(f"After the answer, the user says: {message['content']}")))
    summary.notes[REPEATED] = repeated
    if not report.conversations and _PROMPT_ONLY not in summary.notes:
        raise BadInput(printable(f"None of these rows of {path} is usable, for the reasons above."))
    totals = [report] if report.conversations else []
    print(*totals, *summary.remarks(), sep="\n", file=sys.stderr)


def _tokenised(records: Iterator[Record], settings: Settings) -> Iterator[tuple[Row, Tokens | BadRow]]:
    """The rows of a growing conversation are joined within each batch, as they are for training."""
    repeats = Repeats()
    while rows := [record.parse() for record in islice(records, BATCH)]:
        results = [tokenise(row, settings) for row in rows]
        repeats.remove_from(tokens for tokens in results if isinstance(tokens, Tokens))
        yield from zip(rows, results, strict=True)


def _prompt_alone(row: Conversation, settings: Settings) -> Tokens | BadRow:
    try:
        prompt = np.array(renderer_for(settings).prompts(row)[0])
    except BadRow as refusal:
        return refusal
    notes = [_PROMPT_ONLY, *(_LATER_PROMPTS for message in row.messages if message.get("unanswered"))]
    document = Document(prompt, np.zeros(len(prompt), bool))
    return tokenise(replace(row, documents=[document], notes=(*row.notes, *notes)), settings)


def _marked(document: Document, renderer: Renderer) -> Text:
    """Returns the text with the supervised tokens in green, and between ⟦ and ⟧ for terminals without colour."""
    text = Text()
    for supervised, run in groupby(zip(document.input_ids, document.loss_mask, strict=True), key=lambda pair: pair[1]):
        piece = printable(renderer.tokenizer.decode([token for token, _ in run]))
        text.append(f"⟦{piece}⟧" if supervised else piece, "green" if supervised else "dim")
    return text
