"""Every config key, with its type. docs/config.md says what each one means.

A config is what the user asks for. A key that is None was not asked for, and `jobs.defaults` may then choose its value.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.losses import LOSSES
from draftline.optimizers import OPTIMIZERS
from draftline.system import node

Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
COLUMN_NAMES = ("messages", "prompt", "response", "system", "tools", "reasoning", "input_ids", "loss_mask", "labels")
Check = Literal[
    "gpus", "driver", "vllm", "heads", "access", "gpu_memory", "ram", "shared_memory", "disk", "port", "all_reduce",
    "states",
]  # fmt: skip


def _key_of(table: Mapping[str, object]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f"should be {' or '.join(map(repr, table))}; got {name!r}")
        return name

    return AfterValidator(check)


def _each_once(gpus: tuple[int, ...]) -> tuple[int, ...]:
    if not gpus or len(set(gpus)) < len(gpus):
        raise ValueError(f"should name some GPUs, each once; got {list(gpus)}")
    return gpus


def plain_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in url or parts.query:
        raise ValueError("should hold no password or query, as it is shown and stored; export the key instead")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
        raise ValueError(f"should be like http://host:8000; got {url}")
    return url.rstrip("/").removesuffix("/v1")


Url = Annotated[str, AfterValidator(plain_url)]
Gpus = Annotated[tuple[NonNegativeInt, ...], OneOrMany, AfterValidator(_each_once)]

_SECRET = re.compile(r"(^|[-_])(token|api[-_]key|access[-_]key|secret|password)(=|$)", re.IGNORECASE)


def _no_secrets(words: Any) -> Any:
    for word in words:
        if _SECRET.search(word):
            raise ValueError(
                f"{word.partition('=')[0]} is a secret, and the config is copied into the run's folder; "
                "export it in the environment instead, which the server inherits"
            )
    return words


Arguments = Annotated[tuple[str, ...], AfterValidator(_no_secrets)]
Names = Annotated[tuple[Name, ...], OneOrMany]
Counts = Annotated[tuple[PositiveInt, ...], OneOrMany]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}

    @field_validator("*", mode="before")
    @classmethod
    def _yes_is_not_one(cls, value: Any, field: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(field.field_name)].annotation not in (bool, bool | None):
            raise ValueError(f"should be a number, a name or a list, not {str(value).lower()}")
        return value


class RunConfig(Section):
    dir: Path | None = None
    seed: NonNegativeInt = 0
    device: Literal["cuda", "cpu"] | None = None
    skip_checks: Annotated[tuple[Check, ...], OneOrMany] = ()


class TargetConfig(Section):
    model: Name
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    revision: Name | None = None
    chat_template: Name | None = None
    template_kwargs: dict[str, Any] = {}
    trust_remote_code: bool = False


def template_file(chat_template: str | None) -> str | None:
    """As in vLLM, `target.chat_template` is either a file's name or the template itself."""
    return chat_template if chat_template and "{" not in chat_template else None


class DrafterConfig(Section):
    init: Name | None = None
    init_optional: bool = False
    architecture: Annotated[str, _key_of(ARCHITECTURES)] | None = None
    options: dict[str, Any] | None = None
    layers: PositiveInt = 5
    block_size: Annotated[int, Field(ge=2, le=128)] = 16
    heads: PositiveInt | None = None
    kv_heads: PositiveInt | None = None
    head_dim: Annotated[int, Field(gt=0, multiple_of=2)] | None = None
    ffn_size: PositiveInt | None = None
    rope_theta: PositiveFloat | None = None
    norm_eps: PositiveFloat | None = None
    windows: tuple[PositiveInt | None, ...] | None = None
    causal: tuple[bool, ...] | None = None
    mask_token_id: NonNegativeInt | None = None
    vocab_size: PositiveInt | None = None


def _our_columns(columns: dict[str, str]) -> dict[str, str]:
    if unknown := columns.keys() - COLUMN_NAMES:
        raise ValueError(f"should give your column for any of {', '.join(COLUMN_NAMES)}; got {unknown.pop()}")
    return columns


class Source(Section):
    """An entry of data.files, in its long form."""

    path: Name | None = None
    hub: Name | None = None
    config: Name | None = None
    split: Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")] = "train"
    count: PositiveInt | None = None
    weight: PositiveFloat | None = None
    columns: Annotated[dict[str, Name], AfterValidator(_our_columns)] = {}

    @property
    def name(self) -> str:
        return self.path or f"{self.hub} ({', '.join(filter(None, (self.config, self.split)))})"

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if bool(self.path) == bool(self.hub) or (self.count and self.weight):
            raise ValueError("should have either a path or a hub name, and not both a count and a weight")
        if self.path and (self.config or self.split != "train"):
            raise ValueError("config and split are for a hub name. For a path, name the split's own files")
        return self


def _long_form(entry: Any) -> Any:
    return Source.model_validate(entry) if isinstance(entry, dict) else entry


Sources = Annotated[tuple[Annotated[Name | Source, BeforeValidator(_long_form)], ...], OneOrMany]


def as_source(entry: str | Source) -> Source:
    return Source(path=entry) if isinstance(entry, str) else entry


class DataConfig(Section):
    files: Sources = ()
    validation_files: Sources = ()
    replay_files: Sources | None = None
    replay_share: Annotated[float, Field(ge=0, lt=1)] | None = None
    max_samples: PositiveInt | None = None
    max_tokens: Annotated[int, Field(ge=8)] | None = None
    max_bad_share: Share = 0.1
    deduplicate: bool | None = None
    thinking: bool | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # As in vLLM, both 0 and -1 mean no limit.
    regenerate: bool = True
    max_new_tokens: Annotated[int, Field(ge=2)] = 2048
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.05
    validation_tokens: PositiveInt = 65536
    comparison_tokens: PositiveInt = 262144
    cache_dir: Path | None = None

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(map(as_source, self.files))


class ServerConfig(Section):
    engine: Literal["vllm", "transformers"] | None = None
    host: Name = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    urls: Annotated[tuple[Url, ...], OneOrMany] = ()
    gpus: Gpus | None = None
    replicas: PositiveInt | None = None
    tensor_parallel: PositiveInt | None = None
    dtype: Literal["bfloat16", "float32"] | None = None
    batch_tokens: PositiveInt = 8192
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    take_turns: bool | None = None
    tool_call_parser: Name | None = None
    reasoning_parser: Name | None = None
    text_only: bool = False
    text_sequences: PositiveInt | None = None
    text_extra_args: Arguments = ()
    startup_seconds: PositiveFloat = 3600
    restarts: NonNegativeInt = 3
    max_queue: PositiveInt = 4096
    extra_args: Arguments = ()
    env: Annotated[dict[str, str], AfterValidator(_no_secrets)] = {}

    @property
    def size(self) -> int:
        """How many GPUs it takes."""
        if self.replicas and self.tensor_parallel:
            return self.replicas * self.tensor_parallel
        return max(len(self.gpus or ()), self.replicas or self.tensor_parallel or 1)

    def split(self, can_share_a_target: bool) -> tuple[int, int]:
        """Replicas and tensor parallelism. Whichever is not given takes up the listed GPUs."""
        if self.replicas or (can_share_a_target and not self.tensor_parallel):
            replicas = self.replicas or 1
            return replicas, self.tensor_parallel or (self.size // replicas if can_share_a_target else 1)
        return self.size // (self.tensor_parallel or 1), self.tensor_parallel or 1


class HandoffConfig(Section):
    dir: Path | None = None
    offline: Path | None = None
    quota: ByteSize | None = None
    fp8: bool = False
    gpu_cache: bool = True
    requests: PositiveInt = 32
    timeout_seconds: PositiveFloat = 600
    recovery_seconds: PositiveFloat | None = None
    retries: NonNegativeInt = 3
    max_skipped: NonNegativeInt = 20


class TrainConfig(Section):
    gpus: Gpus | None = None
    workers: PositiveInt | None = None
    epochs: PositiveInt = 1
    passes: PositiveInt = 6
    min_steps: PositiveInt = 1
    max_steps: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    window_tokens: PositiveInt | None = None
    anchors_per_token: Annotated[float, Field(gt=0, le=1)] = 0.125
    loss: Annotated[str, _key_of(LOSSES)] | None = None
    position_weights: Literal["dpace", "decay"] = "dpace"
    decay_gamma: PositiveFloat | None = None
    dpace_alpha: Share = 0.5
    optimizer: Annotated[str, _key_of(OPTIMIZERS)] | None = None
    lr: PositiveFloat | None = None
    upgrade_lr: PositiveFloat | None = None
    warmup_share: Share = 0.04
    schedule: Literal["cosine", "linear"] = "cosine"
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: PositiveFloat = 1.0
    step: Literal["tuned", "plain"] | None = None
    fp8: bool | None = None
    cuda_graphs: bool | None = None
    pack_tokens: PositiveInt | None = None
    pack_anchors: PositiveInt = 512
    validate_every: PositiveInt = 500
    checkpoint_every: PositiveInt = 500
    checkpoint_minutes: PositiveFloat = 30
    keep_checkpoints: PositiveInt = 2
    max_skipped: NonNegativeInt = 10
    stall_seconds: PositiveFloat = 300


class BenchConfig(Section):
    drafters: Names = ()
    prompts: Names = ()
    concurrency: Annotated[Counts, Field(min_length=1)] = (1, 8, 32, 64)
    requests_per_stream: PositiveInt = 8
    max_new_tokens: Annotated[int, Field(ge=2)] | None = None
    temperature: NonNegativeFloat | None = None
    speculative_tokens: Counts = ()
    prefix_caching: bool = True
    mtp_tokens: Counts = (1, 2, 3)
    extra_args: Arguments = ()


class MonitorConfig(Section):
    tensorboard: bool = False
    wandb: Name | None = None


class Recorded(BaseModel, frozen=True):
    """What a run has noted in its config.yaml, which can be run again."""

    format: int | None = None  # None in a config that no run has written
    chosen: frozenset[str] = frozenset()  # the keys whose values the user did not ask for
    settings: dict[str, Any] = {}  # the run's settings that the file's sections do not have, by dotted key


class Config(Section):
    run: RunConfig = RunConfig()
    target: TargetConfig
    drafter: DrafterConfig = DrafterConfig()
    data: DataConfig = DataConfig()
    server: ServerConfig = ServerConfig()
    handoff: HandoffConfig = HandoffConfig()
    train: TrainConfig = TrainConfig()
    bench: BenchConfig = BenchConfig()
    monitor: MonitorConfig = MonitorConfig()
    recorded: Recorded = Field(default=Recorded(), exclude=True)

    @property
    def target_name(self) -> str:
        """The target's Hub name, or the absolute path of its folder on this node."""
        return node.placed_model(self.target.model)

    @property
    def run_dir(self) -> Path:
        """The absolute path of the run's folder on this node, whether or not `run.dir` is given."""
        return node.place(self.run.dir or Path("runs", node.place(self.target.model).name.lower())).resolve()

    def values(self) -> dict[str, Any]:
        return {f"{name}.{key}": value for name, section in self if name != "recorded" for key, value in section}

    def given(self) -> dict[str, Any]:
        """Returns the values that this config states, by dotted key."""
        stated = {f"{name}.{key}" for name, section in self for key in section.model_fields_set}
        return {key: value for key, value in self.values().items() if key in stated and value is not None}

    def asked(self) -> dict[str, Any]:
        """Returns the stated values that come from the user, and not from a run or from this node."""
        return {key: value for key, value in self.given().items() if key not in self.recorded.chosen}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with values that a command has chosen, by dotted key. None asks for a key's default."""
        recorded = self.recorded.model_copy(update={"chosen": self.recorded.chosen | values.keys()})
        return self.model_validate(by_section(self.given() | {**values}) | {"recorded": recorded})


def by_section(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nests values that are given by dotted key, as a config's file does."""
    sections: dict[str, Any] = {}
    for dotted, value in values.items():
        name, _, key = dotted.partition(".")
        sections.setdefault(name, {})[key] = value
    return sections


FIXED_DEFAULTS = Config(target=TargetConfig(model="any")).values()
