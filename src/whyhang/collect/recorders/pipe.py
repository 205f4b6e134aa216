"""Torch's dump pipe: a FIFO that the old NCCL backend polls once a second, and answers with a dump to a file.

It is `DumpPipe` in ProcessGroupNCCL.hpp. The default backend of torch 2.15 and 2.16, nccl2, has none.
"""

import os
import stat

from whyhang.collect import procfs
from whyhang.collect.recorders.dump_file import dump_through_file
from whyhang.collect.recorders.rank import OLD_NCCL, NoDump, Rank
from whyhang.model.debugging import suppressed
from whyhang.readers.dump_bytes import Dump

VARIABLE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"


def find_pipe(rank: Rank) -> str | None:
    """Return the path of the rank's own descriptor for its pipe. Another job may have taken over the FIFO's name."""
    stem = rank.environment.get(VARIABLE)
    if not stem:
        return None
    name = os.path.basename(f"{stem}{rank.number}.pipe")
    for descriptor, target in procfs.descriptors(rank.pid).items():
        if os.path.basename(target.removesuffix(" (deleted)")) != name:
            continue
        path = f"/proc/{rank.pid}/fd/{descriptor}"
        with suppressed(OSError):
            if stat.S_ISFIFO(os.stat(path).st_mode):
                return path
    return None


def dump_through_pipe(rank: Rank, pipe: str, end: float) -> dict[str, Dump]:
    """Return the old NCCL backend's dump, under that backend's name."""
    if OLD_NCCL not in rank.backends:
        raise NoDump("with TORCH_NCCL_BLOCKING_WAIT, a dump could crash the job")
    descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    try:
        dump = dump_through_file(rank, lambda: os.write(descriptor, b"1") > 0, end)
    finally:
        os.close(descriptor)
    return {OLD_NCCL: dump} if dump else {}
