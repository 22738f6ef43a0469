"""`draftline inspect` shows a file's documents as the trainer would see them."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby, islice, pairwise
from pathlib import Path

from rich.console import Console
from rich.text import Text

from draftline.config import parse_config
from draftline.data.conversation import BadRow, Document
from draftline.data.files import guessed_encoding
from draftline.data.forms import read_row
from draftline.data.prepare import ALL_CONTEXT, REPEATED, fit
from draftline.data.printable import printable
from draftline.data.render import NO_RESPONSE, Renderer, join_turns
from draftline.data.repeats import Repeats, without_answers
from draftline.data.report import Report, SourceReport
from draftline.data.rows import check_sources
from draftline.data.sources import locate, source_at
from draftline.data.tokenising import Settings, renderer_for, tokenise_batch
from draftline.errors import BadInput
from draftline.target.config import read_target

_PROMPT_ONLY = "are prompts with no response. They can be used by `regenerate`, `evaluate` and data.regenerate=true"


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
    report, console, repeats = Report(), Console(soft_wrap=True), Repeats()
    located, renderer = locate(source), renderer_for(settings)
    summary = SourceReport(name="", encodings=sorted(set(filter(None, map(guessed_encoding, located.files)))))

    def show(document: Document, origin: str) -> None:
        if as_json:
            mask = document.loss_mask.astype(int).tolist()
            print(json.dumps({"input_ids": document.input_ids.tolist(), "loss_mask": mask}))
        else:
            console.rule(Text(origin))
            console.print(_marked(document, renderer))

    for origin, row in islice(located.records(), limit):
        (result,) = tokenise_batch([(origin, row, source.columns)], settings)
        if isinstance(result, BadRow) and result.reason == NO_RESPONSE:
            (result,) = tokenise_batch([(origin, row, source.columns)], replace(settings, prompts_only=True))
        if isinstance(result, BadRow):
            print(f"Dropped {result}", file=sys.stderr)
            continue
        if result.turns:
            result.notes.add(_PROMPT_ONLY)
            show(join_turns(result.turns)[0], origin)
            for earlier, message in pairwise(() if as_json else read_row(row, origin, source.columns).messages):
                if earlier.get("unanswered"):
                    console.print(Text(printable(f"After the answer, the user says: {message['content']}")))
        elif not result.documents:
            print(f"Dropped {BadRow(ALL_CONTEXT, origin=origin)}", file=sys.stderr)
        else:
            if count := repeats.count(result.keys):
                result.documents = without_answers(result.documents, result.answers, count)
                result.notes.add(REPEATED)
            documents = fit(result.documents, max_tokens, origin, report)
            summary.note_documents(documents)
            for document in documents:
                show(document, origin)
        summary.note_row(result)
    if not report.conversations and _PROMPT_ONLY not in summary.notes:
        raise BadInput(printable(f"None of these rows of {path} is usable, for the reasons above."))
    totals = [report] if report.conversations else []
    print(*totals, *summary.remarks(), sep="\n", file=sys.stderr)


def _marked(document: Document, renderer: Renderer) -> Text:
    """Returns the text with the supervised tokens in green, and between ⟦ and ⟧ for terminals without colour."""
    text = Text()
    for supervised, run in groupby(zip(document.input_ids, document.loss_mask, strict=True), key=lambda pair: pair[1]):
        piece = printable(renderer.tokenizer.decode([token for token, _ in run]))
        text.append(f"⟦{piece}⟧" if supervised else piece, "green" if supervised else "dim")
    return text
