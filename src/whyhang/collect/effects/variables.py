"""The variables that an expression reads, and those that an assignment or a method changes.

Objects are told apart only by their classes. Where those are unknown, `a.done`, `b.done` and `c["done"]` are one
variable, and so are all functions of one name.
"""

import ast
from collections.abc import Iterator
from typing import Literal, NamedTuple

from whyhang.collect.effects.bindings import Function
from whyhang.collect.effects.classes import Classes
from whyhang.knowledge.heads import function_called
from whyhang.knowledge.plain_calls import is_plain, takes_a_name


class Variable(NamedTuple):
    """Something that holds a value. Beside the program's own variables, that is what passes between them.

    - `field`: an attribute, or the entry of a dictionary under a fixed string.
    - `argument`, `result`, `run`: what a function is passed, what it returns, and the fact that it is called.
    - `contents`: the length, truth and items of an object that has a method of this name.
    - `test`, `call`: the outcome of the condition on a line, and what a line on a stack passes to its call.
    """

    kind: Literal["local", "global", "field", "argument", "result", "run", "contents", "test", "call"]
    name: str | int
    owner: str = ""
    """The function of a local or an argument, or the file of a line."""
    part: Literal["value", "in_place", "keys"] = "value"
    """`in_place` is a change to the object, which whoever passed it sees too. `keys` is which entries it has."""
    family: str = ""
    """The family of classes that a field or a method belongs to, if that is known."""

    @property
    def of_any_family(self) -> "Variable":
        return self._replace(family="") if self.family else self

    def may_be_of(self, family: str) -> bool:
        return not self.family or not family or self.family == family


class Definitions(NamedTuple):
    """What the source that is read defines."""

    functions: frozenset[str]
    """The names of the functions whose calls are followed."""
    classes: Classes


class Value(NamedTuple):
    """What an expression is computed from."""

    reads: frozenset[Variable] = frozenset()
    made_of: frozenset[Variable] = frozenset()
    """Those of `reads` that it takes its own kind of value from, and does not only choose by or collect."""
    is_measured: bool = False
    """Whether it comes from a function that we know nothing of, and so may be the rank's own data."""


class Scope:
    """The names of one function, or of a module."""

    def __init__(
        self, file: str, node: Function | None, outer: "Scope | None", defined: Definitions, family: str = ""
    ) -> None:
        self.file = file
        self.name = node.name if node else "<module>"
        self.defined = defined
        self.family = family
        """The family of the class that the function is a method of."""
        self._owner = f"{file}:{node.lineno}" if node else ""
        self._outer = outer
        self._locals = _locals_of(node) if node else set()

    def owns(self, name: str) -> bool:
        """Whether a name is a local of this function, and not of one around it."""
        return name in self._locals

    def variable(self, name: str) -> Variable:
        if name in self._locals:
            return Variable("local", name, self._owner)
        return self._outer.variable(name) if self._outer else Variable("global", name)

    def holder(self, place: ast.AST) -> Variable | None:
        """Return the variable that holds a place such as `a`, `a.b`, `a["b"]` or `a[i]`, if it is one."""
        if isinstance(place, ast.Name):
            return self.variable(place.id)
        if (name := field_name(place)) is not None:
            return Variable("field", name, family=self._family_of_the_owner(place))
        if isinstance(place, ast.Subscript | ast.Starred):
            return self.holder(place.value)
        if isinstance(place, ast.Call) and isinstance(place.func, ast.Attribute) and is_plain(place.func.attr):
            return self.holder(place.func.value)
        return None

    def _family_in(self, place: ast.AST) -> str:
        if isinstance(place, ast.Name) and place.id == "self":
            return self.family
        return self.defined.classes.family_in(place)

    def _family_of_the_owner(self, place: ast.AST) -> str:
        return self._family_in(place.value) if isinstance(place, ast.Attribute) else ""

    def callee(self, call: ast.Call) -> tuple[str, str]:
        """Return the name of the function that a call runs, and its family."""
        family = self._family_in(call.func)
        if self.defined.classes.is_callable(family):
            return "__call__", family
        return function_called(call), self._family_of_the_owner(call.func)

    def is_defined(self, call: ast.Call) -> bool:
        function, family = self.callee(call)
        return function in self.defined.functions or (function == "__call__" and bool(family))

    def value(self, *expressions: ast.AST | None) -> Value:
        reads = set()
        made_of = set()
        bound = set()
        indexed = set()
        is_measured = False
        pending = [(expression, True) for expression in expressions if expression is not None]
        while pending:
            node, is_material = pending.pop()
            found = set(self._read_by(node))
            if isinstance(node, ast.Subscript | ast.Attribute) and field_name(node) is not None:
                indexed.add(node.value)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and name_passed_to(node):
                indexed.add(node.func.value)
            reads |= found
            if node not in indexed:  # It is used as a whole, so it matters which keys it has.
                reads.update(variable._replace(part="keys") for variable in found)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                bound |= found  # A comprehension's own variable, whatever else has that name.
            if is_material:
                made_of |= found
                is_measured |= isinstance(node, ast.Call) and self._is_unknown(node)
            pending += [(part, is_material and counts) for part, counts in self._parts_of(node)]
        return Value(frozenset(reads), frozenset(made_of - bound), is_measured)

    def _is_unknown(self, call: ast.Call) -> bool:
        return not self.is_defined(call) and not is_plain(function_called(call))

    def _read_by(self, node: ast.AST) -> Iterator[Variable]:
        if isinstance(node, ast.Name):
            yield self.variable(node.id)
        elif (name := field_name(node)) is not None:
            yield Variable("field", name, family=self._family_of_the_owner(node))
        elif isinstance(node, ast.Call):
            if self.is_defined(node):
                function, family = self.callee(node)
                yield Variable("result", function, family=family)
            if (name := name_passed_to(node)) is not None:
                yield Variable("field", name)

    def _parts_of(self, node: ast.AST) -> Iterator[tuple[ast.AST, bool]]:
        """Yield what a node is computed from, each with whether the node's value is of that part's kind."""
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute):
                yield node.func.value, True
            # The arguments of a function that is read come back, if at all, in its result.
            if not self.is_defined(node) or is_plain(function_called(node)):
                yield from ((argument, True) for argument in (*node.args, *node.keywords))
            return
        choosing: list[ast.expr] = []
        if isinstance(node, ast.comprehension):
            choosing = [*node.ifs, node.target]
        elif isinstance(node, ast.IfExp):
            choosing = [node.test]
        elif isinstance(node, ast.List):
            choosing = node.elts
        for child in ast.iter_child_nodes(node):
            yield child, child not in choosing


def field_name(node: ast.AST) -> str | None:
    """Return the `b` of `a.b` or `a["b"]`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    return None


def name_passed_to(call: ast.Call) -> str | None:
    """Return the `b` of `a.get("b")` or `getattr(a, "b")`."""
    if not takes_a_name(function_called(call)):
        return None
    strings = (argument.value for argument in call.args[:2] if isinstance(argument, ast.Constant))
    return next((string for string in strings if isinstance(string, str)), None)


def walk_in_scope(root: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes below one, without the bodies of the functions and classes that it defines."""
    pending = list(ast.iter_child_nodes(root))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Function | ast.ClassDef):
            pending.extend(ast.iter_child_nodes(node))


def _locals_of(function: Function) -> set[str]:
    names = set()
    declared = set()
    for node in walk_in_scope(function):
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
    return names - declared
