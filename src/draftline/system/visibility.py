"""Asks the Hugging Face Hub whether a repository is public."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

Repository = tuple[Literal["model", "dataset"], str]

_SECONDS = 5


def public_among(repositories: Iterable[Repository]) -> set[Repository]:
    """Returns those that the Hub shows to somebody who has no token. Without an answer in time, one is left out."""
    from huggingface_hub import HfApi

    public: list[Repository] = []

    def ask(repository: Repository) -> None:
        with suppress(Exception):  # The Hub's client also raises the errors of its HTTP library.
            kind, name = repository
            if HfApi().repo_info(name, repo_type=kind, token=False, timeout=_SECONDS).private is False:
                public.append(repository)

    # A request's own time limit does not cover the look-up of the host's name.
    threads = [threading.Thread(target=ask, args=[repository], daemon=True) for repository in {*repositories}]
    deadline = time.monotonic() + _SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return {*public}
