"""Recognises what a gateway or a tracer has logged in place of a model's text."""

import re
from typing import Any

from draftline.data.conversation import NO_MODEL_CALL, BadRow

# Each pattern is looked for in JSON, so one that stands between quotes is a whole string.
_MARKS = {
    r"\(litellm_truncated skipped \d+ chars": (
        "LiteLLM cut out a part of its text",
        ". Raise MAX_STRING_LENGTH_PROMPT_IN_DB in the gateway's environment.",
    ),
    "truncated by litellm, this logger": ("LiteLLM cut its text short", ". Use a logger that takes large rows."),
    r'"default-message-value"': ("LiteLLM logged a stand-in for its prompt", ", as it does on a pass-through route."),
    r'"(redacted-by-litellm|__REDACTED__)"': ("the gateway redacted its text", ". Turn that off."),
    r'"<(truncated due to size exceeding limit|fully masked due to failed mask function)>"': (
        "Langfuse left out its text",
        ", because that was too large or could not be masked.",
    ),
    r'<details type=\\"(tool_calls|code_interpreter|reasoning)\\"': (
        "Open WebUI wrote a tool's call, or other markup of its own, into its answer",
        ". Log the requests that the model got.",
    ),
}
# In these columns, tracers and gateways say that a row is some other step than a call of a language model.
_STEPS = "span|event|tool|agent|chain|retriever|reranker|embedding|evaluator|guardrail|prompt|parser|task|workflow"
_OTHER_STEP = re.compile(
    rf"""
    type=({_STEPS.upper()})
    | (.*\.)?(span[._]kind|span_type|span_attributes\.type|run_type)=(?i:{_STEPS})
    | (.*\.)?gen_ai\.operation\.name=(execute_tool|embeddings|retrieval|\w+_agent)
    | call_type=\w*(embedding|rerank|image|transcription|speech|moderation|mcp_tool)\w*
    """,
    re.VERBOSE,
)
_DATA_SET_COLUMNS = {"messages", "conversations", "prompt", "question", "instruction"}
_STATUSES = ("status", "status_code", "response_status", "http_status", "level")
_FAILED = re.compile(r"[45]\d\d(\.0)?|fail(ed|ure)|error(ed)?", re.IGNORECASE)
_ERROR = re.compile(
    r"""\s*\{\s*["'](error|detail)["']\s*:\s*["'{\[]|\s*\{[^{]*["'](object|type)["']\s*:\s*["']error["']"""
    r"|Error code: \d{3} |(litellm|openai|anthropic|httpx)\.[\w.]+: |Internal Server Error$"
    r"|<html>\s*<head><title>[45]\d\d "
)


def refuse_marks(json_text: str) -> None:
    for mark, cause in _MARKS.items():
        if re.search(mark, json_text):
            raise BadRow(*cause)


def refuse_other_steps(fields: dict[str, Any]) -> None:
    """`fields` are the row's values by their paths."""
    for path, value in fields.items():
        is_subject = path == "type" and fields.keys() & _DATA_SET_COLUMNS
        if isinstance(value, str) and len(value) < 40 and not is_subject and _OTHER_STEP.fullmatch(f"{path}={value}"):
            raise BadRow(NO_MODEL_CALL, f": its `{path}` is {value}.")


def is_failure(response: Any, fields: dict[str, Any]) -> bool:
    """Says whether a log holds an error in the place of an answer."""
    statuses = (fields.get(scope + name) for scope in ("", "response.") for name in _STATUSES)
    return any(_FAILED.fullmatch(str(status)) for status in statuses) or bool(_ERROR.match(str(response)))
