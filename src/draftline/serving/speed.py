"""Models how fast vLLM serves a target: alone, with its MTP head, or with a drafter.

A round reads the weights and each request's cache once, and computes on every token that it verifies. So drafts are
nearly free for one request, and costly for many. docs/performance.md compares this model with measurements.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from draftline.drafter.spec import DrafterSpec
from draftline.jobs import memory
from draftline.jobs.defaults import MOST_REPLAYED_TOKENS
from draftline.jobs.job import Job
from draftline.jobs.kv_cache import recurrent_state_bytes
from draftline.serving.deployment import Deployment
from draftline.serving.options import Arm, Option, follow_the_load
from draftline.target.config import Target
from draftline.target.files import tensor_names

ASSUMED_RATE = 0.78  # the chance that a drafted token is accepted after the one before, where nobody has measured it

# These are fitted to vLLM on one H200.
_LAYER_SECONDS = 14e-6  # the latency of a layer's kernels
_BANDWIDTH_SHARE = 0.6
_ACTIVATION_BYTES = 490  # moved for each token, layer and unit of width, besides the products
_HOST_SECONDS, _HOST_REQUEST_SECONDS = 1.85e-3, 80e-6  # vLLM's own work in a round
_HOST_SPECULATION_SECONDS, _HOST_DRAFT_SECONDS = 1.05e-3, 8.4e-6
_UNCAPTURED_LAYER_SECONDS = 0.23e-3  # the host's time to launch a layer's kernels outside a CUDA graph
_SHARE_WHEN_FULL = 0.7  # of the speed that is left once requests are preempted for want of cache
# A recurrent state's page also holds the drafts' inputs, of which ReplaySSM keeps more, and it is rounded up.
_STATE_PADDING, _REPLAYED_STATE_PADDING = 1.1, 1.25
_LARGEST_TILE = 256  # tokens, in an FP8 product
_PRODUCT_SHARE = {"bf16": 0.71, "fp8": 0.65}  # of the data sheet's TFLOP/s

# These are assumed.
_ALL_REDUCE_SECONDS = 15e-6
_RESERVED_BYTES = 4 * 2**30  # the CUDA context, the graphs, and the activations of the largest batch
_LEAST_CACHE_SHARE = 0.1  # of the memory that vLLM may use. With less, the target is spread over more GPUs.

_LARGEST_GRAPH = 512  # tokens; vLLM captures no larger batch by default


def assumed_lengths(most: int, rate: float = ASSUMED_RATE) -> list[float]:
    """Returns the acceptance length with 0 to `most` speculative tokens, if each is accepted at the same rate."""
    return [sum(rate**slot for slot in range(tokens + 1)) for tokens in range(most + 1)]


def replays(job: Job, arm: Arm) -> bool:
    """Returns whether the arm is served with ReplaySSM. Without it, each drafted token holds a recurrent state."""
    is_supported = any(name.startswith("Qwen3_5") for name in job.target.architectures)
    return is_supported and 0 < arm.tokens <= MOST_REPLAYED_TOKENS


def has_mtp_head(target: Target) -> bool:
    """A fine-tuned model's config may still name an MTP head whose weights were not saved."""
    names = tensor_names(target.locator) if target.mtp_layers else []
    lacks_weights = any("embed_tokens" in name for name in names) and not any(
        "mtp" in name or f"layers.{target.layers}." in name for name in names
    )
    return bool(target.mtp_layers) and not lacks_weights


def fewest_gpus(job: Job, spec: DrafterSpec, deployment: Deployment) -> int:
    """Returns the smallest tensor parallelism with which the target, the drafter and a useful cache fit."""
    sizes = [size for size in (1, 2, 4, 8) if job.target.splits_over(size)]
    for size in sizes:
        model = SpeedModel(job, spec, deployment.model_copy(update={"tensor_parallel": size}))
        if model.free_bytes(Arm("dflash")) >= (model.fixed_cache_bytes or _LEAST_CACHE_SHARE * model.allowed_bytes):
            return size
    return sizes[-1]


def _in_tiles(tokens: int) -> int:
    """An FP8 product pads its rows to whole tiles, so a round of 320 tokens costs nearly as much as one of 512."""
    return min(2 ** (tokens - 1).bit_length(), math.ceil(tokens / _LARGEST_TILE) * _LARGEST_TILE)


@dataclass(frozen=True)
class _Network:
    """The target, its MTP head or a drafter. Each has the target's width, and ends in the target's head."""

    layers: int
    weight_bytes: float  # without the embedding and the head
    parameters: float  # those through which one token passes
    precision: str
    active_share: float = 1  # of the weights. It is below 1 in a mixture of experts.


@dataclass(frozen=True)
class SpeedModel:
    job: Job
    spec: DrafterSpec
    deployment: Deployment

    def options(self, drafter: Arm, lengths: Sequence[float]) -> list[Option]:
        """Returns every way to serve the job's load. `lengths` are the drafter's acceptance, from 0 tokens up."""
        bench, most = self.job.bench, len(lengths) - 1
        options = [self.option(Arm("none"), [1])]
        if has_mtp_head(self.job.target):
            options += [self.option(Arm("mtp", k), assumed_lengths(k)) for k in sorted({*bench.mtp_tokens})]
        counts = sorted({min(most, tokens) for tokens in bench.speculative_tokens or range(1, most + 1)})
        arms = []
        for drafted in counts:
            # A line that follows the load still drafts its longest length, so each shorter one is modelled with that.
            arm = replace(drafter, tokens=drafted)
            idle, *fixed = (self._verifying(arm, tokens, lengths) for tokens in (0, *counts) if tokens <= drafted)
            arms += [arm, follow_the_load(fixed, None if self.job.target.hybrid else idle)]
        return options + [self.option(arm, lengths) for arm in dict.fromkeys(arms) if arm.tokens]

    def option(self, arm: Arm, lengths: Sequence[float]) -> Option:
        accepted = {load: lengths[arm.tokens_at(load)] for load in sorted({*self.job.bench.concurrency})}
        return Option(
            arm=arm,
            tokens_per_second={load: self.tokens_per_second(arm, load, length) for load, length in accepted.items()},
            acceptance_length=dict(accepted),
            requests_that_fit=self.requests_that_fit(arm),
        )

    def tokens_per_second(self, arm: Arm, load: int, acceptance_length: float) -> float:
        """Returns the rate over all requests, with the time of their prefills."""
        prompt, response = self.deployment.prompt_tokens, self.deployment.response_tokens
        running = min(load, max(1, self.requests_that_fit(arm)))
        rounds = response / acceptance_length * self.round_seconds(arm, running, arm.tokens_at(load))
        prefills = running * prompt * (self._product_seconds(self._target) + self._token_seconds(self._target))
        is_preempted = running < load and self._grows(arm)
        return running * response / (rounds + prefills) * (_SHARE_WHEN_FULL if is_preempted else 1)

    def round_seconds(self, arm: Arm, requests: int, verified: int) -> float:
        """Returns the time of a round with no prefill, in which the target verifies so many drafts of each request."""
        context = self.deployment.prompt_tokens + self.deployment.response_tokens / 2
        gpu = requests * (self._kv_bytes(arm, context) + self._states(arm) * self.state_bytes) / self._bandwidth
        gpu += self._forward_seconds(self._target, tokens := requests * (1 + verified))
        host = _HOST_SECONDS + requests * _HOST_REQUEST_SECONDS
        host += _UNCAPTURED_LAYER_SECONDS * self._target.layers * (tokens > _LARGEST_GRAPH)
        if arm.method != "none":
            host += _HOST_SPECULATION_SECONDS + requests * arm.tokens * _HOST_DRAFT_SECONDS
        if arm.method == "mtp":
            gpu += verified * self._forward_seconds(self._mtp, requests)
        elif arm.method == "dflash" and verified:
            gpu += self._forward_seconds(self._drafter, requests * (1 + arm.tokens))
        return math.hypot(gpu, host)  # The two overlap, though not perfectly.

    def requests_that_fit(self, arm: Arm) -> int:
        length = self.deployment.prompt_tokens + self.deployment.response_tokens
        return int(self.cache_bytes(arm) // self._held_bytes(arm, length))

    def cache_bytes(self, arm: Arm) -> float:
        return self.fixed_cache_bytes or max(0, self.free_bytes(arm))

    def free_bytes(self, arm: Arm) -> float:
        """Returns what each GPU has left for the cache."""
        drafts = {"none": 0, "mtp": self._mtp.weight_bytes, "dflash": self._drafter.weight_bytes}[arm.method]
        usable = self.allowed_bytes - min(_RESERVED_BYTES, self.allowed_bytes / 4)  # A small target reserves less.
        return usable - self._loaded_bytes - drafts / self.deployment.tensor_parallel

    @cached_property
    def allowed_bytes(self) -> float:
        return self.deployment.gpu_bytes * memory.server_share(self._served)

    @cached_property
    def fixed_cache_bytes(self) -> float | None:
        return memory.fixed_cache_bytes(self._served)

    @cached_property
    def state_bytes(self) -> float:
        """The size of one request's recurrent state on each GPU, or 0 for a target that has none."""
        return (self.job.target.layers - self.job.target.attention_layers) * recurrent_state_bytes(self._served)

    def _verifying(self, arm: Arm, tokens: int, lengths: Sequence[float]) -> Option:
        option = self.option(replace(arm, schedule=((1, 1, tokens),)), lengths)
        return option.model_copy(update={"arm": replace(arm, tokens=tokens)})

    def _forward_seconds(self, network: _Network, tokens: int) -> float:
        size, head = self.deployment.tensor_parallel, self.job.target.hidden_size * self.job.target.vocab_size
        touched = 1 - (1 - network.active_share) ** tokens
        reading = (touched * network.weight_bytes + 2 * head) / size / self._bandwidth
        products = (_in_tiles(tokens) if network.precision == "fp8" else tokens) * self._product_seconds(network)
        products += tokens * self._product_seconds(_Network(0, 0, head, "bf16"))
        latency = network.layers * (_LAYER_SECONDS + 2 * _ALL_REDUCE_SECONDS * (size > 1))
        return latency + math.hypot(reading, products) + tokens * self._token_seconds(network)

    def _product_seconds(self, network: _Network) -> float:
        card, precision = self.deployment.card, network.precision
        tflops = _PRODUCT_SHARE[precision] * (card.fp8_tflops or 0 if precision == "fp8" else card.bf16_tflops)
        return 2 * network.parameters / (tflops * 1e12) / self.deployment.tensor_parallel

    def _token_seconds(self, network: _Network) -> float:
        """Returns the time of one token's norms, activations and all-reduces."""
        card, size = self.deployment.card, self.deployment.tensor_parallel
        moving = _ACTIVATION_BYTES / size / card.memory_gb_per_second
        reducing = 2 * 2 * 2 * (size - 1) / size / card.link_gb_per_second  # twice a layer, in bf16, there and back
        return network.layers * self.job.target.hidden_size * (moving + reducing) / 1e9

    def _kv_bytes(self, arm: Arm, length: float) -> float:
        """Returns the size of one request's keys and values on each GPU."""
        return sum(layers * each for layers, each in self._attention(arm, length))

    def _grows(self, arm: Arm) -> bool:
        """A request that has all its cache from the start is never preempted. Those that don't fit merely wait."""
        prompt, response = self.deployment.prompt_tokens, self.deployment.response_tokens
        return self._states(arm) > 1 or self._held_bytes(arm, prompt) < self._held_bytes(arm, prompt + response)

    def _held_bytes(self, arm: Arm, length: float) -> float:
        """Returns how much of the cache one request holds on each GPU.

        A hybrid's page is large enough for a recurrent state, and a block has a page for each of its attention layers.
        Every kind of layer takes whole blocks, so a short request or a small drafter holds far more than it fills.
        """
        if not self.state_bytes:
            return self._kv_bytes(arm, length)
        target, kinds = self.job.target, self._attention(arm, length)
        padding = _REPLAYED_STATE_PADDING if replays(self.job, arm) else _STATE_PADDING
        page, group = padding * recurrent_state_bytes(self._served), max(1, kinds[0][0])
        blocks = math.ceil((target.layers - target.attention_layers) / group) * self._states(arm)
        blocks += sum(math.ceil(layers / group) * math.ceil(each / page) for layers, each in kinds)
        return blocks * group * page

    def _attention(self, arm: Arm, length: float) -> list[tuple[int, float]]:
        """Lists each kind of attention layer, the target's first: their number, and a request's bytes in one."""

        def size(model: Target | DrafterSpec, tokens: float) -> float:
            return 2 * 2 * tokens * model.head_dim * max(1, model.kv_heads // self.deployment.tensor_parallel)

        target = self.job.target
        windows = Counter(layer.window for layer in self.spec.layers if arm.method == "dflash")
        return [
            (target.attention_layers + target.mtp_layers * (arm.method == "mtp"), size(target, length)),
            *((layers, size(self.spec, min(length, window or length))) for window, layers in windows.items()),
        ]

    def _states(self, arm: Arm) -> int:
        """Returns how many recurrent states a request holds."""
        return 1 if replays(self.job, arm) else 1 + arm.tokens

    @property
    def _bandwidth(self) -> float:
        return _BANDWIDTH_SHARE * self.deployment.card.memory_gb_per_second * 1e9

    @cached_property
    def _served(self) -> Job:
        """The job whose server is the one that this model describes."""
        return self.job.with_values(
            {
                "run.device": "cuda",
                "server.engine": "vllm",
                "server.dtype": "bfloat16",
                "server.text_only": False,
                "server.gpu_memory_utilization": None,
                "server.extra_args": self.job.bench.extra_args,
                "server.tensor_parallel": self.deployment.tensor_parallel,
            }
        )

    @cached_property
    def _loaded_bytes(self) -> float:
        return memory.weight_bytes(self._served)

    @cached_property
    def _target(self) -> _Network:
        target = self.job.target
        stored = self._loaded_bytes * self.deployment.tensor_parallel - memory.embedding_bytes(self._served)
        in_fp8 = memory.computes_in_fp8(self._served) and self.deployment.card.fp8_tflops
        return _Network(
            layers=target.layers,
            weight_bytes=max(0, min(stored, 2 * target.layer_parameters)),  # The files may hold a vision tower too.
            parameters=target.active_parameters,
            precision="fp8" if in_fp8 else "bf16",
            active_share=target.active_parameters / target.layer_parameters,
        )

    @cached_property
    def _mtp(self) -> _Network:
        whole, share = self._target, 1 / self._target.layers
        return replace(whole, layers=1, weight_bytes=whole.weight_bytes * share, parameters=whole.parameters * share)

    @cached_property
    def _drafter(self) -> _Network:
        return _Network(len(self.spec.layers), 2 * self.spec.parameters, self.spec.parameters, "bf16")
