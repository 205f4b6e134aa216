"""Making a job's text, and our own errors, fit to show."""

import errno
import re
import traceback

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters, those that change the direction of text, and lone surrogates."""
_WRITE_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EBADF, errno.EIO)


def printable(text: str) -> str:
    """Escape control characters, so that no text can move the cursor or reorder a line."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def describe_own_error(error: BaseException) -> str:
    """Describe an error in whyhang itself, in one line."""
    if isinstance(error, OSError) and error.errno in _WRITE_ERRORS:
        return f"Cannot write the report: {error.strerror}."
    text = f"Internal error. Please report it: {type(error).__name__}: {error}"
    if frames := traceback.extract_tb(error.__traceback__):
        innermost = frames[-1]
        text += f" ({innermost.filename.rpartition('/')[2]}:{innermost.lineno})"
    return " ".join(text.split())
