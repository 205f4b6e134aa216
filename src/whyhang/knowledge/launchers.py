"""Recognising a launcher by its command, its frames and its environment variables, from the table of libraries."""

import os
from collections.abc import Mapping, Sequence

from whyhang.knowledge.libraries import LAUNCHERS
from whyhang.knowledge.libraries.schema import Launcher
from whyhang.knowledge.libraries.table import TORCHRUN_RUN_ID
from whyhang.knowledge.programs import without_python_options

RANK_VARIABLES = tuple(launcher.rank_variables for launcher in LAUNCHERS if launcher.rank_variables)
"""The variables in which launchers number their tasks, in the order in which to try them."""
LAUNCH_ID_VARIABLES = tuple(name for launcher in LAUNCHERS for name in launcher.launch_id_variables)
"""The variables that tell one launch from another."""
PLACING_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
"""The variables by which torchrun, and whatever follows its convention, tells a process its place in the job."""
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


def is_set_by_a_launcher(environment: Mapping[str, str]) -> bool:
    """Whether an environment has a variable that only torchrun, a scheduler's task or MPI would have."""
    return TORCHRUN_RUN_ID in environment or any(variables.rank in environment for variables in RANK_VARIABLES)


def is_launcher_file(file: str) -> bool:
    """Whether a source file is part of a launcher."""
    return any(part in file for part in _FILES)
