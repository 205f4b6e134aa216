"""Bytes to text and back. What cannot be read or written becomes a replacement character, never an error."""

import codecs
import json
from collections.abc import Iterable, Iterator
from itertools import chain


def saved_text(head: bytes, rest: Iterable[bytes] = ()) -> Iterator[str]:
    """Decode a file as an editor or a shell saved it: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return codecs.iterdecode(chain([head], rest), json.detect_encoding(head), "replace")


def as_text(data: bytes | bytearray) -> str:
    """Decode what is UTF-8 by its nature: procfs, and the output of our own commands."""
    return data.decode(errors="replace")


def as_bytes(text: str, encoding: str = "utf-8") -> bytes:
    return text.encode(encoding, errors="replace")


def valid(text: str) -> str:
    """Replace the lone surrogates that Python makes of bad bytes in a name, and that JSON forbids."""
    return as_text(as_bytes(text))
