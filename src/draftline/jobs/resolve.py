"""Resolves a config. Every default that depends on the target, the machine or a checkpoint is chosen here."""

import os
from pathlib import Path

from pydantic import ByteSize, ValidationError

from draftline.config import Config
from draftline.config.schema import DataConfig, DrafterConfig, HandoffConfig, Source, TrainConfig
from draftline.drafter.architectures import architecture_class
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.jobs.job import LARGEST_DEFAULT_QUOTA, VOLUME_OVER_DEFAULT_QUOTA, Job, unfit_for_fp8, volume_dir
from draftline.jobs.layout import fit_to_gpus
from draftline.jobs.placement import Placement
from draftline.jobs.warm_start import adopt_init, fill_training_defaults
from draftline.runs.folder import RunFolder
from draftline.system import machine, node
from draftline.system.node import SAMPLE_PREFIX, data_path
from draftline.target.config import Target, default_mask_token, read_target
from draftline.target.serving import ServingSettings
from draftline.target.taps import default_taps

_KEPT_DATA_KEYS = ("deduplicate", "split", "replay_files", "replay_share")
_KEPT_TRAIN_KEYS = ("batch_tokens", "window_tokens", "optimizer", "lr", "upgrade_lr", "schedule", "weight_decay")
_HOST_BOUND_FLOPS = 4e13  # A larger pack keeps the GPU busy for longer than its kernels take to launch.


def resolve(config: Config, placement: Placement) -> Job:
    target = read_target(config.target_name, config.target.trust_remote_code, config.target.revision)
    config, init_notice = adopt_init(_with_original_defaults(config), target)
    config, replay_notice = fill_training_defaults(config, target)
    asked = config
    notice, serving = " ".join(filter(None, (init_notice, replay_notice))) or None, ServingSettings.of(config)
    device = config.run.device or ("cuda" if placement.server or placement.trainer else "cpu")
    cuda = device == "cuda"
    engine = config.server.engine or ("vllm" if cuda and machine.installed("vllm") else "transformers")
    in_bf16 = cuda or (engine == "vllm" and target.hybrid)  # vLLM has no fp32 kernels for DeltaNet.
    replicas, tensor_parallel = config.server.split(can_share_a_target=cuda and engine == "vllm")
    cache_dir = config.data.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "draftline")
    config = config.model_copy(
        update={
            "drafter": _resolve_drafter(config.drafter, target),
            "handoff": _resolve_handoff(config.handoff, volume_dir(config)),
        }
    ).with_values(
        {
            "run.dir": config.run_dir,
            "run.device": device,
            "target.model": target.name,
            "target.layers": tuple(sorted(config.target.layers or default_taps(target.layers))),
            "data.files": tuple(map(_resolve_path, config.data.files)),
            "data.validation_files": tuple(map(_resolve_path, config.data.validation_files)),
            "data.replay_files": tuple(map(_resolve_path, config.data.replay_files)),
            "data.deduplicate": config.data.deduplicate is not False,
            "data.split": config.data.split or "content",
            "data.thinking": serving.thinking,
            "target.chat_template": serving.chat_template_file or serving.chat_template,
            "bench.temperature": serving.sampling.temperature
            if config.bench.temperature is None
            else config.bench.temperature,
            "data.max_tokens": config.data.max_tokens or min(4096, target.max_positions - 1),
            "data.cache_dir": node.place(cache_dir).resolve(),
            "handoff.offline": config.handoff.offline and node.place(config.handoff.offline).resolve(),
            # A server needs this long to load the target again.
            "handoff.recovery_seconds": config.handoff.recovery_seconds or (900.0 if cuda else 120.0),
            "server.engine": engine,
            "server.tensor_parallel": tensor_parallel,
            "server.replicas": replicas if cuda else config.server.replicas or 1,
            "server.dtype": config.server.dtype or ("bfloat16" if in_bf16 else "float32"),
        }
    )
    job = Job(config.model_copy(update={"train": _resolve_train(Job(config, target), placement)}), target, notice)
    _check_against_target(job)
    return fit_to_gpus(job, asked, placement)


def _resolve_path(entry: str | Source) -> str | Source:
    if isinstance(entry, Source):
        return entry.model_copy(update={"path": entry.path and _resolve_path(entry.path)})
    return entry if entry.startswith(SAMPLE_PREFIX) else str(data_path(entry))


def _with_original_defaults(config: Config) -> Config:
    """A run with a checkpoint keeps the defaults that it began with, whatever this release or this machine has."""
    if not (checkpoint := RunFolder(config.run_dir).latest_checkpoint()):
        return config
    stored = checkpoint.sections()
    data = DataConfig.model_validate({key: stored["data"].get(key) for key in _KEPT_DATA_KEYS})
    return config.model_copy(
        update={
            "data": config.data.filled(**{key: getattr(data, key) for key in _KEPT_DATA_KEYS}),
            "train": config.train.filled(**{key: stored["train"].get(key) for key in _KEPT_TRAIN_KEYS}),
        }
    )


def _resolve_train(job: Job, placement: Placement) -> TrainConfig:
    config, train, cuda = job.config, job.config.train, job.config.run.device == "cuda"
    train = train.filled(
        workers=len(placement.trainer) or 1,
        batch_tokens=32768 if cuda else 1024,
        # The rest of the quota is for validation and for prefetching.
        window_tokens=max(1, config.handoff.quota * 3 // 4 // job.held_bytes_per_token),
        # The paper uses 4 for a block of 8, and 7 for a block of 16.
        decay_gamma=min(7.0, config.drafter.block_size / 2),
        step="tuned" if cuda else "plain",
        pack_tokens=8192 if cuda else 512,
    )
    tuned, pack_flops = (
        train.step == "tuned",
        DrafterSpec.of(config, job.target).flops(train.pack_anchors, train.pack_tokens),
    )
    if train.cuda_graphs and not tuned:
        raise BadInput("train.cuda_graphs is part of the tuned step, which needs a GPU. Set it to false.")
    return train.filled(fp8=tuned and not unfit_for_fp8(job), cuda_graphs=tuned and pack_flops < _HOST_BOUND_FLOPS)


def _resolve_drafter(drafter: DrafterConfig, target: Target) -> DrafterConfig:
    # FlexAttention has failed on Blackwell for heads wider than 128, so such heads are split.
    splits = max(1, target.head_dim // 128)
    name = drafter.architecture or DFlash.name
    try:
        options = architecture_class(name)(**drafter.options or {}).model_dump(mode="json")
    except ValidationError as error:
        problems = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise BadInput(f"drafter.options is not valid for the architecture {name}. {problems}.") from None
    return drafter.model_copy(update={"architecture": name, "options": options}).filled(
        heads=target.heads if splits == 1 else 4 * splits * target.kv_heads,
        kv_heads=splits * target.kv_heads,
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
    return handoff.filled(quota=ByteSize(min(LARGEST_DEFAULT_QUOTA, room // VOLUME_OVER_DEFAULT_QUOTA))).model_copy(
        update={"dir": folder}
    )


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
    for key, value, maximum, limit in (
        ("drafter.mask_token_id", drafter.mask_token_id, target.vocab_size - 1, "vocabulary"),
        ("drafter.vocab_size", drafter.vocab_size, target.vocab_size, "vocabulary"),
        ("data.max_tokens", config.data.max_tokens, target.max_positions - 1, "context"),
    ):
        if value > maximum:
            raise BadInput(f"{key} is {value}, but the target's {limit} allows at most {maximum}.")
    spec = DrafterSpec.of(config, target)
    spec.architecture.check(spec, target.vocab_size)
