"""Models the KV cache of a vLLM that gives hidden states. The tests hold this model to vLLM's own planner.

vLLM stores the states in that cache, as one more layer. If the target's layers are of several kinds, the cache is made
of equal blocks, and each block has one page for every layer of a group. The states fill only one page of each block
that they take, so they need many times their own size.
"""

import math

from draftline.jobs.job import Job

_LENGTH_STEP = 64


def kv_bytes(job: Job) -> int:
    """Returns the smallest cache with which vLLM starts, on each GPU. It holds one document of `data.max_tokens`."""
    block_bytes, blocks = cache_blocks(job, max_model_len(job))
    return block_bytes * (blocks + 1)  # vLLM keeps one block empty.


def max_model_len(job: Job) -> int:
    """Returns a length that is a little above the longest document, so that vLLM refuses no document.

    The model's own context length is far larger, and does not fit in memory in this mode.

    For a hybrid, the number of tokens whose states share a block is a divisor of the length. At 4,097 that number is
    one, so each token would take a whole block. So the length that needs the least memory is chosen.
    """
    shortest, most = (job.data.max_tokens // _LENGTH_STEP + 1) * _LENGTH_STEP, job.target.max_positions
    lengths = range(shortest, min(most, shortest * 5 // 4) + 1, _LENGTH_STEP)
    return min(lengths, key=lambda length: cache_blocks(job, length)[1], default=most)


def cache_blocks(job: Job, length: int) -> tuple[int, int]:
    """Returns the bytes of a block on each GPU, and how many blocks a request of `--max-model-len` takes."""
    target, itemsize = job.target, _itemsize(job)
    token_bytes = 2 * itemsize * target.head_dim * max(1, target.kv_heads // job.server.tensor_parallel)
    state_bytes = len(job.served_layers) * target.hidden_size * itemsize
    block_size = 128 if job.run.device == "cpu" else 16
    full, sliding = target.attention_layers - target.sliding_layers, target.sliding_layers
    linear = target.layers - target.attention_layers
    if not (sliding or linear):
        return block_size * (full * token_bytes + state_bytes), math.ceil(length / block_size)

    counts = [count for count in (full, sliding, linear) if count]
    group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    if linear:  # A page must hold a whole recurrent state.
        block_size *= math.ceil(recurrent_state_bytes(job) / (block_size * token_bytes))
    scale = math.ceil(state_bytes / (block_size * token_bytes))  # It must hold one token's states too.
    common_size = scale * (math.gcd(block_size, length) if linear else block_size)
    page_bytes, pages = scale * block_size * token_bytes, math.ceil(length / (scale * block_size))
    states_a_page = next(size for size in range(page_bytes // state_bytes, 0, -1) if common_size % size == 0)
    # A window is counted as if it covered the document. A recurrent layer has a second page for the speculated token.
    blocks_a_group = ((full, pages), (sliding, pages + 1), (linear, 2))
    blocks = sum(math.ceil(layers / group_size) * each for layers, each in blocks_a_group)
    return group_size * page_bytes, blocks + math.ceil(length / states_a_page)


def recurrent_state_bytes(job: Job) -> int:
    """Returns the size of one sequence's state in one DeltaNet layer, on each GPU."""
    target, itemsize = job.target, _itemsize(job)
    (key_heads, value_heads), (key_dim, value_dim) = target.linear_heads or (0, 0), target.linear_head_dims
    convolution = (2 * key_heads * key_dim + value_heads * value_dim) * target.linear_conv_size * itemsize
    is_fp32 = target.linear_state_in_fp32 or job.run.device == "cpu"
    recurrence = value_heads * key_dim * value_dim * (4 if is_fp32 else itemsize)
    return (convolution + recurrence) // job.server.tensor_parallel


def _itemsize(job: Job) -> int:
    return 4 if job.server.dtype == "float32" else 2
