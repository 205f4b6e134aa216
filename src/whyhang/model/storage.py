"""The evidence file: versioned JSON, written atomically."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from whyhang.model.errors import InputError
from whyhang.model.evidence import Evidence
from whyhang.model.history import Call, History, unpack_calls
from whyhang.model.ranks import MAX_RANKS, parse_ranks

FORMAT = 1
SUFFIX = ".evidence.json"
MAGIC = b'{"whyhang_evidence":'
MAX_BYTES = 1 << 30


class _Header(msgspec.Struct):
    whyhang_evidence: int


class _File(_Header):
    """Ranks mostly make the same calls, so each table of calls is stored, and decoded, once."""

    evidence: Evidence
    call_tables: list[msgspec.Raw]
    call_table_of_process: list[int]


def encode(evidence: Evidence) -> bytes:
    tables: dict[tuple[Call, ...], int] = {}
    places = [tables.setdefault(p.history.calls if p.history else (), len(tables)) for p in evidence.processes]
    bare = tuple(replace(p, history=replace(p.history, calls=())) if p.history else p for p in evidence.processes)
    raw = [msgspec.Raw(msgspec.json.encode(table)) for table in tables]
    return msgspec.json.encode(_File(FORMAT, replace(evidence, processes=bare), raw, places))


def decode(data: bytes, name: str) -> Evidence:
    try:
        version = msgspec.json.decode(data, type=_Header).whyhang_evidence
        if version > FORMAT:
            raise InputError(
                f"{name} has evidence format {version}, and this whyhang reads up to {FORMAT}: upgrade whyhang."
            )
        saved = msgspec.json.decode(data, type=_File)
        tables = [_decode_calls(bytes(table)) for table in saved.call_tables]
        processes = tuple(
            replace(p, history=_checked(replace(p.history, calls=tables[place]))) if p.history else p
            for p, place in zip(saved.evidence.processes, saved.call_table_of_process, strict=True)
        )
        if any(not 0 <= number <= MAX_RANKS for p in processes for number in (p.rank or 0, p.world_size or 0)):
            raise ValueError("a rank is out of range")
    except (msgspec.MsgspecError, ValueError, IndexError, RecursionError) as error:
        raise InputError(f"{name} is damaged or is not whyhang evidence ({error}).") from None
    return replace(saved.evidence, processes=processes)


@functools.lru_cache(maxsize=256)
def _decode_calls(table: bytes) -> tuple[Call, ...]:
    return msgspec.json.decode(table, type=tuple[Call, ...])


@functools.lru_cache(maxsize=4096)
def _calls_needed(recent: bytes) -> int:
    return max(unpack_calls(recent), default=-1) + 1


def _checked(history: History) -> History:
    for log in history.groups:
        parse_ranks(log.ranks or "")
        if _calls_needed(log.recent) > len(history.calls):
            raise ValueError("a history names a call that is not there")
    if _calls_needed(history.order) > len(history.calls):
        raise ValueError("a history names a call that is not there")
    return history


def load(path: Path) -> Evidence:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 30} GiB, which no evidence file is.")
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def save(evidence: Evidence, path: Path) -> None:
    write_atomically(path, encode(evidence))


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one. Pipes and devices, such as /dev/stdout, are written in place."""
    if (path.exists() and not path.is_file()) or path.is_relative_to("/dev/fd") or path.parent == Path("/dev"):
        with path.open("ab") as stream:
            stream.write(data)
        return
    target = path.resolve()
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=".whyhang-")
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(data)
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
