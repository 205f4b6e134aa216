"""Which of the user's classes an object is of, so that a meter's `count` is not taken for a buffer's."""

import ast
import collections
from collections.abc import Iterable

from whyhang.collect.effects.bindings import bindings_in, last_name
from whyhang.knowledge.heads import function_called


class Classes:
    """The classes of some files, in families that inheritance links. A family is named after one of its classes."""

    def __init__(self, trees: Iterable[ast.Module] = ()) -> None:
        nodes = [node for tree in trees for node in ast.walk(tree)]
        definitions = [node for node in nodes if isinstance(node, ast.ClassDef)]
        self._families = _families_of(definitions)
        # Such an object may pass for any other.
        open_families = self._families_with("__getattr__", definitions)
        self._families = {name: family for name, family in self._families.items() if family not in open_families}
        self._callable = self._families_with("__call__", definitions)

        held: dict[str, set[str]] = collections.defaultdict(set)
        for name, value in bindings_in(nodes):
            held[name].add(self.family_of(function_called(value)) if isinstance(value, ast.Call) else "")
        self._held = {name: families.pop() for name, families in held.items() if len(families) == 1}

    def _families_with(self, method: str, definitions: Iterable[ast.ClassDef]) -> set[str]:
        having = (one for one in definitions if any(getattr(part, "name", "") == method for part in one.body))
        return {self.family_of(one.name) for one in having} - {""}

    def family_of(self, class_name: str) -> str:
        return self._families.get(class_name, "")

    def family_in(self, place: ast.AST) -> str:
        """Return the family of all that a variable, a parameter or an attribute of this name gets, if it has one."""
        return self._held.get(last_name(place), "")

    def is_callable(self, family: str) -> bool:
        return family in self._callable


def _families_of(definitions: list[ast.ClassDef]) -> dict[str, str]:
    families = {one.name: one.name for one in definitions}
    for one in definitions:
        for base in one.bases:
            joined = families.get(last_name(base.value if isinstance(base, ast.Subscript) else base))
            if joined is not None:
                own = families[one.name]
                families = {name: joined if family == own else family for name, family in families.items()}
    return families
