"""Resolves a config: every default that depends on the target or the machine is chosen here."""

import hashlib
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ByteSize

from draftline.config import Config
from draftline.config.schema import DrafterConfig, HandoffConfig, Source, TrainConfig
from draftline.errors import BadInput
from draftline.run import machine, node
from draftline.run.folder import RunFolder
from draftline.run.node import SAMPLE_PREFIX, data_path
from draftline.run.placement import Placement
from draftline.run.warm_start import adopt_init
from draftline.target.checkpoint import Target, default_mask_token, read_target
from draftline.target.taps import default_taps, served_layers

DEFAULT_PORT = 8000
PROBE_TOKENS = 1024  # the most that are held against transformers
LARGEST_DEFAULT_QUOTA = 64 * 2**30


@dataclass(frozen=True)
class Job:
    """A config with nothing left to choose, and the target that it names."""

    config: Config
    target: Target
    notice: str | None = None  # where it differs from what the config asked for

    def with_values(self, values: dict[str, Any]) -> "Job":
        return replace(self, config=self.config.with_values(values))

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run.dir)

    @property
    def served_layers(self) -> tuple[int, ...]:
        return served_layers(self.config.target.layers, self.target.layers)

    @property
    def bytes_per_token(self) -> int:
        """In a state file: the states, and the token's id."""
        itemsize = 4 if self.config.server.dtype == "float32" else 2
        return len(self.served_layers) * self.target.width * itemsize + 8

    @property
    def held_bytes_per_token(self) -> int:
        """On the volume, while its document is in the window."""
        if not self.config.handoff.fp8:
            return self.bytes_per_token
        return (len(self.served_layers) - 1) * (self.target.width + 4) + 2 * self.target.width + 8

    @property
    def port(self) -> int:
        return self.config.server.port or DEFAULT_PORT

    @property
    def ports(self) -> range:
        """One for each replica."""
        return range(self.port, self.port + self.config.server.replicas)

    @property
    def server_url(self) -> str:
        return self.server_urls[0]

    @property
    def server_urls(self) -> tuple[str, ...]:
        return self.config.server.urls or tuple(map(self.own_url, self.ports))

    def own_url(self, port: int) -> str:
        return local_url(self.config.server.host, port)


def local_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on that host."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def volume_dir(config: Config) -> Path:
    """The default follows from the run's folder, so that `serve` and `train` agree on it."""
    memory = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())
    own = memory / f"draftline-{hashlib.sha256(bytes(node.run_dir(config))).hexdigest()[:12]}"
    return node.place(config.handoff.dir or node.volume() or own).resolve()


def resolve(config: Config, placement: Placement) -> Job:
    target = read_target(node.model_name(config), config.target.trust_remote_code)
    config, notice = adopt_init(config, target)
    device = config.run.device or ("cuda" if placement.server or placement.trainer else "cpu")
    cuda = device == "cuda"
    engine = config.server.engine or ("vllm" if cuda and machine.installed("vllm") else "transformers")
    in_bf16 = cuda or (engine == "vllm" and target.hybrid)  # vLLM has no fp32 kernels for DeltaNet
    replicas, tensor_parallel = config.server.split(can_share_a_target=cuda and engine == "vllm")
    extra_args = config.server.extra_args
    if engine == "vllm" and placement.shared and not any(arg.startswith("--gpu-memory") for arg in extra_args):
        extra_args += ("--gpu-memory-utilization=0.4",)  # by default it leaves the trainer nothing
    cache_dir = config.data.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "draftline")
    config = config.model_copy(
        update={
            "drafter": _resolve_drafter(config.drafter, target),
            "handoff": _resolve_handoff(config.handoff, volume_dir(config)),
        }
    ).with_values(
        {
            "run.dir": node.run_dir(config),
            "run.device": device,
            "target.model": target.name,
            "target.layers": tuple(sorted(config.target.layers or default_taps(target.layers))),
            "data.files": tuple(map(_placed, config.data.files)),
            "data.deduplicate": _deduplicates(config),
            "data.max_tokens": config.data.max_tokens or min(4096, target.max_positions - 1),
            "data.cache_dir": node.place(cache_dir).resolve(),
            "handoff.offline": config.handoff.offline and node.place(config.handoff.offline).resolve(),
            "handoff.recovery_seconds": config.handoff.recovery_seconds or (900.0 if cuda else 120.0),  # to load again
            "server.engine": engine,
            "server.tensor_parallel": tensor_parallel,
            "server.replicas": replicas if cuda else config.server.replicas or 1,
            "server.extra_args": extra_args,
            "server.dtype": config.server.dtype or ("bfloat16" if in_bf16 else "float32"),
        }
    )
    job = Job(config.model_copy(update={"train": _resolve_train(Job(config, target), placement)}), target, notice)
    _check_against_target(job)
    return job


def _placed(entry: str | Source) -> str | Source:
    if isinstance(entry, Source):
        return entry.model_copy(update={"path": entry.path and _placed(entry.path)})
    return entry if entry.startswith(SAMPLE_PREFIX) else str(data_path(entry))


def _deduplicates(config: Config) -> bool:
    """A run goes on as it began, and one whose checkpoint lacks this setting kept its duplicates."""
    if config.data.deduplicate is not None:
        return config.data.deduplicate
    checkpoint = RunFolder(node.run_dir(config)).latest_checkpoint()
    return checkpoint is None or checkpoint.settings.get("data.deduplicate", False)


def _resolve_train(job: Job, placement: Placement) -> TrainConfig:
    config, train, cuda = job.config, job.config.train, job.config.run.device == "cuda"
    if checkpoint := job.folder.latest_checkpoint():  # these two fix the order of the data, on any machine
        train = train.filled(
            batch_tokens=checkpoint.settings["train.batch_tokens"],
            window_tokens=checkpoint.settings["train.window_tokens"],
        )
    train = train.filled(
        workers=len(placement.trainer) or 1,
        batch_tokens=32768 if cuda else 1024,
        # The rest of the quota is for validation and for asking ahead.
        window_tokens=max(1, config.handoff.quota * 3 // 4 // job.held_bytes_per_token),
        decay_gamma=min(7.0, config.drafter.block_size / 2),  # the paper's 4 at block 8, and 7 at 16
        step="tuned" if cuda else "plain",
        pack_tokens=8192 if cuda else 512,
    )
    return train.filled(fp8=train.step == "tuned" and not unfit_for_fp8(job))


def unfit_for_fp8(job: Job) -> dict[str, int]:
    """The sizes, by name, that are not the multiples of 16 that FP8's products need."""
    sizes = {f"drafter.{key}": getattr(job.config.drafter, key) for key in ("ffn_size", "head_dim", "vocab_size")}
    return {name: size for name, size in (sizes | {"the target's width": job.target.width}).items() if size % 16}


def _resolve_drafter(drafter: DrafterConfig, target: Target) -> DrafterConfig:
    # FlexAttention has failed on Blackwell for heads wider than 128, so those are cut up.
    cuts = max(1, target.head_dim // 128)
    return drafter.filled(
        heads=target.heads if cuts == 1 else 4 * cuts * target.kv_heads,
        kv_heads=cuts * target.kv_heads,
        head_dim=min(128, target.head_dim),
        ffn_size=target.ffn_size,
        rope_theta=target.rope_theta,
        norm_eps=target.norm_eps,
        windows=(None,) * drafter.layers,
        causal=(False,) * drafter.layers,
        mask_token_id=default_mask_token(target) if drafter.mask_token_id is None else None,
        vocab_size=target.vocab_size,
    )


def _resolve_handoff(handoff: HandoffConfig, folder: Path) -> HandoffConfig:
    room = min(machine.capacity(folder), machine.ram())
    return handoff.filled(quota=ByteSize(min(LARGEST_DEFAULT_QUOTA, room // 2))).model_copy(update={"dir": folder})


def _check_against_target(job: Job) -> None:
    config, target = job.config, job.target
    taps, drafter = config.target.layers, config.drafter
    if len(set(taps)) < len(taps) or taps[-1] >= target.layers:
        raise BadInput(f"target.layers is {list(taps)}; name each once, from 0 to {target.layers - 1}.")
    for key, values in (("windows", drafter.windows), ("causal", drafter.causal)):
        if len(values) != drafter.layers:
            raise BadInput(f"drafter.{key} has {len(values)} entries; give one for each of {drafter.layers} layers.")
    if drafter.heads % drafter.kv_heads:
        raise BadInput(f"drafter.heads ({drafter.heads}) must be a multiple of kv_heads ({drafter.kv_heads}).")
    for key, value, most, limit in (
        ("drafter.mask_token_id", drafter.mask_token_id, target.vocab_size - 1, "vocabulary"),
        ("drafter.vocab_size", drafter.vocab_size, target.vocab_size, "vocabulary"),
        ("data.max_tokens", config.data.max_tokens, target.max_positions - 1, "context"),
    ):
        if value > most:
            raise BadInput(f"{key} is {value}, but the target's {limit} allows at most {most}.")
