"""Python stacks from outside, with py-spy. It never pauses the process, so it cannot leave one stopped."""

import functools
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from whyhang.collect import procfs
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import name_of, own_stack
from whyhang.model import Frame, Thread
from whyhang.model.text import as_text

DEADLINE_S = 5.0
_ATTEMPTS = 3
_TID_OFFSETS = (720, 208)
"""Where glibc keeps a thread's id, from the address that Python calls its ident: x86-64, then Arm."""
_NUMBERS = frozenset({"rank", "global_rank", "world_size", "world"})
_ADDRESS = re.compile(r"\"((?:file|tcp)://[^\"?]*)")


class _Variable(msgspec.Struct):
    name: str
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[_Variable] | None = None


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None
    owns_gil: bool = False


class Dump(NamedTuple):
    threads: tuple[Thread, ...] = ()
    numbers: dict[str, int] = {}
    """Of all the variables, only those that say which rank this is."""
    init_method: str | None = None
    """Where the ranks meet, if that is not left to the environment. It is never saved."""
    failure: str | None = None


@functools.cache
def py_spy() -> str | None:
    """It is installed beside us, which need not be on PATH."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.path.dirname(sys.argv[0])]
    return shutil.which("py-spy", path=os.pathsep.join(folders)) or shutil.which("py-spy")


def dump_stacks(pid: int, tids: Collection[int]) -> Dump:
    program = py_spy()
    if program is None:
        return Dump(failure="py-spy is not installed")
    failure = ""
    for attempt in range(_ATTEMPTS):  # The memory of a running process may change under the reader.
        options = ["--locals"] if attempt == 0 else []
        try:
            done = subprocess.run(
                [program, "dump", "--nonblocking", "--json", "--full-filenames", *options, "--pid", str(pid)],
                stdin=subprocess.DEVNULL, capture_output=True, timeout=DEADLINE_S, start_new_session=True,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            return Dump(failure=f"py-spy gave no answer in {DEADLINE_S:.0f} s")
        except OSError as error:
            return Dump(failure=f"py-spy does not start ({error.strerror})")
        try:
            return _read(pid, tids, msgspec.json.decode(done.stdout, type=list[_Thread]))
        except (msgspec.MsgspecError, UnicodeError):
            failure = (as_text(done.stderr).strip().splitlines() or ["py-spy failed"])[0][:200]
        if "ermission" in failure:
            break
    return Dump(failure=failure)


def find_tid(pid: int, ident: int, tids: Collection[int]) -> int | None:
    for offset in _TID_OFFSETS:
        data = procfs.memory(pid, ident + offset, 4)
        if len(data) == 4 and (tid := int(struct.unpack("i", data)[0])) in tids:
            return tid
    return None


def _read(pid: int, tids: Collection[int], dumped: list[_Thread]) -> Dump:
    numbers: dict[str, int] = {}
    threads, init_method = [], None
    for entry in dumped:
        frames = [Frame(frame.filename, frame.line, frame.name.rpartition(".")[2]) for frame in entry.frames]
        tid = find_tid(pid, entry.thread_id, tids) or (entry.os_thread_id if entry.os_thread_id in tids else None)
        main = tid == pid if tid else entry.thread_name == "MainThread" or len(dumped) == 1
        own = own_stack(tuple(frames))
        if frames and not own:
            continue  # The probe's thread.
        peer = None
        for frame, raw in zip(frames, entry.frames, strict=True):
            values = {variable.name: variable.repr or "" for variable in raw.locals or ()} if frame in own else {}
            if "distributed_c10d" in frame.file and name_of(frame) in ("send", "recv"):
                peer = next((int(values[name]) for name in ("dst", "src") if values.get(name, "").isdigit()), peer)
            if main and (package_of(frame.file) is None or name_of(frame) == "init_process_group"):
                numbers = {n: int(v) for n, v in values.items() if n in _NUMBERS and v.isdigit()} | numbers
                if address := _ADDRESS.match(values.get("init_method", "")):
                    init_method = init_method or address[1]
        stack = tuple(frame for frame in frames if package_of(frame.file) != "whyhang")
        tid = tid or (pid if main else None)
        threads.append(
            Thread(stack, entry.thread_name, tid, entry.thread_id, main, holds_gil=entry.owns_gil, peer=peer)
        )
    return Dump(tuple(threads), numbers, init_method)
