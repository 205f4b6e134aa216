"""Which of the user's classes an object is of, so that a meter's `count` is not taken for a buffer's."""

import ast
import collections
from collections.abc import Iterable, Iterator

from whyhang.knowledge.heads import function_called


def statements_in(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements below a node. This is several times as fast as a walk through the expressions too."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for statement in getattr(node, field, ()):
            yield statement
            yield from statements_in(statement)


class Classes:
    """The classes of some files, in families that inheritance links. A family is named after one of its classes."""

    def __init__(self, trees: Iterable[ast.Module] = ()) -> None:
        statements = [statement for tree in trees for statement in statements_in(tree)]
        definitions = [statement for statement in statements if isinstance(statement, ast.ClassDef)]
        self._families = _families_of(definitions)
        # Such an object may pass for any other.
        open_families = self._families_with("__getattr__", definitions)
        self._families = {name: family for name, family in self._families.items() if family not in open_families}
        self._callable = self._families_with("__call__", definitions)

        held: dict[str, set[str]] = collections.defaultdict(set)
        for statement in statements:
            for name, value in _assignments_in(statement):
                held[name].add(self.family_of(function_called(value)) if isinstance(value, ast.Call) else "")
        self._held = {name: families.pop() for name, families in held.items() if len(families) == 1}

    def _families_with(self, method: str, definitions: Iterable[ast.ClassDef]) -> set[str]:
        having = (one for one in definitions if any(getattr(part, "name", "") == method for part in one.body))
        return {self.family_of(one.name) for one in having} - {""}

    def family_of(self, class_name: str) -> str:
        return self._families.get(class_name, "")

    def family_in(self, place: ast.AST) -> str:
        """Return the family of all that is ever assigned to a variable or an attribute of this name, if it has one."""
        return self._held.get(_last_name(place), "")

    def is_callable(self, family: str) -> bool:
        return family in self._callable


def _families_of(definitions: list[ast.ClassDef]) -> dict[str, str]:
    families = {one.name: one.name for one in definitions}
    for one in definitions:
        for base in one.bases:
            joined = families.get(_last_name(base.value if isinstance(base, ast.Subscript) else base))
            if joined is not None:
                own = families[one.name]
                families = {name: joined if family == own else family for name, family in families.items()}
    return families


def _last_name(place: ast.AST | None) -> str:
    if isinstance(place, ast.Attribute):
        return place.attr
    return place.id if isinstance(place, ast.Name) else ""


def _assignments_in(statement: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    """Yield each name that a statement sets, with the value if that is known."""
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from _unpacked(target, statement.value)
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        yield from _unpacked(statement.target, statement.value)
    elif isinstance(statement, ast.For | ast.AsyncFor):
        yield from _unpacked(statement.target, None)


def _unpacked(target: ast.AST, value: ast.AST | None) -> Iterator[tuple[str, ast.AST | None]]:
    if isinstance(target, ast.Tuple | ast.List):
        values = value.elts if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts) else None
        for place, element in enumerate(target.elts):
            yield from _unpacked(element, values[place] if values else None)
        return
    name = _last_name(target)
    is_a_placeholder = isinstance(value, ast.Constant) and value.value is None
    if name and name != _last_name(value) and not is_a_placeholder:
        yield name, value
