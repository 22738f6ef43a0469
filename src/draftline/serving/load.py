"""Sends prompts to a server at a given concurrency, and measures its throughput and latency."""

import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from draftline.hidden_states.client import Client
from draftline.runs.settings import BenchSettings
from draftline.system.threads import in_order
from draftline.target.serving import Sampling


class Measurement(NamedTuple):
    tokens_per_second: float  # over all streams
    median_seconds: float  # for a whole response
    p95_seconds: float
    ms_per_token: float  # the median over the requests, including the prefill
    acceptance_length: float | None  # by vLLM's counters
    responses: list[list[int]]
    queued_share: float = 0  # of the requests' time, in which vLLM had not yet admitted them
    preemptions: int = 0


def measure(
    client: Client,
    prompts: Sequence[list[int]],
    concurrency: int,
    config: BenchSettings,
    tick: Callable[[], None],
    sampling: Sampling | None,  # With None, the requests state none.
) -> Measurement:
    def ask(limit: int, index: int) -> tuple[list[int], float]:
        began = time.perf_counter()
        # The prompts are sent more than once. With a new salt, none of them is answered from the prefix cache.
        tokens, _ = client.generate(prompts[index % len(prompts)], limit, sampling, cache_salt=uuid.uuid4().hex)
        return tokens, time.perf_counter() - began

    def send(count: int, limit: int) -> list[tuple[list[int], float]]:
        return list(in_order(partial(ask, limit), iter(range(count)), concurrency, tick))

    send(concurrency, min(16, config.max_new_tokens))  # A new batch size may compile or allocate, so warm up.
    before, began = client.counters(), time.perf_counter()
    replies = send(concurrency * config.requests_per_stream, config.max_new_tokens)
    elapsed, counted = time.perf_counter() - began, client.counters() - before
    rounds, accepted = (counted[f"vllm:spec_decode_num_{name}_total"] for name in ("drafts", "accepted_tokens"))
    seconds = [latency for _, latency in replies]
    return Measurement(
        tokens_per_second=sum(len(tokens) for tokens, _ in replies) / elapsed,
        median_seconds=statistics.median(seconds),
        p95_seconds=float(np.quantile(seconds, 0.95)),
        ms_per_token=statistics.median(1000 * latency / len(tokens) for tokens, latency in replies),
        acceptance_length=1 + accepted / rounds if rounds else None,
        responses=[tokens for tokens, _ in replies],
        queued_share=counted["vllm:request_queue_time_seconds"] / 1000 / sum(seconds),
        preemptions=counted["vllm:num_preemptions_total"],
    )
