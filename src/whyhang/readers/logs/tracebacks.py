"""Python's tracebacks. Each becomes an `ERROR`, or a `CUT_OFF` if its last line is missing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from whyhang.knowledge.errors import Role, role_in_a_log, writer_of
from whyhang.knowledge.events import EventType, LinePattern, Source
from whyhang.knowledge.events.errors import CUT_OFF, ERROR
from whyhang.knowledge.libraries import LOGGING_PACKAGES
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import has, is_launcher
from whyhang.model import Error, Frame, Stack
from whyhang.model.text import whole_sentences
from whyhang.readers.logs.labels import LineOrigin
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

MAX_FRAMES = 400
"""A bound on the memory for one stack, such as that of an endless recursion."""
MAX_WRITERS = 20_000
"""Enough for 16,384 ranks to write at once."""
FILE = r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,7})'
FUNCTION = r"(?P<function><\w{1,20}>|[\w.]{1,100})"

_TYPE_CHARACTERS = 140
"""How far before the end of an error's type its start is sought: room for the longest that `_TYPE` matches."""
_MAX_MESSAGE_CHARACTERS = 2000
_MAX_FIRST_LINE_CHARACTERS = 300
_LINES_BEFORE_A_PASTE = 5
_CHARACTERS_BEFORE_A_PASTE = 400
"""Room for a code fence, a command, or the rest of a frame that the paste has cut."""
_TIME_OUT = re.compile(r"ollective operation timeout|Operation timed out after")

_TYPE = re.compile(r"(?<![\w.])(?:(?P<keyword>except|raise|class)\s\(?)?(?P<name>[\w.]{1,120}):?$", re.ASCII)
"""The name with which a text ends. After a keyword it is part of a line of source."""
_SOUNDS_LIKE_AN_ERROR = re.compile(r"\w(?:Error|Interrupt|Iteration|\.Empty)|Exception")
_MP_SPAWN_TOP = "_wrap"
_PROGRAM_TOPS = ("<module>", "_run_module_as_main", _MP_SPAWN_TOP)
"""The traceback of a caught error begins where it was caught, which is seldom the top of the program."""

_CUES = ("Traceback", 'py", line', "RuntimeError", "KeyboardInterrupt", "MemoryError", "torch.distributed.Dist")


def _part(name: str, *regexes: str) -> EventType:
    return EventType(name=name, patterns=tuple(LinePattern(Source.TRACEBACK, regex, _CUES) for regex in regexes))


_START = _part("traceback_start", r"Traceback \(most recent call last\)")
_FRAME = _part(
    "traceback_frame",
    rf"{FILE}, in {FUNCTION}",
    # As rich draws it.
    rf"(?m)^(?=(?P<boxed>/))(?P<file>[^\s:]{{1,400}}(?:\n[^\s:]{{1,200}})?):(?P<line>\d{{1,7}})\sin {FUNCTION}",
)
_LAST_LINE = _part(
    "traceback_last_line",
    r"Error:|Exception:|KeyboardInterrupt|(?:Error|StopIteration|queue\.Empty)(?m:$)",
    r"(?m)^(?!self\.)(?P<dotted>[a-z_]\w{1,40}(?:\.\w{1,40}){1,8})(?<!Error)(?<!Exception):",
)
_CONTEXT = _part(
    "traceback_context",
    r"(?P<chained>During handling of the above|was the direct cause of the|Original\s(?=Traceb))",
    r"(?P<ignored>Exception ignored|--- Logging error)",
    r"Exception in thread (?P<thread>[\w-]{1,80})",
    r"(?P<asyncio>Task|Future) exception was never retrieved",
    r"ray::[\w.<>]{1,120}\(\) \(pid=<pid>, ip=(?P<host>[\w.:]{1,64})",
    r"Process <index> terminated with the following error",
    r"rank : <rank> \(local_rank: \d{1,3}\)[^=]{0,400}?traceback : (?=Traceback)",
)


def frame_of(match: LogMatch) -> Frame:
    """Return the frame in a match of `FILE` and `FUNCTION`."""
    file = match.values["file"].replace("\\", "/")
    if "boxed" in match.values:  # Rich wraps a long path within its box.
        file = file.replace(" ", "")
    return Frame(file, int(match.values["line"]), match.values["function"])


@dataclass
class _Writer:
    """The tracebacks that one origin is writing."""

    frames: list[Frame] = field(default_factory=list)
    """The frames so far, the outermost first."""
    unfinished: int = 0
    """How many tracebacks have begun and not ended. Above one, several ranks are writing at once."""
    context: dict[str, str] = field(default_factory=dict)
    """What was said of the next traceback before it began."""
    first_frame: LogMatch | None = None
    latest_frame: LogMatch | None = None
    held_error: LogMatch | None = None
    """The last error, held back in case the next traceback is chained to it."""

    def start(self) -> None:
        # A launcher's traceback goes on with its worker's, which replaces it.
        if self.unfinished == 0 or is_launcher(tuple(self.frames)):
            self.frames = []
            self.unfinished = 1
        else:
            self.unfinished += 1

    def add_frame(self, match: LogMatch) -> None:
        if not self.frames:
            self.first_frame = match
        self.frames = [*self.frames[-MAX_FRAMES:], frame_of(match)]
        self.latest_frame = match

    def stack(self) -> Stack:
        """Return each frame once, the innermost first. Ranks that write at once repeat each other's."""
        return tuple(reversed(dict.fromkeys(self.frames)))

    def end(self) -> dict[str, str]:
        """Close one traceback, and return its context."""
        context = self.context
        self.context = {}
        self.unfinished = max(0, self.unfinished - 1)
        if not self.unfinished:
            self.frames = []
        return context

    def flush(self) -> Iterator[LogMatch]:
        """Yield the error that is held back, and any traceback that a paste or a kill ended before its last line."""
        if self.held_error:
            yield self.held_error
        if self.latest_frame and self.frames and self.unfinished and "ignored" not in self.context:
            stack = tuple(reversed(self.frames))
            values = dict(self.context)
            if _reaches_the_top(stack):
                values["uncaught"] = "yes"
            yield self.latest_frame.in_its_place(CUT_OFF, values, stack)


class TracebackParser(LogParser):
    """Puts each writer's lines together into errors, also where several writers' lines are mixed."""

    parts = (_START, _FRAME, _LAST_LINE, _CONTEXT)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._writers: dict[LineOrigin, _Writer] = {}
        self._begun_by: dict[LineOrigin, LineOrigin] = {}
        """The origin of the latest traceback's first line, by the same origin without its rank."""

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for match in passage.find(self.rules):
            if match.kind not in self.parts:
                yield match
                continue
            if len(self._writers) > MAX_WRITERS:
                yield from self.finish()
            match.origin = self._true_origin(match)
            writer = self._writers.setdefault(match.origin, _Writer())
            if match.kind is _CONTEXT:
                writer.context.update(match.values)
            elif match.kind is _START:
                writer.start()
            elif match.kind is _FRAME:
                if writer.latest_frame is None and not writer.unfinished and _opens_its_file(passage, match):
                    writer.start()
                writer.add_frame(match)
            else:
                yield from _read_last_line(passage, match, writer)

    def finish(self) -> Iterator[LogMatch]:
        writers = self._writers
        self._writers = {}
        self._begun_by = {}
        for writer in writers.values():
            yield from writer.flush()

    def _true_origin(self, match: LogMatch) -> LineOrigin:
        """Return who wrote a line. A logger labels only the first line of a traceback."""
        origin = match.origin
        without_rank = origin._replace(rank=None)
        if match.kind is _START:
            self._begun_by[without_rank] = origin
        elif match.kind is _FRAME and origin == self._begun_by.get(without_rank):
            del self._begun_by[without_rank]  # Its frames have labels too.

        begun_by = self._begun_by.get(origin, origin)
        writer = self._writers.get(begun_by)
        if writer and writer.unfinished:
            return begun_by
        return origin


def _opens_its_file(passage: Passage, frame: LogMatch) -> bool:
    """Whether a paste begins with this frame, and so has lost the header. Elsewhere, such frames are a warning's."""
    is_early_in_its_passage = frame.order - passage.first_order <= _CHARACTERS_BEFORE_A_PASTE
    return is_early_in_its_passage and frame.quote.line <= _LINES_BEFORE_A_PASTE


def _read_last_line(passage: Passage, match: LogMatch, writer: _Writer) -> Iterator[LogMatch]:
    """Make an error of a traceback's last line and hold it back. Yield the one held before, unless they are chained."""
    error_type = _error_type(passage.line_up_to(match, _TYPE_CHARACTERS), match, writer)
    if error_type is None:
        return
    text = passage.rest_of_message(match, _MAX_MESSAGE_CHARACTERS)
    message = " ".join(text.split())
    first_line = whole_sentences(" ".join(text.partition("\n")[0].split()), _MAX_FIRST_LINE_CHARACTERS)
    if error_type.endswith("KeyboardInterrupt"):
        error_type = "KeyboardInterrupt"
        first_line = ""

    error = Error(type=error_type, message=message, fate="fatal", stack=writer.stack())
    role = role_in_a_log(error)
    begun = writer.first_frame if writer.unfinished == 1 else None
    values = writer.end()
    is_chained = values.pop("chained", None) is not None
    if _is_harmless(error, role, values):
        return

    previous = writer.held_error
    if previous and is_chained and previous.role not in ("own", "launcher"):
        # What a waiting rank raises while it handles its error is no news, but shows who called.
        previous.stack += _new_user_frames(error.stack, previous.stack)
        return
    if previous and is_chained and role != "launcher":
        because = f"{previous.values['type']}: {previous.values['message']}".strip(": ")
        values = {"because": because} | previous.values | values
    elif previous:
        yield previous

    if _reaches_the_top(error.stack):
        values["uncaught"] = "yes"
    if has(error.stack[-1:], "multiprocessing/process.py", "_bootstrap"):
        values["child"] = "yes"
    member = writer_of(message)
    if member:
        values["member"] = member
    values.update(type=error_type, message=first_line, whole=message)
    writer.held_error = match.in_its_place(ERROR, values, error.stack)
    writer.held_error.role = role
    if role == "own" and begun and _TIME_OUT.search(passage.text_between(begun, match)):
        # The rest of it stayed in a buffer until the job was taken down. The error came when its traceback began.
        writer.held_error.order = begun.order


def _error_type(line: str, match: LogMatch, writer: _Writer) -> str | None:
    """Return the type of error, without its module, with which a line ends. None if it ends no traceback."""
    named = _TYPE.search(line)
    if not named or named["keyword"]:
        return None
    name = named["name"]
    error_type = name.rpartition(".")[2]

    if not _SOUNDS_LIKE_AN_ERROR.search(name):
        # `subprocess.TimeoutExpired` and `socket.timeout` count too, but only after frames.
        if "dotted" not in match.values or not writer.frames:
            return None
        if not error_type[0].isupper() and not name.endswith(("error", "timeout")):
            return None

    # With no frames, only a line that begins with the type is an error. NCCL's codes stand within another's message.
    if not writer.frames and (named.start() > 0 or error_type.startswith("nccl")):
        return None
    return error_type


def _is_harmless(error: Error, role: Role, context: dict[str, str]) -> bool:
    """Whether the job goes on after an error, whatever else the log says."""
    if "ignored" in context and role != "interrupt":
        return True
    packages = {package_of(frame.file) for frame in error.stack} - {"stdlib"}
    if packages and packages <= LOGGING_PACKAGES:
        return True
    return _is_an_optional_import(error)


def _is_an_optional_import(error: Error) -> bool:
    """Whether a library caught its own failed import. Libraries print those of their optional parts, and go on."""
    if error.type not in ("ImportError", "ModuleNotFoundError") or not error.stack:
        return False
    outermost = error.stack[-1]
    return "-packages/" in outermost.file and outermost.function != _MP_SPAWN_TOP


def _new_user_frames(stack: Stack, known: Stack) -> Stack:
    return tuple(frame for frame in stack if package_of(frame.file) is None and frame not in known)


def _reaches_the_top(stack: Stack) -> bool:
    return bool(stack) and stack[-1].function in _PROGRAM_TOPS
