"""Rewrites one conversation, with the target's own turns in place of the data set's."""

from dataclasses import replace
from typing import Any

import numpy as np

from draftline.data.conversation import BadRow, Conversation, Document, Message
from draftline.data.generated import RECORD, record_tokens, response_spans
from draftline.data.render import Turn, join_turns
from draftline.regeneration.generators import GeneratedTurn, TurnGenerator, Unanswered


def rewrite(conversation: Conversation, generator: TurnGenerator) -> dict[str, Any]:
    """Generates each assistant turn from the conversation so far, which includes the new turns before it.

    The returned row records which turns could not be regenerated.
    """
    if conversation.tokenised:
        return _rewrite_tokens(conversation, conversation.tokenised, generator)
    originals = [*conversation.messages]
    if originals[-1]["role"] != "assistant":
        originals.append({"role": "assistant"})
    messages: list[Message] = []
    generated: list[GeneratedTurn] = []
    notes: dict[str, Any] = {"cut_off": False, "original_turns": [], "turns_left_out": 0}
    for index, original in enumerate(originals):
        is_context = original.get("weight") == 0 and index < len(originals) - 1
        if original["role"] != "assistant" or is_context:
            messages.append(original)
            continue
        try:
            generated.append(turn := generator(replace(conversation, messages=tuple(messages))))
        except BadRow as refusal:
            if not generated or isinstance(refusal, Unanswered):
                raise
            while messages[-1]["role"] != "assistant":  # The conversation has grown too long, and ends here.
                messages.pop()
            break
        has_results = [message["role"] for message in originals[index + 1 : index + 2]] == ["tool"]
        if has_results and (turn.cut_off or not _calls_same_tools(turn.message, original)):
            messages.append(original)  # Otherwise the results would answer calls that were never made.
            notes["original_turns"].append(index)
            continue
        messages.append(turn.message)
        notes["cut_off"] = turn.cut_off
        if turn.cut_off or (turn.message.get("tool_calls") and not has_results):
            break  # Nothing in the row can follow this turn.
    notes["turns_left_out"] = len(originals) - len(messages)
    row = {"messages": messages, **({"tools": conversation.tools} if conversation.tools else {}), "regenerated": notes}
    if conversation.request and conversation.request.template_kwargs:
        row["chat_template_kwargs"] = conversation.request.template_kwargs
    if len(turns := [turn.tokens for turn in generated if turn.tokens]) == len(generated):
        row[RECORD] = record_tokens(row, join_turns(turns), generated[0].renderer)
    return row


def _rewrite_tokens(conversation: Conversation, original: Document, generator: TurnGenerator) -> dict[str, Any]:
    """Replaces each run of supervised tokens in a row that came already tokenised."""
    spans = [(start, end) for start, end in response_spans(original) if start]
    if not spans:
        raise BadRow("no prompt comes before its supervised tokens", origin=conversation.origin)
    turns: list[Turn] = []
    so_far, position, cut_off = np.zeros(0, int), 0, False
    for start, end in spans:
        prompt = np.concatenate([so_far, original.input_ids[position:start]])
        try:
            turn = generator(replace(conversation, tokenised=Document(prompt, np.zeros(len(prompt), bool))))
        except BadRow as refusal:
            if not turns or isinstance(refusal, Unanswered):
                raise
            break
        assert turn.tokens
        turns.append(turn.tokens)
        so_far, position, cut_off = np.concatenate([prompt, turn.tokens.response]), end, turn.cut_off
        if cut_off:
            break
    (document,) = join_turns(turns)
    row = {"input_ids": document.input_ids.tolist(), "loss_mask": document.loss_mask.astype(int).tolist()}
    notes = {"cut_off": cut_off, "original_turns": [], "turns_left_out": len(spans) - len(turns)}
    return row | {"regenerated": notes, RECORD: record_tokens(row, [document], None)}


def _calls_same_tools(new: Message, original: Message) -> bool:
    def names(message: Message) -> list[str]:
        return [call["function"]["name"] for call in message.get("tool_calls", ())]

    if not (expected := names(original)):
        return False
    if names(new):
        return names(new) == expected
    text = new["content"]  # A turn that was generated from token ids keeps its tool calls in the text.
    return text.count("<tool_call>") == len(expected) and all(name in text for name in expected)
