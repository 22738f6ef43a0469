"""Estimates the GPU memory of both services. docs/performance.md compares the estimates with measurements."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from draftline.drafter.spec import CHUNK_LOGITS, DrafterSpec
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.launch.doctor.finding import Finding, gib, judge
from draftline.launch.doctor.gpus import read_gpu
from draftline.system import machine
from draftline.target.files import read_weights
from draftline.train.optimizers import OPTIMIZERS

_CUDA_BYTES = 1.25 * 2**30  # the CUDA context, with the buffers of NCCL and cuBLAS
_VLLM_SHARE = 0.92  # vLLM's default --gpu-memory-utilization

_MAX_SEQUENCES = 1024
_RECURRENT_HEAD_BYTES = 4 * 128 * 128  # the state of one DeltaNet head, in fp32


def trainer_bytes(job: Job) -> int:
    """Returns the peak memory on each worker's GPU."""
    config, target, train = job.config, job.target, job.config.train
    spec = DrafterSpec.of(config, target)
    # Each worker has all the bf16 weights and gradients. The fp32 masters, gradients and optimizer state are sharded.
    weights = spec.parameters * (2 + 2 + (4 + 4 + OPTIMIZERS[train.optimizer].state_bytes) / train.workers)
    shared = 2 * target.hidden_size * target.vocab_size * (1 if target.tied_head else 2)
    # FP8 needs another copy of the weights, and the head in two layouts.
    in_fp8 = spec.parameters + 2 * target.hidden_size * spec.vocab_size
    slots, rows = train.pack_anchors * spec.block_size, max(train.pack_tokens, config.data.max_tokens)
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    activations = 2 * (slots * (3 * spec.ffn_size + 6 * spec.hidden_size + 3 * queries) + rows * 4 * keys)
    logits = slots * spec.vocab_size
    head = 4 * min(logits, CHUNK_LOGITS) if train.step == "tuned" else 14 * logits
    # The loader holds the current pack, the packs that come next, and the logits for one document's labels.
    loader = 5 * rows * job.bytes_per_token + 2 * min(config.data.max_tokens * spec.vocab_size, CHUNK_LOGITS)
    return int(_CUDA_BYTES + weights + shared + in_fp8 * train.fp8 + len(spec.layers) * activations + loader + head)


def trainer_fits(job: Job, gpus: Sequence[str]) -> bool:
    return trainer_bytes(job) <= min(read_gpu(gpu).total for gpu in gpus)


def kv_bytes(job: Job) -> int:
    """Returns the size of vLLM's cache for one document of `data.max_tokens`, on each GPU.

    The hidden states are stored in that cache too. For a hybrid, a cache block has one page for every attention layer.
    The states fill only one page of each block that they take, and up to half of that page is padding.
    """
    target, server = job.target, job.config.server
    itemsize = 4 if server.dtype == "float32" else 2
    keys_and_values = 2 * itemsize * target.head_dim * max(1, target.kv_heads // server.tensor_parallel)
    states = job.bytes_per_token * (2 * target.attention_layers if target.hybrid else 1)
    return job.config.data.max_tokens * (target.attention_layers * keys_and_values + states)


def server_bytes(job: Job, gpus: Sequence[str]) -> tuple[float, float]:
    """Returns the bytes that the server needs on each of these GPUs, and the bytes that it may use there."""
    server, vllm = job.config.server, job.config.server.engine == "vllm"
    working = kv_bytes(job) * vllm + server.batch_tokens * job.target.hidden_size * (64 if vllm else 256)
    room = min(read_gpu(gpu).total for gpu in gpus) * (_vllm_share(server.extra_args) if vllm else 1)
    return _CUDA_BYTES + _weights(job) + working, room


def gpus_per_server(job: Job) -> int:
    """Returns 1 if the target fits on one GPU, and otherwise the job's own `server.tensor_parallel`.

    One server on each GPU is preferred, because it spends no time on all-reduces.
    """
    size, gpus = job.config.server.tensor_parallel, machine.visible_gpus()
    if size == 1 or not gpus:
        return size
    needed, room = server_bytes(job.with_values({"server.tensor_parallel": 1}), gpus)
    return 1 if needed <= room else size


def text_layout(job: Job) -> dict[str, Any]:
    """Returns the overrides for a server that only generates text: its GPUs, and how many sequences it runs at once."""
    size, target, gpus = gpus_per_server(job), job.target, machine.visible_gpus()
    sequences = None
    if job.config.run.device == "cuda" and job.config.server.engine == "vllm" and gpus:
        sequences = _MAX_SEQUENCES
        if target.linear_heads:  # vLLM won't start unless each sequence can have a block for its recurrent state.
            needed, room = server_bytes(job.with_values({"server.tensor_parallel": size}), gpus)
            state = (target.layers - target.attention_layers) * target.linear_heads[-1] * _RECURRENT_HEAD_BYTES / size
            cache = room - needed + kv_bytes(job.with_values({"server.tensor_parallel": size}))
            sequences = max(8, min(sequences, int(cache // state)))
    return {
        "server.text_only": True,
        "server.tensor_parallel": size,
        "server.text_sequences": job.config.server.text_sequences or sequences,
    }


def check_gpu_memory(job: Job, placement: Placement) -> Iterator[Finding]:
    if job.config.run.device == "cpu":
        return
    taken, vllm = 0.0, job.config.server.engine == "vllm"
    if placement.server:
        needed, room = server_bytes(job, placement.server)
        cache = f", {gib(kv_bytes(job))} of KV cache for data.max_tokens" if vllm else ""
        yield judge(
            needed <= room,
            f"The server needs about {gib(needed)} of {gib(room)} on each GPU: {gib(_weights(job))} of weights{cache}.",
            "Give the server more GPUs, or lower data.max_tokens or server.batch_tokens.",
        )
        taken = (room if vllm else needed) if placement.shared else 0
    room = max(0, min(read_gpu(gpu).total for gpu in placement.trainer) - taken)
    yield judge(
        trainer_bytes(job) <= room,
        f"The trainer needs about {gib(trainer_bytes(job))} of {gib(room)} on each GPU.",
        "Lower train.pack_anchors, which leaves the update as it is, or give the trainer more GPUs.",
    )


def _weights(job: Job) -> float:
    server = job.config.server
    return read_weights(job.target.locator).size * (2 if server.dtype == "float32" else 1) / server.tensor_parallel


def _vllm_share(extra_args: tuple[str, ...]) -> float:
    given = re.findall(r"--gpu[-_]memory[-_]utilization[= ](\d*\.?\d+)", " ".join(extra_args))
    return float(given[-1]) if given else _VLLM_SHARE
