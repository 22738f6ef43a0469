"""Computes the identity of a model's weights from their files. A recorded row names its target by it."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

THREADS = 16
_SAMPLE_BYTES = 64 * 2**20
_MOST_READS = 16_384  # A disk with a cold cache does about this many in a second.

_Header = dict[str, tuple[Any, list[int]]]  # each tensor's type and shape, and its start and end in its file


def identities_in(folder: Path) -> list[str]:
    """Returns each identity by which the weights in a folder may be known. The Hub's cache gives them a second one."""
    shards = shards_in(folder)
    blobs = [path.resolve() for path in shards]  # The cache names each file by the Hub's hash.
    on_the_hub = digest([blob.name for blob in blobs]) if all(blob.parent.name == "blobs" for blob in blobs) else None
    return list(filter(None, (sample_shards(shards), on_the_hub)))


def shards_in(folder: Path) -> list[Path]:
    if (index := folder / "model.safetensors.index.json").is_file():
        return [folder / name for name in sorted({*json.loads(index.read_bytes())["weight_map"].values()})]
    return [folder / "model.safetensors"]


def sample_shards(paths: Iterable[Path]) -> str | None:
    """Hashes evenly spaced pieces of every tensor, and the whole of a small one. Returns None if none can be read.

    Training, a merged LoRA and quantisation change a tensor throughout, so they always show. An edit of a few rows of
    a large tensor, such as one token's embedding, can fall between the pieces. Paths, times and shards don't count.
    """
    try:
        headers = {path: _read_header(path) for path in paths}
        if not (count := sum(map(len, headers.values()))):
            return None
        sample = partial(_sample, budget=_SAMPLE_BYTES // count, pieces=max(2, _MOST_READS // count))
        with ThreadPoolExecutor(THREADS) as threads:
            return digest(sorted(one for shard in threads.map(sample, headers, headers.values()) for one in shard))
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


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
