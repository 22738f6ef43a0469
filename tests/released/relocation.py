"""Moves what a release has stored to another folder, so that it is as if the release had written it there.

A path is stored in three ways: as text, under a manifest's checksum, and hashed into a name such as a cache entry's.
"""

import hashlib
import json
import os
import zlib

PLACEHOLDER = "/RELEASED"  # In an archive, this stands for the folder in which the files were written.
HASHED_TEXTS = "hashed-texts.jsonl"  # Each line is a text that the release hashed, and that has the folder's path.
_BINARY = (".safetensors", ".arrow", ".npy", ".pt", ".png")


def relocate(folder, old, new):
    """Rewrites the files in `folder`, which refer to the path `old`, so that they refer to `new`."""
    changes = {old: new} | _hashed_names(folder, old, new)

    def changed(text):
        for before, after in changes.items():
            text = text.replace(before, after)
        return text

    for path in sorted(folder.rglob("*"), reverse=True):  # A folder is renamed after its files.
        if path.is_file() and path.suffix not in _BINARY:
            stat, text = path.stat(), path.read_text()
            path.write_text(_signed_again(text, changed(text)) if path.name == "manifest.json" else changed(text))
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # Cache keys and model cards depend on these.
        path.rename(path.with_name(changed(path.name)))


def _hashed_names(folder, old, new):
    """Returns the new name for each old one. A name has the first 24 or 12 digits of a digest."""
    lines = [line for file in folder.glob(HASHED_TEXTS) for line in file.read_text().splitlines()]
    texts = [(text, text.replace(old, new)) for text in map(json.loads, lines)]
    digests = [[hashlib.sha256(text.encode()).hexdigest() for text in pair] for pair in texts]
    return {before[:digits]: after[:digits] for digits in (24, 12) for before, after in digests}


def _signed_again(original, changed):
    """The original's checksum is checked first, which shows that this is how the release computed it."""
    before, after = json.loads(original), json.loads(changed)
    if "manifest_checksum" not in before:
        return changed
    assert before["manifest_checksum"] == _checksum(before)
    return json.dumps(after | {"manifest_checksum": _checksum(after)}, indent=2) + "\n"


def _checksum(manifest):
    values = {key: value for key, value in manifest.items() if key != "manifest_checksum"}
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())
