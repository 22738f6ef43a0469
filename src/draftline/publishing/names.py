"""Decides what an export may name. Of data sets and drafters, it names only the public ones, and counts the others."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from draftline.config.schema import Source
from draftline.data.corpus import REPLAY
from draftline.evaluation.verdict import Verdict
from draftline.system import node
from draftline.system.visibility import Repository, public_among


class Listing(NamedTuple):
    public: list[Source]
    others: int


class PublicNames:
    def __init__(self, sources: Iterable[Source], drafter: str | None) -> None:
        """Asks the Hub about these data sets and this drafter."""
        asked: list[Repository] = [("dataset", source.hub) for source in sources if source.hub]
        if name := drafter and hub_name(drafter):
            asked.append(("model", name))
        self._public = public_among(asked)
        self.drafter = name if ("model", name) in self._public else None

    def listing(self, sources: Sequence[Source]) -> Listing:
        public = [source for source in sources if ("dataset", source.hub) in self._public or _is_sample(source)]
        return Listing(public, len(sources) - len(public))

    def verdict(self, verdict: Verdict, validation_files: Sequence[Source]) -> Verdict:
        """Returns the verdict with a number in place of the name of each set that is not public."""
        shown = {REPLAY, *(source.name for source in self.listing(validation_files).public)}
        hidden = [name for name in verdict.others if name not in shown]
        labels = {name: f"validation set {number}" for number, name in enumerate(hidden, 1)}
        return verdict.model_copy(update={"others": {labels.get(k, k): v for k, v in verdict.others.items()}})


def _is_sample(source: Source) -> bool:
    return bool(re.fullmatch(rf"{node.SAMPLE_PREFIX}\w+", source.name)) and node.data_path(source.name).is_file()


def hub_name(name: str) -> str | None:
    """Returns the name under which the Hub has this model. For a folder, only one in the Hub's cache tells that."""
    if cached := re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$", name):
        return f"{cached[1]}/{cached[2]}"
    return None if name.startswith(("/", ".", "~")) else name


def target_name(name: str) -> str:
    """A drafter is of no use without its target. So this gives the Hub's name, or else the last part of the path."""
    return hub_name(name) or PurePath(name).name
