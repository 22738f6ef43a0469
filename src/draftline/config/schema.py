"""Every config key, with its type and default. docs/config.md says what each one means."""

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
from draftline.optimizers import OPTIMIZERS, OptimizerSpec
from draftline.system import node

# A default that depends on the target or the machine. `jobs.resolve` fills in every one.
AUTO: Any = None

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
        if isinstance(value, bool) and cls.model_fields[str(field.field_name)].annotation is not bool:
            raise ValueError(f"should be a number, a name or a list, not {str(value).lower()}")
        return value

    def filled(self, **defaults: Any) -> Self:
        """A copy in which each named key that is still AUTO, or was never set, takes the given value."""
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        return self.model_copy(update={key: value for key, value in defaults.items() if key not in given})


class RunConfig(Section):
    dir: Path = AUTO
    seed: NonNegativeInt = 0
    device: Literal["cuda", "cpu"] = AUTO
    skip_checks: Annotated[tuple[Check, ...], OneOrMany] = ()


class TargetConfig(Section):
    model: Name
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = AUTO
    revision: Name | None = None
    chat_template: Name | None = None
    template_kwargs: dict[str, Any] = {}
    trust_remote_code: bool = False

    @property
    def chat_template_file(self) -> str | None:
        """As in vLLM, `chat_template` is either a file's name or the template itself."""
        return self.chat_template if self.chat_template and "{" not in self.chat_template else None


class DrafterConfig(Section):
    init: Name | None = None
    init_optional: bool = False
    architecture: Annotated[str, _key_of(ARCHITECTURES)] = AUTO
    options: dict[str, Any] = AUTO
    layers: PositiveInt = 5
    block_size: Annotated[int, Field(ge=2, le=128)] = 16
    heads: PositiveInt = AUTO
    kv_heads: PositiveInt = AUTO
    head_dim: Annotated[int, Field(gt=0, multiple_of=2)] = AUTO
    ffn_size: PositiveInt = AUTO
    rope_theta: PositiveFloat = AUTO
    norm_eps: PositiveFloat = AUTO
    windows: tuple[PositiveInt | None, ...] = AUTO
    causal: tuple[bool, ...] = AUTO
    mask_token_id: NonNegativeInt = AUTO
    vocab_size: PositiveInt = AUTO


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
    replay_files: Sources = AUTO
    replay_share: Annotated[float, Field(ge=0, lt=1)] = AUTO
    max_samples: PositiveInt | None = None
    max_tokens: Annotated[int, Field(ge=8)] = AUTO
    max_bad_share: Share = 0.1
    deduplicate: bool = AUTO
    thinking: bool = AUTO  # stays so for the template's own default
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # As in vLLM, both 0 and -1 mean no limit.
    regenerate: bool = False
    max_new_tokens: Annotated[int, Field(ge=2)] = 2048
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.05
    validation_tokens: PositiveInt = 65536
    comparison_tokens: PositiveInt = 262144
    split: Literal["content", "seeded"] = AUTO
    cache_dir: Path = AUTO

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(map(as_source, self.files))


class ServerConfig(Section):
    engine: Literal["vllm", "transformers"] = AUTO
    host: Name = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    urls: Annotated[tuple[Url, ...], OneOrMany] = ()
    gpus: Gpus | None = None
    replicas: PositiveInt = AUTO
    tensor_parallel: PositiveInt = AUTO
    dtype: Literal["bfloat16", "float32"] = AUTO
    batch_tokens: PositiveInt = 8192
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    take_turns: bool = AUTO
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
    def vllm_args(self) -> tuple[str, ...]:
        """The user's own flags for this server."""
        return self.extra_args + self.text_extra_args * self.text_only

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
    dir: Path = AUTO
    offline: Path | None = None
    quota: ByteSize = AUTO
    fp8: bool = False
    gpu_cache: bool = True
    requests: PositiveInt = 32
    timeout_seconds: PositiveFloat = 600
    recovery_seconds: PositiveFloat = AUTO
    retries: NonNegativeInt = 3
    max_skipped: NonNegativeInt = 20


class TrainConfig(Section):
    gpus: Gpus | None = None
    workers: PositiveInt = AUTO
    epochs: PositiveInt = 1
    passes: PositiveInt = 6
    min_steps: PositiveInt = 1
    max_steps: PositiveInt | None = None
    batch_tokens: PositiveInt = AUTO
    window_tokens: PositiveInt = AUTO
    anchors_per_token: Annotated[float, Field(gt=0, le=1)] = 0.125
    loss: Annotated[str, _key_of(LOSSES)] = "ce"
    position_weights: Literal["dpace", "decay"] = "dpace"
    decay_gamma: PositiveFloat = AUTO
    dpace_alpha: Share = 0.5
    optimizer: Annotated[str, _key_of(OPTIMIZERS)] = AUTO
    lr: PositiveFloat = AUTO
    upgrade_lr: PositiveFloat | None = None  # `jobs.warm_start` fills it in for an upgrade.
    warmup_share: Share = 0.04
    schedule: Literal["cosine", "linear"] = "cosine"
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: PositiveFloat = 1.0
    step: Literal["tuned", "plain"] = AUTO
    fp8: bool = AUTO
    cuda_graphs: bool = AUTO
    pack_tokens: PositiveInt = AUTO
    pack_anchors: PositiveInt = 512
    validate_every: PositiveInt = 500
    checkpoint_every: PositiveInt = 500
    checkpoint_minutes: PositiveFloat = 30
    keep_checkpoints: PositiveInt = 2
    max_skipped: NonNegativeInt = 10
    stall_seconds: PositiveFloat = 300

    @property
    def optimizer_spec(self) -> OptimizerSpec:
        return OPTIMIZERS[self.optimizer]


class BenchConfig(Section):
    drafters: Names = ()
    prompts: Annotated[Names, Field(min_length=1)] = ("sample:instructions", "sample:code")
    concurrency: Annotated[Counts, Field(min_length=1)] = (1, 8, 32)
    requests_per_stream: PositiveInt = 8
    max_new_tokens: Annotated[int, Field(ge=2)] = 256
    temperature: NonNegativeFloat = AUTO
    speculative_tokens: Counts = ()
    prefix_caching: bool = True
    mtp_tokens: Counts = (1, 2, 3)
    extra_args: Arguments = ()


class MonitorConfig(Section):
    tensorboard: bool = False
    wandb: Name | None = None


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
    # What a run noted in its config.yaml. Accepted so that the file can be run again, and never read.
    recorded: dict[str, Any] = Field(default={}, exclude=True)

    @property
    def target_name(self) -> str:
        """The target's Hub name, or the absolute path of its folder on this node."""
        return node.placed_model(self.target.model)

    @property
    def run_dir(self) -> Path:
        """The absolute path of the run's folder on this node, whether or not `run.dir` is given."""
        return node.place(self.run.dir or Path("runs", node.place(self.target.model).name.lower())).resolve()

    def with_values(self, values: dict[str, Any]) -> Self:
        """A copy with these values, by dotted key. They are not validated."""
        config = self
        for dotted, value in values.items():
            name, key = dotted.split(".")
            config = config.model_copy(update={name: getattr(config, name).model_copy(update={key: value})})
        return config

    def flat(self) -> dict[str, Any]:
        """Values by dotted key, as JSON has them."""
        sections = self.model_dump(mode="json")
        return {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
