"""Reads prompts to measure on: each conversation of some files, up to its last response."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

from draftline.data.forms import read_row
from draftline.data.mixing import choose_rows
from draftline.data.printable import printable
from draftline.data.render import Renderer
from draftline.data.sources import Located, locate, source_at
from draftline.data.tokenising import conversation_group
from draftline.errors import BadInput
from draftline.system import node


def read_prompts(
    names: Sequence[str], renderer: Renderer, max_tokens: int, limit: int | None = None, seed: int = 0
) -> list[tuple[str, list[int]]]:
    """Returns each prompt with its source: the name as given, or the file's if that was a folder or a glob."""
    return [(source, prompt) for source, prompt, _ in read_grouped_prompts(names, renderer, max_tokens, limit, seed)]


def read_grouped_prompts(
    names: Sequence[str], renderer: Renderer, max_tokens: int, limit: int | None = None, seed: int = 0
) -> list[tuple[str, list[int], int]]:
    """Returns the same, and the hash by which training knows each prompt's conversation."""
    paths: dict[str, Path] = {}
    for name in names:
        files = locate(source_at(node.data_path(name))).files
        paths |= {printable(name): files[0]} if len(files) == 1 else {printable(str(file)): file for file in files}
    sources = list(map(source_at, paths.values()))
    located = [Located(source, (path,)) for source, path in zip(sources, paths.values(), strict=True)]
    chosen = choose_rows(sources, [source.count() for source in located], limit, seed)
    prompts = []
    for name, source, flags in zip(paths, located, chosen, strict=True):
        for origin, row in compress(source.records(), flags):
            conversation = read_row(row, origin)
            prompts.append((name, renderer.prompts(conversation)[-1], conversation_group(conversation)))
            if len(prompts[-1][1]) > max_tokens:
                raise BadInput(f"{origin}: the prompt and the new tokens exceed the target's context.")
    return prompts
