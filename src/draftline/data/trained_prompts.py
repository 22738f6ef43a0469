"""A run records which conversations it trains on, as hashes, so that `evaluate` can warn when it is given them.

The record stays in the run's folder. It is not exported, because it lets anybody test whether a prompt was in the data.
"""

import sys
from tokenize import TokenError

import numpy as np

from draftline.runs.folder import RunFolder
from draftline.system.private import open_private
from draftline.system.storage import atomic


def record_trained_prompts(folder: RunFolder, groups: np.ndarray) -> None:
    with atomic(folder.trained_prompts) as draft, open_private(draft, "wb") as file:
        np.save(file, groups)


def trained_prompts(drafter: str) -> np.ndarray:
    """Returns the hashes for a drafter or a checkpoint in a run's folder. For any other drafter, none is known."""
    folder = RunFolder.containing(drafter)
    if folder and folder.trained_prompts.is_file():
        try:
            return np.load(folder.trained_prompts)
        except PermissionError:
            print(f"WARNING: {folder.path} is another user's, so that run's prompts are not known.", file=sys.stderr)
        except (ValueError, EOFError, SyntaxError, TokenError):  # numpy parses the file's header as Python.
            print(
                f"WARNING: {folder.trained_prompts} is damaged, so that run's prompts are not known.", file=sys.stderr
            )
    return np.zeros(0, np.uint64)
