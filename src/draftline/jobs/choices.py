"""Holds a job's values while they are being decided."""

from typing import Any

from draftline.config.schema import FIXED_DEFAULTS


class Choices(dict[str, Any]):
    """Values by dotted key. The first value that a key gets is final, and a key with none has the schema's default."""

    def __missing__(self, key: str) -> Any:
        return FIXED_DEFAULTS[key]

    def choose(self, key: str, default: Any) -> Any:
        """Gives the key this value unless it has one already, and returns the value that it has."""
        return self.setdefault(key, default)

    def section(self, name: str) -> dict[str, Any]:
        return {key.partition(".")[2]: self[key] for key in FIXED_DEFAULTS | self if key.startswith(f"{name}.")}
