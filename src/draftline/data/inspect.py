"""`draftline inspect`: a file's documents, as the trainer would see them."""

import json
import re
import sys
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.text import Text

from draftline.data.prepare import Report, fit
from draftline.data.render import Document, Renderer, join_turns
from draftline.data.rows import check_files, read_conversations
from draftline.target.checkpoint import read_target

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inspect(path: Path, model: str, max_tokens: int, limit: int | None, as_json: bool) -> None:
    check_files([path])
    renderer, report, console = Renderer(read_target(model).name), Report(), Console(soft_wrap=True)
    for conversation in read_conversations([path]):
        for document in fit(join_turns(renderer.turns(conversation)), max_tokens, conversation.origin, report):
            if as_json:
                print(
                    json.dumps(
                        {"input_ids": document.input_ids.tolist(), "loss_mask": document.loss_mask.astype(int).tolist()}
                    )
                )
            else:
                console.rule(Text(conversation.origin))
                console.print(_marked(document, renderer))
        if report.conversations == limit:
            break
    print(report, file=sys.stderr)


def _marked(document: Document, renderer: Renderer) -> Text:
    """Supervised tokens are green, and between ⟦ and ⟧ for where there is no colour."""
    text = Text()
    for supervised, run in groupby(zip(document.input_ids, document.loss_mask, strict=True), key=lambda pair: pair[1]):
        piece = renderer.tokenizer.decode([token for token, _ in run])
        piece = _CONTROL.sub(lambda match: repr(match[0])[1:-1], piece)  # data must not drive the terminal
        text.append(f"⟦{piece}⟧" if supervised else piece, "green" if supervised else "dim")
    return text
