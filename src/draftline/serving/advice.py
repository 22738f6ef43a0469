"""Holds the advice on how to serve a drafter, and puts it into words. A run stores it in serving.json."""

import shlex
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from draftline.runs.folder import RunFolder
from draftline.serving.deployment import Deployment
from draftline.serving.options import Arm, Choice, in_words
from draftline.system.storage import write_atomically
from draftline.system.tables import table

FORMAT = 1


class Line(BaseModel, frozen=True):
    """A `vllm serve` command."""

    arguments: tuple[str, ...]
    additions: tuple[str, ...] = ()  # those of them that somebody's own line needs in order to speculate so
    environment: dict[str, str] = {}  # the variables that it needs
    oldest_vllm: str

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*variables, shlex.join(["vllm", "serve", *self.arguments])])


class Advice(BaseModel, frozen=True):
    format: int = Field(default=FORMAT, le=FORMAT)
    deployment: Deployment
    basis: Literal["assumed", "modelled", "measured"]  # The first is modelled too, for an acceptance not yet scored.
    choice: Choice
    objection: str | None = None  # why the run's verdict speaks against serving the drafter, however fast it is
    serves_drafter: bool
    line: Line  # It serves the drafter, or else the target in the fastest way without it.

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        """Returns None if the file is missing or damaged. The advice can always be derived again."""
        try:
            return cls.model_validate_json(folder.serving.read_bytes())
        except (OSError, ValueError):
            return None

    @classmethod
    def current(cls, folder: RunFolder) -> Self | None:
        """Returns the stored advice only if it is on the run's drafter, in the place where that is now."""
        stored = cls.read(folder)
        return stored if stored and stored.drafter == str(folder.exported_drafter) else None

    def write(self, folder: RunFolder) -> None:
        write_atomically(folder.serving, self.model_dump_json(indent=2) + "\n")

    @property
    def drafter(self) -> str | None:
        return self.choice.drafter.arm.drafter

    @property
    def arm(self) -> Arm:
        """The arm that `line` serves."""
        return self.choice.arm(self.serves_drafter)

    def as_json(self) -> dict[str, Any]:
        """Returns the keys that `status --json` and `plan --json` have in common."""
        choice, methods = self.choice, {name: getattr(self.choice, name) for name in ("none", "mtp", "drafter")}
        rows = [
            {"concurrency": load}
            | {name: option and option.tokens_per_second[load] for name, option in methods.items()}
            | {"speculative_tokens": choice.drafter.arm.tokens_at(load)}
            | {"acceptance_length": choice.drafter.acceptance_length.get(load)}
            for load in choice.loads
        ]
        return {
            "serving": rows,
            "serving_basis": self.basis,
            "requests_that_fit": {name: option and option.requests_that_fit for name, option in methods.items()},
            "serve_args": [*self.line.arguments] if self.serves_drafter else None,
            "serve_env": self.line.environment if self.serves_drafter else None,
        }

    def __str__(self) -> str:
        return "\n\n".join([self.method, self.speeds(), *self._memory(), *self.recommendation()])

    @property
    def method(self) -> str:
        if self.basis == "measured":
            return "These speeds are in tokens a second, as `draftline bench` has measured them."
        assumed = ["the drafter"] * (self.basis == "assumed") + ["the MTP head"] * bool(self.choice.mtp)
        return (
            f"These speeds are in tokens a second, and are modelled for {self.deployment}. "
            + f"The acceptance of {' and of '.join(assumed)} is assumed. " * bool(assumed)
            + "`draftline bench` measures them."
        )

    def speeds(self, markdown: bool = False) -> str:
        choice, drafter = self.choice, self.choice.drafter
        others = {"no speculation": choice.none} | ({"MTP": choice.mtp} if choice.mtp else {})
        rows = [["requests", *others, "drafter", "drafts", "acceptance", *(f"over {name}" for name in others)]]
        for load in choice.loads:
            rates = [option.tokens_per_second[load] for option in others.values()]
            own, length = drafter.tokens_per_second[load], drafter.acceptance_length.get(load)
            drafts = [str(drafter.arm.tokens_at(load)), f"{length:.2f}" if length else ""]
            speed_ups = [f"{own / rate:.2f}x" for rate in rates]
            rows.append([str(load), *(f"{rate:,.{int(rate < 100)}f}" for rate in (*rates, own)), *drafts, *speed_ups])
        return table(rows, right=range(len(rows[0])), markdown=markdown)

    def _memory(self) -> Iterator[str]:
        options = {"no speculation": self.choice.none, "MTP": self.choice.mtp, "the drafter": self.choice.drafter}
        if self.basis != "measured":
            counts = [f"{option.requests_that_fit:,} with {name}" for name, option in options.items() if option]
            yield f"The KV cache holds this many requests at once: {', '.join(counts)}."

    @property
    def reason(self) -> str | None:
        """Says why the drafter should not be served, or is None if it should be."""
        choice = self.choice
        if self.objection or choice.is_faster:
            return self.objection
        other = "the target's MTP head" if choice.baseline == "mtp" else "no speculation"
        if not choice.pays_at:
            return f"This drafter is no faster than {other} at any of these loads."
        where = f"is slower than {other} at {in_words(choice.loses_at)}" if choice.loses_at else "gains too little"
        setting = f"bench.concurrency=[{','.join(map(str, choice.pays_at))}]"
        return f"This drafter {where}. It pays at {in_words(choice.pays_at)}. If that is your load, set {setting}."

    def recommendation(self) -> Iterator[str]:
        command = f"with vLLM {self.line.oldest_vllm} or later:\n\n  {self.line}"
        if self.serves_drafter:
            yield f"{f'WARNING: {self.reason} ' * bool(self.reason)}Serve the drafter {command}"
        elif self.objection:
            yield f"Do not serve it. {self.objection}"
        elif self.choice.baseline == "mtp":
            yield f"{self.reason} Serve the MTP head instead, {command}"
        else:
            yield f"{self.reason} Serve with no speculation."
