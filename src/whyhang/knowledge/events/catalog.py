"""All the rows of this package, found by importing its modules."""

import importlib
import pkgutil
from collections.abc import Iterable
from types import ModuleType

from whyhang.knowledge import events
from whyhang.knowledge.events.rows import EventType, FailureEventType, Row, SignalType


def rows_of(modules: Iterable[ModuleType]) -> dict[str, Row]:
    """Return the rows that these modules declare, by name, in the order of their declarations."""
    rows: dict[str, Row] = {}
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, Row) and rows.setdefault(value.name, value) is not value:
                raise ValueError(f"Two rows are named {value.name!r}; one is in {module.__name__}.")
    return rows


def _modules() -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(events.__path__, f"{events.__name__}.")]
    return [importlib.import_module(name) for name in sorted(names) if name != __name__]


ROWS = rows_of(_modules())
EVENT_TYPES = {name: row for name, row in ROWS.items() if isinstance(row, EventType)}
"""Every kind of event, by its name on disk. Saved evidence may hold other names, so use `get` for an `Event.kind`."""
SIGNAL_TYPES = tuple(
    sorted((row for row in ROWS.values() if isinstance(row, SignalType)), key=lambda row: row.precedence)
)
"""Every kind of failure signal, in order of precedence."""
FAILURE_EVENT_TYPES = tuple(row for row in SIGNAL_TYPES if isinstance(row, FailureEventType))
"""The kinds of event that are themselves failure signals, in order of precedence."""
WORDS = {name: row.words for name, row in ROWS.items() if row.words}
"""The words of the rows, by `Fact.kind`."""
