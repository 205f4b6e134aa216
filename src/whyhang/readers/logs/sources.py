"""Turns paths into blocks of UTF-8 lines: folders, gzip, UTF-16, and the limits on size."""

import contextlib
import errno
import io
import logging
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from whyhang.model import InputError, Unreadable
from whyhang.model.text import as_text, saved_text

logger = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 16
"""So much is read at a time. A block is also the least that is decoded around a cue."""

# Limits past which an input is taken to be no log of one job.
MAX_LINE_BYTES = 16 << 20
MAX_BYTES = 64 << 30
MAX_FILES = 100_000
MAX_PACKING = 700
"""The most that a gzip file may grow by. Real logs pack by 10 to 100, and a line repeated for ever by 400."""
MAX_LEADING_NULS = 1 << 30
"""The most leading zero bytes that are read. The hole at the start of a truncated file is jumped over, however long."""
_PACKING_CHECKED_FROM_BYTES = 32 << 20
"""A file that unpacks to less does no harm, however well it is packed."""

_SOURCE_SUFFIXES = (".py", ".sh", ".cpp", ".md")
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WBITS = zlib.MAX_WBITS | 16
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257
_CONTROLS = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))
"""The control characters that no program prints on purpose. About a tenth of random bytes are such."""
_STRAY_CONTROLS = 8
_BYTES_PER_CONTROL = 25
"""Text may have a few stray control characters, and one more for each so many bytes."""


class NotALog(InputError):
    """A file is empty or binary. It is passed over when there are other files."""


def list_files(paths: Sequence[Path]) -> list[Path]:
    """Return each named file, and each possible log in the named folders, once."""
    files: dict[str, Path] = {}
    for path in paths:
        is_folder = not _is_stdin(path) and os.path.isdir(path)
        for file in _walk(path) if is_folder else [path]:
            files.setdefault(os.path.realpath(file), file)
            if len(files) > MAX_FILES:
                raise InputError(f"{path} holds more than {MAX_FILES:,} files; name the logs of one job.")
    return list(files.values())


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            path = Path(parent, name)
            if may_be_a_log(path):
                yield path


def may_be_a_log(path: Path) -> bool:
    """Whether to read a file that was found in a folder. Source code quotes the very messages that are looked for."""
    return os.path.isfile(path) and not path.name.startswith(".") and path.suffix not in _SOURCE_SUFFIXES


def _is_stdin(path: Path) -> bool:
    return str(path) == "-"


def name_of(path: Path) -> str:
    """Return how reports name a file."""
    return "stdin" if _is_stdin(path) else as_text(os.fsencode(path))


def read_blocks(path: Path, progress: Callable[[int], None] | None) -> Iterator[bytes]:
    """Yield a file's text, in blocks that end where a line does."""
    name = name_of(path)
    try:
        with _opened(path) as stream:
            chunks = _chunks(stream, progress)
            chunks = _unpacked(chunks, name)
            chunks = _as_utf8(chunks, name)
            yield from _whole_lines(chunks, name)
    except OSError as error:
        raise Unreadable(f"Cannot read {name}: {error.strerror}.") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    if _is_stdin(path):
        yield sys.stdin.buffer
        return
    with path.open("rb") as stream:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(_too_large(name_of(path)))
        if path.is_file():
            _skip_the_hole(stream)
        yield stream


def _skip_the_hole(stream: BinaryIO) -> None:
    """Seek past the hole with which a file begins if it was truncated while the job wrote to it."""
    try:
        stream.seek(0, os.SEEK_DATA)
    except OSError as error:  # Files in /proc and on some mounts cannot say.
        logger.debug("Cannot find where a file's data begins: %s", error)
        is_all_hole = error.errno == errno.ENXIO and os.fstat(stream.fileno()).st_size > 0
        if is_all_hole:
            stream.seek(0, os.SEEK_END)


def _too_large(name: str) -> str:
    return f"{name} is larger than the limit of {MAX_BYTES >> 30} GiB; pass its end, as from `tail -c 1G`."


def _chunks(stream: BinaryIO, progress: Callable[[int], None] | None) -> Iterator[bytes]:
    while chunk := stream.read(BLOCK_BYTES):
        if progress:
            progress(len(chunk))
        yield chunk


def _unpacked(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    first = next(chunks, b"")
    if first.startswith(_GZIP_MAGIC):
        yield from _gunzipped(first, chunks, name)
    else:
        yield first
        yield from chunks


def _gunzipped(data: bytes, chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Unpack gzip. Unlike the gzip module, this yields what there is of a file that is still being written."""
    unpacker = zlib.decompressobj(_GZIP_WBITS)
    read_bytes = len(data)
    unpacked_bytes = 0
    while True:
        try:
            text = unpacker.decompress(data, BLOCK_BYTES)
        except zlib.error as error:
            raise InputError(f"{name} is a damaged gzip file ({error}).") from None
        unpacked_bytes += len(text)
        data = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail

        packed_bytes = read_bytes - len(data)
        if unpacked_bytes > max(_PACKING_CHECKED_FROM_BYTES, MAX_PACKING * packed_bytes):
            raise InputError(f"{name} unpacks to over {MAX_PACKING} times its size, which no log does.")
        if text:
            yield text

        is_drained = unpacker.eof or not text
        if not data and is_drained:
            data = next(chunks, b"")
            if not data:
                return
            read_bytes += len(data)
        if unpacker.eof:
            # Another member may follow. A chunk can end after the first byte of its magic number.
            if not data.startswith(_GZIP_MAGIC[:1]):
                return
            unpacker = zlib.decompressobj(_GZIP_WBITS)


def _as_utf8(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    start = _after_the_nuls(chunks, name)
    texts = map(str.encode, saved_text(start, chunks))
    first = next(texts, b"")
    if _is_binary(first) or start.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        raise NotALog(f"{name} is a binary file, not a log; unpack it first if it is an archive other than .gz.")
    yield first
    yield from texts


def _is_binary(data: bytes) -> bool:
    # A log that was truncated, or shared over a network file system, has holes of NULs. Those do not make it binary.
    data = data.replace(b"\0", b"")
    controls = len(data) - len(data.translate(None, _CONTROLS))
    return controls > _STRAY_CONTROLS + len(data) // _BYTES_PER_CONTROL


def _after_the_nuls(chunks: Iterator[bytes], name: str) -> bytes:
    """Return the first chunk that is not all zero bytes, without its leading ones."""
    skipped_bytes = 0
    for chunk in chunks:
        if chunk != bytes(len(chunk)):
            return chunk.lstrip(b"\0")
        skipped_bytes += len(chunk)
        if skipped_bytes > MAX_LEADING_NULS:
            raise NotALog(f"{name} begins with over {MAX_LEADING_NULS >> 30} GiB of zero bytes, which no log does.")
    return b""


def _whole_lines(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    unfinished_line = io.BytesIO()
    total_bytes = 0
    is_blank = True
    for chunk in chunks:
        total_bytes += len(chunk)
        if total_bytes > MAX_BYTES:
            raise InputError(_too_large(name))
        if is_blank and chunk.strip():
            is_blank = False

        end = _end_of_last_line(chunk)
        if end:
            yield unfinished_line.getvalue() + chunk[:end]
            unfinished_line = io.BytesIO()
        unfinished_line.write(chunk[end:])
        if unfinished_line.tell() > MAX_LINE_BYTES:
            raise NotALog(f"{name} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB, which no log has.")
    if is_blank:
        raise NotALog(f"{name} is empty.")
    if unfinished_line.tell():
        yield unfinished_line.getvalue()


def _end_of_last_line(chunk: bytes) -> int:
    """Return the offset after the last line break, or else after a progress bar's last carriage return, or else 0."""
    last_break = chunk.rfind(b"\n")
    if last_break < 0:
        last_break = chunk.rfind(b"\r")
    return last_break + 1
