"""A run keeps the conversations of its verdict in a data file of tokens, which `bench` replays by default."""

import json
from collections.abc import Iterable
from pathlib import Path

from draftline.data.conversation import Document
from draftline.system.private import open_private
from draftline.system.storage import atomic


def write_held_out(path: Path, documents: Iterable[Document]) -> None:
    with atomic(path) as draft, open_private(draft, "w") as file:
        for document in documents:
            row = {"input_ids": document.input_ids.tolist(), "loss_mask": document.loss_mask.astype(int).tolist()}
            print(json.dumps(row, separators=(",", ":")), file=file)
