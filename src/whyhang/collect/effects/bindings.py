"""What the source gives to each name: by the statements that set it, and by the calls that fill a parameter."""

import ast
import collections
from collections.abc import Iterator, Mapping, Sequence

from whyhang.knowledge.heads import function_called

Function = ast.FunctionDef | ast.AsyncFunctionDef
_Binding = tuple[str, ast.AST | None]
"""The name of a variable or an attribute, with its value if that is known."""


def parameters_of(function: Function) -> list[str]:
    """Return the names that a caller fills, in their order."""
    arguments = function.args
    names = [one.arg for one in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]
    return names[1:] if names[:1] in (["self"], ["cls"]) else names


def last_name(place: ast.AST | None) -> str:
    if isinstance(place, ast.Attribute):
        return place.attr
    return place.id if isinstance(place, ast.Name) else ""


def bindings_in(nodes: Sequence[ast.AST]) -> Iterator[_Binding]:
    """Yield what the nodes give to names, other than None and what had the same name before."""
    signatures = _signatures_in(nodes)
    for node in nodes:
        for name, value in _passed_by(node, signatures) if isinstance(node, ast.Call) else _assigned_by(node):
            is_a_placeholder = isinstance(value, ast.Constant) and value.value is None
            if name and name != last_name(value) and not is_a_placeholder:
                yield name, value


def _signatures_in(nodes: Sequence[ast.AST]) -> dict[str, list[list[str]]]:
    """Return the parameters of all the functions and classes of each name."""
    signatures = collections.defaultdict(list)
    for node in nodes:
        if isinstance(node, Function):
            signatures[node.name].append(parameters_of(node))
        elif isinstance(node, ast.ClassDef):
            makers = (part for part in node.body if isinstance(part, Function) and part.name == "__init__")
            signatures[node.name] += map(parameters_of, makers)
    return signatures


def _passed_by(call: ast.Call, signatures: Mapping[str, list[list[str]]]) -> Iterator[_Binding]:
    for parameters in signatures.get(function_called(call), ()):
        yield from zip(parameters, call.args, strict=False)
        yield from ((keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg)


def _assigned_by(node: ast.AST) -> Iterator[_Binding]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _unpacked(target, node.value)
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
        yield from _unpacked(node.target, node.value)
    elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
        yield from _unpacked(node.target, None)
    elif isinstance(node, ast.withitem) and node.optional_vars:
        yield from _unpacked(node.optional_vars, None)
    elif isinstance(node, Function):
        yield node.name, None
    elif isinstance(node, ast.alias) and node.asname:
        yield node.asname, None


def _unpacked(target: ast.AST, value: ast.AST | None) -> Iterator[_Binding]:
    if isinstance(target, ast.Tuple | ast.List):
        values = value.elts if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts) else None
        for place, element in enumerate(target.elts):
            yield from _unpacked(element, values[place] if values else None)
    else:
        yield last_name(target), value
