"""The flows between variables that assignments and calls make."""

import ast
from typing import NamedTuple

from whyhang.collect.effects.lifetimes import Region
from whyhang.collect.effects.variables import (
    Scope,
    Value,
    Variable,
    name_passed_to,
    walk_in_scope,
)
from whyhang.knowledge.heads import function_called
from whyhang.knowledge.plain_calls import changes_its_first_argument, changes_its_object

Tests = tuple[Variable, ...]


class Flow(NamedTuple):
    """A statement's putting a value into one variable."""

    file: str
    lines: range
    """The statement's lines. It is empty for a function's parameters, which run with the function."""
    value: Value
    target: Variable
    under: Tests = ()
    """The tests that decide whether it happens, and the `run` of its function."""
    lasts: bool = False
    replaces: bool = False
    """Whether it gives the variable a new value at some steps, so that the variable is of the value's kind."""


class Context(NamedTuple):
    """Where a statement stands."""

    scope: Scope
    region: Region
    under: Tests = ()

    def below(self, *tests: Variable) -> "Context":
        return self._replace(under=(*self.under, *tests))


class FlowWriter:
    """Gathers the flows of one file."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.flows: list[Flow] = []

    def calls(self, root: ast.AST, lines: range, context: Context) -> None:
        """Add the flows into the functions that are called, and the changes that known methods make."""
        scope = context.scope
        for node in (root, *walk_in_scope(root)):
            if isinstance(node, ast.NamedExpr):
                self.assign(node.target, lines, scope.value(node.value), context)
            if not isinstance(node, ast.Call):
                continue
            function = function_called(node)
            if isinstance(node.func, ast.Attribute) and changes_its_object(function):
                self._change(node.func.value, lines, scope.value(*node.args), context)
            elif changes_its_first_argument(function) and node.args:
                self._change(node.args[0], lines, scope.value(*node.args[1:]), context)
            elif function == "setattr" and (name := name_passed_to(node)):
                value = scope.value(*node.args[2:])
                self.flows.append(Flow(self.file, lines, value, Variable("field", name), context.under, lasts=True))
            if scope.is_defined(node):
                self._call(node, lines, context)

    def _call(self, node: ast.Call, lines: range, context: Context) -> None:
        function, family = context.scope.callee(node)
        self.flows.append(Flow(self.file, lines, Value(), Variable("run", function, family=family), context.under))
        if isinstance(node.func, ast.Attribute):
            contents = Value(reads=frozenset({Variable("contents", function, family=family)}))
            self._change(node.func.value, lines, contents, context._replace(under=()))
        passed: list[tuple[int | str, ast.expr]] = [*enumerate(node.args)]
        passed += [(keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg]
        for key, expression in passed:
            argument = Variable("argument", key, function, family=family)
            value = context.scope.value(expression)
            if holder := context.scope.holder(expression):
                keys = holder._replace(part="keys")
                self.link(lines, keys, argument._replace(part="keys"))
                value = value._replace(reads=value.reads - {keys})
            self.flows.append(Flow(self.file, lines, value, argument, replaces=context.region.repeats))
            changed = Value(reads=frozenset({argument._replace(part="in_place")}))
            self._change(expression, lines, changed, context._replace(under=()))

    def assign(self, place: ast.AST, lines: range, value: Value, context: Context, lasts: bool = True) -> None:
        target = context.scope.holder(place)
        if target is None:
            return
        if isinstance(place, ast.Subscript) and target == context.scope.holder(place.value):
            self._change(place.value, lines, value, context)
            return
        lasts = lasts and context.region.keeps(place, lines.start, in_place=False)
        if isinstance(place, ast.Subscript) and (table := context.scope.holder(place.value)):
            self.flows.append(Flow(self.file, lines, Value(), table._replace(part="keys"), context.under, lasts))
        replaces = context.region.repeats and target.kind != "field"
        self.flows.append(Flow(self.file, lines, value, target, context.under, lasts, replaces))

    def _change(self, place: ast.AST, lines: range, value: Value, context: Context) -> None:
        """Add a change to the object that a place holds."""
        if target := context.scope.holder(place):
            lasts = context.region.keeps(place, lines.start, in_place=True)
            for variable in (target, target._replace(part="in_place")):
                self.flows.append(Flow(self.file, lines, value, variable, context.under, lasts))

    def alias(self, name: ast.AST, place: ast.expr, lines: range, context: Context) -> None:
        """Add that a change to the object of a name is one to the place which it was taken from."""
        if isinstance(name, ast.Name):
            changed = Value(reads=frozenset({context.scope.variable(name.id)._replace(part="in_place")}))
            is_a_copy = isinstance(place, ast.Call) and function_called(place) == "copy"
            if not is_a_copy and not (isinstance(place, ast.Subscript) and isinstance(place.slice, ast.Slice)):
                self._change(place, lines, changed, context._replace(under=()))

    def link(self, lines: range, source: Variable, target: Variable) -> None:
        self.flows.append(Flow(self.file, lines, Value(reads=frozenset({source})), target))
