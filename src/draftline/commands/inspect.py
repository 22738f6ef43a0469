"""`draftline inspect`: a file's documents, as the trainer would see them."""

import json
import re
import sys
from collections.abc import Mapping
from itertools import groupby, islice
from pathlib import Path

from rich.console import Console
from rich.text import Text

from draftline.config import parse_config
from draftline.data.conversation import BadRow, Document
from draftline.data.prepare import fit
from draftline.data.render import Renderer
from draftline.data.report import Report
from draftline.data.rows import check_sources
from draftline.data.sources import locate
from draftline.data.tokenising import Settings, renderer_for, tokenise_batch
from draftline.errors import BadInput
from draftline.target.config import read_target

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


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
    """Duplicates are shown too. A bad row is named on standard error, and passed over."""
    entry = {"path": str(path), "columns": dict(columns or {})}
    (source,) = parse_config({"target": {"model": model}, "data": {"files": [entry]}}).data.sources
    check_sources([source])
    target = read_target(model)
    settings = Settings(target.name, thinking, max_tokens, target.vocab_size, trust_remote_code=trust_remote_code)
    report, console = Report(), Console(soft_wrap=True)
    for origin, row in islice(locate(source).records(), limit):
        (result,) = tokenise_batch([(origin, row, source.columns)], settings)
        if isinstance(result, BadRow):
            print(f"Dropped {_harmless(str(result))}", file=sys.stderr)
            continue
        for document in fit(result.documents, max_tokens, origin, report):
            if as_json:
                mask = document.loss_mask.astype(int).tolist()
                print(json.dumps({"input_ids": document.input_ids.tolist(), "loss_mask": mask}))
            else:
                console.rule(Text(origin))
                console.print(_marked(document, renderer_for(settings)))
    if not report.conversations:
        raise BadInput(f"None of these rows of {path} is usable, for the reasons above.")
    print(report, file=sys.stderr)


def _harmless(text: str) -> str:
    """Data must not drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _marked(document: Document, renderer: Renderer) -> Text:
    """Supervised tokens are green, and between ⟦ and ⟧ for where there is no colour."""
    text = Text()
    for supervised, run in groupby(zip(document.input_ids, document.loss_mask, strict=True), key=lambda pair: pair[1]):
        piece = _harmless(renderer.tokenizer.decode([token for token, _ in run]))
        text.append(f"⟦{piece}⟧" if supervised else piece, "green" if supervised else "dim")
    return text
