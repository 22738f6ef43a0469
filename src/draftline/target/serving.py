"""Describes how the target will be served. Regeneration, validation, `evaluate`, `bench` and `serve` all use this."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from draftline.errors import BadInput
from draftline.target import files

SampleMethod = Literal["greedy", "probabilistic"]  # the values of vLLM's `draft_sample_method`

_LOWEST_TEMPERATURE = 1e-5  # As in vLLM, anything lower means greedy decoding.


class Sampling(NamedTuple):
    """Sampling parameters, with the same meaning as in vLLM. The defaults give greedy decoding."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0

    def at(self, temperature: float) -> "Sampling":
        """Returns these parameters at a temperature. Greedy decoding has no limits, but it has the penalties."""
        if temperature < _LOWEST_TEMPERATURE:
            return self._replace(temperature=0, top_p=1, top_k=0, min_p=0)
        return self._replace(temperature=temperature)

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @property
    def extra(self) -> dict[str, float]:
        """The parameters that have no config key, if they have any effect."""
        return {key: getattr(self, key) for key in self._fields[3:] if getattr(self, key) != self._field_defaults[key]}

    @property
    def stated(self) -> dict[str, float]:
        return {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k} | self.extra

    def __str__(self) -> str:
        parts = [f"at temperature {self.temperature:g}" if self.temperature else "greedy"]
        parts += [f"top-p {self.top_p:g}"] * (self.top_p < 1) + [f"top-k {self.top_k}"] * (self.top_k > 0)
        return ", ".join(parts + [f"{key} {value:g}" for key, value in self.extra.items()])


def model_sampling(model: str) -> Sampling:
    """Returns what vLLM does with a request that has no sampling of its own.

    vLLM ignores `do_sample`, and samples at 1 if the model states no temperature.
    """
    stated = files.read_json(model, name := "generation_config.json")
    values = {"temperature": 1.0} | {key: stated[key] for key in Sampling._fields if stated.get(key) is not None}
    try:
        sampling = TypeAdapter(Sampling).validate_python(values)
    except ValidationError as error:
        raise BadInput(f"The {name} of {model} is not valid: {error}") from None
    temperature, top_p, _, min_p, repetition_penalty, *_ = sampling
    if not (temperature >= 0 and 0 < top_p <= 1 and 0 <= min_p <= 1 and repetition_penalty > 0):
        raise BadInput(f"The {name} of {model} has {values}, with which vLLM refuses every request. Correct that file.")
    return sampling


class ServingSettings(BaseModel, frozen=True):
    """These settings are stored in a drafter's config.json, so that `evaluate` needs no config."""

    revision: str | None = None
    chat_template: str | None = None  # the text of the template
    chat_template_file: str | None = Field(default=None, exclude=True)
    template_kwargs: dict[str, Any] = {}
    thinking: bool | None = None
    temperature: float | None = None  # With None, the sampling is left to the server.
    top_p: float = 1
    top_k: int = 0
    extra_sampling: dict[str, float] = {}  # as `Sampling.extra`
    draft_sample_method: SampleMethod = "greedy"

    @property
    def sampling(self) -> Sampling:
        return self.sampling_at(self.temperature or 0)

    def sampling_at(self, temperature: float) -> Sampling:
        return Sampling(top_p=self.top_p, top_k=self.top_k)._replace(**self.extra_sampling).at(temperature)  # type: ignore[arg-type]

    @property
    def draft_temperature(self) -> float:
        """The temperature at which vLLM samples its drafts, or 0 if it drafts greedily."""
        return self.sampling.temperature if self.draft_sample_method == "probabilistic" else 0

    @property
    def template_arguments(self) -> dict[str, Any]:
        """What the chat template is given, with the thinking mode."""
        return self.template_kwargs | ({} if self.thinking is None else {"enable_thinking": self.thinking})
