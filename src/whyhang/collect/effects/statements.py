"""A source file as flows between variables, each with the conditions that decide whether it happens."""

import ast
from collections.abc import Collection, Sequence
from typing import NamedTuple

from whyhang.collect.effects.bindings import Function, parameters_of
from whyhang.collect.effects.flows import Context, Flow, FlowWriter, Tests
from whyhang.collect.effects.lifetimes import Region, places_in
from whyhang.collect.effects.variables import (
    Definitions,
    Scope,
    Value,
    Variable,
    walk_in_scope,
)
from whyhang.knowledge.heads import describe_head
from whyhang.model.code import BlockKind

_Loop = ast.For | ast.AsyncFor | ast.While
_SHOW_CONTENTS = frozenset({"__len__", "__bool__", "__contains__", "__iter__"})


class Condition(NamedTuple):
    """A branch, a loop, a handler, or a statement with a condition inside it."""

    test: Variable
    kind: BlockKind
    head: range
    function: str
    reached_at: int
    arms: tuple[int, ...] = ()


class SeenLines(NamedTuple):
    """Where the ranks were seen in one file. Their stacks show which loops and functions make up a step."""

    on_stacks: frozenset[int] = frozenset()
    outside_loops: frozenset[int] = frozenset()
    """Those of the frames that lead to the outermost loop. Their functions run once."""
    have_run: frozenset[int] | None = None
    """For a library, the lines that have run. Its other functions are left out, which is most of them."""


class _Jumps(NamedTuple):
    """The tests that can leave a block early: to go on in its loop or after it, and to leave its function."""

    in_loop: Tests = ()
    returns: Tests = ()

    def plus(self, other: "_Jumps") -> "_Jumps":
        return _Jumps(_distinct(*self.in_loop, *other.in_loop), _distinct(*self.returns, *other.returns))


def _distinct(*tests: Variable) -> Tests:
    return tuple(dict.fromkeys(tests))


def _lines_of(first: ast.stmt | ast.expr | ast.ExceptHandler, last: ast.stmt | ast.expr | None = None) -> range:
    return range(first.lineno, ((last or first).end_lineno or first.lineno) + 1)


def _holds_any(node: ast.stmt, lines: Collection[int]) -> bool:
    return any(line in _lines_of(node) for line in lines)


class FileFlows:
    """The flows and conditions of one file."""

    def __init__(self, file: str, tree: ast.Module, seen: SeenLines, defined: Definitions) -> None:
        self.file = file
        self._writer = FlowWriter(file)
        self.flows = self._writer.flows
        self.conditions: list[Condition] = []
        self._seen = seen
        scope = Scope(file, None, None, defined)
        self._block(tree.body, Context(scope, Region(scope, tree.body, repeats=False)))

    def _block(self, body: Sequence[ast.stmt], context: Context) -> _Jumps:
        jumps = _Jumps()
        for statement in body:
            jumps = jumps.plus(self._statement(statement, context.below(*jumps.in_loop, *jumps.returns)))
        return jumps

    def _statement(self, node: ast.stmt, context: Context) -> _Jumps:
        if isinstance(node, Function):
            has_its_own_self = any(parameter.arg == "self" for parameter in node.args.args)
            self._function(node, context.scope, "" if has_its_own_self else context.scope.family)
        elif isinstance(node, ast.ClassDef):
            self._class(node, context)
        elif isinstance(node, ast.If):
            test = self._condition("if", _lines_of(node, node.test), [node.test], context, [node.body, node.orelse])
            return self._block(node.body, context.below(test)).plus(self._block(node.orelse, context.below(test)))
        elif isinstance(node, _Loop):
            return self._loop(node, context)
        elif isinstance(node, ast.With | ast.AsyncWith):
            return self._block(node.body, context)
        elif isinstance(node, ast.Try):
            return self._try(node, context)
        elif isinstance(node, ast.Match):
            return self._match(node, context)
        elif isinstance(node, ast.Break | ast.Continue):
            return _Jumps(in_loop=context.under[-1:])
        else:
            self._simple(node, context)
        return _Jumps(returns=context.under[-1:] if isinstance(node, ast.Return) else ())

    def _class(self, node: ast.ClassDef, context: Context) -> None:
        family = context.scope.defined.classes.family_of(node.name)
        for part in node.body:
            if isinstance(part, Function):
                self._function(part, context.scope, family)
            elif isinstance(part, ast.ClassDef):
                self._class(part, context)
        methods = [part.name for part in node.body if isinstance(part, Function)]
        for special in _SHOW_CONTENTS.intersection(methods):
            for method in methods:
                result = Variable("result", special, family=family)
                self._writer.link(range(0), result, Variable("contents", method, family=family))

    def _function(self, node: Function, outer: Scope, family: str) -> None:
        if self._seen.have_run is not None and self._seen.have_run.isdisjoint(_lines_of(node.body[0], node)):
            return
        scope = Scope(self.file, node, outer, outer.defined, family)
        for position, name in enumerate(parameters_of(node)):
            parameter = scope.variable(name)
            for key in (position, name):
                argument = Variable("argument", key, node.name, family=family)
                self.flows.append(Flow(self.file, range(0), _value_of(argument), parameter, replaces=True))
                self._writer.link(range(0), argument._replace(part="keys"), parameter._replace(part="keys"))
                self._writer.link(range(0), parameter._replace(part="in_place"), argument._replace(part="in_place"))
        if any(isinstance(one, ast.Name) and one.id == "property" for one in node.decorator_list):
            result = _value_of(Variable("result", node.name, family=family))
            self.flows.append(Flow(self.file, range(0), result, Variable("field", node.name, family=family)))

        has_steps = any(isinstance(part, _Loop) and self._makes_steps(part) for part in walk_in_scope(node))
        runs_once = has_steps or _holds_any(node, self._seen.outside_loops)
        region = Region(scope, node.body, repeats=not runs_once)
        self._block(node.body, Context(scope, region, (Variable("run", node.name, family=family),)))

    def _makes_steps(self, loop: _Loop) -> bool:
        """Whether a loop makes collectives, or hands out items, so that its iterations are the job's steps."""
        yields = any(isinstance(part, ast.Yield) for part in walk_in_scope(loop))
        return yields or _holds_any(loop, self._seen.on_stacks)

    def _loop(self, node: _Loop, context: Context) -> _Jumps:
        subject = node.test if isinstance(node, ast.While) else node.iter
        head = _lines_of(node, subject)
        test = self._condition("loop", head, [subject], context, [node.body])
        if self._makes_steps(node):
            inner = Context(context.scope, Region(context.scope, node.body, is_a_loop=True))
            if not isinstance(node, ast.While):
                for place in _items_of(node):
                    self._writer.assign(place, head, Value(is_measured=True), inner, lasts=False)
        else:
            inner = context.below(test)
            for place in () if isinstance(node, ast.While) else places_in(node.target):
                self._writer.assign(place, head, context.scope.value(subject), context, lasts=False)
                self._writer.alias(place, subject, head, context)
        jumps = _Jumps(returns=self._block(node.body, inner).returns)
        return jumps.plus(self._block(node.orelse, context.below(test)))

    def _try(self, node: ast.Try, context: Context) -> _Jumps:
        jumps = self._block([*node.body, *node.orelse, *node.finalbody], context)
        for handler in node.handlers:
            test = Variable("test", handler.lineno, self.file)
            head = range(handler.lineno, handler.lineno + 1)
            arms = (handler.body[0].lineno,)
            self.conditions.append(Condition(test, "except", head, context.scope.name, node.body[0].lineno, arms))
            jumps = jumps.plus(self._block(handler.body, context.below(test)))
        return jumps

    def _match(self, node: ast.Match, context: Context) -> _Jumps:
        bodies = [case.body for case in node.cases]
        test = self._condition("if", _lines_of(node, node.subject), [node.subject], context, bodies)
        jumps = _Jumps()
        for body in bodies:
            jumps = jumps.plus(self._block(body, context.below(test)))
        return jumps

    def _condition(
        self, kind: BlockKind, head: range, tests: list[ast.expr], context: Context, arms: Sequence[list[ast.stmt]]
    ) -> Variable:
        test = Variable("test", head.start, self.file)
        first_lines = tuple(arm[0].lineno for arm in arms if arm and arm[0].lineno not in head)
        self.conditions.append(Condition(test, kind, head, context.scope.name, head.start, first_lines))
        # Each operand decides by itself, so a flag is not diluted by the clock in `if flag or is_late()`.
        for operand in _operands_of(tests):
            self.flows.append(Flow(self.file, head, context.scope.value(operand), test))
        for expression in tests if arms else ():
            self._writer.calls(expression, head, context)
        return test

    def _simple(self, node: ast.stmt, context: Context) -> None:
        scope = context.scope
        lines = _lines_of(node)
        if tests := _tests_inside(node):
            context = context.below(self._condition("if", lines, tests, context, arms=()))
        self._writer.calls(node, lines, context)

        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for place in places_in(target):
                    self._writer.assign(place, lines, scope.value(node.value), context)
                    self._writer.alias(place, node.value, lines, context)
        elif isinstance(node, ast.AugAssign):
            self._writer.assign(node.target, lines, scope.value(node.value), context)
        elif isinstance(node, ast.Delete):
            for place in node.targets:
                self._writer.assign(place, lines, Value(), context)
        elif isinstance(node, ast.Return):
            result = Variable("result", scope.name, family=scope.family)
            self.flows.append(Flow(self.file, lines, scope.value(node.value), result, context.under, replaces=True))
        for line in self._seen.on_stacks.intersection(lines):
            passed = scope.value(node)._replace(is_measured=False)
            self.flows.append(Flow(self.file, lines, passed, Variable("call", line, self.file)))


def _value_of(variable: Variable) -> Value:
    return Value(frozenset({variable}), frozenset({variable}))


def _items_of(loop: ast.For | ast.AsyncFor) -> list[ast.AST]:
    """Return the places into which a loop puts its items, without those in which it only counts."""
    head = describe_head(loop)
    places = list(places_in(loop.target))
    if "enumerate" in head.calls:
        return places[1:]
    return [] if head.counter or "count" in head.calls else places


def _tests_inside(statement: ast.stmt) -> list[ast.expr]:
    """Return the conditions of a statement's comprehensions, conditional expressions, `and` and `or`."""
    tests = []
    for node in walk_in_scope(statement):
        if isinstance(node, ast.comprehension):
            tests += [node.iter, *node.ifs]
        elif isinstance(node, ast.IfExp):
            tests.append(node.test)
        elif isinstance(node, ast.BoolOp):
            tests += node.values[:-1]
    return tests


def _operands_of(tests: Sequence[ast.expr]) -> list[ast.expr]:
    operands = []
    for test in tests:
        operands += _operands_of(test.values) if isinstance(test, ast.BoolOp) else [test]
    return operands
