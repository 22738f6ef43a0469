"""Turns token ids into a checked file of hidden states. Everything that needs states gets them here.

The caller gives a function, `claim`, which gets the checked file's path, and must rename or delete that file.
"""

import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from draftline.hidden_states.client import StateClient
from draftline.hidden_states.files import StateShape, read_states
from draftline.hidden_states.pool import Answer, Pool
from draftline.hidden_states.volume import Volume
from draftline.jobs.job import Job


def fetch(pool: Pool, input_ids: list[int], claim: Callable[[Path], Answer]) -> Answer:
    """Returns what `claim` returns. A failed request, a bad file and a RetryableError of `claim` are all retried."""
    return pool.send(partial(fetch_once, pool.job, pool.volume, input_ids, claim), len(input_ids))


def fetch_once(
    job: Job, volume: Volume, input_ids: list[int], claim: Callable[[Path], Answer], client: StateClient
) -> Answer:
    """Makes one try, with one server. If the file is bad or can't be claimed, it is deleted."""
    path = volume.await_file(client.request_states(input_ids))
    try:
        read_states(path, np.array(input_ids), StateShape.of(job))
        return claim(path)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # Its frames map the file, which would keep the file's space.
        path.unlink(missing_ok=True)
        raise
