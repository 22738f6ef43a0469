"""metrics.jsonl: one line an optimizer step, and one a validation."""

import json
from pathlib import Path
from typing import Any

from draftline.run.storage import write_whole


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, **values: float | list[float] | None) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(values) + "\n")

    def read(self) -> list[dict[str, Any]]:
        """Whole lines only: a killed run may leave part of one, and a loss of power zeros."""
        text = self.path.read_text() if self.path.exists() else ""
        return [json.loads(line) for line in text.partition("\0")[0].split("\n")[:-1]]

    def rewind(self, step: int) -> None:
        """Forgets the steps after a checkpoint, which will be taken again. At 0, forgets everything."""
        kept = [line for line in self.read() if step and line["step"] <= step]
        write_whole(self.path, "".join(json.dumps(line) + "\n" for line in kept))
