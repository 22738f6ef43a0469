"""Makes data safe to show, so that a row or a file's name can't drive the terminal."""

import re

# Control characters except the tab and the line break, marks that reorder text, and bytes that were not decoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Writes each unsafe character as its escape, such as `\\x1b`. A second call changes nothing."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
