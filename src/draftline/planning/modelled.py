"""Models a job's costs on a card with no run, by scaling what was measured on one H200.

Products scale with the card's TFLOP/s, and everything else with its memory bandwidth.
"""

from dataclasses import dataclass

from draftline.config import Config
from draftline.errors import BadInput
from draftline.hidden_states.sources import choose_source
from draftline.jobs import memory
from draftline.jobs.defaults import LARGEST_DEFAULT_QUOTA
from draftline.jobs.job import Job
from draftline.jobs.kv_cache import recurrent_state_bytes
from draftline.jobs.traffic import crossing_seconds
from draftline.planning.hours import Costs, Workload, turn_seconds_per_token
from draftline.planning.node import Node
from draftline.system.cards import Card, find_card

_MOST_GPUS = 16  # The model has no network between nodes.
_LAYOUT_KEYS = ("server.gpus", "server.replicas", "server.tensor_parallel", "train.gpus", "train.workers")

# These were measured on one H200, for Qwen3.6-27B's shape and its drafter. docs/performance.md has the benchmarks.
_H200 = find_card("H200")
_PRODUCT_FLOPS = {"bf16": 698e12, "fp8": 1291e12}  # the rate of large matrix products
_STATES_A_SECOND = {"bf16": 12_400, "fp8": 18_500}  # from vLLM
_TARGET_PARAMETERS, _TARGET_STATE_SIZE = 24.33e9, 64 * 5120  # the weights in its layers; its layers times its width
_TRAINING_FLOPS = {"bf16": 556e12, "fp8": 804e12}  # the useful rate of forward and backward; in FP8, over six passes
_OPTIMIZER_SECONDS, _DRAFTER_PARAMETERS = 0.057, 1.924e9
_LOOP_SECONDS = 0.013  # the rest of a step
_READ_BYTES_A_SECOND = 3.2e9  # Worker 0 checks every new file.
_MOST_GENERATED_A_SECOND = 18_000  # One vLLM's processes can do no more, however small the target is.

# These are assumed.
_DECODE_BANDWIDTH_SHARE = 0.7
_ATTENTION_FLOPS = 300e12  # on an H200, over a long context
_DISK_BYTES_A_SECOND = 1e9
_START_SECONDS = 240  # for the server's and the workers' imports and compilation

_MEASURED = (
    f"On one H200, for Qwen3.6-27B's shape: {_STATES_A_SECOND['bf16']:,} states a second from vLLM in bf16 and "
    f"{_STATES_A_SECOND['fp8']:,} in FP8, training at {_TRAINING_FLOPS['bf16'] / 1e12:.0f} useful TFLOP/s in bf16 and "
    f"{_TRAINING_FLOPS['fp8'] / 1e12:.0f} in FP8, and the optimizer."
)
_MODELLED = (
    "The hours and the memory. The rates are scaled to this job by its FLOPs, and to this card by its data sheet.",
    "The traffic between workers, from its counted bytes. None of it overlaps with computing.",
)
_MODELLED_GENERATION = "The rate of regeneration, from the card's memory bandwidth. It has not been held to a real run."
_ASSUMED = (
    f"A start takes {_START_SECONDS // 60} minutes besides loading, and the disk moves "
    f"{_DISK_BYTES_A_SECOND / 1e9:g} GB/s. Downloads and tokenising are left out."
)


def modelled_node(config: Config, gpu: str, gpus: int, bandwidth: float | None) -> Node:
    card = find_card(gpu)
    if not 1 <= gpus <= _MOST_GPUS:
        raise BadInput(f"--gpus is {gpus}. Give the number of GPUs in one node, from 1 to {_MOST_GPUS}.")
    if not choose_source(config).is_local:
        raise BadInput("--gpu plans a run that has its own server. Set server.urls and handoff.offline to null.")
    link = bandwidth or card.link_gb_per_second
    assumed_link = f"Each link between GPUs carries {link:g} GB/s. Give --bandwidth if you know."
    return Node(
        name=f"{gpus} {card.name} GPU{'s' * (gpus > 1)}",
        settings={
            "run.device": "cuda",
            **({} if config.server.engine else {"server.engine": "vllm"}),
            "handoff.quota": config.handoff.quota or LARGEST_DEFAULT_QUOTA,
            "train.fp8": config.train.fp8 if card.fp8_tflops else False,
            **dict.fromkeys(_LAYOUT_KEYS),
        },
        gpu_bytes=card.memory_bytes,
        costs=lambda job, work, shared: CostModel(job, card, link * 1e9).costs(work, gpus, shared),
        basis={
            "measured": [_MEASURED],
            "modelled": [*_MODELLED, _MODELLED_GENERATION] if config.data.regenerate else [*_MODELLED],
            "assumed": [assumed_link, _ASSUMED] if gpus > 1 and not bandwidth else [_ASSUMED],
        },
        details={"gpu": card.name},
        gpus=gpus,
    )


@dataclass(frozen=True)
class CostModel:
    job: Job
    card: Card
    bandwidth: float  # bytes a second on each link between the GPUs

    def costs(self, work: Workload, gpus: int, shared: bool) -> Costs:
        job, spec = self.job, self.job.spec
        served_token = work.computed * (self._served_token() + self._long_attention(work))
        flop = {precision: self._compute_slowdown(precision) / rate for precision, rate in _TRAINING_FLOPS.items()}
        validated_anchor = spec.flops(1, 1) * flop["bf16"] / 2  # There is no backward pass.
        compared_token = 2 * work.supervised * validated_anchor + served_token / job.server.tensor_parallel
        loading = _START_SECONDS + memory.weight_bytes(job) * job.server.tensor_parallel / _DISK_BYTES_A_SECOND
        checkpoint = spec.parameters * job.train.optimizer_spec.checkpoint_bytes / _DISK_BYTES_A_SECOND
        compared = min(job.data.comparison_tokens, work.tokens * job.data.validation_share) if job.drafter.init else 0
        generating_servers = gpus // job.server.tensor_parallel
        return Costs(
            served_token=served_token,
            flop=flop["fp8" if job.train.fp8 else "bf16"],
            step=_LOOP_SECONDS,
            validated_anchor=validated_anchor,
            checkpoint=checkpoint,
            startup=loading,
            shared=shared,
            generated_token=self._generated_token(work) / generating_servers if work.generated_tokens else 0,
            generation_startup=loading if work.generated_tokens else 0,
            traffic=crossing_seconds(spec, self.bandwidth),
            optimizer=self._optimizer_seconds(),
            checked_token=job.bytes_per_token / _READ_BYTES_A_SECOND,
            turn_token=turn_seconds_per_token(job, work, loading + 2 * checkpoint),
            comparison=compared * compared_token,
        )

    def _served_token(self) -> float:
        """Returns the seconds that one token's states take, summed over a server's GPUs."""
        target, precision = self.job.target, self._target_precision
        other_on_h200 = 1 / _STATES_A_SECOND[precision] - 2 * _TARGET_PARAMETERS / _PRODUCT_FLOPS[precision]
        other = other_on_h200 * target.layers * target.hidden_size / _TARGET_STATE_SIZE * self._memory_slowdown
        return self._target_products() + other + self.job.server.tensor_parallel * self._all_reduces()

    def _long_attention(self, work: Workload) -> float:
        """Returns the seconds that one token's attention takes beyond a short document's, which the rates include."""
        job, target = self.job, self.job.target
        beyond = max(0, work.document_tokens - (job.data.short_tokens or work.document_tokens))
        context = beyond * (1 - work.computed / work.read / 2)  # What follows a reused prefix sees all of that.
        flops = 4 * context * target.attention_layers * target.heads * target.head_dim
        return flops / _ATTENTION_FLOPS * self._compute_slowdown("bf16")

    def _generated_token(self, work: Workload) -> float:
        """Returns the seconds that a full server takes for each token that it generates."""
        job, target, size = self.job, self.job.target, self.job.server.tensor_parallel
        context = work.document_tokens * (1 - work.supervised / work.read / 2)
        keys_and_values = context * target.attention_layers * 4 * target.head_dim * max(1, target.kv_heads // size)
        state = (target.layers - target.attention_layers) * recurrent_state_bytes(job)
        gpu_bytes = self.card.memory_bytes
        fitting = memory.text_cache_bytes(job, gpu_bytes) // (keys_and_values + state)
        sequences = max(1, min(fitting, job.server.text_sequences or memory.text_sequences(job, gpu_bytes)))
        # Each step reads all the weights and each sequence's cache, and writes its recurrent state back.
        moved = memory.weight_bytes(job) / sequences + keys_and_values + 2 * state
        seconds = moved / (_DECODE_BANDWIDTH_SHARE * self.card.memory_gb_per_second * 1e9)
        return max(seconds + self._target_products() / size + self._all_reduces(), 1 / _MOST_GENERATED_A_SECOND)

    def _target_products(self) -> float:
        precision = self._target_precision
        return 2 * self.job.target.active_parameters / _PRODUCT_FLOPS[precision] * self._compute_slowdown(precision)

    def _all_reduces(self) -> float:
        """Returns the seconds of tensor parallelism's two all-reduces a layer, for one token in bf16."""
        target, size = self.job.target, self.job.server.tensor_parallel
        return 2 * target.layers * (2 * target.hidden_size) * 2 * (size - 1) / size / self.bandwidth

    def _optimizer_seconds(self) -> float:
        spec = self.job.spec
        seconds = _OPTIMIZER_SECONDS * spec.parameters / _DRAFTER_PARAMETERS * self._memory_slowdown
        if self.job.train.optimizer == "muon":  # Its iteration takes as long as about 12 products by the width.
            seconds += 12 * spec.hidden_size * spec.parameters / _PRODUCT_FLOPS["bf16"] * self._compute_slowdown("bf16")
        return seconds

    def _compute_slowdown(self, precision: str) -> float:
        if precision == "fp8" and self.card.fp8_tflops and _H200.fp8_tflops:
            return _H200.fp8_tflops / self.card.fp8_tflops
        return _H200.bf16_tflops / self.card.bf16_tflops

    @property
    def _target_precision(self) -> str:
        return "fp8" if memory.computes_in_fp8(self.job) and self.card.fp8_tflops else "bf16"

    @property
    def _memory_slowdown(self) -> float:
        return _H200.memory_gb_per_second / self.card.memory_gb_per_second
