"""What the workers tell the run's folder. All make the same calls, and only worker 0's are heard."""

import math
from dataclasses import dataclass
from typing import Any

from draftline.run.folder import RunFolder


@dataclass(frozen=True)
class Voice:
    folder: RunFolder
    is_heard: bool

    def status(self, **changes: Any) -> None:
        if self.is_heard:
            self.folder.status.update(**_for_json(changes))

    def metrics(self, **values: Any) -> None:
        if self.is_heard:
            self.folder.metrics.append(**_for_json(values))

    def fault(self, text: str) -> None:
        if self.is_heard:
            self.folder.report_fault(text)


def _for_json(values: dict[str, Any]) -> dict[str, Any]:
    """Which has no NaN."""
    return {name: None if isinstance(its, float) and not math.isfinite(its) else its for name, its in values.items()}
