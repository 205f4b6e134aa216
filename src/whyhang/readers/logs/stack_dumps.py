"""Stacks of running processes, from py-spy and faulthandler. Each thread becomes a `thread` sighting."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from whyhang.knowledge.stacks import is_launcher
from whyhang.readers.logs.lines import SCHEDULER, WORKER, LineOrigin
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule
from whyhang.readers.logs.tracebacks import FILE, FUNCTION, MAX_FRAMES, MAX_WRITERS, frame_of

_MAX_MERGED_HEADERS = 64


@dataclass
class _Dump:
    number: int = 0
    headers: list[dict[str, str]] = field(default_factory=list)
    """People merge the headers of processes that have the same stack."""
    thread: LogMatch | None = None
    heading: dict[str, str] = field(default_factory=dict)
    """`Rank 3:`, as people write above a dump."""
    threads: int = 0
    has_main: bool = False


class StackDumps(LogParser):
    cues = ("most recent call first", "(idle): MainThread", "(active): MainThread", "Thread (idle)", "Thread (active)",
            "active+gil", 'py", line', "Fatal Python error", "Caught signal", "received at time",
            "Segfault encountered")  # fmt: skip
    rules = (
        rule(
            "header",
            rf"Process <pid>:\s(?:VLLM::{WORKER}|sglang::scheduler{SCHEDULER}"
            r"|(?:(?!Process\s\d)[^\n]){0,2000}?--local[-_]rank[=\s]<local>)?",
        ),
        rule("heading", r"[Rr](?<![\w-].)(?:ank|ANK)[\x20_-]?(?P<rank>\d{1,6})[^\w\n]{0,12}\n(?=Process\s|Thread\s)"),
        rule("header", r"Timeout \((?P<timeout>\d{1,4}:\d\d:\d\d)[\d.]{0,7}\)!"),
        rule("header", r"Fatal Python error: (?P<crash>Segmentation fault|Bus error|Aborted|Illegal|Floating)"),
        rule("crash", r"Caught signal (?:4|7|8|11) \(|\*\*\* SIG(?:SEGV|BUS|ILL|FPE) received|Segfault encountered"),
        rule(
            "thread",
            r"Thread (?:<tid>|0x[0-9A-Fa-f]{1,16}) \((?P<state>idle|active)(?P<gil>\+gil)?\)"
            r'(?:: "(?P<name>[^"]{1,80})")?',
        ),
        rule("thread", r"hread 0x[0-9a-f]{1,16} (?:\[[^\]]{0,40}\] )?\(most recent call first\)"),
        rule("thread", r"Stack \(most recent call first\)"),
        rule("frame", rf"{FILE} in {FUNCTION}"),
        rule("frame", rf"(?<![\w<.]){FUNCTION} \((?P<file>[^\s():]{{1,400}}\.py):(?P<line>\d{{1,7}})\)"),
    )

    def __init__(self) -> None:
        self._dumps: dict[LineOrigin, _Dump] = {}
        self._count = 0

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for seen in passage.find(self.rules):
            if len(self._dumps) > MAX_WRITERS:
                yield from self.finish()
            if seen.kind == "crash":
                yield seen
                continue
            dump = self._dumps.get(seen.origin) or self._begin(seen.origin)
            if seen.kind == "frame":
                if dump.thread is None and dump.headers:  # People leave out the thread's own line.
                    dump.thread = LogMatch("thread", {}, seen.origin, seen.quote, seen.order)
                if dump.thread and len(dump.thread.stack) < MAX_FRAMES:
                    dump.thread.stack += (frame_of(seen),)
                continue
            merged = seen.kind == "thread" and dump.thread and not dump.thread.stack and _tid_of_main(dump.thread)
            yield from _close_thread(dump)
            if seen.kind == "heading":
                self._begin(seen.origin).heading = seen.values
                continue
            if seen.kind == "header":
                if dump.threads or "pid" not in seen.values:
                    dump = self._begin(seen.origin)
                header = {name.partition("_")[0]: value for name, value in seen.values.items()}
                dump.headers = [*dump.headers[-_MAX_MERGED_HEADERS:], header]
                if "crash" in seen.values:
                    yield LogMatch("crash", seen.values, seen.origin, seen.quote, seen.order)
                continue
            # py-spy prints the main thread first, and faulthandler last.
            if (
                dump.has_main
                and seen.values.get("name", "MainThread") == "MainThread"
                and not _same_process(dump, seen)
            ):
                dump = self._begin(seen.origin)
            if merged and not any(header.get("pid") == merged for header in dump.headers):
                dump.headers = [*dump.headers[-_MAX_MERGED_HEADERS:], {"pid": merged}]
            dump.thread = seen

    def _begin(self, origin: LineOrigin) -> _Dump:
        self._count += 1
        dump = self._dumps[origin] = _Dump(self._count)
        return dump

    def finish(self) -> Iterator[LogMatch]:
        dumps, self._dumps = self._dumps, {}
        return (seen for dump in dumps.values() for seen in _close_thread(dump))


def _tid_of_main(thread: LogMatch) -> str | None:
    """On Linux it is the pid. On some systems py-spy prints a pthread's address instead."""
    tid = thread.values.get("tid", "")
    return tid if thread.values.get("name") == "MainThread" and 0 < len(tid) < 9 else None


def _same_process(dump: _Dump, thread: LogMatch) -> bool:
    return "state" in thread.values and "name" not in thread.values and bool(dump.headers)


def _close_thread(dump: _Dump) -> Iterator[LogMatch]:
    thread, dump.thread = dump.thread, None
    if not thread or not thread.stack:
        return
    name = thread.values.get("name")
    main = name == "MainThread" if name else not dump.has_main and _starts_a_program(thread)
    headers = list(dump.headers)
    if (pid := _tid_of_main(thread)) and not any("local" in h or h.get("pid") == pid for h in headers):
        headers.append({"pid": pid})
    dump.headers, dump.threads, dump.has_main = headers, dump.threads + 1, dump.has_main or main
    for header in headers or [{}]:
        values = thread.values | dump.heading | header | ({"main": "yes"} if main else {})
        values["dump"] = str(dump.number)
        role = "launcher" if is_launcher(thread.stack) else ""
        origin = thread.origin._replace(dump=None if "pid" in header else dump.number)
        yield LogMatch("thread", values, origin, thread.quote, thread.order, thread.stack, role)


def _starts_a_program(thread: LogMatch) -> bool:
    """Autograd's threads have no `_bootstrap` below them either, but begin in torch."""
    outermost = thread.stack[-1]
    return not (outermost.basename == "threading.py" and "bootstrap" in outermost.function) and (
        "torch/autograd" not in outermost.file
    )
