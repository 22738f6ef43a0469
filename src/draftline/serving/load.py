"""Replays conversations to a server at a given concurrency, and measures its throughput and latency.

`vllm bench serve` can't do this. It sends independent texts under one cache salt, so it has no turns, and a prompt that
comes twice is answered from the cache. Its throughput also includes the end of a run, when few requests are left.
The latencies here have its definitions, and its names TTFT and TPOT.
"""

import asyncio
import json
import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

import aiohttp
import numpy as np

from draftline.errors import ServerFault
from draftline.hidden_states.client import Client
from draftline.serving.plugin.protocol import SALT_PREFIX
from draftline.serving.trace import Request, Session
from draftline.system.printable import printable
from draftline.system.threads import as_completed
from draftline.target.serving import Sampling

_WARM_UP_TOKENS = 16
_PAUSE_AFTER_FAILURE = 0.1  # seconds
_LONGEST_EVENT = 2**24  # bytes. The first event of a response repeats the prompt's tokens.


class Measurement(NamedTuple):
    tokens_per_second: float  # over all streams
    ttft_ms: float  # the median time to the first token
    ttft_p99_ms: float
    tpot_ms: float | None  # the median time for each token after the first; None if no response has a second
    tpot_p99_ms: float | None
    median_seconds: float  # for a whole response
    p95_seconds: float
    ms_per_token: float  # the median over the requests, including the prefill
    acceptance_length: float | None  # by vLLM's counters
    cached_share: float | None  # of the prompts' tokens, which came from the prefix cache
    queued_share: float  # of the requests' time, in which vLLM had not yet admitted them
    preemptions: int
    failed_requests: int
    responses: list[list[int]]  # to each stream's first `requests_per_stream` requests


@dataclass
class _Reply:
    began: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    first: float = 0  # when the first token came
    ended: float | None = None  # It stays None if the request fails, or the measurement ends before it does.
    failure: str | None = None


class _Salted(NamedTuple):
    request: Request
    salt: str  # Requests share the prefix cache only if they have the same salt.


def measure(
    client: Client,
    sessions: Sequence[Session],
    concurrency: int,
    requests_per_stream: int,
    sampling: Sampling | None,  # With None, the requests state none.
    tick: Callable[[], None] = lambda: None,
    holds_load: bool = True,
) -> Measurement:
    """Each stream goes through its own conversations, and sends a turn as soon as the one before it is answered.

    With `holds_load`, a stream that has sent its requests goes on until all have, so the load never falls.
    """

    def replay(streams: list[Iterator[_Salted]], each: int) -> list[list[_Reply]]:
        # The event loop has a thread of its own, so that Ctrl-C never lands in one of its tasks.
        (replies,) = as_completed(asyncio.run, iter([_replay(client, streams, each, sampling)]), 1, tick)
        return replies

    salt = SALT_PREFIX + uuid.uuid4().hex
    streams = [_stream(sessions, first, concurrency, requests_per_stream, salt) for first in range(concurrency)]
    for _ in range(2):
        replay([islice(stream, 1) for stream in streams], 1)
    before, began = client.counters(), time.perf_counter()
    by_stream = replay([islice(s, None if holds_load else requests_per_stream) for s in streams], requests_per_stream)
    elapsed, counted = time.perf_counter() - began, client.counters() - before

    replies = [reply for stream in by_stream for reply in stream]
    whole = [(reply, reply.ended) for reply in replies if reply.ended]
    failures = [reply.failure for reply in replies if reply.failure]
    if failures and (len(failures) > len(whole) or not client.is_ready()):
        raise ServerFault(f"The server at {client.url} failed {len(failures):,} requests. The first: {failures[0]}")
    seconds = [ended - reply.began for reply, ended in whole]
    ttft = [1000 * (reply.first - reply.began) for reply, _ in whole]
    tpot = [1000 * (ended - reply.first) / (len(reply.tokens) - 1) for reply, ended in whole if reply.tokens[1:]]
    rounds, accepted = (counted[f"vllm:spec_decode_num_{name}_total"] for name in ("drafts", "accepted_tokens"))
    queries, hits = (counted[f"vllm:prefix_cache_{name}_total"] for name in ("queries", "hits"))
    return Measurement(
        tokens_per_second=sum(len(reply.tokens) for reply in replies) / elapsed,
        ttft_ms=float(np.median(ttft)),
        ttft_p99_ms=float(np.quantile(ttft, 0.99)),
        tpot_ms=float(np.median(tpot)) if tpot else None,
        tpot_p99_ms=float(np.quantile(tpot, 0.99)) if tpot else None,
        median_seconds=float(np.median(seconds)),
        p95_seconds=float(np.quantile(seconds, 0.95)),
        ms_per_token=float(np.median([1000 * (ended - reply.began) / len(reply.tokens) for reply, ended in whole])),
        acceptance_length=1 + accepted / rounds if rounds else None,
        cached_share=hits / queries if queries else None,
        queued_share=counted["vllm:request_queue_time_seconds"] / 1000 / sum(seconds),
        preemptions=counted["vllm:num_preemptions_total"],
        failed_requests=len(failures),
        responses=[reply.tokens for stream in by_stream for reply in stream[:requests_per_stream]],
    )


def _stream(sessions: Sequence[Session], first: int, streams: int, requests: int, salt: str) -> Iterator[_Salted]:
    """Yields two requests that warm the server up, and then one stream's turns, without end.

    The streams deal the conversations out among them. Each time that the conversations run out, they come again under
    a new salt. So they share their system prompts, but none is ever answered from its own earlier visit.
    """
    for index in count(first, streams):
        lap = index // len(sessions)
        place, lap_salt = (index + lap) % len(sessions), f"{salt}-{lap}"  # Each lap deals them out in another way.
        turns = sessions[place]
        if index == first:
            # A long conversation is joined at any turn, or its long contexts would never be measured.
            start = random.Random(index).randint(0, max(0, len(turns) - requests))
            # A real server would have the earlier turns in its cache, or what this conversation shares with another.
            cached = turns[start - 1].prompt if start else _shared_opening(turns, sessions[place - 1])
            turns = turns[start:]
            limit = min(_WARM_UP_TOKENS, turns[0].max_tokens)
            yield _Salted(Request(turns[0].prompt, limit), salt)  # A new batch size may compile or allocate.
            yield _Salted(Request(cached, 1), lap_salt)
        yield from (_Salted(turn, lap_salt) for turn in turns)


def _shared_opening(session: Session, other: Session) -> np.ndarray:
    """Returns at least one token, as a prompt can't be empty."""
    length = 1 if other is session else min(len(session[0].prompt), len(other[0].prompt))
    is_shared = np.logical_and.accumulate(session[0].prompt[:length] == other[0].prompt[:length])
    return session[0].prompt[: max(1, is_shared.sum())]


async def _replay(
    client: Client, streams: list[Iterator[_Salted]], each: int, sampling: Sampling | None
) -> list[list[_Reply]]:
    """Runs the streams until every one has had `each` replies, and breaks off the requests that are then in flight."""
    replies: list[list[_Reply]] = [[] for _ in streams]
    unfinished, parameters = set(range(len(streams))), sampling._asdict() if sampling else {}

    async def run(number: int) -> None:
        for request, salt in streams[number]:
            body = {"prompt": request.prompt.tolist(), "max_tokens": request.max_tokens, "cache_salt": salt}
            replies[number].append(reply := _Reply())
            if failure := await _ask(http, body | parameters, reply):
                reply.failure = printable(client.without_key(failure)[:500])
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            if len(replies[number]) == each:
                unfinished.remove(number)
            if not unfinished:
                for task in tasks:
                    task.cancel()
                return

    patience = 6 * client.timeout_seconds
    http = aiohttp.ClientSession(
        f"{client.url}/",
        headers=client.headers,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),  # A server may close one just as it is reused.
        timeout=aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience),
        read_bufsize=_LONGEST_EVENT,
    )
    try:
        async with http, asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(number)) for number in range(len(streams))]
    except ExceptionGroup as errors:
        raise client.timed_out(patience) if errors.subgroup(TimeoutError) else errors from None
    return replies


async def _ask(http: aiohttp.ClientSession, body: dict[str, object], reply: _Reply) -> str | None:
    """Streams one response into `reply`. If the request fails, it returns why."""
    body = body | {"stream": True, "return_token_ids": True}
    try:
        async with http.post("v1/completions", json=body, allow_redirects=False) as response:
            if response.status != 200:
                return f"It answered {response.status}: {await response.text(errors='replace')}"
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if error := (event := json.loads(line.removeprefix(b"data: "))).get("error"):
                    return f"It broke off a response: {error}"
                for choice in event.get("choices", ()):
                    if not reply.tokens:
                        reply.first = time.perf_counter()
                    reply.tokens += choice.get("token_ids") or ()
                    if choice.get("finish_reason") in ("stop", "length") and reply.tokens:
                        reply.ended = time.perf_counter()
    except TimeoutError:  # The next request would only wait as long again.
        raise
    except (aiohttp.ClientError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return None if reply.ended else "Its response did not finish, or had no token ids."
