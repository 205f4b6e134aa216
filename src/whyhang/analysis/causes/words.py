"""Sentences that several causes need."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from whyhang.analysis.job import Job
from whyhang.analysis.nodes import Node, Position
from whyhang.analysis.stacks import in_backward, library_calls, name_of, own_code, own_frame, own_stack
from whyhang.model.code import Frame, Stack
from whyhang.model.history import DEFAULT_GROUP, Call, torch_name
from whyhang.model.ranks import name_ranks

MAX_GROUPS = 4
_MAX_CHAIN = 5


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def verb(ranks: Iterable[int], singular: str, plural: str) -> str:
    """`rank 1 is` or `ranks 0,2 are`."""
    unique = set(ranks)
    return f"{name_ranks(unique)} {singular if len(unique) == 1 else plural}"


def a(noun: str) -> str:
    return noun if noun.startswith("a ") else f"{'an' if noun[:1] in 'aeiou' else 'a'} {noun}"


def clip(text: str, limit: int = 100) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def ranks_of(nodes: Iterable[Node]) -> tuple[int, ...]:
    return tuple(sorted({node.rank for node in nodes if node.rank is not None}))


def place_of(stack: Stack) -> Frame | None:
    """In the user's code where there is any."""
    return own_frame(stack) or next(iter(own_stack(stack)), None)


def chain(job: Job, stack: Stack) -> str:
    """The user's calls from the innermost outwards, with the source line and the library call that it makes."""
    frames, library = own_code(stack), library_calls(stack)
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


def name_group(job: Job, group: str) -> str:
    if group == DEFAULT_GROUP:
        return "the default group"
    members, name = job.members(group), torch_name(group)
    log = next((h.group(group) for r in members[:1] if r in job.ranks and (h := job.ranks[r].history)), None)
    side = f" on {log.backend}" if log and group == f"{name}/{log.backend}" else ""
    if name == DEFAULT_GROUP:
        return f"the default group{side}"
    return f"group {clip((log and log.description) or name, 40)} ({name_ranks(members)}){side}"


def stack_of(node: Node) -> Stack:
    """Where a waiting thread made its call. On a device, the host may have gone on since."""
    recorded = node.position.call.stack if node.position else ()
    return recorded if own_frame(recorded) else node.stack or recorded


def who(node: Node) -> str:
    process, thread = node.process, node.thread
    owner = f"rank {node.rank}" if node.rank is not None else "the job"
    if process is not None and process.rank is None and process.pid is not None:
        name = (
            f" ({clip(process.command[0].rpartition('/')[2], 30)})"
            if any(process.command) and not process.python
            else ""
        )
        owner = f"process {process.pid}{name}" + (f" of rank {node.rank}" if node.rank is not None else "")
    if thread is None or thread.main or thread.trains:
        return owner
    name = clip(thread.name or str(thread.tid or thread.ident), 40)
    return f"{name if name.startswith('Thread') else f'thread {name}'} of {owner}"


def describe_waiters(job: Job, waiters: Sequence[Node]) -> list[str]:
    """One line for each place in which ranks wait, the most crowded first."""
    alike: dict[tuple[str, Stack, Node | None], list[Node]] = {}
    for node in waiters:
        if node.position:
            clash = next((t for t in node.targets[:1] if t.operation and t.operation.rivals), None)
            alike.setdefault((node.position.call.op, own_code(stack_of(node)), clash), []).append(node)
    groups = sorted(alike.values(), key=lambda nodes: -len(nodes))
    if len(groups) > 2:  # A chain of waits reads from the culprit outwards, as `waiters` are ordered.
        groups = list(alike.values())
    lines = [_describe_group(job, nodes, nodes[0].position) for nodes in groups[:MAX_GROUPS] if nodes[0].position]
    rest = ranks_of(node for nodes in groups[MAX_GROUPS:] for node in nodes)
    return lines + ([f"{sentence(verb(rest, 'waits', 'wait'))} in other collectives."] if rest else [])


def _describe_group(job: Job, nodes: list[Node], position: Position) -> str:
    text = f"{sentence(verb(ranks_of(nodes), 'waits', 'wait'))} in "
    one_size = all(node.position and node.position.call.shape == position.call.shape for node in nodes)
    call = position.call if one_size else replace(position.call, shape=None)
    text += describe_call(call, position.peer if len(nodes) == 1 else None)
    pending = position.pending
    if pending and pending.seq is not None and len({id(node.targets[0]) for node in nodes}) == 1:
        text += f", collective {pending.seq} of {name_group(job, pending.group)}"
    if stack := stack_of(nodes[0]):
        text += f", at {chain(job, stack)}"
    host = nodes[0].frame
    if position.on_device and host and host != own_frame(stack):
        text += f"; the host has run on to {host.place} {name_of(host)}"
    return text + "."


def held_up(waiters: Sequence[Node], culprits: Iterable[int] = ()) -> str:
    """` Ranks 0,2 wait for it in all_reduce.`, or nothing."""
    blamed = set(culprits)
    others = [node for node in waiters if node.rank not in blamed and node.position]
    if not others:
        return ""
    ops = list(dict.fromkeys(node.position.call.op for node in others if node.position))
    return f" {sentence(verb(ranks_of(others), 'waits', 'wait'))} in {' or '.join(ops[:2])}."


def waiting_ranks(waiters: Sequence[Node], culprits: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(ranks_of(waiters)) - set(culprits)))


def get_inside(job: Job) -> str:
    """How to have the ranks' calls recorded next time. A job that is under whyhang already needs its probe."""
    if job.evidence.source == "run":
        everywhere = all(process.probed for process in job.ranks.values())
        return f'Rerun with {"every call on record" if everywhere else "the probe in every rank"} (see "Not seen")'
    return "Start the job under `whyhang run`"


def excerpt(job: Job, frame: Frame | None, *also: tuple[int, str]) -> tuple[tuple[int, str], ...]:
    """A line, under the statements that lead to it."""
    snippet = job.source(frame)
    if not snippet.text:
        return ()
    lines = dict(also) or {block.line: block.text for block in snippet.blocks[:1]}
    return tuple(sorted({**lines, snippet.line: snippet.text}.items()))
