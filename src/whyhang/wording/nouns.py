"""The names of things: ranks, threads, calls, groups, places and endings."""

import re
import signal
from collections.abc import Sequence

from whyhang.knowledge.packages import package_of
from whyhang.knowledge.programs import is_a_ray_worker
from whyhang.knowledge.stacks import function_at, in_backward, library_part, name_of, own_code, own_frame, place_of
from whyhang.model import Call, Error, Job, Process, Stack, State
from whyhang.model.history import DEFAULT_GROUP, torch_name
from whyhang.model.ranks import name_ranks

_MAX_CHAIN = 5
_PLUMBING = re.compile(r"_|<|wrap|decorate|inner|call_|run$|func$|new_f|forward$")
_SIGNAL_NAMES = {-number.value: number.name for number in signal.Signals}


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def a(noun: str) -> str:
    return noun if noun.startswith("a ") else f"{'an' if noun[:1] in 'aeiou' else 'a'} {noun}"


def clip(text: str, limit: int = 100) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def chain(job: Job, stack: Stack) -> str:
    """The user's calls from the innermost outwards, with the source line and the library call that it makes."""
    frames, library = own_code(stack), _library_calls(stack)
    if not frames:
        return library or "no Python code that we can see"
    frames = tuple({(frame.file, frame.line): frame for frame in frames}.values())  # Without comprehensions.
    frames = frames[:1] + tuple(frame for frame in frames[1:] if frame.function != "<module>")
    places = [f"{frame.place} {name_of(frame)}" for frame in frames[:_MAX_CHAIN]]
    line = clip(job.source(frames[0]).text, 80)
    if f"{library.partition(': ')[2]}(" in line and ": " in library:
        library = ""
    text = places[0] + (f" `{line}`" if line else "") + (f" ({library})" if library else "")
    return text + (f", from {' < '.join(places[1:])}" if places[1:] else "")


def describe_call(call: Call, peer: int | None = None) -> str:
    text = call.op
    if call.shape is not None:
        text += f" {call.dtype or ''}[{','.join(map(str, call.shape))}]"
    if peer is not None:
        text += f" {'to' if call.op == 'send' else 'from'} rank {peer}"
    return text + (" in backward" if call.op != "backward" and (call.in_backward or in_backward(call.stack)) else "")


def tell_apart(call: Call, other: Call | None) -> str:
    """Name a call with as much detail as sets it apart from another: its operation, its size, or its line."""
    if other is None or call.op != other.op:
        return a(call.op)
    frame = own_frame(call.stack)
    if frame and describe_call(call) == describe_call(other):
        return f"{describe_call(call)} at {frame.place}"
    return describe_call(call)


def name_group(job: Job, group: str) -> str:
    if group == DEFAULT_GROUP:
        return "the default group"
    members, name = job.members(group), torch_name(group)
    log = next((h.group(group) for r in members[:1] if r in job.ranks and (h := job.ranks[r].history)), None)
    side = f" on {log.backend}" if log and group == f"{name}/{log.backend}" else ""
    if name == DEFAULT_GROUP:
        return f"the default group{side}"
    return f"group {clip((log and log.description) or name, 40)} ({name_ranks(members)}){side}"


def _library_calls(stack: Stack) -> str:
    """`lightning: save_checkpoint > barrier`: the calls that the user's innermost line leads to."""
    frames = library_part(stack)[::-1]
    if frames and "importlib" in frames[0].file:
        return "an import"
    named = [frame for frame in frames if not _PLUMBING.match(name_of(frame))] or frames[-1:]
    if not named:
        return ""
    names = list(dict.fromkeys(map(name_of, named)))
    shown = names if len(names) <= 7 else [*names[:3], "...", *names[-3:]]
    owner = package_of(named[0].file)
    if owner in ("stdlib", None):
        owner = re.sub(r".*/python\d\.\d+t?/|/.*|\.py$", "", named[0].file) if owner else named[0].basename
    return f"{owner}: {' > '.join(shown)}" if owner != "<string>" else "code given with -c"


def who(state: State) -> str:
    process, thread = state.process, state.thread
    owner = f"rank {state.rank}" if state.rank is not None else "the job"
    if process is not None and process.rank is None and process.pid is not None:
        program = "" if process.python else clip("".join(process.command[:1]).rpartition("/")[2], 30)
        program = clip(process.command[0], 60) if process.command and is_a_ray_worker(process) else program
        name = f" ({program})" if program else ""
        owner = f"process {process.pid}{name}" + (f" of rank {state.rank}" if state.rank is not None else "")
    if owner == "the job" and state.basis != "observed":
        owner = "one process"
    if thread is None or thread.main or thread.trains or not (thread.name or thread.tid or thread.ident):
        return owner
    name = clip(thread.name or str(thread.tid or thread.ident), 40)
    if state.is_a_task:
        return f"task {name} of {owner}"
    return f"{name if name.startswith('Thread') else f'thread {name}'} of {owner}"


def _is_a_side_thread(states: Sequence[State]) -> bool:
    process, thread = states[0].process, states[0].thread
    return len(states) == 1 and process is not None and bool(states[0].position) and thread is not process.trainer


def state_group(states: Sequence[State]) -> tuple[str, int]:
    """Their name, and how many they are."""
    ranks = {state.rank for state in states if state.rank is not None}
    if ranks and all(state.rank is not None for state in states) and not _is_a_side_thread(states):
        return name_ranks(ranks), len(ranks)
    return f"{len(states)} processes" if states[1:] else who(states[0]), len(states)


def where(state: State) -> str:
    frame = place_of(state.stack)
    if frame is None or frame.file == "<string>":
        return ""
    return f" at {frame.place}, in {function_at(state.stack)}".removesuffix(", in <module>")


def describe_error(error: Error) -> str:
    return f"{error.type}: {clip(error.message, 240)}".strip(": .")


def gist(error: Error, limit: int) -> str:
    return clip(re.sub(r"^\[enforce fail at [^\]]*\][^.]*\.\s*", "", error.message).rstrip("."), limit)


def describe_status(status: float | None) -> str:
    if status is None:
        return "exited"
    return f"exited with status {status}" if status >= 0 else f"was killed by {_SIGNAL_NAMES.get(int(status), -status)}"


def describe_exit(process: Process) -> str:
    return f"died of {describe_error(process.fatal_error)}" if process.fatal_error else describe_status(process.status)
