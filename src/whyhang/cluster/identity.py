"""The run id: a name that every node of a job arrives at by itself."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from whyhang.knowledge.launchers import launcher_named

_OPTIONS_OF_ONE_LAUNCH = frozenset(
    {"rdzv_id", "rdzv_endpoint", "master_addr", "master_port", "node_rank", "local_addr"}
)
"""The launcher's options that differ from node to node, or from one launch to the next."""
_OPTION_VARIABLE_PREFIX = "PET_"
"""torchrun takes any option from a variable too: `--nnodes` from `PET_NNODES`."""
_DEFAULT_MASTER_PORT = 29500
_MAX_COUNT_DIGITS = 9
_MAX_RUN_ID_CHARACTERS = 100
"""The longest run id. It names a folder."""


class Identity(NamedTuple):
    """What a supervisor can tell of its job from its own command and environment."""

    run_id: str | None = None
    one_job: bool = False
    """Whether whoever has this id is part of our job. A scheduler's tasks may instead be jobs of their own."""
    many_nodes: bool = False
    """Whether the launcher was told that there are other nodes."""
    node_count: int | None = None


class _Option(NamedTuple):
    """One option of a launcher in a command."""

    name: str
    """Its name as torchrun has it, with underscores."""
    value: str
    places: range
    """Its one or two words in the command."""


def identify(given: str | None, command: Sequence[str], environment: Mapping[str, str]) -> Identity:
    """Return the identity of a job. `given` is the run id that the user chose, if any."""
    options = _option_values(command, environment)
    many_nodes = options.get("nnodes", "1") not in ("1", "1:1") and "standalone" not in options
    node_count = (_count(options, "nnodes") or None) if many_nodes else None
    if given:
        return Identity(given, one_job=True, many_nodes=many_nodes, node_count=node_count)

    task_count = _count(environment, "SLURM_STEP_NUM_TASKS") if "SLURM_STEP_ID" in environment else 0
    if task_count > 1:
        run_id = _by_slurm_step(environment)
        return Identity(run_id, one_job=many_nodes, many_nodes=many_nodes, node_count=node_count or task_count)

    endpoint = _endpoint(options)
    if many_nodes and endpoint:
        # An id alone would not do: many scripts have copied the same one from a tutorial.
        run_id = _join_into_run_id("torchrun", endpoint, options.get("rdzv_id", ""))
        return Identity(run_id, one_job=True, many_nodes=True, node_count=node_count)

    if _count(environment, "WORLD_SIZE") > 1 and "RANK" in environment and "MASTER_ADDR" in environment:
        run_id = by_address(f"{environment['MASTER_ADDR']}:{environment.get('MASTER_PORT')}")
        return Identity(run_id, one_job=False, many_nodes=many_nodes)
    return Identity(many_nodes=many_nodes)


def by_address(address: str) -> str:
    """Return a run id from where the ranks meet, for a launcher that is hidden in a script."""
    return _join_into_run_id("torch", address.rpartition("://")[2])


def _by_slurm_step(environment: Mapping[str, str]) -> str:
    step = f"{environment.get('SLURM_JOB_ID')}.{environment['SLURM_STEP_ID']}"
    restarts = _count(environment, "SLURM_RESTART_COUNT")
    return _join_into_run_id("slurm", step, f"restart{restarts}" if restarts else "")


def _endpoint(options: Mapping[str, str]) -> str | None:
    """Return where the launchers of all nodes meet."""
    if "rdzv_endpoint" in options:
        return options["rdzv_endpoint"]
    if "master_addr" in options:
        return f"{options['master_addr']}:{options.get('master_port', _DEFAULT_MASTER_PORT)}"
    return None


def lasting_part(command: Sequence[str]) -> list[str]:
    """Return a command without the launcher's options that differ between nodes, and between launches."""
    dropped: set[int] = set()
    for option in _launcher_options(command):
        if option.name in _OPTIONS_OF_ONE_LAUNCH:
            dropped.update(option.places)
    return [word for place, word in enumerate(command) if place not in dropped]


def _option_values(command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the value of each of the launcher's options. The command overrides the environment."""
    values = {}
    for name, value in environment.items():
        if name.startswith(_OPTION_VARIABLE_PREFIX):
            values[name.removeprefix(_OPTION_VARIABLE_PREFIX).lower()] = value
    for option in _launcher_options(command):
        values[option.name] = option.value
    return values


def _launcher_options(command: Sequence[str]) -> list[_Option]:
    """Return the options of the first launcher in a command. It may follow a wrapper, such as `srun` or `uv run`."""
    for place, word in enumerate(command):
        launcher = launcher_named(word)
        if launcher and launcher.has_torchrun_options:
            return _options_from(command, place + 1, launcher.option_synonyms)
    return []


def _options_from(command: Sequence[str], start: int, synonyms: Mapping[str, str]) -> list[_Option]:
    """Return the long options from a place in a command up to the script."""
    options = []
    for place in range(start, len(command)):
        word = command[place]
        if word.endswith(".py") and not word.startswith("-"):
            break
        if not word.startswith("--"):
            continue
        name, equals, value = word.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        end = place + 1
        if not equals and end < len(command) and not command[end].startswith("-"):
            value = command[end]
            end += 1
        options.append(_Option(synonyms.get(name, name), value, range(place, end)))
    return options


def _count(values: Mapping[str, str], name: str) -> int:
    """Return a value as a number, or 0 if it is absent or is none."""
    text = values.get(name, "")
    if text.isascii() and text.isdigit() and len(text) <= _MAX_COUNT_DIGITS:
        return int(text)
    return 0


def _join_into_run_id(*parts: str) -> str:
    joined = "-".join(part for part in parts if part)
    return re.sub(r"[^\w.]+", "-", joined, flags=re.ASCII)[:_MAX_RUN_ID_CHARACTERS]
