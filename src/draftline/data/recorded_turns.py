"""Finds the turns in a recorded row's tokens, so that the split keeps all the requests of a conversation together.

Their tokens alone would not show that: a template may rewrite earlier turns, and strangers share a system prompt.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from draftline.data.conversation import BadRow, Conversation, Message
from draftline.data.generated import response_spans
from draftline.data.render import Renderer
from draftline.data.traffic import is_recorded

_MARK = "Zq7Mark"


def with_turns(row: Conversation, renderer: Renderer) -> Conversation:
    """Returns a recorded row with messages in place of its tokens, which only `signature` may use.

    Any other row is returned as it is, and so is a request whose prompt did not go through the chat template.
    """
    if not (row.tokenised and is_recorded(row) and (borders := _borders(renderer))):
        return row
    start, _ = response_spans(row.tokenised)[-1]
    system, *exchanges = renderer.tokenizer.decode(row.tokenised.input_ids[:start].clip(0).tolist()).split(borders[0])
    messages: list[Message] = [{"role": "system", "content": system}]
    for asked, _, answer in (exchange.partition(borders[1]) for exchange in exchanges):
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return replace(row, messages=tuple(messages[:-1]), tokenised=None) if exchanges else row


@lru_cache(maxsize=1)
def _borders(renderer: Renderer) -> tuple[str, str] | None:
    """Returns the text that the template puts before each user's message, and the text that it puts after one."""
    messages = tuple({"role": role, "content": _MARK} for role in ("user", "assistant", "user"))
    try:
        text = renderer.tokenizer.decode(renderer.next_prompt(Conversation(messages, None, "")))
        first_before, first_after, second_before, second_after = text.split(_MARK)
    except (BadRow, ValueError):
        return None
    before = _common_start(first_before[::-1], second_before[::-1])[::-1]
    after = _common_start(first_after, second_after)
    return (before, after) if before.strip() and after.strip() else None


def _common_start(first: str, second: str) -> str:
    return "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
