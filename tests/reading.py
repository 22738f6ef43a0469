"""Reads data files and shows documents, for the tests of the reader."""

from contextlib import nullcontext
from itertools import groupby
from unittest.mock import Mock

from commands import small_job
from draftline.config.schema import Source
from draftline.data.conversation import BadRow
from draftline.data.render import Renderer
from draftline.data.sources import locate
from draftline.launch.regenerate import Regenerator
from draftline.regeneration.generators import TokenGenerator
from targets import THINKING_TEMPLATE

# The prompt ends with " t" and an empty thought goes on with "he", which merge as two line breaks do under Qwen's.
MERGING_TEMPLATE = THINKING_TEMPLATE.replace("<think>\n", " t").replace("\n</think>", "he")


def conversations(path):
    rows = [record.parse() for record in locate(Source(path=str(path))).records()]
    for row in rows:
        if isinstance(row, BadRow):
            raise row
    return rows


def marked(renderer, document):
    """Returns a document as text, with its supervised parts in ⟦ ⟧."""
    runs = groupby(zip(document.input_ids, document.loss_mask, strict=True), key=lambda pair: pair[1])
    pieces = [(is_on, renderer.tokenizer.decode([token for token, _ in run])) for is_on, run in runs]
    return "".join(f"⟦{piece}⟧" if is_on else piece for is_on, piece in pieces)


def regenerating(folder, target, generate):
    """Returns the real regeneration stage for `prepare`, with `generate(prompt, limit)` in place of a server."""
    context = Mock(job=small_job(folder / "stage", target))
    context.job.folder.path.mkdir(parents=True, exist_ok=True)
    context.job.folder.start()
    regenerator = Regenerator(context, [])
    regenerator._start = lambda: nullcontext(TokenGenerator(Renderer(str(target)), generate, 256, 9))
    regenerator._capacity = lambda: 1
    return regenerator.rows_for_training
