"""Paths to blocks of UTF-8 lines: folders, gzip, UTF-16, and the limits."""

import contextlib
import errno
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from whyhang.model import InputError, Unreadable
from whyhang.model.text import as_text, saved_text

BLOCK_BYTES = 1 << 16
MAX_LINE_BYTES = 16 << 20
MAX_BYTES = 64 << 30
MAX_FILES = 100_000
MAX_PACKING = 700
"""Real logs pack by 10 to 100, and a line repeated for ever by 400."""
MAX_LEADING_NULS = 1 << 30
"""Of those that must be read. The hole at the start of a truncated file is jumped over, however long."""
_PACKING_CHECKED_FROM = 32 << 20
_CONTROLS = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))


class NotALog(InputError):
    """Empty or binary: passed over when there are other files."""


def list_files(paths: Sequence[Path]) -> list[Path]:
    files: dict[str, Path] = {}
    for path in paths:
        for file in _walk(path) if str(path) != "-" and os.path.isdir(path) else [path]:
            files.setdefault(os.path.realpath(file), file)
            if len(files) > MAX_FILES:
                raise InputError(f"{path} holds more than {MAX_FILES:,} files; name the logs of one job.")
    return list(files.values())


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (path for name in sorted(names) if may_be_a_log(path := Path(parent, name)))


def may_be_a_log(path: Path) -> bool:
    """For what is found in a folder. Source code quotes the very messages that are looked for."""
    return os.path.isfile(path) and not path.name.startswith(".") and path.suffix not in (".py", ".sh", ".cpp", ".md")


def name_of(path: Path) -> str:
    return "stdin" if str(path) == "-" else as_text(os.fsencode(path))


def read_blocks(path: Path, progress: Callable[[int], None] | None) -> Iterator[bytes]:
    """Blocks that end where a line does."""
    name = name_of(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as stream:
            if str(path) != "-" and path.stat().st_size > MAX_BYTES:
                raise InputError(_too_large(name))
            if str(path) != "-" and path.is_file():
                _skip_the_hole(stream)
            yield from _whole_lines(_as_utf8(_unpacked(_chunks(stream.read, progress), name), name), name)
    except OSError as error:
        raise Unreadable(f"Cannot read {name}: {error.strerror}.") from None


def _skip_the_hole(stream: BinaryIO) -> None:
    try:
        stream.seek(0, os.SEEK_DATA)
    except OSError as error:  # Files in /proc and on some mounts cannot say.
        if error.errno == errno.ENXIO and os.fstat(stream.fileno()).st_size:
            stream.seek(0, os.SEEK_END)


def _too_large(name: str) -> str:
    return f"{name} is larger than the limit of {MAX_BYTES >> 30} GiB; pass its end, as from `tail -c 1G`."


def _chunks(read: Callable[[int], bytes], progress: Callable[[int], None] | None) -> Iterator[bytes]:
    while chunk := read(BLOCK_BYTES):
        if progress:
            progress(len(chunk))
        yield chunk


def _unpacked(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Unlike the gzip module, this yields what there is of a file that is still being written."""
    data = next(chunks, b"")
    if not data.startswith(b"\x1f\x8b"):
        yield data
        yield from chunks
        return
    unpacker, packed, size = zlib.decompressobj(zlib.MAX_WBITS | 16), len(data), 0
    while True:
        try:
            text = unpacker.decompress(data, BLOCK_BYTES)
        except zlib.error as error:
            raise InputError(f"{name} is a damaged gzip file ({error}).") from None
        size += len(text)
        data = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
        if size > _PACKING_CHECKED_FROM and size > MAX_PACKING * (packed - len(data)):
            raise InputError(f"{name} unpacks to over {MAX_PACKING} times its size, which no log does.")
        if text:
            yield text
        if not data and (unpacker.eof or not text):
            if not (data := next(chunks, b"")):
                return
            packed += len(data)
        if unpacker.eof:
            if not data.startswith(b"\x1f"):
                return
            unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16)


def _as_utf8(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    # A log that was truncated, or shared over a network file system, has holes of NULs. Those do not make it binary.
    start = _after_the_nuls(chunks, name)
    texts = map(str.encode, saved_text(start, chunks))
    first = next(texts, b"")
    head = first.replace(b"\0", b"")
    controls = len(head) - len(head.translate(None, _CONTROLS))
    if controls > 8 + len(head) // 25 or start[257:262] == b"ustar":
        raise NotALog(f"{name} is a binary file, not a log; unpack it first if it is an archive other than .gz.")
    yield first
    yield from texts


def _after_the_nuls(chunks: Iterator[bytes], name: str) -> bytes:
    size = 0
    for chunk in chunks:
        if chunk != bytes(len(chunk)):
            return chunk.lstrip(b"\0")
        size += len(chunk)
        if size > MAX_LEADING_NULS:
            raise NotALog(f"{name} begins with over {MAX_LEADING_NULS >> 30} GiB of zero bytes, which no log does.")
    return b""


def _whole_lines(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    held, size, blank = io.BytesIO(), 0, True
    for chunk in chunks:
        size += len(chunk)
        blank = blank and not chunk.strip()
        if size > MAX_BYTES:
            raise InputError(_too_large(name))
        if end := chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1:
            yield held.getvalue() + chunk[:end]
            held = io.BytesIO()
        held.write(chunk[end:])
        if held.tell() > MAX_LINE_BYTES:
            raise NotALog(f"{name} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB, which no log has.")
    if blank:
        raise NotALog(f"{name} is empty.")
    if held.tell():
        yield held.getvalue()
