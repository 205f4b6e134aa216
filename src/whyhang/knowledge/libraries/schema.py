"""The type of a row in the table of libraries, and of its parts."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Function:
    """A function of a library, as a stack shows it."""

    file: str
    """The end of the path of its file."""
    name: str


@dataclass(frozen=True, kw_only=True)
class BackgroundThread:
    """A thread or worker that does nothing until the job asks, though it may wake on a timer."""

    runs: Function
    """Its main loop."""
    rests_in: Function
    """Where it is while it has nothing to do."""


@dataclass(frozen=True, kw_only=True)
class RankVariables:
    """The names of the environment variables in which a launcher numbers its tasks."""

    rank: str
    world_size: str
    local_size: str | None = None
    """The variable that counts the tasks on this node."""
    node_count: str | None = None


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """How to recognise a program that starts ranks, and is not one itself."""

    scripts: tuple[str, ...] = ()
    """The names of its Python scripts in `bin`."""
    modules: tuple[str, ...] = ()
    """The modules by which `python -m` runs it."""
    files: tuple[str, ...] = ()
    """Parts of the paths of its source. A stack with a frame in one is the launcher's."""
    remote_clients: tuple[str, ...] = ()
    """Its programs that have a daemon start the tasks, which are then not their children."""
    rank_variables: RankVariables | None = None
    """How it numbers its tasks, if not with `RANK` and `WORLD_SIZE`."""
    launch_id_variables: tuple[str, ...] = ()
    """The environment variables that are equal in all ranks of one launch, and differ between launches."""
    has_torchrun_options: bool = False
    """Whether its command says how many nodes there are and where they meet, as torchrun's does."""
    option_synonyms: Mapping[str, str] = field(default_factory=dict)
    """torchrun's name for each of those options that it names otherwise, with underscores."""


class Precedence(enum.IntEnum):
    """When a piece of advice is tried. Within one precedence, the order is that of the table."""

    FIRST = enum.auto()
    EARLY = enum.auto()
    USUAL = enum.auto()


Premise = Literal["not_called", "called_alone", "rank_test", "fewer_batches", "broke_out"]
"""What the ranks must be seen to have done for a piece of advice to apply, whichever of them is at fault.

- `not_called`: some rank did not call the function there.
- `called_alone`: as `not_called`, and the call is a new one for that rank, or lies under a test of the rank.
- `rank_test`: as `not_called`, and a test of the rank led the others to the call.
- `fewer_batches`: some rank has read fewer batches, and has left the loop.
- `broke_out`: some rank has left the loop by a `break`.
"""


@dataclass(frozen=True, kw_only=True)
class Advice:
    """The fix, in a library's own terms, for a call of its that only some ranks make."""

    advice: str
    functions: tuple[str, ...] = ()
    """The library's functions, of which one is on the stack of that call. With none, any will do."""
    path: str = ""
    """A part of the path of that function's file."""
    needs: Premise | None = "not_called"
    """None is for a function that ranks must call equally often, and in which they may all be."""
    others_in: tuple[str, ...] = ()
    """Functions of which the other ranks must be in one, if the advice is only for that."""
    runs_on_rank_zero: bool = False
    """Whether the library runs these functions on rank 0 alone, though no line on their stack tests the rank."""
    doing: str = ""
    """What the library does inside the user's call, as a clause."""
    precedence: Precedence = Precedence.USUAL


@dataclass(frozen=True, kw_only=True)
class Library:
    """Everything that whyhang knows of one library, scheduler or launcher."""

    name: str
    packages: tuple[str, ...] = ()
    """Its top-level Python packages. The first is the one that its launcher's scripts belong to."""
    is_well_known: bool = True
    """Whether its packages' names alone show that a file is not the user's.

    That matters for a path that py-spy has shortened, and for a user's project that is itself installed.
    """
    is_logging: bool = False
    """Whether it only reports on the job. Its threads are housekeeping, and training goes on if one fails."""
    is_notebook: bool = False
    """Whether it is part of a notebook's kernel. Its threads are housekeeping."""
    is_debugger: bool = False
    """Whether it serves a debugger. Its threads are housekeeping."""
    has_native_callbacks: bool = False
    """Whether its native threads can call Python code at any time."""
    only_relays: bool = False
    """Whether it only carries out its caller's requests, so that a wait or an error inside it is the caller's."""
    launcher: Launcher | None = None
    defers_to_a_launcher_if: str = ""
    """The environment variable that keeps it from starting the other ranks itself."""
    helper_programs: tuple[str, ...] = ()
    """Regular expressions for the processes that it starts and that nothing of the job's waits for.

    Each must match the whole of a program's name, of the code after `-c`, or of `-m MODULE [FIRST_ARGUMENT]`.
    """
    task_names: tuple[str, ...] = ()
    """How the kernel's names for its processes and threads begin."""
    background_threads: tuple[BackgroundThread, ...] = ()
    request_handlers: tuple[Function, ...] = ()
    """The functions inside which its server handles one request."""
    task_runners: tuple[Function, ...] = ()
    """The functions inside which its pools and loaders do what somebody has asked for."""
    advice: tuple[Advice, ...] = ()
