"""Chooses every default that depends on the target, on the machine or on another setting, and says why.

docs/performance.md has the sweeps from which the rates come. `jobs.layout` then fits the job to the GPUs' memory.
"""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from draftline.config import Config
from draftline.drafter.architectures import ARCHITECTURES
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.architectures.dspark import DSpark
from draftline.drafter.estimate import FEWEST_CONVERSATIONS
from draftline.drafter.shape import default_sizes
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.jobs.choices import Choices
from draftline.jobs.job import Job, token_bytes
from draftline.jobs.placement import Placement
from draftline.optimizers import OPTIMIZERS
from draftline.optimizers.muon_settings import FOR_A_WARM_START, FROM_SCRATCH
from draftline.runs.settings import DrafterSettings
from draftline.system import machine, node
from draftline.target.config import Target, default_mask_token
from draftline.target.files import read_json
from draftline.target.serving import model_sampling
from draftline.target.taps import default_taps

DEFAULT_PORT = 8000
LARGEST_DEFAULT_QUOTA = 64 * 2**30
VOLUME_OVER_DEFAULT_QUOTA = 2  # A run with no quota takes half of its volume.

# A layer that attends further back than its training documents reach decays on long contexts, so every layer has a
# window that even short documents fill. docs/performance.md compares this one with wider ones.
DEFAULT_WINDOW = 256

MOST_REPLAYED_TOKENS = 7  # vLLM's limit for `--use-replayssm`
_SHORT_BLOCK = 1 + MOST_REPLAYED_TOKENS  # The first slot holds the anchor.
_BUSY_LOAD = 32  # requests. From here on, a hybrid's line can't do without ReplaySSM, or a draft as short.

_MUON_LR, _MUON_CAUTIOUS_LR, _BOLD_LR, _UPGRADE_LR = 3e-3, 3e-4, 2e-3, 2e-3
_ADAMW_LR, _ADAMW_CAUTIOUS_LR = 6e-4, 1e-4
_LARGE_STEP_TOKENS = 49_152  # Above this, a warm start's rate grows with the square root of a step's size.
CAUTIOUS_REPLAY_SHARE, _BOLD_REPLAY_SHARE, _BOLD_PASSES = 0.25, 0.8, 10
_LEAST_REPLAY_SHARE, _LEAST_COVERAGE = 0.6, 0.5  # The bold recipe forgets if it replays only a quarter of the old rows.
_SMALL_PACK_FLOPS = 4e13  # A larger drafter keeps the smaller pack, which needs half the memory for activations.
_HOST_BOUND_FLOPS = 6e13  # A larger pack keeps the GPU busy for longer than its kernels take to launch.


def choose_defaults(values: Choices, config: Config, target: Target, placement: Placement, is_upgrade: bool) -> None:
    cuda = values["run.device"] == "cuda"
    values.choose("target.layers", default_taps(target.layers))
    spec = _choose_drafter(values, target)
    _choose_data(values, config.asked(), target)
    values.choose("data.cache_dir", cache_dir(config))
    _choose_sampling(values, target, cuda)
    values.choose("bench.max_new_tokens", values.get("data.max_new_tokens", config.data.max_new_tokens))
    _choose_server(values, config, target, cuda)
    _choose_handoff(values, config, target, cuda)
    _choose_step(values, spec, placement, cuda)
    _choose_recipe(values, target, is_upgrade)


def _choose_drafter(values: Choices, target: Target) -> DrafterSpec:
    for key, size in default_sizes(target).items():
        values.choose(f"drafter.{key}", size)
    values.choose("drafter.block_size", served_block(values, target, values["drafter.block_size"]))
    values.choose("drafter.rope_scaling", {})  # Only a starting drafter brings one.
    for key in ("rope_theta", "norm_eps", "vocab_size"):
        values.choose(f"drafter.{key}", getattr(target, key))
    values.choose("drafter.windows", (DEFAULT_WINDOW,) * values["drafter.layers"])
    values.choose("drafter.causal", (False,) * values["drafter.layers"])
    if "drafter.mask_token_id" not in values:  # Finding one reads the whole tokenizer.
        values.choose("drafter.mask_token_id", default_mask_token(target))
    name = values.choose("drafter.architecture", best_architecture(values, target, values["drafter.vocab_size"]))
    try:
        values["drafter.options"] = ARCHITECTURES[name](**values["drafter.options"] or {}).model_dump(mode="json")
    except ValidationError as error:
        problems = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise BadInput(f"drafter.options is not valid for the architecture {name}. {problems}.") from None
    return DrafterSettings(**values.section("drafter")).spec(target, values["target.layers"])


def served_block(values: Choices, target: Target, block_size: int) -> int:
    """Shortens a block whose later slots the serve line will never draft, as they take half of a step's arithmetic."""
    is_short = target.hybrid and max(values["bench.concurrency"]) >= _BUSY_LOAD
    if lengths := values["bench.speculative_tokens"]:
        is_short = max(lengths) < _SHORT_BLOCK
    return min(block_size, _SHORT_BLOCK) if is_short else block_size


def best_architecture(values: Choices, target: Target, vocab_size: int) -> str:
    """DFlash 2 learns the most in a given time, and DSpark comes next. vLLM's CPU build serves only DFlash."""
    if values["run.device"] == "cpu":
        return DFlash.name
    fits = vocab_size == target.vocab_size and target.hidden_size % DFlash2().conv_group_size == 0
    return DFlash2.name if fits else DSpark.name


def _choose_data(values: Choices, asked: Mapping[str, Any], target: Target) -> None:
    values.choose("data.max_tokens", min(4096, target.max_positions - 1))  # `data.length` raises it for long rows.
    values.choose("data.short_tokens", 4096)  # Up to this length, batches of whole documents are the fastest.
    values.choose("data.deduplicate", True)
    is_linked = values.choose("data.split", "linked") == "linked"
    values.choose("data.fewest_held_out", FEWEST_CONVERSATIONS * (is_linked and "data.validation_share" not in asked))
    values.choose("data.held_out_for_verdict", ())


def cache_dir(config: Config) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return node.place(config.data.cache_dir or caches / "draftline").resolve()


def default_sampling(target: Target, cuda: bool) -> dict[str, Any]:
    """Returns what vLLM uses for a plain request, by the keys of `data`. Its CPU build can only speculate greedily."""
    own = model_sampling(target.locator)
    temperature = own.temperature if cuda else 0.0
    return {"temperature": temperature, "top_p": own.top_p, "top_k": own.top_k, "extra_sampling": own.extra}


def _choose_sampling(values: Choices, target: Target, cuda: bool) -> None:
    for key, value in default_sampling(target, cuda).items():
        values.choose(f"data.{key}", value)
    temperature = values["data.temperature"] or 0
    # At a temperature, a drafter that has learnt the whole distribution and samples from it is accepted most often.
    # From scratch it also overfits less, which pays for the target's logits where a GPU computes them.
    values.choose("train.loss", "kl" if temperature or (cuda and not values["drafter.init"]) else "ce")
    values.choose("data.draft_sample_method", "probabilistic" if temperature and cuda else "greedy")
    values.choose("bench.temperature", temperature if cuda else 0)


def regenerates(config: Config) -> bool:
    """Returns `data.regenerate`. States that are on disk already fit only the responses that they were made from."""
    folder = config.handoff.offline and node.place(config.handoff.offline).resolve()
    if "data.regenerate" in config.given() or not (folder and any(folder.glob("data-*.arrow"))):
        return config.data.regenerate
    is_the_data = any(source.path and node.data_path(source.path).resolve() == folder for source in config.data.sources)
    return not is_the_data and bool(read_json(str(folder), "draftline.json").get("regenerated"))


def _choose_server(values: Choices, config: Config, target: Target, cuda: bool) -> None:
    vllm = values.choose("server.engine", "vllm" if cuda and machine.installed("vllm") else "transformers") == "vllm"
    replicas, tensor_parallel = config.server.split(can_share_a_target=cuda and vllm)
    values.choose("server.replicas", replicas if cuda else 1)
    values.choose("server.tensor_parallel", tensor_parallel)
    # vLLM has no fp32 kernels for DeltaNet.
    values.choose("server.dtype", "bfloat16" if cuda or (vllm and target.hybrid) else "float32")
    values.choose("server.port", DEFAULT_PORT)
    values.choose("server.take_turns", False)


def _choose_handoff(values: Choices, config: Config, target: Target, cuda: bool) -> None:
    room = min(machine.capacity(values.choose("handoff.dir", volume_dir(config))), machine.ram())
    quota = values.choose("handoff.quota", min(LARGEST_DEFAULT_QUOTA, room // VOLUME_OVER_DEFAULT_QUOTA))
    if values["handoff.offline"]:  # Many threads that copy files would starve the training thread of the GIL.
        values.choose("handoff.requests", 4)
    values.choose("handoff.recovery_seconds", 900.0 if cuda else 120.0)  # A server must load the target again.
    held = token_bytes(target, values["target.layers"], values["server.dtype"], values["handoff.fp8"])
    values.choose("train.window_tokens", max(1, quota * 3 // 4 // held))  # Validation and prefetching take the rest.


def volume_dir(config: Config) -> Path:
    """Returns the volume's folder. The default depends on the run's folder, so `serve` and `train` agree on it."""
    memory = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())
    default = memory / f"draftline-{hashlib.sha256(bytes(config.run_dir)).hexdigest()[:12]}"
    return node.place(config.handoff.dir or node.volume() or default).resolve()


def _choose_step(values: Choices, spec: DrafterSpec, placement: Placement, cuda: bool) -> None:
    values.choose("train.workers", len(placement.trainer) or 1)
    values.choose("train.batch_tokens", 32768 if cuda else 1024)
    values.choose("train.decay_gamma", min(7.0, spec.block_size / 2))  # The paper has 4 for 8 slots, and 7 for 16.
    tuned = values.choose("train.step", "tuned" if cuda else "plain") == "tuned"
    if tuned and spec.flops(1024, 12288) < _SMALL_PACK_FLOPS:  # A small drafter takes a small step in one pack.
        values.choose("train.pack_anchors", 1024)
        values.choose("train.pack_tokens", 12288)
    pack_flops = spec.flops(values["train.pack_anchors"], values.choose("train.pack_tokens", 8192 if cuda else 512))
    values.choose("train.fp8", tuned and not unfit_for_fp8(spec))
    values.choose("train.cuda_graphs", tuned and pack_flops < _HOST_BOUND_FLOPS)


def unfit_for_fp8(spec: DrafterSpec) -> dict[str, int]:
    """Returns the sizes that are not multiples of 16, by name. FP8 matrix products need multiples of 16."""
    sizes = {f"drafter.{key}": getattr(spec, key) for key in ("ffn_size", "head_dim", "vocab_size")}
    return {name: size for name, size in (sizes | {"the target's width": spec.hidden_size}).items() if size % 16}


def _choose_recipe(values: Choices, target: Target, is_upgrade: bool) -> None:
    """A warm start learns several times as much at Muon's bold rate, but forgets unless it replays much."""
    is_warm, has_old_data = bool(values["drafter.init"]), bool(values.choose("data.replay_files", ()))
    muon = values.choose("train.optimizer", "muon") == "muon"
    for_width = partial(OPTIMIZERS[values["train.optimizer"]].rate_for, target.hidden_size)
    if is_warm and muon and has_old_data and replays_enough(values["data.replay_share"]):
        values.choose("train.lr", bold_rate(target))
        values.choose("train.passes", _BOLD_PASSES)
        values.choose("data.replay_share", _BOLD_REPLAY_SHARE)
    elif is_warm:
        large_step = max(1, values["train.batch_tokens"] / _LARGE_STEP_TOKENS)
        values.choose("train.lr", for_width((_MUON_CAUTIOUS_LR if muon else _ADAMW_CAUTIOUS_LR) * large_step**0.5))
    elif muon:
        values.choose("train.lr", for_width(_MUON_LR))
        values.choose("train.schedule", "linear")
        values.choose("train.weight_decay", 0.1)
    else:
        values.choose("train.lr", _ADAMW_LR)
    values.choose("data.replay_share", CAUTIOUS_REPLAY_SHARE * has_old_data)
    values.choose("train.muon", FOR_A_WARM_START if is_warm else FROM_SCRATCH)
    if is_upgrade:  # The new modules are untrained, so they have a rate of their own.
        values.choose("train.upgrade_lr", for_width(_UPGRADE_LR))


def for_replay(job: Job, replayed: int, old: int, new: int) -> Job:
    """Makes a warm start cautious, if it replays too few of its `old` rows for the bold recipe, beside its `new` ones.

    Whoever names the optimizer accepts a small share. `tune` does, because it has a second try.
    """
    has_share = replays_enough(replayed / max(1, replayed + new)) or "train.optimizer" not in job.defaults
    if has_share and replayed >= _LEAST_COVERAGE * old > 0:
        return job
    recipe = job.defaults & {"train.lr", "train.passes"}
    values = Choices({key: value for key, value in job.settings.values().items() if key not in recipe})
    values["data.replay_share"] = 0.0
    _choose_recipe(values, job.target, is_upgrade=False)
    return job.with_values({key: values[key] for key in recipe})


def bold_rate(target: Target) -> float:
    return OPTIMIZERS["muon"].rate_for(target.hidden_size, _BOLD_LR)


def replays_enough(share: float | None) -> bool:
    return share is None or share >= _LEAST_REPLAY_SHARE
