"""Having torch write a dump to its usual file, without losing the one that may be there.

Torch truncates that file (`DebugInfoWriter::write`, 2.3 to 2.16). So an earlier one is moved aside first, and put back
afterwards. Whatever then appears under the name is fresh, whatever the clocks say.
"""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from whyhang.collect import procfs
from whyhang.collect.recorders.rank import NoDump, Rank
from whyhang.model import InputError
from whyhang.model.debugging import suppressed
from whyhang.readers.dump_bytes import Dump, load_dump

_PREFIX_VARIABLE = "TORCH_FR_DUMP_TEMP_FILE"
_OLD_PREFIX_VARIABLE = "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"
_FIRST_WITH_PREFIX_VARIABLE = (2, 8)
"""Before this release of torch only the old variable counts, and the default may be in /tmp."""
_POLL_S = 0.1


def dump_through_file(rank: Rank, request: Callable[[], bool], end: float) -> Dump | None:
    """Call `request`, which returns whether torch is going to write, and return what it writes by the time `end`.

    An earlier dump is put back only once torch can no longer write over it.
    """
    names = _possible_names(rank)
    with _only_reader(rank):
        moved: dict[str, str] = {}
        may_be_written = False
        try:
            for name in names:
                if aside := _move_aside(rank, name):
                    moved[name] = aside
            may_be_written = True
            try:
                may_be_written = request()
            except (BrokenPipeError, ConnectionRefusedError):
                may_be_written = False
                raise
            if not may_be_written:
                return None
            name, dump = _wait_for_dump(rank, names, end)
            if not _has_timed_out(dump):  # Otherwise this may be the watchdog's own dump, which the user will want.
                rank.path(name).unlink()
                may_be_written = False
            return dump
        except OSError as error:
            if not may_be_written:
                raise
            kept = "".join(f"; the earlier dump is kept as {aside}" for aside in moved.values())
            raise NoDump(f"{_why_no_dump(error)}{kept}") from error
        finally:
            if not may_be_written:
                for name, aside in moved.items():
                    rank.path(aside).rename(rank.path(name))


def _why_no_dump(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "torch wrote no dump in time, as when the GIL is held"
    return error.strerror or str(error)


def _possible_names(rank: Rank) -> list[str]:
    """Return every file that this rank's torch may write to. The default has moved between releases."""
    environment = rank.environment
    if not environment:
        raise NoDump("its variables cannot be read, and they say which file a dump would overwrite")
    if rank.is_set("TORCH_FR_DUMP_DYNAMIC_FILE_NAME"):
        raise NoDump("with TORCH_FR_DUMP_DYNAMIC_FILE_NAME, the ranks may overwrite each other's dumps")
    prefixes = [environment[name] for name in (_PREFIX_VARIABLE, _OLD_PREFIX_VARIABLE) if name in environment]
    heeds_none = rank.release < _FIRST_WITH_PREFIX_VARIABLE and _OLD_PREFIX_VARIABLE not in environment
    if not prefixes or heeds_none:
        prefixes += _default_prefixes(rank)
    return [f"{prefix}{rank.number}" for prefix in dict.fromkeys(prefixes)]


def _default_prefixes(rank: Rank) -> list[str]:
    home = rank.environment.get("HOME", "/tmp")
    caches = [f"{home}/.cache"]
    if "XDG_CACHE_HOME" in rank.environment:
        caches.append(rank.environment["XDG_CACHE_HOME"])
    prefixes = []
    for cache in caches:
        prefixes += [f"{cache}/torch/comm_lib_trace_rank_", f"{cache}/torch/nccl_trace_rank_"]
    if rank.release < _FIRST_WITH_PREFIX_VARIABLE:
        prefixes.append("/tmp/nccl_trace_rank_")
    return prefixes


@contextlib.contextmanager
def _only_reader(rank: Rank) -> Iterator[None]:
    """Lock the rank for us. A second `attach` could have torch overwrite the file that the first has just put back."""
    descriptor = os.open(f"/proc/{rank.pid}", os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NoDump("another whyhang is reading it") from None
        yield
    finally:
        os.close(descriptor)


def _move_aside(rank: Rank, name: str) -> str | None:
    """Rename a file, and return its new name, or None if there was no file."""
    path = rank.path(name)
    if not os.path.lexists(path):
        return None
    if not _is_its_own_file(rank, path):
        raise NoDump(f"a dump would overwrite {name}, which is no plain file of the job's user")
    aside = f"{name}.before-whyhang-{time.time_ns()}"
    path.rename(rank.path(aside))
    return aside


def _is_its_own_file(rank: Rank, path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISREG(status.st_mode) and status.st_uid == rank.owner


def _wait_for_dump(rank: Rank, names: list[str], end: float) -> tuple[str, Dump]:
    """Return the name and the content of the first of these files that torch has written whole."""
    while time.monotonic() < end:
        for name in names:
            path = rank.path(name)
            with suppressed(FileNotFoundError, InputError):  # Not begun, or not yet whole.
                if _is_its_own_file(rank, path) and not _is_open(rank, path):
                    return name, load_dump(path.read_bytes(), name)
        time.sleep(_POLL_S)
    raise TimeoutError


def _is_open(rank: Rank, path: Path) -> bool:
    return any(target.endswith(f"/{path.name}") for target in procfs.descriptors(rank.pid).values())


def _has_timed_out(dump: Dump) -> bool:
    """Whether an unfinished operation in the dump is past its time-out."""
    for entry in dump.get("entries") or ():
        if entry.get("state") == "completed" or not entry.get("timeout_ms"):
            continue
        is_finished_on_gloo = entry["retired"] and entry["profiling_name"].startswith("gloo")
        is_overdue = entry["time_created_ns"] + entry["timeout_ms"] * 1_000_000 < time.time_ns()
        # The members of a batch of transfers stay "scheduled" for ever.
        is_a_retired_transfer = entry.get("is_p2p") and entry["retired"]
        if is_overdue and not is_finished_on_gloo and not is_a_retired_transfer:
            return True
    return False
