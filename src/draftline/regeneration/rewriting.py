"""One conversation, with the target's own turns in place of the data set's."""

from dataclasses import replace
from typing import Any

from draftline.data.conversation import BadRow, Conversation, Message
from draftline.regeneration.generators import TurnGenerator


def rewrite(conversation: Conversation, generator: TurnGenerator) -> dict[str, Any]:
    """Each turn is written after the new ones before it. Returns the row, which says what was not written anew."""
    if conversation.tokenised:
        raise BadRow("it is tokens alone, with no turns to rewrite", origin=conversation.origin)
    originals = [*conversation.messages]
    if originals[-1]["role"] != "assistant":
        originals.append({"role": "assistant"})
    messages: list[Message] = []
    notes: dict[str, Any] = {"cut_off": False, "original_turns": [], "turns_left_out": 0}
    for index, original in enumerate(originals):
        if original["role"] != "assistant":
            messages.append(original)
            continue
        try:
            written = generator(replace(conversation, messages=tuple(messages)))
        except BadRow:
            if not any(message["role"] == "assistant" for message in messages):
                raise
            while messages[-1]["role"] != "assistant":  # it has grown too long: what is written stays
                messages.pop()
            break
        has_results = [message["role"] for message in originals[index + 1 : index + 2]] == ["tool"]
        if has_results and (written.cut_off or not _makes_the_calls(written.message, original)):
            messages.append(original)  # or the results would answer calls that were never made
            notes["original_turns"].append(index)
            continue
        messages.append(written.message)
        notes["cut_off"] = written.cut_off
        if written.cut_off or (written.message.get("tool_calls") and not has_results):
            break  # nothing in the row can follow this
    notes["turns_left_out"] = len(originals) - len(messages)
    return {"messages": messages, **({"tools": conversation.tools} if conversation.tools else {}), "regenerated": notes}


def _makes_the_calls(new: Message, original: Message) -> bool:
    def names(message: Message) -> list[str]:
        return [call["function"]["name"] for call in message.get("tool_calls", ())]

    if names(new) or not names(original):
        return names(new) == names(original) != []
    return new["content"].count("<tool_call>") == len(names(original)) and all(
        n in new["content"] for n in names(original)
    )
