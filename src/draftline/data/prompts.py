"""Reads prompts to measure on: each conversation of some files, up to its last response."""

from collections.abc import Sequence
from pathlib import Path

from draftline.data.conversation import BadRow
from draftline.data.render import Renderer
from draftline.data.signature import Signature, signature
from draftline.data.snapshot import take
from draftline.data.sources import locate, source_at
from draftline.errors import BadInput
from draftline.system import node
from draftline.system.printable import printable


def read_prompts(
    names: Sequence[str], renderer: Renderer, max_tokens: int, limit: int | None = None, seed: int = 0
) -> list[tuple[str, list[int]]]:
    """Returns each prompt with its source: the name as given, or the file's if that was a folder or a glob."""
    return [(source, prompt) for source, prompt, _ in read_grouped_prompts(names, renderer, max_tokens, limit, seed)]


def read_grouped_prompts(
    names: Sequence[str], renderer: Renderer, max_tokens: int, limit: int | None = None, seed: int = 0
) -> list[tuple[str, list[int], Signature]]:
    """Returns the same, and the hashes by which training knows each prompt's conversation."""
    paths: dict[str, Path] = {}
    for name in names:
        files = locate(source_at(node.data_path(name))).files
        paths |= {printable(name): files[0]} if len(files) == 1 else {printable(str(file)): file for file in files}
    snapshot = take(list(map(source_at, paths.values())), limit, seed)
    sources, prompts = list(paths), []
    for index, record in zip(snapshot.source_indexes(), snapshot.records(), strict=True):
        if isinstance(row := record.parse(), BadRow):
            raise row
        if len(prompt := renderer.prompts(row)[-1]) > max_tokens:
            raise BadInput(f"{row.origin}: the prompt and the new tokens exceed the target's context.")
        prompts.append((sources[index], prompt, signature(row, renderer.tokenizer.decode)))
    return prompts
