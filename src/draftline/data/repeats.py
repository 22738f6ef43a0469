"""A log repeats a growing conversation on every line. This finds the answers that another row has already given."""

import json
from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from draftline.data.conversation import Document, Message
from draftline.data.render import Answer
from draftline.data.template import Tools


def history_keys(messages: Sequence[Message], tools: Tools) -> list[int]:
    """Returns a number for each message, which is equal wherever the conversation up to it is.

    Clients send an answer back without its reasoning, and often with other ids or white space, so those don't count.
    """
    running, keys = sha256(json.dumps(tools).encode()), []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        running.update(json.dumps([message["role"], message["content"].strip(), calls]).encode())
        keys.append(int.from_bytes(running.digest()[:8]))
    return keys


class Repeats:
    """Two conversations that only open alike are both kept whole. One row must be the start of the other."""

    def __init__(self) -> None:
        self._last: set[int] = set()  # the key of each row's last answer
        self._earlier: set[int] = set()  # the keys of all other answers

    def count(self, keys: Sequence[int]) -> int:
        """Returns how many of a row's answers, from its first on, other rows have given. It then records the row."""
        if not keys:
            return 0
        if keys[-1] in self._earlier:
            return len(keys)
        repeated = max((n for n, key in enumerate(keys[:-1], start=1) if key in self._last), default=0)
        self._last.add(keys[-1])
        self._earlier.update(keys[:-1])
        return repeated


def without_answers(documents: Sequence[Document], answers: Sequence[Answer], count: int) -> list[Document]:
    """Makes the first answers context only, and leaves out the documents that held no other."""
    if count >= len(answers):
        return []
    first, *later = documents[answers[count].document :]
    mask = first.loss_mask & (np.arange(len(first.loss_mask)) >= answers[count].start)
    return [Document(first.input_ids, mask), *later]


def absorb(earlier: Document, later: Document) -> Document | None:
    """Returns one document with the answers of both, if the later one starts with all of the earlier one's tokens."""
    length = len(earlier.input_ids)
    if not np.array_equal(earlier.input_ids, later.input_ids[:length]):
        return None
    return Document(later.input_ids, np.concatenate([earlier.loss_mask, later.loss_mask[length:]]))
