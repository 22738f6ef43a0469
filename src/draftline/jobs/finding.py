"""A finding is the result of one check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    text: str
    fix: str = ""  # empty if all is well
    fatal: bool = True  # whether a finding with a fix stops the start, or only warns

    @property
    def is_failure(self) -> bool:
        return bool(self.fix) and self.fatal

    @property
    def verdict(self) -> str:
        return "ok" if not self.fix else "FAIL" if self.fatal else "warn"

    def __str__(self) -> str:
        return f"{self.text} {self.fix}".strip()


def judge(is_well: bool, text: str, fix: str, fatal: bool = True) -> Finding:
    return Finding(text, "" if is_well else fix, fatal)


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
