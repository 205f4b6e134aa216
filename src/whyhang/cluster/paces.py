"""The nodes' paces, through the shared folder. Each writes a file of its own after a spell, and few nodes read."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from whyhang.cluster.heartbeats import without_blocking
from whyhang.cluster.packing import MAX_BYTES, pack, unpack
from whyhang.model import Evidence, InputError, Pace
from whyhang.model.pace import COMPARED_WINDOWS
from whyhang.model.storage import write_atomically

SUFFIX = ".pace"
_ALL_READ_UP_TO = 16
"""In a job of more nodes, only that of rank 0 reads."""


def exchange_paces(own_file: Path, paces: Sequence[Pace], since: float) -> tuple[Pace, ...] | None:
    """Returns those of the other nodes, or None if it is for rank 0's node to compare them. It may block.

    `since` is the folder's time of our start: a file from before it is of an earlier launch.
    """
    recent = tuple(replace(pace, windows=pace.windows[-COMPARED_WINDOWS:]) for pace in paces)
    write_atomically(own_file, pack(Evidence("run", paces=recent)))
    files = [file for file in own_file.parent.glob(f"*{SUFFIX}") if file != own_file]
    if len(files) >= _ALL_READ_UP_TO and all(pace.rank for pace in paces):
        return None
    theirs: list[Pace] = []
    for file in files:
        with contextlib.suppress(OSError, InputError), open(file, "rb", opener=without_blocking) as stream:
            status = os.fstat(stream.fileno())
            if status.st_mtime >= since:
                theirs += unpack(stream.read(min(status.st_size, MAX_BYTES)) or b"", file.name).paces
    return tuple(pace for pace in theirs if pace.world_size == paces[0].world_size)


def latest_paces(paces: Iterable[Pace]) -> tuple[Pace, ...]:
    """One for each rank."""
    ordered = sorted(paces, key=lambda pace: (pace.windows[-1].at_s if pace.windows else -1, len(pace.windows)))
    return tuple(pace for _, pace in sorted({pace.rank: pace for pace in ordered}.items()))
