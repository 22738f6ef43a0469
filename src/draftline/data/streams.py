"""Joins the chunks of a streamed response into the body that the server would have sent without streaming."""

import re
from functools import reduce
from typing import Any

from draftline.data.conversation import BadRow
from draftline.data.messages import REASONING_KEYS
from draftline.data.values import CUT_SHORT, first, named, unpacked

ENDINGS = ("finish_reason", "stop_reason", "done_reason", "matched_stop")
# Each chunk adds to these fields. Any other field keeps the first value that it gets.
_GROWING = {"content", "text", "parts", "refusal", "tool_calls", "arguments", "partial_json", *REASONING_KEYS}
_FRAMING = re.compile(r"^(data:|(event|id|retry)?:.*)", re.MULTILINE)  # of server-sent events


def chunks_in(text: str) -> list[Any]:
    """Reads server-sent events or JSON Lines."""
    lines = filter(None, map(str.strip, _FRAMING.sub("", text.strip()).split("\n")))
    return [line if line == "[DONE]" else unpacked(line, "the response's stream", CUT_SHORT) for line in lines]


def joined(chunks: list[Any]) -> Any:
    """Returns the response's body, or the same list if it is no stream of a known API."""
    if not (pieces := list(filter(None, map(_piece, chunks)))):
        return chunks
    turn = named(reduce(_merged, pieces, {"role": "assistant"}))
    if "error" in turn or "body" in turn:
        return turn.get("body", turn)
    if not turn.keys() & {*_GROWING, "function_call"}:
        raise BadRow("the response is a stream with no whole answer in a known form")
    turn.setdefault("finish_reason", "stop" if turn.get("done") or first(turn, *ENDINGS) else "abort")
    return {"choices": [turn if "text" in turn else {"message": turn}]}


def _piece(chunk: Any) -> dict[str, Any] | None:
    """Returns the fields that one chunk adds to the assistant's turn."""
    match chunk:
        case {"error": error} if error:
            return {"error": error}
        case "[DONE]" | {"type": "message_stop"}:
            return {"done": True}
        case {"type": "message_start" | "response.created"}:
            return {"role": "assistant"}
        case {"choices": [dict(choice), *_]} if not choice.get("index"):  # OpenAI's chat and completions
            added = choice["delta"] if isinstance(choice.get("delta"), dict) else {"text": choice.get("text")}
            return added | {key: choice.get(key) for key in ENDINGS}
        case {"type": "response.completed" | "response.incomplete" | "response.failed", "response": body}:
            return {"body": body}  # The last event of OpenAI's Responses holds everything.
        case {"index": index, "content_block": dict(part)} | {"index": index, "delta": dict(part), "type": str()}:
            return {"content": [part | {"index": index}]}  # Anthropic's
        case {"type": "message_delta", "delta": dict(ending)}:
            return ending
        case {"candidates": [{"content": dict(turn)} as candidate, *_]}:  # Gemini's
            return turn | {"finish_reason": candidate.get("finishReason")}
        case {"done": bool(), "message": dict(turn)}:  # Ollama's chat
            return chunk | turn
        case {"done": bool(), "response": str(text)}:  # Ollama's generate
            return chunk | {"content": text}
    return None


def _merged(whole: Any, piece: Any, key: str = "") -> Any:
    match whole, piece:
        case dict(), dict():
            return whole | {name: _merged(whole.get(name), value, name) for name, value in piece.items()}
        case str(), str() if key in _GROWING:
            return whole + piece
        case list(), list() if key in _GROWING:  # Items with the same index are pieces of one call, or of one part.
            items: dict[Any, Any] = {}
            for position, item in enumerate(whole + piece):
                place = str(item["index"]) if isinstance(item, dict) and item.get("index") is not None else position
                items[place] = _merged(items.get(place), item)
            return list(items.values())
    return whole if whole or piece is None else piece
