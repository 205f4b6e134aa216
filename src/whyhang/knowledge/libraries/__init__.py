"""What whyhang knows of each library. To add one, add a row to `table.py`: every list here is derived from it."""

from collections.abc import Callable

from whyhang.knowledge.libraries.schema import Library
from whyhang.knowledge.libraries.table import LIBRARIES


def _packages_where(is_wanted: Callable[[Library], bool]) -> frozenset[str]:
    return frozenset(package for library in LIBRARIES if is_wanted(library) for package in library.packages)


WELL_KNOWN_PACKAGES = _packages_where(lambda library: library.is_well_known)
"""The packages that are never the user's own."""
LOGGING_PACKAGES = _packages_where(lambda library: library.is_logging)
"""The packages that only report on a job. Training goes on when a thread of theirs fails."""
NOTEBOOK_PACKAGES = _packages_where(lambda library: library.is_notebook)
HOUSEKEEPING_PACKAGES = LOGGING_PACKAGES | NOTEBOOK_PACKAGES | _packages_where(lambda library: library.is_debugger)
"""The packages whose threads serve only their own library."""
NATIVE_CALLBACK_PACKAGES = _packages_where(lambda library: library.has_native_callbacks)
RELAYING_PACKAGES = _packages_where(lambda library: library.only_relays)
"""The packages in which a wait or an error is their caller's."""

LAUNCHERS = tuple(library.launcher for library in LIBRARIES if library.launcher)
HELPER_PROGRAMS = tuple(pattern for library in LIBRARIES for pattern in library.helper_programs)
TASK_NAMES = tuple(name for library in LIBRARIES for name in library.task_names)
BACKGROUND_THREADS = tuple(thread for library in LIBRARIES for thread in library.background_threads)
REQUEST_HANDLERS = tuple(function for library in LIBRARIES for function in library.request_handlers)
TASK_RUNNERS = tuple(function for library in LIBRARIES for function in library.task_runners)
