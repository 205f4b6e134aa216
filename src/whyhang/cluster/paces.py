"""The nodes' paces, through the shared folder. Each writes its own file after a sample window, and few nodes read."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from whyhang.cluster.heartbeats import open_without_blocking
from whyhang.cluster.packing import MAX_BYTES, pack, unpack
from whyhang.model import Evidence, InputError, Pace
from whyhang.model.debugging import suppressed
from whyhang.model.pace import COMPARED_WINDOWS
from whyhang.model.storage import write_atomically

SUFFIX = ".pace"
_ALL_READ_UP_TO = 16
"""In a job of up to this many nodes, each reads every other's file. In a larger one, only that of rank 0 does."""


def exchange_paces(own_file: Path, paces: Sequence[Pace], since: float) -> tuple[Pace, ...] | None:
    """Write our paces and return those of the other nodes, or None if rank 0's node compares them. This may block.

    `since` is the folder's time of our start: a file from before it is of an earlier launch.
    """
    recent = tuple(replace(pace, windows=pace.windows[-COMPARED_WINDOWS:]) for pace in paces)
    write_atomically(own_file, pack(Evidence("run", paces=recent)))
    files = [file for file in own_file.parent.glob(f"*{SUFFIX}") if file != own_file]
    has_rank_zero = any(pace.rank == 0 for pace in paces)
    if len(files) >= _ALL_READ_UP_TO and not has_rank_zero:
        return None
    theirs: list[Pace] = []
    for file in files:
        with suppressed(OSError, InputError), open(file, "rb", opener=open_without_blocking) as stream:
            status = os.fstat(stream.fileno())
            if status.st_mtime >= since:
                data = stream.read(min(status.st_size, MAX_BYTES)) or b""
                theirs.extend(unpack(data, file.name).paces)
    return tuple(pace for pace in theirs if pace.world_size == paces[0].world_size)


def latest_paces(paces: Iterable[Pace]) -> tuple[Pace, ...]:
    """Return the latest pace of each rank, in the order of the ranks."""
    by_rank = {pace.rank: pace for pace in sorted(paces, key=_recency)}
    return tuple(by_rank[rank] for rank in sorted(by_rank))


def _recency(pace: Pace) -> tuple[float, int]:
    last_window_at_s = pace.windows[-1].at_s if pace.windows else -1
    return last_window_at_s, len(pace.windows)
