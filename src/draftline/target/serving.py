"""Describes how the target will be served. Regeneration, validation, `evaluate`, `bench` and `serve` all use this."""

from typing import Any, NamedTuple

from pydantic import BaseModel, Field


class Sampling(NamedTuple):
    """Sampling parameters, with the same meaning as in vLLM. The defaults give greedy decoding."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0

    def __str__(self) -> str:
        if not self.temperature:
            return "greedy"
        top_p = f", top-p {self.top_p:g}" if self.top_p < 1 else ""
        top_k = f", top-k {self.top_k}" if self.top_k > 0 else ""
        return f"at temperature {self.temperature:g}{top_p}{top_k}"


class ServingSettings(BaseModel, frozen=True):
    """These settings are stored in a drafter's config.json, so that `evaluate` needs no config."""

    revision: str | None = None
    chat_template: str | None = None  # the text of the template
    chat_template_file: str | None = Field(default=None, exclude=True)
    template_kwargs: dict[str, Any] = {}
    thinking: bool | None = None
    temperature: float | None = None  # With None, draftline decodes greedily and a server keeps its own default.
    top_p: float = 1
    top_k: int = 0

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k) if self.temperature else Sampling()

    @property
    def template_arguments(self) -> dict[str, Any]:
        """What the chat template is given, with the thinking mode."""
        return self.template_kwargs | ({} if self.thinking is None else {"enable_thinking": self.thinking})
