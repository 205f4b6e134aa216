"""Choosing the branches that may have parted the ranks, and the files through which their effects are followed."""

import ast
import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from whyhang.collect.effects.bindings import Function
from whyhang.collect.effects.classes import Classes
from whyhang.collect.effects.flows import Flow
from whyhang.collect.effects.spreading import Flows
from whyhang.collect.effects.statements import Condition, FileFlows, SeenLines
from whyhang.collect.effects.variables import Definitions
from whyhang.collect.scrubbing import scrub_snippet
from whyhang.collect.source import read_snippet, read_tree
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.plain_calls import is_plain
from whyhang.knowledge.stacks import deciding_code, own_code
from whyhang.model import Block, Frame, Process, Stack
from whyhang.model.effects import Change, Effect
from whyhang.model.firsts import First

_MAX_OWN_FILES = 40
_MAX_LIBRARY_FILES = 12
_MAX_OWN_EFFECTS = 40
_MAX_LIBRARY_EFFECTS = 16
_MAX_CHANGES = 6
"""The most statements that are kept of one branch."""
_MAX_FOLLOWED = 24
"""The most statements of one branch whose changes are followed."""
_NO_CLASSES = Classes()
"""A library's objects are not told apart: their classes' bases are in files that are not read."""

PathOf = Callable[[Frame], str | None]
"""Returns where the source of a frame can be read, if anywhere."""


def read_effects(processes: Sequence[Process], path_of: PathOf, secrets: tuple[str, ...] = ()) -> tuple[Effect, ...]:
    """Return the effects of the branches at which a rank of this node did something new after its first step."""
    ranks = [process for process in processes if process.rank is not None and process.firsts]
    if not any(process.pending or process.journal or process.state == "exited" for process in ranks):
        return ()
    new = _new_firsts(ranks)
    if not new:
        return ()

    stacks = {stack for process in ranks for stack in _stacks_of_calls(process)}
    has_run = _lines_that_have_run(ranks)
    paths = {file: path for file in _files_to_read(new, stacks, has_run) if (path := path_of(Frame(file, 0, "")))}
    files = _read_files(paths, stacks, has_run)
    # A rank that was killed has not written down what it first ran in its last step.
    is_cut_short = any(process.firsts and process.firsts.until_step is not None for process in ranks)
    flows = Flows([flow for one in files for flow in one.flows if is_cut_short or _has_run(flow, has_run[one.file])])

    own = []
    of_libraries = []
    for one in files:
        for condition in _went_a_new_way(one.conditions, new.get(one.file, ())):
            effect = _effect_of(condition, one.file, paths[one.file], flows, secrets)
            if effect and package_of(one.file) is None:
                own.append(effect)
            elif effect and any(map(_lasts_to_a_reader, effect.changes)):
                of_libraries.append(effect)
    own.sort(key=lambda effect: not any(change.readers for change in effect.changes))
    return (*own[:_MAX_OWN_EFFECTS], *of_libraries[:_MAX_LIBRARY_EFFECTS])


def _lasts_to_a_reader(change: Change) -> bool:
    return any(reader.strength == "lasting" for reader in change.readers)


def _new_firsts(ranks: Sequence[Process]) -> dict[str, list[First]]:
    """Return by file what ranks first did after their start, without what the whole job did at one step."""
    has_steps = any(process.step for process in ranks)
    counts: collections.Counter[tuple[str, object, int]] = collections.Counter()
    found = {}
    for process in ranks:
        for file, first in process.firsts or ():
            if moment := first.step if has_steps else first.calls:
                counts[file, first.key, moment] += 1
                found[file, first.key, moment] = first
    world_size = max(process.world_size or 0 for process in ranks)
    by_file = collections.defaultdict(list)
    for key, first in sorted(found.items(), key=lambda item: item[0][2]):
        if counts[key] != world_size:
            by_file[key[0]].append(first)
    return dict(by_file)


def _stacks_of_calls(process: Process) -> Iterator[Stack]:
    for history in (process.history, process.journal):
        yield from (call.stack for call in (history.calls if history else ()))
    yield from (pending.call.stack for pending in process.pending)
    if process.trainer:
        yield process.trainer.stack


def _lines_that_have_run(ranks: Sequence[Process]) -> dict[str, set[int]]:
    lines = collections.defaultdict(set)
    for process in ranks:
        for file, first in process.firsts or ():
            lines[file].add(first.line)
    return lines


def _has_run(flow: Flow, lines: set[int]) -> bool:
    """Whether a flow has happened. A test is kept either way, since other nodes' ranks may have come to it."""
    return not flow.lines or flow.target.kind == "test" or not lines.isdisjoint(flow.lines)


def _files_to_read(new: Mapping[str, object], stacks: set[Stack], has_run: Mapping[str, object]) -> list[str]:
    """Return the user's files and then a few of libraries: those on stacks first, then those with something new."""
    on_stacks = collections.Counter(frame.file for stack in sorted(stacks, key=len) for frame in deciding_code(stack))
    own = {frame.file for stack in stacks for frame in own_code(stack)}
    busiest = sorted(on_stacks, key=lambda file: (file not in new, -on_stacks[file], file))
    files = list(dict.fromkeys([*busiest, *new, *has_run]))
    users = [file for file in files if file in own or package_of(file) is None]
    libraries = [file for file in files if file not in users and (file in on_stacks or file in new)]
    return users[:_MAX_OWN_FILES] + libraries[:_MAX_LIBRARY_FILES]


def _read_files(paths: Mapping[str, str], stacks: set[Stack], has_run: Mapping[str, set[int]]) -> list[FileFlows]:
    """Return the flows of each file. A call is followed within the user's files, or within one of a library."""
    outside_loops = {frame for stack in stacks for frame in _before_any_loop(stack, paths)}
    frames = {frame for stack in stacks for frame in stack}
    of_the_user = _defined_by_the_user(frozenset(path for file, path in paths.items() if package_of(file) is None))
    files = []
    for file, path in paths.items():
        seen = SeenLines(
            on_stacks=frozenset(frame.line for frame in frames if frame.file == file),
            outside_loops=frozenset(frame.line for frame in outside_loops if frame.file == file),
            have_run=frozenset(has_run[file]) if package_of(file) else None,
        )
        defined = Definitions(_functions_in(path), _NO_CLASSES) if package_of(file) else of_the_user
        if one := _flows_of(file, path, seen, defined):
            files.append(one)
    return files


def _before_any_loop(stack: Stack, paths: Mapping[str, str]) -> list[Frame]:
    """Return the frames that lead to a stack's outermost loop, or none if it is in no loop."""
    frames: list[Frame] = []
    for frame in reversed(stack):
        snippet = read_snippet(paths[frame.file], frame.file, frame.line) if frame.file in paths else None
        if snippet and any(block.kind == "loop" for block in snippet.blocks):
            return frames
        frames.append(frame)
    return []


@functools.lru_cache(maxsize=4)
def _defined_by_the_user(paths: frozenset[str]) -> Definitions:
    trees = filter(None, map(read_tree, sorted(paths)))
    return Definitions(frozenset().union(*map(_functions_in, paths)), Classes(trees))


@functools.lru_cache(maxsize=128)
def _functions_in(path: str) -> frozenset[str]:
    """Return the names of a file's functions, without those that a list or a dictionary has too."""
    tree = read_tree(path)
    names = (node.name for node in _statements_in(tree) if isinstance(node, Function)) if tree else ()
    return frozenset(name for name in names if not name.startswith("__") and not (package_of(path) and is_plain(name)))


def _statements_in(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements below a node. This is several times as fast as a walk through the expressions too."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for statement in getattr(node, field, ()):
            yield statement
            yield from _statements_in(statement)


@functools.lru_cache(maxsize=64)
def _flows_of(file: str, path: str, seen: SeenLines, defined: Definitions) -> FileFlows | None:
    tree = read_tree(path)
    try:
        return FileFlows(file, tree, seen, defined) if tree else None
    except RecursionError:  # A chain of hundreds of `elif`.
        return None


def _went_a_new_way(conditions: Sequence[Condition], firsts: Sequence[First]) -> Iterator[Condition]:
    branch_lines = {first.line for first in firsts if first.is_branch}
    lines = {first.line for first in firsts}
    for condition in conditions:
        if not branch_lines.isdisjoint(condition.head) or not lines.isdisjoint(condition.arms):
            yield condition


def _effect_of(condition: Condition, file: str, path: str, flows: Flows, secrets: tuple[str, ...]) -> Effect | None:
    by_line = collections.defaultdict(list)
    for flow in flows.decided_by(condition.test):
        by_line[flow.lines.start].append(flow)

    changes = []
    for line in sorted(by_line)[:_MAX_FOLLOWED]:
        readers = flows.readers_of(by_line[line], condition.test)
        lasts = any(flow.lasts for flow in by_line[line])
        if (readers or lasts) and (source := read_snippet(path, file, line)):
            source = replace(source, later_breaks=(), later_jumps=())
            changes.append(Change(scrub_snippet(source, secrets), lasts, readers))
    changes.sort(key=lambda change: not _lasts_to_a_reader(change))

    head = read_snippet(path, file, condition.head.start)
    if not changes or head is None:
        return None
    text = scrub_snippet(head, secrets).text
    return Effect(
        at=Frame(file, head.line, condition.function),
        block=Block(kind=condition.kind, line=head.line, end=condition.head[-1], text=text),
        reached_at=condition.reached_at,
        arms=condition.arms,
        changes=tuple(changes[:_MAX_CHANGES]),
    )
