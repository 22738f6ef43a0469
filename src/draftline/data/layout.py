"""Finds where a row keeps its request and its response, and says why if it has no request."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from draftline.data.columns import Columns
from draftline.data.conversation import BadRow
from draftline.data.logs import Answer, logged_answer, with_ending
from draftline.data.messages import REASONING_KEYS, is_turn
from draftline.data.values import plain_name

_SOLUTIONS = ("answer", "output", "solution", "generated_solution", "worked_solution")
# For each of our names, these are the columns that hold it, the preferred one first.
_NAMES = {
    "messages": ("messages", "conversations", "conversation", "contents"),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "input", "request"),
    "turns": ("turns",),
    "chosen": ("chosen",),
    "input_ids": ("input_ids",),
    "response": ("chosen", "preferred_output", "response", "completion", *_SOLUTIONS),
    "system": ("system", "system_prompt", "system_instruction.parts", "system_instruction"),
    "tools": ("tools", "functions", "tool_config.tools"),
    "reasoning": REASONING_KEYS,
    "loss_mask": ("loss_mask",),
    "labels": ("labels",),
}
# A row has one of these. A list under any other name, in an object that has none, is a list of rows.
COLUMNS = frozenset((*_NAMES["messages"], *_NAMES["prompt"], "turns", "chosen", "input_ids"))
# Gateways and clients keep a request's other settings in these objects.
_SETTINGS = re.compile(r"((model_parameters|optional_params|invocation_params|params|config|extra_body)\.)+")
_TRACED = {"system": "gen_ai.system_instructions", "tools": "gen_ai.tool.definitions"}  # by OpenTelemetry
_REQUEST_PATH = re.compile("req|input|body|params|kwargs|payload")
_RESPONSE_PATH = re.compile(r"resp|output|result|completion|choices|reply|^res\b")


@dataclass
class Layout:
    columns: Columns
    scope: str  # the path of the object that holds the request, with its final dot
    answer: Answer | None = None  # once `take_answer` has found one

    @property
    def is_log(self) -> bool:
        is_preference = self.path("chosen")
        return bool((self.answer and not is_preference) or _REQUEST_PATH.search(self.scope))

    def path(self, ours: str) -> str | None:
        """A mapping that names the turns, the prompt or the tokens hides the usual columns of all three."""
        mapped = self.columns.mapped
        if ours in mapped:
            return self.columns.find([mapped[ours]])
        if ours in COLUMNS and mapped.keys() & COLUMNS:
            return None
        if ours in _TRACED:
            return self.setting(*_NAMES[ours]) or self.columns.find([_TRACED[ours]], ("", "attributes."))
        if ours != "response":
            return self.find(*_NAMES[ours])
        scopes = [self.scope[: dot.start()] for dot in re.finditer(r"^|(?<=\.)", self.scope)][::-1]
        path = self.columns.find(_NAMES[ours], scopes)
        if path and path.rpartition(".")[2] in _SOLUTIONS:  # a worked solution is longer than a bare answer
            found = filter(None, (self.columns.find([name], scopes) for name in _SOLUTIONS))
            texts = [other for other in found if isinstance(self.columns.values[other], str)]
            return max(texts, key=lambda other: len(self.columns.values[other]), default=path)
        return path

    def find(self, *names: str) -> str | None:
        return self.columns.find(names, (self.scope, "") if self.columns.mapped else (self.scope,))

    def setting(self, *names: str) -> str | None:
        """Finds a field of the request, which may also lie among the settings in it or beside it."""
        return self.find(*names) or self.columns.find(names, self._settings)

    @cached_property
    def _settings(self) -> list[str]:
        scopes = dict.fromkeys(path[: path.rfind(".") + 1] for path in self.columns.values)
        return [scope for scope in scopes if _SETTINGS.fullmatch(scope.removeprefix(self.scope))]

    def take(self, ours: str) -> Any:
        return self.columns.take(self.path(ours))

    def take_answer(self, named_path: str | None = None) -> list[Any]:
        """Returns the turns of an API's response. With no path, it may lie anywhere beside the request."""
        for path, value in self.columns.values.items():
            is_response = _RESPONSE_PATH.search(path) or (isinstance(value, dict) and "choices" in value)
            is_free = is_response and "preferred" not in path and not self.columns.is_used(path)
            if (path == named_path if named_path else is_free) and (answer := logged_answer(value)):
                self.answer = answer
                self.columns.take(path if answer.turns else None)
                return with_ending(answer.turns, self.columns.values)
        return []


def find_layout(columns: Columns) -> Layout:
    """The request is a nested one with `messages`, or else the outermost object that has one of our columns."""
    for ours in ("messages", "prompt", "input_ids"):
        if path := columns.mapped.get(ours):
            return Layout(columns, path[: path.rfind(".") + 1])
    ranks: dict[str, tuple[bool, bool, int, bool]] = {}
    for path, value in columns.values.items():
        name = path.rpartition(".")[2]
        scope = path.removesuffix(name)
        if name in COLUMNS and _holds_a_request(name, value):
            is_named_request = bool(_REQUEST_PATH.search(scope))
            is_chat = name in _NAMES["messages"] and (is_named_request or not scope)
            rank = (bool(_RESPONSE_PATH.search(scope)), not is_chat, scope.count("."), not is_named_request)
            ranks[scope] = min(rank, ranks.get(scope, rank))
    lowest = min(ranks.values(), default=None)
    best = [scope for scope, rank in ranks.items() if rank == lowest]
    if len(best) != 1:
        raise _why_unknown(columns)
    return Layout(columns, best[0])


def laid_out_by_columns() -> BadRow:
    return BadRow(
        "a prompt must be text, but the data is laid out by columns or by index",
        '. Save one object for each row: in pandas, use to_json(orient="records").',
    )


def _holds_a_request(name: str, value: Any) -> bool:
    if name in ("turns", "contents"):
        return isinstance(value, list) or str(value).startswith("[")
    if name in _NAMES["messages"] and value == "{}":  # LiteLLM writes this when it keeps the request elsewhere
        return False
    return not isinstance(value, dict) or is_turn(value)


def _why_unknown(columns: Columns) -> BadRow:
    row = columns.row
    known = [name for name in row if plain_name(name) in COLUMNS - {"turns", "contents"}]
    indexes = [value for value in (row, *(row[name] for name in known)) if isinstance(value, dict) and value]
    if any(all(str(key).isdigit() for key in index) for index in indexes) or {"columns", "data"} <= row.keys():
        return laid_out_by_columns()
    if given := [name for name in known if row[name] is not None]:
        return BadRow(f"`{given[0]}` must be text, turns or a logged request", ". Give a part's path in `columns`.")
    if "custom_id" in columns.values:
        return BadRow(
            "the row has a response but no prompt, as a batch job's output does",
            '. Join each line with its request, by `custom_id`, as {"request": ..., "response": ...}.',
        )
    if logged_answer(row):
        return BadRow("the row has a response but no prompt in a known place", ". Give its path in `columns`.")
    if known:
        return BadRow("the prompt is empty")
    return BadRow(
        f"unknown columns {columns.names()}",
        ". A row has `messages`, or `prompt` and `response`, or the like. Map other names with `columns`.",
    )
