"""The run id: a name that every node of a job arrives at by itself."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_LAUNCHER = re.compile(r"(^|/)(torchrun|accelerate)$|^torch\.distributed\.(run|launch)$")
_SYNONYMS = {"num_machines": "nnodes", "main_process_ip": "master_addr", "main_process_port": "master_port"}
_OF_ONE_LAUNCH = frozenset({
    "rdzv_id", "rdzv_endpoint", "master_addr", "master_port", "node_rank", "machine_rank", "local_addr",
})  # fmt: skip


class Identity(NamedTuple):
    run_id: str | None = None
    one_job: bool = False
    """Whoever has this id is part of our job. A scheduler's tasks may instead be jobs of their own."""
    many_nodes: bool = False
    """The launcher was told that there are others."""
    node_count: int | None = None


def identify(given: str | None, command: Sequence[str], environment: Mapping[str, str]) -> Identity:
    options = {name[4:].lower(): value for name, value in environment.items() if name.startswith("PET_")}
    options |= {name: value for name, value, _ in _launcher_options(command)}
    many = options.get("nnodes", "1") not in ("1", "1:1") and "standalone" not in options
    tasks = _count(environment, "SLURM_STEP_NUM_TASKS") if "SLURM_STEP_ID" in environment else 0
    nodes = _count(options, "nnodes") if many else 0
    if given:
        return Identity(given, True, many, nodes or None)
    if tasks > 1:
        restarts = _count(environment, "SLURM_RESTART_COUNT")
        step = f"{environment.get('SLURM_JOB_ID')}.{environment['SLURM_STEP_ID']}"
        return Identity(_name("slurm", step, f"restart{restarts}" if restarts else ""), many, many, nodes or tasks)
    master = f"{options['master_addr']}:{options.get('master_port', 29500)}" if "master_addr" in options else None
    if many and (endpoint := options.get("rdzv_endpoint", master)):
        # An id alone would not do: many scripts have copied the same one from a tutorial.
        return Identity(_name("torchrun", endpoint, options.get("rdzv_id", "")), True, True, nodes or None)
    if _count(environment, "WORLD_SIZE") > 1 and {"RANK", "MASTER_ADDR"} <= environment.keys():
        return Identity(by_address(f"{environment['MASTER_ADDR']}:{environment.get('MASTER_PORT')}"), False, many)
    return Identity(many_nodes=many)


def by_address(address: str) -> str:
    """For a launcher that is hidden in a script: where its ranks meet."""
    return _name("torch", address.rpartition("://")[2])


def lasting_part(command: Sequence[str]) -> list[str]:
    """Without the launcher's options that differ from node to node, and from one launch to the next."""
    passing = {at for name, _, places in _launcher_options(command) if name in _OF_ONE_LAUNCH for at in places}
    return [word for at, word in enumerate(command) if at not in passing]


def starts_tasks_elsewhere(command: Sequence[str]) -> bool:
    return os.path.basename(command[0]) == "srun"


def _launcher_options(command: Sequence[str]) -> list[tuple[str, str, tuple[int, int]]]:
    """Each with its value, and its places in the command."""
    start = next((at + 1 for at, word in enumerate(command) if _LAUNCHER.search(word)), len(command))
    found = []
    for at, word in enumerate(command[start:], start):
        if word.endswith(".py") and not word.startswith("-"):
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            apart = not equals and at + 1 < len(command) and not command[at + 1].startswith("-")
            name = name.replace("-", "_")
            found.append((_SYNONYMS.get(name, name), command[at + 1] if apart else value, (at, at + apart)))
    return found


def _count(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


def _name(*parts: str) -> str:
    return re.sub(r"[^\w.]+", "-", "-".join(filter(None, parts)), flags=re.ASCII)[:100]
