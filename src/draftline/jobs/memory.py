"""Estimates the GPU memory of both services. docs/performance.md compares the estimates with measurements."""

import re

from draftline.drafter.losses import LOSSES
from draftline.drafter.spec import CHUNK_LOGITS
from draftline.jobs import prefix_cache
from draftline.jobs.job import Job
from draftline.jobs.kv_cache import kv_bytes, recurrent_state_bytes
from draftline.target.files import read_weights

_CUDA_BYTES = 1.25 * 2**30  # the CUDA context, with the buffers of NCCL and cuBLAS
VLLM_SHARE = 0.92  # our default for --gpu-memory-utilization, and the least that vLLM takes by itself
_MAX_SEQUENCES = 1024
_COMPARED_ANCHORS = 256  # the most that the compare stage drafts at once
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as vLLM reads them


def trainer_bytes(job: Job) -> int:
    """Returns the peak memory on each worker's GPU."""
    target, train = job.target, job.train
    spec = job.spec
    # Each worker has all the bf16 weights and gradients. The fp32 masters, gradients and optimizer state are sharded.
    weights = spec.parameters * (2 + 2 + (4 + 4 + train.optimizer_spec.state_bytes) / train.workers)
    # FP8 needs another copy of the weights, and the head in two layouts.
    in_fp8 = spec.parameters + 2 * target.hidden_size * spec.vocab_size
    slots, rows = train.pack_anchors * spec.block_size, job.pack_rows
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    activations = 2 * (slots * (3 * spec.ffn_size + 6 * spec.hidden_size + 3 * queries) + rows * 4 * keys)
    logits = slots * spec.vocab_size
    head = 14 * logits
    if train.step == "tuned":
        head = (4 + 2 * LOSSES[train.loss].needs_distribution) * min(logits, CHUNK_LOGITS)
        if spec.architecture.name == "dspark":  # It keeps the gradient of every logit.
            head += logits * (1 if train.fp8 else 2)
    step = (len(spec.layers) * activations + head) * (2 if train.cuda_graphs else 1)  # Graphs have their own pool.
    # The loader holds the current pack, the packs that come next, and the logits for one document's labels.
    loader = 5 * rows * job.bytes_per_token + 2 * min(job.data.max_tokens * spec.vocab_size, CHUNK_LOGITS)
    return int(_CUDA_BYTES + weights + embedding_bytes(job) + in_fp8 * train.fp8 + step + loader)


def comparison_bytes(job: Job) -> int:
    """Returns the memory of the compare stage, which scores two drafters while the server runs. It may be 0."""
    if not job.drafter.init:
        return 0
    spec = job.spec
    logits = min(_COMPARED_ANCHORS, job.train.pack_anchors) * spec.block_size * spec.vocab_size
    states = 2 * job.data.max_tokens * job.bytes_per_token
    return int(_CUDA_BYTES + embedding_bytes(job) + 2 * 2 * spec.parameters + 8 * logits + states)


def server_needs(job: Job) -> float:
    """Returns the least memory with which the server gives states, on each of its GPUs."""
    if job.server.engine != "vllm":
        return _without_cache(job) + prefix_cache.device_bytes(job)
    return _without_cache(job) + max(kv_bytes(job), fixed_cache_bytes(job) or 0)


def server_share(job: Job) -> float:
    """Returns the share of each GPU's memory that the server may use."""
    if job.server.engine != "vllm":
        return 1
    share = chosen_share(job) or VLLM_SHARE
    # With a cache of a fixed size, vLLM checks that the chosen share is free at its start, and may then exceed it.
    return max(share, VLLM_SHARE) if fixed_cache_bytes(job) else share


def chosen_share(job: Job) -> float | None:
    """Returns vLLM's --gpu-memory-utilization, or None if it keeps its default."""
    server = job.server
    if given := _vllm_flag(job, "gpu-memory-utilization", r"\d*\.?\d+"):
        return float(given)
    # No trainer runs during regeneration. With a cache of a fixed size, though, a larger share would gain nothing.
    return None if server.text_only and not fixed_cache_bytes(job) else server.gpu_memory_utilization


def text_cache_bytes(job: Job, gpu_bytes: int) -> float:
    """Returns the size of the cache on each GPU of a server that only generates text."""
    job = job.with_values({"server.text_only": True})
    return fixed_cache_bytes(job) or gpu_bytes * server_share(job) - _without_cache(job)


def text_sequences(job: Job, gpu_bytes: int) -> int:
    """Returns how many sequences a vLLM that only generates text may run at once."""
    if not job.target.linear_heads:
        return _MAX_SEQUENCES
    # vLLM won't start unless each sequence can have a block for its recurrent state.
    state = (job.target.layers - job.target.attention_layers) * recurrent_state_bytes(job)
    return max(8, min(_MAX_SEQUENCES, int(text_cache_bytes(job, gpu_bytes) // state)))


def fixed_cache_bytes(job: Job) -> float | None:
    """Returns the user's --kv-cache-memory-bytes, if there is one."""
    if not (given := _vllm_flag(job, "kv-cache-memory-bytes", r"\d*\.?\d+[kmgKMG]?")):
        return None
    number = given.rstrip("kmgKMG")
    return float(number) * _SIZE_UNITS[given.removeprefix(number)]


def computes_in_fp8(job: Job) -> bool:
    """Returns whether the server's products are in FP8. The transformers engine turns FP8 weights into 16 bits."""
    quantization = job.target.quantization
    is_fp8 = quantization.is_fp8 if quantization else _vllm_flag(job, "quantization", "fp8")
    return job.server.engine == "vllm" and bool(is_fp8)


def weight_bytes(job: Job) -> float:
    """Returns the size of the target's weights on each of the server's GPUs."""
    server, target, stored = job.server, job.target, read_weights(job.target.locator)
    converted = computes_in_fp8(job) != bool(target.quantization and target.quantization.is_fp8)
    if stored.refusal or converted:  # The files are not here, or don't say how large the loaded weights are.
        in_4_bits = target.quantization and not target.quantization.is_fp8
        itemsize = 1 if computes_in_fp8(job) else 0.6 if in_4_bits else 2
        size = itemsize * target.layer_parameters + embedding_bytes(job)
    else:
        size = stored.size
    return size * (2 if server.dtype == "float32" else 1) / server.tensor_parallel


def _without_cache(job: Job) -> float:
    server = job.server
    activations = server.batch_tokens * job.target.hidden_size * (64 if server.engine == "vllm" else 256)
    return _CUDA_BYTES + weight_bytes(job) + activations


def embedding_bytes(job: Job) -> int:
    """Returns the size of the target's embedding and head, in 16 bits."""
    return 2 * job.target.hidden_size * job.target.vocab_size * (1 if job.target.tied_head else 2)


def _vllm_flag(job: Job, name: str, pattern: str) -> str | None:
    """Returns the last value that the user has given to one of vLLM's flags."""
    values = re.findall(rf"--{name.replace('-', '[-_]')}[= ]({pattern})", " ".join(job.server.vllm_args))
    return values[-1] if values else None
