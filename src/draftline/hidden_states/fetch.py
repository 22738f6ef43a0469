"""Turns token ids into a checked file of hidden states. Everything that needs states gets them here.

The caller gives a function, `claim`, which gets the checked file's path, and must rename or delete that file.
"""

import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from draftline.drafter.excerpt import Excerpt
from draftline.hidden_states.client import StateClient
from draftline.hidden_states.files import StateShape, cut_file, read_states
from draftline.hidden_states.pool import Answer, Pool
from draftline.hidden_states.volume import Volume
from draftline.jobs.job import Job


def fetch(
    pool: Pool,
    input_ids: list[int],
    claim: Callable[[Path], Answer],
    excerpt: Excerpt | None = None,
    conversation: int | None = None,
) -> Answer:
    """Returns what `claim` returns. A failed request, a bad file and a RetryableError of `claim` are all retried."""
    request = partial(fetch_once, pool.job, pool.volume, input_ids, claim, excerpt=excerpt)
    # Requests that wait for a server's first answer are then sent in any order. A conversation's must stay in theirs.
    return pool.send(request, excerpt.tokens if excerpt else len(input_ids), conversation is None, conversation)


def fetch_once(
    job: Job,
    volume: Volume,
    input_ids: list[int],
    claim: Callable[[Path], Answer],
    client: StateClient,
    excerpt: Excerpt | None = None,
) -> Answer:
    """Makes one try, with one server. If the file is bad or can't be claimed, it is deleted."""
    path, ids = volume.await_file(client.request_states(input_ids, excerpt)), np.array(input_ids)
    try:
        if excerpt:
            cut_file(path, ids, excerpt)
        read_states(path, ids[excerpt.positions] if excerpt else ids, StateShape.of(job))
        return claim(path)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # Its frames map the file, which would keep the file's space.
        path.unlink(missing_ok=True)
        raise
