"""Making a job's text safe to show."""

import re

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that no text can move the cursor or reorder a line."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
