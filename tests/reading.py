"""Reads data files and shows documents, for the tests of the reader."""

from itertools import groupby

from draftline.config.schema import Source
from draftline.data.forms import read_row
from draftline.data.sources import locate
from targets import THINKING_TEMPLATE

# The prompt ends with " t" and an empty thought goes on with "he", which merge as two line breaks do under Qwen's.
MERGING_TEMPLATE = THINKING_TEMPLATE.replace("<think>\n", " t").replace("\n</think>", "he")


def conversations(path):
    return [read_row(row, origin) for origin, row in locate(Source(path=str(path))).records()]


def marked(renderer, document):
    """Returns a document as text, with its supervised parts in ⟦ ⟧."""
    runs = groupby(zip(document.input_ids, document.loss_mask, strict=True), key=lambda pair: pair[1])
    pieces = [(is_on, renderer.tokenizer.decode([token for token, _ in run])) for is_on, run in runs]
    return "".join(f"⟦{piece}⟧" if is_on else piece for is_on, piece in pieces)
