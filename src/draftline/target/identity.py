"""Gives a target's weights the one identity by which every cache, checkpoint and offline folder knows them."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from draftline.target import files

_SAMPLE_BYTES = 64 * 2**20
_MOST_READS = 16_384  # A disk with a cold cache does about this many in a second.
_THREADS = 16

_Header = dict[str, tuple[Any, list[int]]]  # each tensor's type and shape, and its start and end in its file


def weights_identity(model: str) -> str | None:
    """Returns None if there are no weights to be read. Nothing is downloaded."""
    return sampled_identity(model) if Path(model).is_absolute() else _hub_identity(model)


def sampled_identity(model: str) -> str | None:
    """Hashes evenly spaced pieces of every tensor that is on this machine, and the whole of a small one.

    Training, a merged LoRA and quantisation change a tensor throughout, so they always show. An edit of a few rows of
    a large tensor, such as one token's embedding, can fall between the pieces. Paths, times and shards don't count.
    """
    paths = filter(None, (files.local_file(model, name) for name in files.shard_names(model)))
    try:
        headers = {path: _read_header(path) for path in paths}
        if not (count := sum(map(len, headers.values()))):
            return None
        sample = partial(_sample, budget=_SAMPLE_BYTES // count, pieces=max(2, _MOST_READS // count))
        with ThreadPoolExecutor(_THREADS) as threads:
            return _digest(sorted(one for shard in threads.map(sample, headers, headers.values()) for one in shard))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # Whatever loads a file reports its damage.
        return None


def _read_header(path: Path) -> _Header:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(length, path.stat().st_size, 2**27)))
    return {
        name: ([entry["dtype"], entry["shape"]], [8 + length + offset for offset in entry["data_offsets"]])
        for name, entry in tensors.items()
        if name != "__metadata__"
    }


def _sample(path: Path, header: _Header, budget: int, pieces: int) -> list[tuple[str, Any, str]]:
    samples = []
    with path.open("rb", buffering=0) as file:
        for name, (form, (start, end)) in header.items():
            size, offsets = end - start, [start]
            if size > budget:
                size = budget // pieces
                offsets = [start + (end - start - size) * index // (pieces - 1) for index in range(pieces)]
            content = b"".join(os.pread(file.fileno(), size, offset) for offset in offsets)
            samples.append((name, form, hashlib.sha256(content).hexdigest()))
    return samples


def _hub_identity(model: str) -> str | None:
    with ThreadPoolExecutor(_THREADS) as threads:
        hashes = list(threads.map(partial(files.hub_hash, model), files.shard_names(model)))
    return _digest(hashes) if all(hashes) else sampled_identity(model)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
