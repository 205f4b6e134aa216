"""Recognising a launcher by its command, its frames and its environment variables, from the table of libraries."""

import os
from collections.abc import Sequence

from whyhang.knowledge.libraries import LAUNCHERS
from whyhang.knowledge.libraries.schema import Launcher
from whyhang.knowledge.programs import without_python_options

RANK_VARIABLES = tuple(launcher.rank_variables for launcher in LAUNCHERS if launcher.rank_variables)
"""The variables in which launchers number their tasks, in the order in which to try them."""
LAUNCH_ID_VARIABLES = tuple(name for launcher in LAUNCHERS for name in launcher.launch_id_variables)
"""The variables that tell one launch from another."""
_FILES = tuple(file for launcher in LAUNCHERS for file in launcher.files)


def launcher_named(word: str) -> Launcher | None:
    """Return the launcher whose script or module one word of a command names."""
    script = os.path.basename(word)
    for launcher in LAUNCHERS:
        if script in launcher.scripts or word in launcher.modules:
            return launcher
    return None


def is_launcher_command(command: Sequence[str]) -> bool:
    """Whether the command of a process that is known to run Python is a launcher's. Its arguments do not count."""
    if not command:
        return False
    if launcher_named(command[0]):
        return True
    program = without_python_options(command[1:])
    if program[:1] == ("-m",):
        program = program[1:]
    return bool(program) and launcher_named(program[0]) is not None


def is_launcher_file(file: str) -> bool:
    """Whether a source file is part of a launcher."""
    return any(part in file for part in _FILES)
