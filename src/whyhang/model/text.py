"""Bytes to text and back. What cannot be read or written becomes a replacement character, never an error."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

_END_OF_A_SENTENCE = re.compile(r"[.!?](?<!e\.g\.)(?<!i\.e\.)(?<! vs\.)(?<!\.\.)(?= [A-Z]|(?<=[\d)]\.)[A-Z][a-z]+ )")
"""A full stop before a capital. Torch leaves out the space after some numbers: "last completed work: 21.This is"."""
LONGEST_SENTENCE = 500
"""A text with no full stop in this many characters is taken to be data, and is cut between two words."""


def saved_text(head: bytes, rest: Iterable[bytes] = ()) -> Iterator[str]:
    """Decode a file as an editor or a shell saved it: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return codecs.iterdecode(chain([head], rest), json.detect_encoding(head), "replace")


def as_text(data: bytes | bytearray) -> str:
    """Decode what is UTF-8 by its nature: procfs, and the output of our own commands."""
    return data.decode(errors="replace")


def as_bytes(text: str, encoding: str = "utf-8") -> bytes:
    return text.encode(encoding, errors="replace")


def whole_sentences(text: str, width: int) -> str:
    """Return on one line the sentences that fit into `width` characters, and one more if those fill under a third."""
    text = " ".join(text.split())
    if len(text) <= width:
        return text
    most = max(width, LONGEST_SENTENCE)
    ends = [match.end() for match in _END_OF_A_SENTENCE.finditer(text[: 2 * most]) if width // 3 < match.end() <= most]
    if ends:
        return text[: max((end for end in ends if end <= width), default=ends[0])]
    return text if len(text) <= most else whole_words(text, width)


def whole_words(text: str, width: int) -> str:
    """Return the text on one line of at most `width` characters. If words are left out, it ends in " ..."."""
    text = " ".join(text.split())
    if len(text) <= width:
        return text
    room = width - len(" ...")
    words = text[: room + 1].rpartition(" ")[0]
    return f"{words if len(words) > room // 2 else text[:room]} ..."


def valid(text: str) -> str:
    """Replace the lone surrogates that Python makes of bad bytes in a name, and that JSON forbids."""
    return as_text(as_bytes(text))
