"""Making a job's text, and our own errors, fit to show."""

import errno
import re
import traceback

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that no text can move the cursor or reorder a line."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def describe_own_error(error: BaseException) -> str:
    """In one line."""
    if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.ENOSPC, errno.EBADF, errno.EIO):
        return f"Cannot write the report: {error.strerror}."
    place = "".join(
        f" ({f.filename.rpartition('/')[2]}:{f.lineno})" for f in traceback.extract_tb(error.__traceback__)[-1:]
    )
    return " ".join(f"Internal error. Please report it: {type(error).__name__}: {error}{place}".split())
