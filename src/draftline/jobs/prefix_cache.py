"""Sizes the cache with which the transformers engine computes long documents."""

from draftline.jobs.job import Job
from draftline.jobs.kv_cache import recurrent_state_bytes

KEPT_PREFIXES = 16  # Each has its own copy of a hybrid's recurrent states: 150 MB for Qwen3.6-27B.
_DOCUMENTS, _SPARE_BYTES = 4, 8 * 2**30  # The cache holds one document, or up to this many if they fit these bytes.


def cached_tokens(job: Job) -> int:
    longest = job.data.max_tokens
    return max(longest, min(_DOCUMENTS * longest, _SPARE_BYTES // _token_bytes(job)))


def device_bytes(job: Job) -> int:
    """Returns the most that the cache takes on the server's GPU."""
    recurrent = (job.target.layers - job.target.attention_layers) * recurrent_state_bytes(job)
    return (cached_tokens(job) * _token_bytes(job) + (KEPT_PREFIXES + 2) * recurrent) * _is_used(job)


def ram_bytes(job: Job) -> int:
    """Returns the most that one server's hidden states take: those in its cache, and those of one reply."""
    return (cached_tokens(job) + job.data.max_tokens) * job.bytes_per_token * _is_used(job)


def _is_used(job: Job) -> bool:
    return job.server.engine == "transformers" and job.has_long_documents


def _token_bytes(job: Job) -> int:
    """Returns the size of a token's keys and values. A sliding layer keeps all of them too."""
    target, itemsize = job.target, 4 if job.server.dtype == "float32" else 2
    return 2 * itemsize * target.attention_layers * target.kv_heads * target.head_dim
