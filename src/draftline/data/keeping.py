"""Decides which of a conversation's documents are trained on, and enters the outcome in the report."""

from array import array
from collections.abc import Callable

from draftline.data.conversation import BadRow, Document
from draftline.data.report import Report, SourceReport
from draftline.data.tokenising import Tokens

NOTHING_TO_LEARN = "under two tokens of response lie within data.max_tokens"
_ALL_CONTEXT = "it is labelled bad or has weight 0, so no response in it is supervised"


class Keeper:
    """Keeps the documents of one source."""

    def __init__(
        self, source: SourceReport, report: Report, max_tokens: int, on_drop: Callable[[BadRow], None]
    ) -> None:
        self.source, self._report, self._max_tokens, self._on_drop = source, report, max_tokens, on_drop
        self.lengths = array("i")  # of the kept documents

    def keep(self, tokens: Tokens) -> list[Document]:
        """Cuts the documents to length, and leaves out those that then have no anchor."""
        source, report, limit = self.source, self._report, self._max_tokens
        if not tokens.documents and not tokens.keys:
            self.drop(BadRow(_ALL_CONTEXT, origin=tokens.origin))
            return []
        if not tokens.documents and len(tokens.answers) == len(tokens.keys):  # other rows hold all of its answers
            source.duplicated += 1
            return []
        kept = []
        for whole in tokens.documents:
            document = Document(whole.input_ids[:limit], whole.loss_mask[:limit])
            if (document.loss_mask[:-1] & document.loss_mask[1:]).any():
                kept.append(document)
                report.note_document(document)
                report.truncated += len(whole.input_ids) > limit
        report.conversations += 1
        source.note_row(tokens)
        if not kept:
            self.drop(BadRow(NOTHING_TO_LEARN, origin=tokens.origin))
            return []
        report.left_out += [tokens.origin] * (len(tokens.documents) - len(kept))
        source.kept += 1
        source.truncated += any(len(document.input_ids) > limit for document in tokens.documents)
        source.note_documents(kept)
        self.lengths.extend(len(document.input_ids) for document in kept)
        return kept

    def drop(self, refusal: BadRow) -> None:
        self.source.drop(refusal)
        self._on_drop(refusal)
