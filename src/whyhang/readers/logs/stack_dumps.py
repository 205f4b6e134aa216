"""Stacks of running processes, from py-spy and faulthandler. Each thread becomes a `THREAD`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from whyhang.knowledge.events import EventType, LinePattern, Source
from whyhang.knowledge.events.errors import CRASH
from whyhang.knowledge.events.job import THREAD
from whyhang.knowledge.python_frames import MAIN_THREAD_NAME
from whyhang.knowledge.stacks import is_launcher
from whyhang.model import Stack
from whyhang.readers.logs.labels import SGLANG_SCHEDULER, VLLM_WORKER, LineOrigin, fields_of
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage
from whyhang.readers.logs.tracebacks import FILE, FUNCTION, MAX_FRAMES, MAX_WRITERS, frame_of

_MAX_MERGED_HEADERS = 64
"""A bound on the work for one thread, which is repeated for each header."""
_MAX_PID_DIGITS = 8
"""A longer id is a pthread's address, which py-spy prints on some systems."""

_CUES = (
    "most recent call first",
    "(idle): MainThread",
    "(active): MainThread",
    "Thread (idle)",
    "Thread (active)",
    "active+gil",
    'py", line',
    "Fatal Python error",
)


def _part(name: str, *regexes: str) -> EventType:
    return EventType(name=name, patterns=tuple(LinePattern(Source.STACK_DUMP, regex, _CUES) for regex in regexes))


_PROCESS_HEADER = _part(
    "dump_process_header",
    rf"Process <pid>:\s(?:VLLM::{VLLM_WORKER}|sglang::scheduler{SGLANG_SCHEDULER}"
    r"|(?:(?!Process\s\d)[^\n]){0,2000}?--local[-_]rank[=\s]<local>)?",
    r"Timeout \((?P<timeout>\d{1,4}:\d\d:\d\d)[\d.]{0,7}\)!",
    r"Fatal Python error: (?P<crash>Segmentation fault|Bus error|Aborted|Illegal|Floating)",
)
_CAPTION = _part(
    "dump_caption",
    r"[Rr](?<![\w-].)(?:ank|ANK)[\x20_-]?(?P<rank>\d{1,6})[^\w\n]{0,12}\n(?=Process\s|Thread\s)",
)
_THREAD_HEADER = _part(
    "dump_thread_header",
    r'Thread (?:<tid>|0x[0-9A-Fa-f]{1,16}) \((?P<state>idle|active)(?P<gil>\+gil)?\)(?:: "(?P<name>[^"]{1,80})")?',
    r"hread 0x[0-9a-f]{1,16} (?:\[[^\]]{0,40}\] )?\(most recent call first\)",
    r"Stack \(most recent call first\)",
)
_FRAME = _part(
    "dump_frame",
    rf"{FILE} in {FUNCTION}",
    rf"(?<![\w<.]){FUNCTION} \((?P<file>[^\s():]{{1,400}}\.py):(?P<line>\d{{1,7}})\)",
)


@dataclass
class _Dump:
    """The dump of one process, as far as it has been read."""

    number: int
    caption: dict[str, str] = field(default_factory=dict)
    """The fields of `Rank 3:`, as people write above a dump."""
    headers: list[dict[str, str]] = field(default_factory=list)
    """The fields of each process's header. People merge the headers of processes that have the same stack."""
    open_thread: LogMatch | None = None
    has_threads: bool = False
    has_main: bool = False

    def add_header(self, header: dict[str, str]) -> None:
        self.headers = [*self.headers[-_MAX_MERGED_HEADERS:], header]

    def has_header_of(self, pid: str) -> bool:
        return any(header.get("pid") == pid for header in self.headers)

    def add_frame(self, match: LogMatch) -> None:
        if self.open_thread is None and self.headers:  # People leave out the thread's own line.
            self.open_thread = match.in_its_place(_THREAD_HEADER, {})
        if self.open_thread and len(self.open_thread.stack) < MAX_FRAMES:
            self.open_thread.stack += (frame_of(match),)

    def is_ended_by(self, thread: LogMatch) -> bool:
        """Whether a thread must be another process's. py-spy prints the main thread first, and faulthandler last."""
        if not self.has_main:
            return False
        if "name" in thread.values:
            return thread.values["name"] == MAIN_THREAD_NAME
        # py-spy begins each process with a header, so its unnamed threads belong to the last one.
        is_from_py_spy = "state" in thread.values
        return not (is_from_py_spy and self.headers)

    def close_thread(self) -> Iterator[LogMatch]:
        """Yield the open thread, once for each process that the dump stands for."""
        thread = self.open_thread
        self.open_thread = None
        if not thread or not thread.stack:
            return

        name = thread.values.get("name")
        is_named_main = name == MAIN_THREAD_NAME
        seems_main = not name and not self.has_main and _starts_a_program(thread.stack)
        is_main = is_named_main or seems_main
        self.has_threads = True
        if is_main:
            self.has_main = True
        pid = _pid_from_main_thread(thread)
        has_local_rank = any("local" in header for header in self.headers)
        if pid and not has_local_rank and not self.has_header_of(pid):
            self.headers.append({"pid": pid})

        for header in self.headers or [{}]:
            values = thread.values | self.caption | header
            if is_main:
                values["main"] = "yes"
            values["dump"] = str(self.number)
            match = thread.in_its_place(THREAD, values, thread.stack)
            if "pid" not in header:
                match.origin = thread.origin._replace(dump=self.number)
            if is_launcher(thread.stack):
                match.role = "launcher"
            yield match


class StackDumpParser(LogParser):
    """Puts headers and frames together into threads, and threads into processes."""

    parts = (_PROCESS_HEADER, _CAPTION, _THREAD_HEADER, _FRAME)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._dumps: dict[LineOrigin, _Dump] = {}
        self._dump_count = 0

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for match in passage.find(self.rules):
            if len(self._dumps) > MAX_WRITERS:
                yield from self.finish()
            if match.kind not in self.parts:
                yield match
                continue
            dump = self._dumps.get(match.origin) or self._begin_dump(match.origin)
            if match.kind is _FRAME:
                dump.add_frame(match)
            elif match.kind is _CAPTION:
                yield from dump.close_thread()
                self._begin_dump(match.origin).caption = match.values
            elif match.kind is _PROCESS_HEADER:
                yield from self._read_process_header(match, dump)
            else:
                yield from self._read_thread_header(match, dump)

    def finish(self) -> Iterator[LogMatch]:
        dumps = self._dumps
        self._dumps = {}
        for dump in dumps.values():
            yield from dump.close_thread()

    def _begin_dump(self, origin: LineOrigin) -> _Dump:
        self._dump_count += 1
        self._dumps[origin] = _Dump(self._dump_count)
        return self._dumps[origin]

    def _read_process_header(self, match: LogMatch, dump: _Dump) -> Iterator[LogMatch]:
        yield from dump.close_thread()
        if dump.has_threads or "pid" not in match.values:
            dump = self._begin_dump(match.origin)
        dump.add_header(fields_of(match.values))
        if "crash" in match.values:
            yield match.in_its_place(CRASH, match.values)

    def _read_thread_header(self, match: LogMatch, dump: _Dump) -> Iterator[LogMatch]:
        # A main thread with no frames is that of a process whose stack was merged with the next one's.
        merged_pid = None
        if dump.open_thread and not dump.open_thread.stack:
            merged_pid = _pid_from_main_thread(dump.open_thread)

        yield from dump.close_thread()
        if dump.is_ended_by(match):
            dump = self._begin_dump(match.origin)
        if merged_pid and not dump.has_header_of(merged_pid):
            dump.add_header({"pid": merged_pid})
        dump.open_thread = match


def _pid_from_main_thread(thread: LogMatch) -> str | None:
    """Return the id of a main thread, which on Linux is its process's."""
    tid = thread.values.get("tid", "")
    if thread.values.get("name") == MAIN_THREAD_NAME and 0 < len(tid) <= _MAX_PID_DIGITS:
        return tid
    return None


def _starts_a_program(stack: Stack) -> bool:
    """Whether a stack is a main thread's. Autograd's threads have no `_bootstrap` either, but begin in torch."""
    outermost = stack[-1]
    if outermost.basename == "threading.py" and "bootstrap" in outermost.function:
        return False
    return "torch/autograd" not in outermost.file
