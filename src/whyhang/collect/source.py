"""The source around the lines that a live job is at: its branches, loops and locks."""

import ast
import functools
import logging
import os
import re
import time
import tokenize
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect.clocks import reads_a_clock
from whyhang.collect.retries import retrying_handler
from whyhang.knowledge.heads import describe_head, function_called, parse_quietly
from whyhang.knowledge.server_frames import SENDS_A_MESSAGE, SENDS_A_PART
from whyhang.knowledge.syntax import is_part_of_polling
from whyhang.model import Block, Frame, Snippet
from whyhang.model.code import BlockKind, Sending

logger = logging.getLogger(__name__)

MAX_BYTES = 4 << 20
"""The largest source file that is read."""
_MAX_LINE_CHARACTERS = 200
_MAX_HEAD_CHARACTERS = 600
"""The most that is saved of the head of a branch or a loop, which may be several lines joined into one."""
_CLOCKS_DIFFER_S = 1.0
"""How much later than a process's start a file must have been written to count as changed."""
_HEAD_KEYWORD = re.compile(r"\s*(?:if|elif|while|for|async for)\b")
_BODY_FIELDS = ("body", "orelse", "finalbody", "handlers", "cases")

_Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_Loop = ast.For | ast.AsyncFor | ast.While
_BranchOrLoop = ast.If | _Loop
_With = ast.With | ast.AsyncWith
_Reference = ast.Name | ast.Attribute | ast.Subscript


class Locks(NamedTuple):
    """What a line acquires and holds, as the source spells it. Whether each one is a lock is for others to say."""

    wanted: tuple[str, ...] = ()
    held: tuple[tuple[str, int], ...] = ()
    """Each name, with the line that acquired it."""


class Sources(NamedTuple):
    """Where the code that one process runs can be read."""

    directory: str
    age_s: float | None
    """How long ago the process started."""
    cells: str | None
    """The folder in which the probe leaves the text of a notebook's cells."""

    def path(self, frame: Frame) -> str | None:
        """Return where to read a frame's source: None for a file that has changed, and "" for a cell not saved."""
        if frame.is_in_a_cell and self.cells:
            copy = os.path.join(self.cells, f"{os.path.basename(frame.file)}.cell")
            return copy if os.path.exists(copy) else ""
        path = os.path.join(self.directory, frame.file)
        return None if has_changed(path, self.age_s) else path


def has_changed(path: str, age_s: float | None) -> bool:
    """Whether a file was written since a process of that age began, so that its lines may not be the ones that run."""
    if age_s is None:
        return False
    try:
        written_ago_s = time.time() - os.path.getmtime(path)
    except (OSError, ValueError):
        return False
    return 0 <= written_ago_s < age_s - _CLOCKS_DIFFER_S


class _File(NamedTuple):
    lines: list[str]
    tree: ast.Module
    """The syntax tree, which is empty if the file does not parse."""


@functools.lru_cache(maxsize=128)
def _read_file(path: str) -> _File | None:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_BYTES:
            return None
        with tokenize.open(path) as stream:
            text = stream.read()
    except (OSError, SyntaxError, ValueError) as error:
        logger.debug("Cannot read the source %s: %s", path, type(error).__name__)
        return None
    return _File(text.split("\n"), parse_quietly(text) or ast.Module([], []))


def forget_files() -> None:
    """Drop the syntax trees, which for an engine's long files take 100 MB. What was read from them stays."""
    _read_file.cache_clear()
    _functions_by_name.cache_clear()


def read_tree(path: str) -> ast.Module | None:
    source = _read_file(path)
    return source.tree if source else None


class _Level(NamedTuple):
    """One level of nesting around a line."""

    node: ast.AST
    """The compound statement, the function or the module."""
    body: list[ast.stmt]
    """Its list of statements that holds the line."""
    place: int
    """Which of those holds the line."""

    @property
    def statement(self) -> ast.stmt:
        return self.body[self.place]

    @property
    def earlier(self) -> list[ast.stmt]:
        return self.body[: self.place]

    @property
    def later(self) -> list[ast.stmt]:
        return self.body[self.place + 1 :]


def _levels_around(tree: ast.Module, line: int) -> list[_Level]:
    """Return the levels around a line, from its function inwards."""
    levels: list[_Level] = []
    node: ast.AST = tree
    while level := _level_in(node, line):
        if isinstance(node, _Scope):
            levels.clear()
        levels.append(level)
        node = level.statement
    return levels


def _level_in(node: ast.AST, line: int) -> _Level | None:
    for field in _BODY_FIELDS:
        body = getattr(node, field, None)
        if not isinstance(body, list):
            continue
        for place, statement in enumerate(body):
            if _holds(statement, line):
                return _Level(node, body, place)
    return None


def _holds(statement: ast.stmt | ast.match_case, line: int) -> bool:
    if isinstance(statement, ast.match_case):  # It has no lines of its own.
        return any(_holds(part, line) for part in statement.body)
    return statement.lineno <= line <= (statement.end_lineno or 0)


# Branches and loops.


@functools.lru_cache(maxsize=4096)
def read_snippet(path: str, file: str, line: int) -> Snippet | None:
    """Return the source around a line. `path` is where we can open what the job calls `file`."""
    source = _read_file(path)
    if source is None or not 0 < line <= len(source.lines):
        return None
    levels = _levels_around(source.tree, line)
    blocks = []
    bypasses = []
    later_jumps = []
    for level in levels:
        if block := _enclosing_block(source, level):
            blocks.append(block)
        bypasses += _jumping_branches(source, level.earlier)
        if any(block.kind == "loop" for block in blocks):
            later_jumps += _jumping_branches(source, level.later)
    later_jumps.sort(key=lambda branch: branch.line)
    text = source.lines[line - 1].rstrip()[:_MAX_LINE_CHARACTERS]
    statement = levels[-1].statement if levels else None
    sends = None
    if isinstance(statement, _BranchOrLoop) and line <= _last_line_of_head(statement):
        text = _text_of_head(source, statement)
        sends = _what_it_sends(statement) if isinstance(statement, _Loop) else None
    return Snippet(
        file=file,
        line=line,
        text=text,
        blocks=tuple(reversed(blocks)),
        bypasses=tuple(reversed(bypasses)),
        later_breaks=tuple(branch for branch in later_jumps if branch.breaks),
        later_jumps=tuple(branch for branch in later_jumps if not branch.breaks),
        sends=sends,
    )


def _enclosing_block(source: _File, level: _Level) -> Block | None:
    node = level.node
    if isinstance(node, ast.If):
        return _block(source, "if" if level.body is node.body else "else", node)
    if isinstance(node, _Loop):
        return replace(
            _block(source, "loop", node),
            idles=_only_polls(node),
            trains=_trains(node, source.tree),
            sends=_what_it_sends(node),
            handler_line=retrying_handler(node),
        )
    if isinstance(node, _With):
        return _block(source, "with", node)
    if isinstance(node, ast.Try) and level.body is node.body and node.handlers:
        return _block(source, "try", node)
    if isinstance(node, ast.ExceptHandler):
        return _block(source, "except", node)
    return None


def _block(source: _File, kind: BlockKind, node: ast.stmt | ast.ExceptHandler) -> Block:
    end = node.end_lineno or node.lineno
    if not isinstance(node, _BranchOrLoop):
        first_line = source.lines[node.lineno - 1].rstrip()
        return Block(kind=kind, line=node.lineno, end=end, text=first_line[:_MAX_LINE_CHARACTERS])
    text = _text_of_head(source, node)
    # Secrets are looked for in the text, so the parsed head must hold no name that the text lacks.
    is_whole = len(text) < _MAX_HEAD_CHARACTERS and _HEAD_KEYWORD.match(text) is not None
    block = Block(kind=kind, line=node.lineno, end=end, text=text, head=describe_head(node) if is_whole else None)
    if isinstance(node, ast.If | ast.While) and reads_a_clock(node.test, source.tree):
        block = replace(block, reads_a_clock=True)
    if isinstance(node, ast.If):
        block = replace(block, leaving_arm=_leaving_arm(node))
    head_end = _last_line_of_head(node)
    return replace(block, head_end=head_end) if head_end > node.lineno else block


def _leaving_arm(branch: ast.If) -> tuple[int, int] | None:
    for arm in (branch.body, branch.orelse):
        if arm and isinstance(arm[-1], ast.Break | ast.Return) and arm[0].lineno > _last_line_of_head(branch):
            return arm[0].lineno, arm[-1].end_lineno or arm[-1].lineno
    return None


def _text_of_head(source: _File, node: _BranchOrLoop) -> str:
    """Return the line that a branch or a loop begins with. A head that is wrapped over several is joined into one."""
    text = source.lines[node.lineno - 1].rstrip()
    is_wrapped = _last_line_of_head(node) > node.lineno or ":" not in text
    keyword = _HEAD_KEYWORD.match(text)
    if is_wrapped and keyword:
        if isinstance(node, ast.If | ast.While):
            text = f"{keyword[0]} {ast.unparse(node.test)}:"
        else:
            text = f"{keyword[0]} {ast.unparse(node.target)} in {ast.unparse(node.iter)}:"
    return text[:_MAX_HEAD_CHARACTERS]


def _last_line_of_head(node: _BranchOrLoop) -> int:
    last_expression = node.test if isinstance(node, ast.If | ast.While) else node.iter
    return last_expression.end_lineno or node.lineno


def _only_polls(loop: _Loop) -> bool:
    """Whether a loop does nothing but check, log and sleep."""
    if not isinstance(loop, ast.While):
        return False
    functions = [function_called(node) for node in ast.walk(loop) if isinstance(node, ast.Call)]
    return "sleep" in functions and all(is_part_of_polling(function) for function in functions)


def _what_it_sends(loop: _Loop) -> Sending | None:
    called = _names_called_in(loop)
    if not called.isdisjoint(SENDS_A_MESSAGE):
        return "messages"
    yields = any(isinstance(node, ast.Yield) for node in ast.walk(loop))
    return "parts" if yields or not called.isdisjoint(SENDS_A_PART) else None


def _trains(loop: _Loop, module: ast.Module) -> bool:
    """Whether a loop calls `backward`, itself or through the functions and methods of its file."""
    functions = _functions_by_name(module)
    called = _names_called_in(loop)
    unread = list(called)
    while unread:
        for function in functions.get(unread.pop(), ()):
            new = _names_called_in(function) - called
            called |= new
            unread.extend(new)
    return "backward" in called


@functools.lru_cache(maxsize=8)
def _functions_by_name(module: ast.Module) -> dict[str, list[ast.AST]]:
    functions: dict[str, list[ast.AST]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            functions.setdefault(node.name, []).append(node)
    return functions


def _names_called_in(code: ast.AST) -> set[str]:
    return {function_called(node) for node in ast.walk(code) if isinstance(node, ast.Call)}


def _jumping_branches(source: _File, nodes: Iterable[ast.AST], in_inner_loop: bool = False) -> list[Block]:
    """Return the branches and handlers, at any depth, that hold a `break`, `continue` or `return` out of `nodes`."""
    blocks = []
    for node in nodes:
        if isinstance(node, _Scope | ast.expr):
            continue
        if isinstance(node, ast.If | ast.ExceptHandler) and (jump := next(_jumps_out_of(node, in_inner_loop), None)):
            block = _block(source, "if" if isinstance(node, ast.If) else "except", node)
            blocks.append(replace(block, breaks=isinstance(jump, ast.Break)))
        blocks += _jumping_branches(source, ast.iter_child_nodes(node), in_inner_loop or isinstance(node, _Loop))
    return blocks


def _jumps_out_of(node: ast.AST, in_inner_loop: bool = False) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        leaves_the_iteration = isinstance(child, ast.Break | ast.Continue) and not in_inner_loop
        if leaves_the_iteration or isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, _Scope):
            yield from _jumps_out_of(child, in_inner_loop or isinstance(child, _Loop))


# Locks.


@functools.lru_cache(maxsize=4096)
def read_locks(path: str, line: int) -> Locks:
    """Return what a line acquires, and what its function has acquired on the way to it."""
    source = _read_file(path)
    levels = _levels_around(source.tree, line) if source else []
    if not levels:
        return Locks()
    held: dict[str, int] = {}
    for level in levels:
        if isinstance(level.node, _With):
            for name in _context_names(level.node):
                held[name] = level.node.lineno
        for earlier in level.earlier:
            if acquired := _receiver_of(earlier, "acquire"):
                held[acquired] = earlier.lineno
            elif released := _receiver_of(earlier, "release"):
                held.pop(released, None)
    statement = levels[-1].statement
    if condition := _receiver_of(statement, "wait") or _receiver_of(statement, "wait_for"):
        held.pop(condition, None)  # A condition releases its lock while it waits.
    wanted = _context_names(statement) if isinstance(statement, _With) else []
    if acquired := _receiver_of(statement, "acquire"):
        wanted.append(acquired)
    return Locks(tuple(wanted), tuple(held.items()))


def _context_names(node: _With) -> list[str]:
    """Return the existing objects that a `with` statement enters, as opposed to the results of calls."""
    contexts = [item.context_expr for item in node.items]
    return [ast.unparse(context) for context in contexts if isinstance(context, _Reference)]


def _receiver_of(statement: ast.stmt, method: str) -> str | None:
    """Return the `x` of a statement whose value is `x.method(...)`, awaited or not."""
    call = getattr(statement, "value", None)
    if isinstance(call, ast.Await):
        call = call.value
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == method:
        return ast.unparse(call.func.value)
    return None
