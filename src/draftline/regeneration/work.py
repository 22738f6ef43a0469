"""Finds the rows that a store lacks, and asks the target to write them."""

import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from draftline.data.conversation import BadRow, Conversation, Document, Row
from draftline.data.generated import RECORD, count_generated, recorded_documents, signed
from draftline.errors import BadInput
from draftline.regeneration.counting import TokenCounter
from draftline.regeneration.generators import NO_ROOM, TurnGenerator
from draftline.regeneration.rewriting import rewrite
from draftline.regeneration.store import RowStore, turn_keys
from draftline.runs.status import ProgressMeter, StageProgress
from draftline.system.threads import as_completed

_MOST_IN_FLIGHT = 0.99  # Retries and other clients add to the servers' count of tokens, so it never shows the end.


class Regeneration:
    """`outcomes` has an entry for each row: its key, the reason why it can't be regenerated, or None if it is kept."""

    def __init__(
        self,
        rows: Iterable[Row],
        store: RowStore,
        keep_duplicates: bool,  # whether a repeated prompt gets a response of its own
        spares: Sequence[RowStore] = (),  # A row that one of these has is copied from there.
        tick: Callable[[], None] = lambda: None,
        is_shared: bool = False,  # Other runs trust a shared store, so a row that names no writer is not copied to it.
    ) -> None:
        self.store = store
        # The parsed rows wait on disk, because a million of them may not fit in memory.
        self._parsed = tempfile.TemporaryFile(dir=store.path.parent)  # noqa: SIM115
        self.outcomes: list[str | BadRow | None] = []
        self._borrowed: dict[str, RowStore] = {}
        self.missing: dict[str, int] = {}  # the index of each missing row, by its key
        self.tokens_per_second: float | None = None
        self._offsets: dict[str, int] = {}  # where each row of several turns waits, by its key
        self._earlier_turns: Counter[str] = Counter()  # how many responses come before a row's last one, by its key
        repeats: Counter[str] = Counter()
        # For each key, this holds the number of earlier turns and the key of the longest row that continues it.
        longest: dict[str, tuple[int, str]] = {}
        for index, conversation in enumerate(rows):
            if index % 4096 == 0:
                tick()
            offset = self._parsed.tell()
            pickle.dump(conversation, self._parsed)
            if isinstance(conversation, BadRow) or conversation.is_kept:
                self.outcomes.append(conversation if isinstance(conversation, BadRow) else None)
                continue
            *earlier, content = turn_keys(conversation)
            self.outcomes.append(key := f"{content}-{repeats[content]}")
            if earlier:
                self._offsets[key], self._earlier_turns[key] = offset, len(earlier)
            repeats[content] += keep_duplicates
            for prefix in () if keep_duplicates else earlier:
                longest[f"{prefix}-0"] = max(longest.get(f"{prefix}-0", (0, "")), (len(earlier), key))
            if store.find(key, conversation):
                continue
            if key in store.refused:
                self.outcomes[-1] = BadRow(store.refused[key].removesuffix("."), origin=conversation.origin)
            elif spare := next((spare for spare in spares if spare.find(key, conversation)), None):
                if "writer" in (row := spare.read(key)).get(RECORD, {}) or not is_shared:
                    store.add(key, row)
                else:
                    self._borrowed[key] = spare
            else:
                self.missing.setdefault(key, index)
        # A log may repeat a growing conversation on every line. Its longest row is then used for all those lines.
        self.missing = {key: index for key, index in self.missing.items() if key not in longest}
        self.outcomes = [longest[key][1] if isinstance(key, str) and key in longest else key for key in self.outcomes]

    def run(
        self,
        generator: TurnGenerator,
        counter: TokenCounter,
        concurrency: int,
        max_bad_share: float,
        report: Callable[[StageProgress], None],
    ) -> None:
        """Keeps `concurrency` conversations in flight until none is missing."""
        total, keys = len(self.outcomes), {index: key for key, index in self.missing.items()}
        meter, refused = ProgressMeter(total - len(keys), total, "rows"), dict[str, BadRow]()
        bad, began, tokens = len(self.bad_rows), time.monotonic(), 0
        most_tokens = self.store.max_new_tokens * sum(1 + self._earlier_turns[key] for key in self.missing)

        def report_progress() -> None:
            """Until rows are finished, the time left assumes that every response reaches its limit."""
            written = max(tokens, counter.tokens)
            report(meter.read(min(written / most_tokens, _MOST_IN_FLIGHT), written))

        def regenerate(numbered: tuple[int, Conversation]) -> tuple[str, dict[str, Any] | BadRow]:
            index, conversation = numbered
            try:
                return keys[index], rewrite(conversation, generator)
            except BadRow as refusal:
                return keys[index], refusal.with_traceback(None)

        wanted = ((index, row) for index, row in enumerate(self._rows()) if index in keys)
        for key, result in as_completed(regenerate, wanted, concurrency, report_progress):
            meter.done += 1
            if isinstance(result, BadRow):
                refused[key] = result
                bad += result.reason != NO_ROOM
                self.store.on_refusal(key, result)
                check_bad_share(bad, total, max_bad_share, result)
            else:
                self.store.add(key, signed(result, self.store.writer, self.store.max_new_tokens))
                tokens += count_generated(result.get(RECORD, {}))
        self.tokens_per_second = tokens / (time.monotonic() - began)
        self.outcomes = [
            refused.get(outcome, outcome) if isinstance(outcome, str) else outcome for outcome in self.outcomes
        ]
        self.missing = {}
        report_progress()

    def regenerated_rows(self) -> Iterator[Row]:
        """Yields each row with the documents that the target wrote for it."""
        signature = {"writer": self.store.writer}
        for row, outcome in zip(self._rows(), self.outcomes, strict=True):
            if outcome is None:
                yield row
            elif isinstance(outcome, str):
                record = self._borrowed.get(outcome, self.store).read(outcome)[RECORD]
                documents, messages = recorded_documents(record, row.origin), self._whole(outcome, row).messages
                yield replace(row, messages=messages, documents=documents, record=signature)
            elif outcome.reason == NO_ROOM:  # It is not a bad row, but has nothing to learn from.
                yield replace(row, documents=[Document(np.zeros(0, int), np.zeros(0, bool))], record=signature)
            else:
                yield outcome.at(row.origin)

    def close(self) -> None:
        self._parsed.close()

    def _whole(self, key: str, row: Conversation) -> Conversation:
        """Returns the row that was regenerated for this one. The split must see all of its turns."""
        if key not in self._offsets:
            return row
        position = self._parsed.tell()
        self._parsed.seek(self._offsets[key])
        whole = pickle.load(self._parsed)
        self._parsed.seek(position)
        return whole

    def _rows(self) -> Iterator[Any]:
        self._parsed.seek(0)
        return (pickle.load(self._parsed) for _ in self.outcomes)

    @property
    def refusals(self) -> list[BadRow]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, BadRow)]

    @property
    def bad_rows(self) -> list[BadRow]:
        """Returns the refusals that count towards `data.max_bad_share`. A prompt that is only too long does not."""
        return [refusal for refusal in self.refusals if refusal.is_bad and refusal.reason != NO_ROOM]

    @property
    def done(self) -> int:
        """Returns the number of rows that are kept or are in the store."""
        return sum(not isinstance(outcome, BadRow) and outcome not in self.missing for outcome in self.outcomes)


def check_bad_share(bad: int, total: int, max_bad_share: float, example: BadRow) -> None:
    if bad > min(max_bad_share * total, total - 1):
        raise BadInput(f"{example}\nThat makes {bad:,} bad rows of {total:,}, more than data.max_bad_share allows.")
