"""Python's tracebacks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from whyhang.knowledge.errors import role_in_a_log, writer_of
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import is_launcher
from whyhang.model import Error, Frame, Stack
from whyhang.readers.logs.lines import LineOrigin
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule

MAX_FRAMES = 400
MAX_WRITERS = 20_000
FILE = r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,7})'
FUNCTION = r"(?P<function><\w{1,20}>|[\w.]{1,100})"

_TYPE = re.compile(r"(?<![\w.])(?:(except|raise|class)\s\(?)?([\w.]{1,120}):?$", re.ASCII)
_LOGGERS = frozenset({"wandb", "tqdm", "tensorboard", "tensorboardX", "mlflow", "clearml", "comet_ml", "sentry_sdk"})
"""Training goes on when a thread of theirs fails."""
_PROGRAM_TOPS = ("<module>", "_run_module_as_main", "_wrap")
"""The traceback of a caught error begins where it was caught, which is seldom the top of the program."""


def frame_of(seen: LogMatch) -> Frame:
    file = seen.values["file"].replace("\\", "/")
    return Frame(
        file.replace(" ", "") if "boxed" in seen.values else file, int(seen.values["line"]), seen.values["function"]
    )


def _is_a_library_trying(stack: Stack) -> bool:
    """Libraries print the failed imports of their optional parts, and go on."""
    return bool(stack) and "-packages/" in stack[-1].file and stack[-1].function != "_wrap"


@dataclass
class _Writer:
    frames: list[Frame] = field(default_factory=list)
    unfinished: int = 0
    """Above one, several ranks are writing at once."""
    context: dict[str, str] = field(default_factory=dict)
    """What was said of the next traceback before it began."""
    latest_frame: LogMatch | None = None
    last: LogMatch | None = None
    """Held back, in case the next traceback is chained to it."""


def _ends_one(writer: _Writer, name: str) -> bool:
    """For a dotted name that does not sound like an error's, as `subprocess.TimeoutExpired` does not."""
    return bool(writer.frames) and (name.rpartition(".")[2][0].isupper() or name.endswith(("error", "timeout")))


def _cut_off(writer: _Writer) -> Iterator[LogMatch]:
    """A paste, or a kill, may end a traceback before its last line."""
    stack, seen = tuple(reversed(writer.frames)), writer.latest_frame
    if seen and stack and writer.unfinished and "ignored" not in writer.context:
        values = writer.context | ({"uncaught": "yes"} if stack[-1].function in _PROGRAM_TOPS else {})
        yield LogMatch("cut_off", values, seen.origin, seen.quote, seen.order, stack)


class Tracebacks(LogParser):
    cues = ("Traceback", 'py", line', "RuntimeError", "KeyboardInterrupt", "MemoryError", "torch.distributed.Dist")
    rules = (
        rule("start", r"Traceback \(most recent call last\)"),
        rule("frame", rf"{FILE}, in {FUNCTION}"),
        rule(  # As rich draws it.
            "frame",
            rf"(?m)^(?=(?P<boxed>/))(?P<file>[^\s:]{{1,400}}(?:\n[^\s:]{{1,200}})?):(?P<line>\d{{1,7}})\sin {FUNCTION}",
        ),
        rule("end", r"Error:|Exception:|KeyboardInterrupt|(?:Error|StopIteration|queue\.Empty)(?m:$)"),
        rule("end", r"(?m)^(?!self\.)(?P<dotted>[a-z_]\w{1,40}(?:\.\w{1,40}){1,8})(?<!Error)(?<!Exception):"),
        rule("context", r"(?P<chained>During handling of the above|was the direct cause of the|Original\s(?=Traceb))"),
        rule("context", r"(?P<ignored>Exception ignored|--- Logging error)"),
        rule("context", r"Exception in thread (?P<thread>[\w-]{1,80})"),
        rule("context", r"ray::[\w.<>]{1,120}\(\) \(pid=<pid>, ip=(?P<host>[\w.:]{1,64})"),
        rule("context", r"Process <index> terminated with the following error"),
        rule("context", r"rank : <rank> \(local_rank: \d{1,3}\)[^=]{0,400}?traceback : (?=Traceback)"),
    )

    def __init__(self) -> None:
        self._writers: dict[LineOrigin, _Writer] = {}
        self._begun_by: dict[LineOrigin, LineOrigin] = {}

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for seen in passage.find(self.rules):
            if len(self._writers) > MAX_WRITERS:
                yield from self.finish()
            seen.origin = self._author(seen)
            writer = self._writers.setdefault(seen.origin, _Writer())
            if seen.kind == "context":
                writer.context |= seen.values
            elif seen.kind == "start":
                writer.unfinished += 1
                if writer.unfinished == 1 or is_launcher(tuple(writer.frames)):
                    writer.frames, writer.unfinished = [], 1
            elif seen.kind == "frame":
                writer.frames = [*writer.frames[-MAX_FRAMES:], frame_of(seen)]
                writer.latest_frame = seen
            else:
                yield from self._end(writer, seen, *passage.around(seen, 140, 2000))

    def _author(self, seen: LogMatch) -> LineOrigin:
        """A logger labels only the first line of a traceback."""
        origin, bare = seen.origin, seen.origin._replace(rank=None)
        if seen.kind == "start":
            self._begun_by[bare] = origin
        elif seen.kind == "frame" and origin == self._begun_by.get(bare):
            del self._begun_by[bare]
        writer = self._writers.get(self._begun_by.get(origin, origin))
        return self._begun_by.get(origin, origin) if writer and writer.unfinished else origin

    def _end(self, writer: _Writer, seen: LogMatch, before: str, after: str) -> Iterator[LogMatch]:
        named = _TYPE.search(before)
        is_type = named and re.search(r"\w(?:Error|Interrupt|Iteration|\.Empty)|Exception", named[2])
        if not named or named[1] or not (is_type or ("dotted" in seen.values and _ends_one(writer, named[2]))):
            return
        kind, message = named[2].rpartition(".")[2], " ".join(after.split())
        stack = tuple(reversed(dict.fromkeys(writer.frames)))
        if not stack and (named.start() > 0 or kind.startswith("nccl")):
            return
        if kind.endswith("KeyboardInterrupt"):
            kind, after = "KeyboardInterrupt", ""
        role = role_in_a_log(Error(kind, message, "fatal", stack))
        context, writer.context = writer.context, {}
        writer.unfinished = max(0, writer.unfinished - 1)
        if not writer.unfinished:
            writer.frames = []
        previous, chained = writer.last, context.pop("chained", None)
        packages = {package_of(frame.file) for frame in stack} - {"stdlib"}
        optional = kind in ("ImportError", "ModuleNotFoundError") and _is_a_library_trying(stack)
        if ("ignored" in context and role != "interrupt") or (packages and packages <= _LOGGERS) or optional:
            return
        if previous and chained and previous.role not in ("own", "launcher"):
            # What a waiting rank raises while it handles its error is no news, but shows who called.
            previous.stack += tuple(
                frame for frame in stack if package_of(frame.file) is None and frame not in previous.stack
            )
            return
        if previous and chained and role != "launcher":
            cause = f"{previous.values['type']}: {previous.values['message']}".strip(": ")
            context = {"because": cause} | previous.values | context
        elif previous:
            yield previous
        if stack and stack[-1].function in _PROGRAM_TOPS:
            context["uncaught"] = "yes"
        if member := writer_of(message):
            context["member"] = member
        seen.kind, seen.stack, seen.role, writer.last = "error", stack, role, seen
        first_line = " ".join(after.partition("\n")[0].split())[:300]
        seen.values = context | {"type": kind, "message": first_line, "whole": message}

    def finish(self) -> Iterator[LogMatch]:
        writers, self._writers, self._begun_by = self._writers, {}, {}
        for writer in writers.values():
            yield from filter(None, [writer.last])
            yield from _cut_off(writer)
