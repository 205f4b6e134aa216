"""Python's tracebacks. An `error` has a `role`, which says whether it is the writer's own or an echo of another's."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from whyhang.model.code import Frame, Stack
from whyhang.readers.logs.family import Family, Passage, Sighting, pattern, rule
from whyhang.readers.logs.lines import Speaker

MAX_FRAMES = 400
MAX_WRITERS = 20_000
FILE = r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,7})'
FUNCTION = r"(?P<function><\w{1,20}>|[\w.]{1,100})"

_TYPE = re.compile(r"(?<![\w.])(?:(except|raise|class)\s\(?)?([\w.]{1,120}):?$", re.ASCII)
_ROLES = {
    "rendezvous": pattern(
        r"store based barrier|clients joined|(?:client|server) socket|ncclUniqueId|Socket Timeout|[Ww]ait timeout"
        r"|ddress already in use|^[\w.]*Rendezvous|connectFullMesh|connect\(\) timed out|DistNetworkError",
    ),
    "wait": pattern(r"Timed out waiting \d|collective operation timeout|monitoredBarrier|Horovod has been shut"),
    "mismatch": pattern(r"mismatch between collectives|op\.preamble|DDP expects same model"),
    "peer": pattern(
        r"Connection (?:closed|reset) by (?:remote )?peer|remote process exited|ncclRemoteError|Broken pipe"
        r"|communicator was aborted|Application timeout caused pair closure|Socket (?:unexpectedly )?closed"
        r"|[Ff]ailed to recv, got 0 bytes|gloo/transport/",
    ),
    "nccl": pattern(r"NCCL [Ee]rror|nccl(?:System|Internal|UnhandledCuda)Error|ncclInvalidUsage|^DistBackendError"),
}
_LAUNCHER_FILE = re.compile(
    r"torch/distributed/(?:launch|run|launcher/api)\.py|accelerate/commands/|deepspeed/launcher/|horovod/runner/"
)
_LAUNCHER_TYPES = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException",
                   "ActorDiedError", "RayActorError", "ActorUnavailableError")  # fmt: skip
_LOGGERS = frozenset({"wandb", "tqdm", "tensorboard", "tensorboardX", "mlflow", "clearml", "comet_ml", "sentry_sdk"})
"""Training goes on when a thread of theirs fails."""
_DOWNLOAD_FILE = re.compile(r"/(?:requests|urllib3?|httpx|botocore|aiohttp)/")
_NETWORK = re.compile(r"(?i)connect|unreachable|no route|resol|timed out|timeout|socket")
_PROGRAM_TOPS = ("<module>", "_run_module_as_main", "_wrap")
"""The traceback of a caught error begins where it was caught, which is seldom the top of the program."""


def is_launcher(stack: Stack) -> bool:
    return any(
        _LAUNCHER_FILE.search(frame.file)
        or (frame.file.endswith("multiprocessing/spawn.py") and frame.function == "join")
        for frame in stack
    )


def frame_of(seen: Sighting) -> Frame:
    file = seen.values["file"].replace("\\", "/")
    return Frame(
        file.replace(" ", "") if "boxed" in seen.values else file, int(seen.values["line"]), seen.values["function"]
    )


def _is_a_library_trying(stack: Stack) -> bool:
    """Libraries print the failed imports of their optional parts, and go on."""
    return bool(stack) and "-packages/" in stack[-1].file and stack[-1].function != "_wrap"


def _role(kind: str, message: str, stack: Stack) -> str:
    if is_launcher(stack) or kind.endswith(_LAUNCHER_TYPES):
        return "launcher"
    if kind == "KeyboardInterrupt":
        return "interrupt"
    if stack and _DOWNLOAD_FILE.search(stack[0].file):
        return "own"
    role = next((role for role, words in _ROLES.items() if words.search(f"{kind}: {message}")), "own")
    starting = any(frame.function == "init_process_group" for frame in stack)
    return "rendezvous" if role == "own" and starting and _NETWORK.search(message) else role


@dataclass
class _Writer:
    frames: list[Frame] = field(default_factory=list)
    unfinished: int = 0
    """Above one, several ranks are writing at once."""
    context: dict[str, str] = field(default_factory=dict)
    """What was said of the next traceback before it began."""
    last: Sighting | None = None
    """Held back, in case the next traceback is chained to it."""


class Tracebacks(Family):
    cues = ("Traceback", 'py", line', "RuntimeError", "KeyboardInterrupt", "MemoryError", "torch.distributed.Dist")
    rules = (
        rule("start", r"Traceback \(most recent call last\)"),
        rule("frame", rf"{FILE}, in {FUNCTION}"),
        rule(  # As rich draws it.
            "frame",
            rf"(?m)^(?=(?P<boxed>/))(?P<file>[^\s:]{{1,400}}(?:\n[^\s:]{{1,200}})?):(?P<line>\d{{1,7}})\sin {FUNCTION}",
        ),
        rule("end", r"Error:|Exception:|KeyboardInterrupt|(?:Error|StopIteration|queue\.Empty)(?m:$)"),
        rule("context", r"(?P<chained>During handling of the above|was the direct cause of the|Original\s(?=Traceb))"),
        rule("context", r"(?P<ignored>Exception ignored|--- Logging error)"),
        rule("context", r"Exception in thread (?P<thread>[\w-]{1,80})"),
        rule("context", r"Process <index> terminated with the following error"),
        rule("context", r"rank : <rank> \(local_rank: \d{1,3}\)[^=]{0,400}?traceback : (?=Traceback)"),
    )

    def __init__(self) -> None:
        self._writers: dict[Speaker, _Writer] = {}

    def read(self, passage: Passage) -> Iterator[Sighting]:
        for seen in passage.find(self.rules):
            if len(self._writers) > MAX_WRITERS:
                yield from self.finish()
            writer = self._writers.setdefault(seen.speaker, _Writer())
            if seen.kind == "context":
                writer.context |= seen.values
            elif seen.kind == "start":
                writer.unfinished += 1
                if writer.unfinished == 1 or is_launcher(tuple(writer.frames)):
                    writer.frames, writer.unfinished = [], 1
            elif seen.kind == "frame":
                writer.frames = [*writer.frames[-MAX_FRAMES:], frame_of(seen)]
            else:
                yield from self._end(writer, seen, *passage.around(seen, 140, 600))

    def _end(self, writer: _Writer, seen: Sighting, before: str, after: str) -> Iterator[Sighting]:
        named = _TYPE.search(before)
        if not named or named[1] or not re.search(r"\w(?:Error|Interrupt|Iteration|\.Empty)|Exception", named[2]):
            return
        kind, message = named[2].rpartition(".")[2], " ".join(after.split())
        stack = tuple(reversed(dict.fromkeys(writer.frames)))
        if not stack and (named.start() > 0 or kind.startswith("nccl")):
            return
        if kind.endswith("KeyboardInterrupt"):
            kind, after = "KeyboardInterrupt", ""
        role = _role(kind, message, stack)
        context, writer.context = writer.context, {}
        writer.unfinished = max(0, writer.unfinished - 1)
        if not writer.unfinished:
            writer.frames = []
        previous, chained = writer.last, context.pop("chained", None)
        packages = {frame.package for frame in stack} - {"stdlib"}
        optional = kind in ("ImportError", "ModuleNotFoundError") and _is_a_library_trying(stack)
        if ("ignored" in context and role != "interrupt") or (packages and packages <= _LOGGERS) or optional:
            return
        if previous and chained and previous.values["role"] not in ("own", "launcher"):
            # What a waiting rank raises while it handles its error is no news, but shows who called.
            previous.stack += tuple(frame for frame in stack if frame.package is None and frame not in previous.stack)
            return
        if previous and chained:
            context = previous.values | context
        elif previous:
            yield previous
        if stack and stack[-1].function in _PROGRAM_TOPS:
            context["uncaught"] = "yes"
        seen.kind, seen.stack, writer.last = "error", stack, seen
        seen.values = context | {
            "type": kind,
            "message": " ".join(after.partition("\n")[0].split())[:300],
            "role": role,
        }

    def finish(self) -> Iterator[Sighting]:
        writers, self._writers = self._writers, {}
        return (writer.last for writer in writers.values() if writer.last)
