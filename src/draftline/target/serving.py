"""Describes how the target will be served. Regeneration, validation, `evaluate`, `bench` and `serve` all use this."""

import json
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field

from draftline.config import Config
from draftline.errors import BadInput
from draftline.system import node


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

    @classmethod
    def of(cls, config: Config) -> Self:
        target, data = config.target, config.data
        thinking = target.template_kwargs.get("enable_thinking", data.thinking)
        if data.thinking not in (None, thinking):
            raise BadInput("data.thinking and enable_thinking in target.template_kwargs disagree. Give only one.")
        name = config.target.chat_template_file
        file = node.place(name).resolve() if name else None
        try:
            template = file.read_text(encoding="utf-8-sig") if file else target.chat_template
        except (OSError, UnicodeError) as error:
            raise BadInput(f"Can't read target.chat_template: {error}") from error
        return cls(
            revision=target.revision,
            chat_template=template,
            chat_template_file=str(file) if file else None,
            template_kwargs=target.template_kwargs,
            thinking=thinking,
            temperature=data.temperature,
            top_p=data.top_p,
            top_k=data.top_k,
        )

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k) if self.temperature else Sampling()

    def vllm_flags(self) -> list[str]:
        """Returns the flags with which `vllm serve` renders and samples as the drafter was trained."""
        flags = []
        if self.revision:
            flags += ["--revision", self.revision]
        if template := self.chat_template_file or self.chat_template:
            flags += ["--chat-template", template]
        if kwargs := self.template_kwargs | ({} if self.thinking is None else {"enable_thinking": self.thinking}):
            flags += ["--default-chat-template-kwargs", json.dumps(kwargs)]
        if self.temperature is not None:
            flags += ["--override-generation-config", json.dumps(self.sampling._asdict())]
        return flags
