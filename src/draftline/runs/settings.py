"""The settings with which a run was decided, as its folder and its checkpoints store them.

They have the config's keys, and docs/config.md says what those mean. But every value is decided here, and there are no
defaults, so a stored run does not change when the config's schema does. None means what the comment beside it says.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, PlainSerializer

from draftline.config.schema import Source, as_source, by_section, template_file
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.shape import LayerAttention
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.optimizers import OPTIMIZERS, OptimizerSpec
from draftline.optimizers.muon_settings import MuonSettings
from draftline.target.config import Target
from draftline.target.serving import SampleMethod, ServingSettings


def _shortest_form(source: Source) -> Any:
    return source.path if source == Source(path=source.path or ".") else source.model_dump(mode="json")


Sources = tuple[Annotated[Source, BeforeValidator(as_source), PlainSerializer(_shortest_form)], ...]


class Section(BaseModel, frozen=True, defer_build=True):
    """A stored key that is no longer a setting is ignored."""


class RunSettings(Section, frozen=True):
    dir: Path
    seed: int
    device: Literal["cuda", "cpu"]
    skip_checks: tuple[str, ...]


class TargetSettings(Section, frozen=True):
    model: str
    layers: tuple[int, ...]
    revision: str | None  # the main branch
    chat_template: str | None  # the tokenizer's
    template_text: str | None  # what `chat_template` held when the run began
    template_kwargs: dict[str, Any]
    trust_remote_code: bool


class DrafterSettings(Section, frozen=True):
    init: str | None  # from scratch
    init_optional: bool
    architecture: str
    options: dict[str, Any]
    layers: int
    block_size: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_size: int
    rope_theta: float
    rope_scaling: dict[str, Any]  # the starting drafter's; empty for plain RoPE
    norm_eps: float
    windows: tuple[int | None, ...]
    causal: tuple[bool, ...]
    mask_token_id: int
    vocab_size: int

    def spec(self, target: Target, taps: tuple[int, ...]) -> DrafterSpec:
        return DrafterSpec(
            hidden_size=target.hidden_size,
            ffn_size=self.ffn_size,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            layers=tuple(map(LayerAttention, self.windows, self.causal)),
            rope_theta=self.rope_theta,
            rope_scaling=self.rope_scaling,
            norm_eps=self.norm_eps,
            block_size=self.block_size,
            taps=taps,
            mask_token_id=self.mask_token_id,
            vocab_size=self.vocab_size,
            architecture=ARCHITECTURES[self.architecture](**self.options),
            target_vocab_size=target.vocab_size,
        )


class DataSettings(Section, frozen=True):
    files: Sources
    validation_files: Sources
    replay_files: Sources
    replay_share: float
    max_samples: int | None  # all
    max_tokens: int
    short_tokens: int | None  # all. Of a longer document, only the states near its responses are kept.
    max_bad_share: float
    deduplicate: bool
    thinking: bool | None  # as the template does by itself
    temperature: float | None  # greedy, while a server keeps its own sampling
    top_p: float
    top_k: int
    extra_sampling: dict[str, float]  # the target's own min_p and penalties
    draft_sample_method: SampleMethod
    regenerate: bool
    max_new_tokens: int
    validation_share: float
    validation_tokens: int
    comparison_tokens: int
    split: Literal["linked", "content", "seeded"]  # The last two know a conversation only by its first message.
    fewest_held_out: int  # conversations, even if they exceed `validation_share`
    held_out_for_verdict: tuple[int, ...]  # their ranks by hash; the lowest, unless the start was trained on those
    cache_dir: Path


class ServerSettings(Section, frozen=True):
    engine: Literal["vllm", "transformers"]
    host: str
    port: int
    urls: tuple[str, ...]
    gpus: tuple[int, ...] | None  # whichever the launcher places it on
    replicas: int
    tensor_parallel: int
    dtype: Literal["bfloat16", "float32"]
    batch_tokens: int
    gpu_memory_utilization: float | None  # vLLM's own default
    take_turns: bool
    tool_call_parser: str | None  # the one that the chat template calls for
    reasoning_parser: str | None
    text_only: bool
    text_sequences: int | None  # as many as fit
    text_extra_args: tuple[str, ...]
    startup_seconds: float
    restarts: int
    max_queue: int
    extra_args: tuple[str, ...]
    env: dict[str, str]

    @property
    def vllm_args(self) -> tuple[str, ...]:
        """The user's own flags for this server."""
        return self.extra_args + self.text_extra_args * self.text_only

    @property
    def size(self) -> int:
        """How many GPUs it takes."""
        return self.replicas * self.tensor_parallel


class HandoffSettings(Section, frozen=True):
    dir: Path
    offline: Path | None  # from a server
    quota: ByteSize
    fp8: bool
    gpu_cache: bool
    requests: int
    timeout_seconds: float
    recovery_seconds: float
    retries: int
    max_skipped: int


class TrainSettings(Section, frozen=True):
    gpus: tuple[int, ...] | None  # whichever the launcher places it on
    workers: int
    epochs: int
    passes: int
    min_steps: int
    max_steps: int | None  # no limit
    batch_tokens: int
    window_tokens: int
    anchors_per_token: float
    loss: str
    position_weights: Literal["dpace", "decay"]
    decay_gamma: float
    dpace_alpha: float
    optimizer: str
    muon: MuonSettings
    lr: float
    upgrade_lr: float | None  # no upgrade
    warmup_share: float
    schedule: Literal["cosine", "linear"]
    weight_decay: float
    clip_norm: float
    step: Literal["tuned", "plain"]
    fp8: bool
    cuda_graphs: bool
    pack_tokens: int
    pack_anchors: int
    validate_every: int
    checkpoint_every: int
    checkpoint_minutes: float
    keep_checkpoints: int
    max_skipped: int
    stall_seconds: float

    @property
    def optimizer_spec(self) -> OptimizerSpec:
        return OPTIMIZERS[self.optimizer]


class BenchSettings(Section, frozen=True):
    drafters: tuple[str, ...]
    prompts: tuple[str, ...]
    concurrency: tuple[int, ...]
    requests_per_stream: int
    max_new_tokens: int
    temperature: float
    speculative_tokens: tuple[int, ...]
    prefix_caching: bool
    mtp_tokens: tuple[int, ...]
    extra_args: tuple[str, ...]


class MonitorSettings(Section, frozen=True):
    tensorboard: bool
    wandb: str | None  # off


class Settings(Section, frozen=True):
    run: RunSettings
    target: TargetSettings
    drafter: DrafterSettings
    data: DataSettings
    server: ServerSettings
    handoff: HandoffSettings
    train: TrainSettings
    bench: BenchSettings
    monitor: MonitorSettings

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Takes the values by dotted key."""
        return cls.model_validate(by_section(values))

    def values(self) -> dict[str, Any]:
        return {f"{name}.{key}": value for name, section in self for key, value in section}

    def flat(self) -> dict[str, Any]:
        """Returns the values by dotted key, as JSON has them."""
        sections = self.model_dump(mode="json")
        return {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return self.model_validate(by_section(self.values() | {**values}), extra="forbid")

    @property
    def serving(self) -> ServingSettings:
        target, data, file = self.target, self.data, template_file(self.target.chat_template)
        if file and target.template_text is None:
            raise BadInput(f"Can't read target.chat_template, {file}. Put that file back.")
        return ServingSettings(
            revision=target.revision,
            chat_template=target.template_text,
            chat_template_file=file,
            template_kwargs=target.template_kwargs,
            thinking=data.thinking,
            temperature=data.temperature,
            top_p=data.top_p,
            top_k=data.top_k,
            extra_sampling=data.extra_sampling,
            draft_sample_method=data.draft_sample_method,
        )
