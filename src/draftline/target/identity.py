"""Gives a target's weights the one identity by which every cache, checkpoint and offline folder knows them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from draftline.recorded.weights import THREADS, digest, sample_shards
from draftline.target import files


def weights_identity(model: str) -> str | None:
    """Returns None if there are no weights to be read. Nothing is downloaded."""
    return sampled_identity(model) if Path(model).is_absolute() else _hub_identity(model)


def sampled_identity(model: str) -> str | None:
    """Identifies the weights that are on this machine by samples of their content."""
    return sample_shards(filter(None, (files.local_file(model, name) for name in files.shard_names(model))))


def _hub_identity(model: str) -> str | None:
    with ThreadPoolExecutor(THREADS) as threads:
        hashes = list(threads.map(partial(files.hub_hash, model), files.shard_names(model)))
    return digest(hashes) if all(hashes) else sampled_identity(model)
