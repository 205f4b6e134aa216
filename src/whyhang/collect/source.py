"""The source around the lines that a live job is at: its branches, loops and locks."""

import ast
import functools
import os
import re
import time
import tokenize
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.knowledge.syntax import is_part_of_polling
from whyhang.model import Block, Frame, Snippet

MAX_BYTES = 4 << 20
_MAX_TEXT = 200
_MAX_HEAD = 600
_KEYWORD = re.compile(r"\s*(?:if|elif|while|for|async for)\b")
_CLOCKS_DIFFER_S = 1.0
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_WITHS = (ast.With, ast.AsyncWith)
_NAMES = (ast.Name, ast.Attribute, ast.Subscript)


class Locks(NamedTuple):
    """As the source spells them. Whether each one is a lock is for others to say."""

    wanted: tuple[str, ...] = ()
    held: tuple[tuple[str, int], ...] = ()


class _Source(NamedTuple):
    lines: list[str]
    tree: ast.Module


class Sources(NamedTuple):
    """Where the code that one process runs can be read."""

    directory: str
    age_s: float | None
    cells: str | None
    """The folder in which the probe leaves the text of a notebook's cells."""

    def path(self, frame: Frame) -> str | None:
        """None for a file that has changed."""
        if frame.is_in_a_cell and self.cells:
            copy = os.path.join(self.cells, f"{os.path.basename(frame.file)}.cell")
            return copy if os.path.exists(copy) else ""
        path = os.path.join(self.directory, frame.file)
        return None if has_changed(path, self.age_s) else path


def has_changed(path: str, age_s: float | None) -> bool:
    """Since a process of that age began, so that its lines may not be the ones that run."""
    try:
        return age_s is not None and 0 <= time.time() - os.path.getmtime(path) < age_s - _CLOCKS_DIFFER_S
    except (OSError, ValueError):
        return False


@functools.lru_cache(maxsize=128)
def _parse(path: str) -> _Source | None:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_BYTES:
            return None
        with tokenize.open(path) as stream:
            text = stream.read()
    except (OSError, SyntaxError, ValueError):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):  # The job's Python may be newer than ours.
        tree = ast.Module([], [])
    return _Source(text.split("\n"), tree)


def _contains(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", None) or 0)


def _enclosing(tree: ast.Module, line: int) -> list[tuple[ast.AST, list[ast.stmt], int]]:
    """From the function inwards: each compound statement, its list that holds the line, and the place in that."""
    steps: list[tuple[ast.AST, list[ast.stmt], int]] = []
    node: ast.AST = tree
    while True:
        lists = [getattr(node, name, []) for name in ("body", "orelse", "finalbody", "handlers", "cases")]
        found = ((body, i) for body in lists if isinstance(body, list) for i, s in enumerate(body) if _holds(s, line))
        body, place = next(found, ([], 0))
        if not body:
            return steps
        if isinstance(node, _FUNCTIONS):
            steps.clear()
        steps.append((node, body, place))
        node = body[place]


def _holds(node: ast.AST, line: int) -> bool:
    return any(_contains(part, line) for part in (node.body if isinstance(node, ast.match_case) else [node]))


@functools.lru_cache(maxsize=4096)
def read_snippet(path: str, file: str, line: int) -> Snippet | None:
    """`path` is where we can open what the job calls `file`."""
    source = _parse(path)
    if source is None or not 0 < line <= len(source.lines):
        return None

    def block(kind: str, node: ast.stmt | ast.ExceptHandler, end: int | None = None, breaks: bool = False) -> Block:
        text = _head(source, node)
        return Block(kind, node.lineno, end or node.end_lineno or line, text, breaks)  # type: ignore[arg-type]

    blocks, bypasses, breaks = [], [], []
    steps = _enclosing(source.tree, line)
    for node, body, place in steps:
        if isinstance(node, ast.If):
            blocks.append(block("if" if body is node.body else "else", node))
        elif isinstance(node, _LOOPS):
            blocks.append(replace(block("loop", node), idles=_only_polls(node)))
        elif isinstance(node, _WITHS):
            blocks.append(block("with", node))
        elif isinstance(node, ast.Try) and body is node.body and node.handlers:
            blocks.append(block("try", node))
        elif isinstance(node, ast.ExceptHandler):
            blocks.append(block("except", node))
        for earlier in body[:place]:
            for kind, branch, jump in _jumps(earlier):
                bypasses.append(block(kind, branch, breaks=isinstance(jump, ast.Break)))
        later = (jump for statement in body[place + 1 :] for jump in _jumps(statement))
        breaks += [block(kind, branch, breaks=True) for kind, branch, jump in later if isinstance(jump, ast.Break)]
    text = source.lines[line - 1].rstrip()[:_MAX_TEXT]
    statement = steps[-1][1][steps[-1][2]] if steps else None
    if isinstance(statement, (ast.If, *_LOOPS)) and line <= _end_of_test(statement):
        text = _head(source, statement)
    nearest = sorted(breaks, key=lambda found: found.line)
    return Snippet(file, line, text, tuple(blocks[::-1]), tuple(bypasses[::-1]), tuple(nearest))


def _head(source: _Source, node: ast.stmt | ast.ExceptHandler) -> str:
    """The line that a statement begins with. A condition that is wrapped over several is joined into one."""
    first = source.lines[node.lineno - 1].rstrip()
    if not isinstance(node, (ast.If, *_LOOPS)):
        return first[:_MAX_TEXT]
    is_wrapped = _end_of_test(node) > node.lineno or ":" not in first
    start = _KEYWORD.match(first)
    if not is_wrapped or start is None:
        return first[:_MAX_HEAD]
    if isinstance(node, (ast.If, ast.While)):
        return f"{start[0]} {ast.unparse(node.test)}:"[:_MAX_HEAD]
    return f"{start[0]} {ast.unparse(node.target)} in {ast.unparse(node.iter)}:"[:_MAX_HEAD]


def _end_of_test(node: ast.If | ast.While | ast.For | ast.AsyncFor) -> int:
    test = node.test if isinstance(node, (ast.If, ast.While)) else node.iter
    return test.end_lineno or node.lineno


def _only_polls(loop: ast.AST) -> bool:
    functions = (node.func for node in ast.walk(loop) if isinstance(node, ast.Call))
    names = [getattr(function, "attr", None) or getattr(function, "id", "") for function in functions]
    return isinstance(loop, ast.While) and "sleep" in names and all(map(is_part_of_polling, names))


def _jumps(statement: ast.stmt) -> Iterator[tuple[str, ast.If | ast.ExceptHandler, ast.AST]]:
    branches: list[ast.If | ast.ExceptHandler] = []
    if isinstance(statement, ast.If):
        branches = [statement]
    elif isinstance(statement, ast.Try):
        branches = [*statement.handlers]
    for branch in branches:
        if jump := next(_exits(branch), None):
            yield "if" if isinstance(branch, ast.If) else "except", branch, jump


def _exits(node: ast.AST, in_loop: bool = False) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, (ast.Break, ast.Continue)) and not in_loop):
            yield child
        elif not isinstance(child, _FUNCTIONS):
            yield from _exits(child, in_loop or isinstance(child, _LOOPS))


@functools.lru_cache(maxsize=4096)
def read_locks(path: str, line: int) -> Locks:
    source = _parse(path)
    steps = _enclosing(source.tree, line) if source else []
    held: dict[str, int] = {}
    for node, body, place in steps:
        if isinstance(node, _WITHS):
            held.update(dict.fromkeys(_context_names(node), node.lineno))
        for earlier in body[:place]:
            for name, method in _lock_calls(earlier):
                if method == "acquire":
                    held[name] = earlier.lineno
                else:
                    held.pop(name, None)
    statement = steps[-1][1][steps[-1][2]] if steps else None
    wanted = _context_names(statement) if isinstance(statement, _WITHS) else []
    wanted += [name for name, method in _lock_calls(statement) if method == "acquire"] if statement else []
    return Locks(tuple(wanted), tuple(held.items()))


def _context_names(node: ast.With | ast.AsyncWith) -> list[str]:
    return [ast.unparse(item.context_expr) for item in node.items if isinstance(item.context_expr, _NAMES)]


def _lock_calls(statement: ast.stmt) -> list[tuple[str, str]]:
    call = getattr(statement, "value", None)
    call = call.value if isinstance(call, ast.Await) else call
    method = call.func if isinstance(call, ast.Call) else None
    if isinstance(method, ast.Attribute) and re.fullmatch("acquire|release", method.attr):
        return [(ast.unparse(method.value), method.attr)]
    return []
