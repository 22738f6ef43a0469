"""Fits a job to its GPUs' memory: how many servers there are, and how the two services share a GPU."""

import bisect
import math
from collections.abc import Sequence, Set
from typing import Any

from draftline.jobs import memory
from draftline.jobs.job import Job
from draftline.jobs.kv_cache import kv_bytes
from draftline.jobs.placement import Placement
from draftline.system import machine

_USUAL_SHARE = 0.4  # vLLM's part of a shared GPU, if the target is small
_WINDOW_BYTES_IN_TURNS = 48 * 2**30  # Every pass reads the window again, so it should stay in the page cache.
_DOCUMENTS_IN_THE_QUOTA = 8  # The window, the validation set and the requests in flight all hold whole documents.
_LENGTH_STEP = 256
# vLLM gives the states of documents up to the first length if it can, and up to the second if they fit one GPU.
_ALWAYS_FOR_VLLM, _LONGEST_FOR_VLLM = 8192, 16384


def fit_to_gpus(job: Job, fixed: Set[str], placement: Placement) -> Job:
    """Chooses again the defaults that depend on GPU memory. The keys in `fixed` have values that are not defaults."""
    if "server.engine" not in fixed:
        job = with_engine_for_length(job, placement.gpu_bytes)
    server, gpu_bytes = job.server, placement.gpu_bytes
    if gpu_bytes and server.tensor_parallel > 1 and fixed.isdisjoint({"server.replicas", "server.tensor_parallel"}):
        size = smallest_server(job, gpu_bytes)
        job = job.with_values({"server.tensor_parallel": size, "server.replicas": server.size // size})
    if placement.shared:
        job = _share(job, gpu_bytes, may_take_turns="server.take_turns" not in fixed)
    if job.server.take_turns and "train.window_tokens" not in fixed:  # A turn has only what the window leaves.
        window_bytes = min(job.handoff.quota // 3, _WINDOW_BYTES_IN_TURNS)
        job = job.with_values({"train.window_tokens": max(1, window_bytes // job.held_bytes_per_token)})
    return job


def with_engine_for_length(job: Job, gpu_bytes: int | None) -> Job:
    """Gives long documents to the transformers engine, if that fits one GPU and nothing asks for vLLM.

    vLLM keeps a whole document's states in its KV cache, and computes a shared prefix again for each document. The
    transformers engine does neither, but it is slower on short documents.
    """
    server, quantization = job.server, job.target.quantization
    asks_for_vllm = (
        "server.engine" not in job.chosen
        or (server.tensor_parallel > 1 and "server.tensor_parallel" not in job.chosen)
        or any((server.extra_args, server.text_extra_args, server.text_only, quantization and not quantization.is_fp8))
    )
    is_long = job.has_long_documents and job.data.max_tokens > _ALWAYS_FOR_VLLM
    if not (is_long and gpu_bytes and server.engine == "vllm") or asks_for_vllm or server.urls or job.handoff.offline:
        return job
    replicas = server.size if "server.replicas" in job.chosen else server.replicas
    alone = job.with_values({"server.tensor_parallel": 1, "server.replicas": replicas})
    if job.data.max_tokens <= _LONGEST_FOR_VLLM and _server_fits(alone, gpu_bytes):
        return job
    chunked = alone.with_values({"server.engine": "transformers"})
    return chunked if _server_fits(chunked, gpu_bytes) else job


def _server_fits(job: Job, gpu_bytes: int) -> bool:
    return memory.server_needs(job) <= gpu_bytes * memory.server_share(job)


def longest_document(job: Job, placement: Placement, asked_share: float | None) -> int:
    """Returns the largest data.max_tokens that fits the target's context, the quota and the GPUs as they are used now.

    It is never below the job's own value. `asked_share` is the user's server.gpu_memory_utilization.
    """
    gpu_bytes, least = placement.gpu_bytes, job.data.max_tokens
    most = min(job.target.max_positions - 1, job.handoff.quota // _DOCUMENTS_IN_THE_QUOTA // job.bytes_per_token)

    def is_too_long(length: int) -> bool:
        if not gpu_bytes:
            return False
        sized = job.with_values({"data.max_tokens": length, "server.gpu_memory_utilization": asked_share})
        sized = with_engine_for_length(sized, gpu_bytes)
        server, trainer = 0 if job.server.urls else memory.server_needs(sized), memory.trainer_bytes(sized)
        beside = memory.comparison_bytes(sized) if job.server.take_turns else trainer * placement.shared
        return server > gpu_bytes * memory.server_share(sized) or max(trainer, server + beside) > 0.98 * gpu_bytes

    lengths = [least, *range(least + _LENGTH_STEP, most, _LENGTH_STEP), max(least, most)]
    return lengths[bisect.bisect(lengths, False, lo=1, key=is_too_long) - 1]


def smallest_server(job: Job, gpu_bytes: int | None, sizes: Sequence[int] = ()) -> int:
    """Returns the first of these numbers of GPUs that holds one server, or else the last.

    They default to the divisors of `server.tensor_parallel`. Several small servers are faster than a large one, because
    they spend no time on all-reduces.
    """
    most = job.server.tensor_parallel
    *smaller, largest = sizes or [size for size in range(1, most + 1) if most % size == 0]
    for size in filter(job.target.splits_over, smaller):
        if gpu_bytes and _server_fits(job.with_values({"server.tensor_parallel": size}), gpu_bytes):
            return size
    return largest


def text_layout(job: Job) -> dict[str, Any]:
    """Returns the overrides for a server that only generates text: its GPUs, and how many sequences it runs at once."""
    gpu_bytes = machine.gpu_memory(machine.visible_gpus()) if job.run.device == "cuda" else None
    if gpu_bytes and job.has_long_documents and "server.engine" in job.chosen and machine.installed("vllm"):
        job = job.with_values({"server.engine": "vllm"})  # It writes text far faster, whichever engine gives states.
    size, sequences = smallest_server(job, gpu_bytes), job.server.text_sequences
    if gpu_bytes and not sequences and job.server.engine == "vllm":
        sequences = memory.text_sequences(job.with_values({"server.tensor_parallel": size}), gpu_bytes)
    values = {"engine": job.server.engine, "text_only": True, "tensor_parallel": size, "text_sequences": sequences}
    return {f"server.{key}": value for key, value in values.items()}


def _share(job: Job, gpu_bytes: int | None, may_take_turns: bool) -> Job:
    """Divides a GPU's memory between the services. If they don't fit at once, they take turns."""
    server, share = job.server, memory.chosen_share(job)
    chooses_share = server.engine == "vllm" and share is None
    if not gpu_bytes:
        return job.with_values({"server.gpu_memory_utilization": _USUAL_SHARE}) if chooses_share else job
    needed = max(memory.server_needs(job), (share or 0) * gpu_bytes)
    spare = gpu_bytes - needed - memory.trainer_bytes(job)
    lists = [{*gpus} for gpus in (server.gpus, job.train.gpus) if gpus]
    if may_take_turns and spare < 0 and lists[:1] == lists[-1:]:  # A partial overlap is likely a mistake.
        notice = "The server and the trainer don't fit on their GPU at once, so they take turns."
        job = job.model_copy(update={"notice": f"{job.notice or ''} {notice}".strip()})
        job = job.with_values({"server.take_turns": True})
    if not chooses_share:
        return job
    if job.server.take_turns:
        allowed = 0.99 * gpu_bytes - memory.comparison_bytes(job)  # The share is rounded up.
    else:  # Beyond the cache for a few documents, more memory does not make the server faster.
        allowed = min(needed + spare / 2, max(_USUAL_SHARE * gpu_bytes, needed + 3 * kv_bytes(job)))
    percent = math.ceil(round(100 * max(needed, allowed) / gpu_bytes, 6))
    return job.with_values({"server.gpu_memory_utilization": min(memory.VLLM_SHARE, percent / 100)})
