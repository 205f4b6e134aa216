"""Python stacks from outside, with py-spy. It never pauses the process, so it cannot leave one stopped."""

import functools
import logging
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from whyhang.collect import procfs
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import name_of, own_stack
from whyhang.knowledge.torch_frames import is_c10d_transfer
from whyhang.model import Frame, Thread
from whyhang.model.text import as_text

logger = logging.getLogger(__name__)

DEADLINE_S = 5.0
"""How long one run of py-spy may take."""
_ATTEMPTS = 3
"""How often to run py-spy. The memory of a running process may change under the reader."""
_MAX_FAILURE_CHARACTERS = 200
_TID_OFFSETS = (720, 208)
"""Where glibc keeps a thread's id, in bytes from the address that Python calls its ident: x86-64, then Arm."""
_TID = struct.Struct("i")
_RANK_VARIABLES = frozenset({"rank", "global_rank", "world_size", "world"})
_INIT_METHOD = re.compile(r"\"(?P<address>(?:file|tcp)://[^\"?]*)")
"""A rendezvous address as py-spy prints a string, without its query."""


class _DumpedVariable(msgspec.Struct):
    name: str
    repr: str | None = None


class _DumpedFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[_DumpedVariable] | None = None


class _DumpedThread(msgspec.Struct):
    thread_id: int
    frames: list[_DumpedFrame]
    thread_name: str | None = None
    os_thread_id: int | None = None
    owns_gil: bool = False


class _FrameWithLocals(NamedTuple):
    frame: Frame
    variables: dict[str, str]
    """The text of each local variable's value, by its name."""


class Dump(NamedTuple):
    """What py-spy has read of one process, or why it could not."""

    threads: tuple[Thread, ...] = ()
    numbers: dict[str, int] = {}
    """The main thread's variables that say which rank this is. No others are kept."""
    init_method: str | None = None
    """Where the ranks meet, if that is not left to the environment. It is never saved."""
    failure: str | None = None


@functools.cache
def py_spy() -> str | None:
    """Return the path of py-spy. It is installed beside whyhang, which need not be on PATH."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.path.dirname(sys.argv[0])]
    return shutil.which("py-spy", path=os.pathsep.join(folders)) or shutil.which("py-spy")


def dump_stacks(pid: int, tids: Collection[int]) -> Dump:
    """Return the Python stacks of a process, whose threads have the ids `tids`."""
    program = py_spy()
    if program is None:
        return Dump(failure="py-spy is not installed")
    failure = ""
    for attempt in range(_ATTEMPTS):
        try:
            done = _run_py_spy(program, pid, with_locals=attempt == 0)
        except subprocess.TimeoutExpired:
            return Dump(failure=f"py-spy gave no answer in {DEADLINE_S:.0f} s")
        except OSError as error:
            return Dump(failure=f"py-spy does not start ({error.strerror})")
        try:
            return _read_dump(pid, tids, msgspec.json.decode(done.stdout, type=list[_DumpedThread]))
        except (msgspec.MsgspecError, UnicodeError):
            complaints = as_text(done.stderr).strip().splitlines()
            failure = complaints[0][:_MAX_FAILURE_CHARACTERS] if complaints else "py-spy failed"
            logger.debug("py-spy could not read process %s: %s", pid, failure)
        if "ermission" in failure:
            break
    return Dump(failure=failure)


def _run_py_spy(program: str, pid: int, with_locals: bool) -> subprocess.CompletedProcess[bytes]:
    command = [program, "dump", "--nonblocking", "--json", "--full-filenames"]
    if with_locals:
        command.append("--locals")
    return subprocess.run(
        [*command, "--pid", str(pid)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=DEADLINE_S,
        start_new_session=True,
    )


def find_tid(pid: int, ident: int, tids: Collection[int]) -> int | None:
    """Return which of a process's `tids` is the thread that Python knows as `ident`."""
    for offset in _TID_OFFSETS:
        data = procfs.memory(pid, ident + offset, _TID.size)
        if len(data) != _TID.size:
            continue
        (tid,) = _TID.unpack(data)
        if tid in tids:
            return int(tid)
    return None


def _read_dump(pid: int, tids: Collection[int], dumped: Sequence[_DumpedThread]) -> Dump:
    threads = []
    frames_with_settings = []
    for entry in dumped:
        stack = tuple(Frame(raw.filename, raw.line, raw.name.rpartition(".")[2]) for raw in entry.frames)
        own = own_stack(stack)
        if stack and not own:
            continue  # The probe's thread.
        own_frames = [
            _FrameWithLocals(frame, _variables_of(raw))
            for frame, raw in zip(stack, entry.frames, strict=True)
            if frame in own
        ]
        tid = _tid_of(entry, pid, tids)
        if tid:
            is_main = tid == pid
        else:
            is_main = entry.thread_name == "MainThread" or len(dumped) == 1
            tid = pid if is_main else None
        if is_main:
            frames_with_settings += [one for one in own_frames if _may_hold_settings(one.frame)]
        thread = Thread(
            stack=tuple(frame for frame in stack if package_of(frame.file) != "whyhang"),
            name=entry.thread_name,
            tid=tid,
            ident=entry.thread_id,
            main=is_main,
            holds_gil=entry.owns_gil,
            peer=_peer_in(own_frames),
        )
        threads.append(thread)
    return Dump(tuple(threads), _numbers_in(frames_with_settings), _init_method_in(frames_with_settings))


def _variables_of(frame: _DumpedFrame) -> dict[str, str]:
    return {variable.name: variable.repr or "" for variable in frame.locals or ()}


def _tid_of(thread: _DumpedThread, pid: int, tids: Collection[int]) -> int | None:
    if tid := find_tid(pid, thread.thread_id, tids):
        return tid
    return thread.os_thread_id if thread.os_thread_id in tids else None


def _may_hold_settings(frame: Frame) -> bool:
    """Whether a frame's variables may say which rank this is and where the ranks meet."""
    return package_of(frame.file) is None or name_of(frame) == "init_process_group"


def _peer_in(frames: Sequence[_FrameWithLocals]) -> int | None:
    """Return the other rank of the outermost `send` or `recv` that names one."""
    for frame, variables in reversed(frames):
        if not is_c10d_transfer(frame):
            continue
        for name in ("dst", "src"):
            if variables.get(name, "").isdigit():
                return int(variables[name])
    return None


def _numbers_in(frames: Sequence[_FrameWithLocals]) -> dict[str, int]:
    """Return the innermost value of each variable that says which rank this is."""
    numbers: dict[str, int] = {}
    for one in frames:
        for name, value in one.variables.items():
            if name in _RANK_VARIABLES and value.isdigit():
                numbers.setdefault(name, int(value))
    return numbers


def _init_method_in(frames: Sequence[_FrameWithLocals]) -> str | None:
    for one in frames:
        if match := _INIT_METHOD.match(one.variables.get("init_method", "")):
            return match["address"]
    return None
